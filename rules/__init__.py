"""The built-in SPMD rules, one file per family of ops."""
