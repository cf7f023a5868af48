"""One of the two processes of a test in test_checkpoints.py."""

import sys
from pathlib import Path

import jax
from jax.sharding import NamedSharding

from autopar import AutoparError
from autopar.models import qwen2_vl as qwen
from tests.models.fixtures import TINY


def main(address, folder, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    specs = qwen.param_specs(qwen.load_config(TINY), fsdp="data")
    config, params = qwen.load(
        TINY, shardings=jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
    )
    assert not params["text"]["embed"].is_fully_addressable

    try:
        qwen.save(folder / "a file" / "out", config, params)
    except AutoparError:  # in both processes, though only the first one writes
        qwen.save(folder / "out", config, params)
    assert (folder / "out" / "config.json").exists()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
