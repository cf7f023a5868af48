"""Computes residuals again in the backward pass, instead of keeping them from the forward pass."""
