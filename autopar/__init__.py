"""Automatic parallelism for JAX."""

from autopar.errors import AutoparError, AutoparWarning

__all__ = ["AutoparError", "AutoparWarning"]
