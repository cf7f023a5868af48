"""Chooses a Placement for every node of one graph."""
