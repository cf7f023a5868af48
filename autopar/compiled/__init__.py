"""Reads what XLA makes of a program."""
