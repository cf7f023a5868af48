"""What people read: a plan as text and HTML, and the traffic of a compiled program."""
