"""The language of SPMD rules. The rules themselves are in `autopar.rules`."""
