"""Moving data between devices: what it costs, and the per-device code that does it."""
