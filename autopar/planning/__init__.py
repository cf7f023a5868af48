"""From a program and its pins to a schedule: a Layout on every value, every reshard explicit."""
