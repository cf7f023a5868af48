"""The static graph: how it is traced, edited, printed and verified."""
