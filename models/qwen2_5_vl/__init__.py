"""Qwen2.5-VL, whose vision tower attends within windows."""

from autopar.models.qwen2_5_vl import family  # noqa: F401 (registers it)
