"""Chooses a Placement for every op."""
