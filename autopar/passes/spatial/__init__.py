"""The passes that keep a dimension split across pads, crops and slices."""
