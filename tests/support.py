"""What many tests share."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from autopar.compiled.hlo import compiled_bytes

# Makes XLA for CPU keep barriers and schedule for memory, as it does for accelerators.
LEAN = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def make_mesh(**sizes):
    devices = jax.devices()[: math.prod(sizes.values())]
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))


def sent_bytes(compiled):
    return compiled_bytes(compiled.as_text())


def held_bytes(lowered):
    m = lowered.compile(compiler_options=LEAN).memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes
    return held - m.alias_size_in_bytes


HAS_TRITON = jax.__version_info__ < (0, 12, 2)
needs_triton = pytest.mark.skipif(
    not HAS_TRITON,
    reason="JAX has no Triton back end for Pallas since 0.12.2",
)


def import_nnx():
    """Flax reaches into JAX, so for a while after a release of JAX it may fail to import."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def ints(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype=np.int32)
