"""From a Python function to a static graph."""
