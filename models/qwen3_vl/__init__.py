"""Dense Qwen3-VL, whose vision tower also feeds the decoder's first layers."""

from autopar.models.qwen3_vl import family  # noqa: F401 (registers it)
