"""From a schedule to per-device code."""
