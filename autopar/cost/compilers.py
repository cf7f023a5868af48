"""What each platform's compiler does with a per-device program, as far as it bears on the cost."""

from __future__ import annotations

from typing import NamedTuple


class Compiler(NamedTuple):
    combines_collectives: bool  # it joins small gathers itself, so the schedule needs no buckets


CPU = Compiler(combines_collectives=False)
GPU = Compiler(combines_collectives=True)
TPU = Compiler(combines_collectives=True)
COMPILERS = {"cpu": CPU, "cuda": GPU, "rocm": GPU, "tpu": TPU}
