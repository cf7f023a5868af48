"""Finds the other hosts, and arranges the devices of them all as a mesh."""

import math
import os
import re
from collections.abc import Mapping

import jax
from jax.sharding import Mesh

from autopar.errors import AutoparError
from autopar.layouts.devices import arrange


def join_hosts(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Starts `jax.distributed` if this process is one of several. Call it before JAX starts.

    What the arguments leave open comes from JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and
    JAX_PROCESS_ID, and then from Slurm, Open MPI or a TPU machine. With no sign of any of these,
    nothing is started and nothing is asked of the network.
    """
    if jax.distributed.is_initialized():
        return
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS") or None
    count = _number("JAX_NUM_PROCESSES") if num_processes is None else num_processes
    index = _number("JAX_PROCESS_ID") if process_id is None else process_id
    if count is not None and index is not None and not 0 <= index < count:
        raise AutoparError(f"Of {count} processes none has the id {index}. Ids start at 0.")
    given = {"--coordinator": coordinator, "--num-processes": count, "--process-id": index}
    missing = [name for name, value in given.items() if value is None]
    launcher, unasked = _launcher(), len(missing) == len(given)
    if count == 1 or (unasked and launcher is None):
        return
    if missing and launcher is None:
        raise AutoparError(
            f"Several hosts also need {' and '.join(missing)}: there is no Slurm job, Open MPI "
            "job or TPU machine here to ask."
        )
    if coordinator and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise AutoparError(f"The coordinator {coordinator!r} must be process 0's HOST:PORT.")

    # JAX's service would swallow SIGTERM, which `stop_signals` deals with.
    jax.config.update("jax_enable_preemption_service", False)
    on_loopback = coordinator is not None and coordinator.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method={None: "deactivate", "tpu": None}.get(launcher, launcher),
            coordinator_bind_address=coordinator if on_loopback else None,
        )
    except (ValueError, RuntimeError) as error:
        if unasked and launcher == "tpu" and isinstance(error, ValueError):
            return  # a machine with TPUs that belongs to no pod
        raise AutoparError(f"Cannot join the other hosts: {error}") from error
    # On CPUs only process 0 finds its programs in the cache. On JAX 0.12, a cached program and a
    # fresh one then wait for each other for ever.
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)


def _launcher() -> str | None:
    if "SLURM_STEP_NODELIST" in os.environ and (_number("SLURM_NTASKS") or 1) > 1:
        return "slurm"
    if (_number("OMPI_COMM_WORLD_SIZE") or 1) > 1:
        return "ompi"
    # JAX sets this as it is imported, if the machine has TPU chips.
    if "TPU_ML_PLATFORM" in os.environ and jax.config.values["jax_platforms"] != "cpu":
        return "tpu"
    return None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise AutoparError(f"{variable} must be a whole number, not {text!r}.")
    return int(text) if text else None


def make_mesh(sizes: Mapping[str, int]) -> Mesh:
    """A mesh of every device of every host. Its first axes are those that cross slow links."""
    devices, shape = jax.devices(), tuple(sizes.values())
    if math.prod(shape) != len(devices):
        written = ",".join(f"{name}={size}" for name, size in sizes.items())
        raise AutoparError(
            f"The mesh {written} has {math.prod(shape)} devices, but JAX sees {len(devices)} "
            f"({devices[0].platform}) in {jax.process_count()} process(es). Change --mesh, or have "
            "each process pose as several devices with --fake-devices."
        )
    return arrange(devices, sizes)
