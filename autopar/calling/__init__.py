"""The call as the user makes it: its arguments, the specs that go with them, and the hosts."""
