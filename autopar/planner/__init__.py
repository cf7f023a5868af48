"""Chooses the transforms and the layouts. `plan.py` is the place to start reading."""
