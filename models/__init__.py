"""Reference models, written for one device."""
