"""The Plan, and its file."""
