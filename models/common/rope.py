"""How fast each pair of a head turns, with the scalings that stretch a model's context."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autopar.errors import AutoparError

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class LinearScaling:
    """Slows every pair by `factor`. The other scalings spare the fast pairs."""

    factor: float

    def slowed_share(self, speeds: Floats, theta: float) -> Floats:
        return np.ones_like(speeds)

    @property
    def amplitude(self) -> float:
        """What cos and sin are multiplied by."""
        return 1.0


@dataclass(frozen=True)
class Llama3Scaling(LinearScaling):
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def __post_init__(self) -> None:
        if self.high_freq_factor < self.low_freq_factor:
            raise AutoparError("high_freq_factor must be at least low_freq_factor.")

    def slowed_share(self, speeds: Floats, theta: float) -> Floats:
        turns = speeds * self.original_max_position_embeddings / math.tau
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])


@dataclass(frozen=True)
class YarnScaling(LinearScaling):
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: float | None = None

    def slowed_share(self, speeds: Floats, theta: float) -> Floats:
        # The pairs that turn beta_fast and beta_slow times over the original context.
        turns = math.tau * np.array([self.beta_fast, self.beta_slow])
        pairs = len(speeds)
        first, last = pairs * np.log(self.original_max_position_embeddings / turns) / np.log(theta)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        share: Floats = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return share

    @property
    def amplitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))


SCALINGS: dict[str, type[LinearScaling]] = {
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "yarn": YarnScaling,
}


def frequencies(
    dim: int, theta: float, scaling: LinearScaling | None = None
) -> NDArray[np.float32]:
    """Radians for each step in position, for each of a head's `dim / 2` pairs."""
    speeds = theta ** -(np.arange(0, dim, 2) / dim)
    if scaling is not None:
        share = scaling.slowed_share(speeds, theta)
        speeds = speeds * (1 - share + share / scaling.factor)
    return speeds.astype(np.float32)
