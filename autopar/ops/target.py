"""The device that an op is lowered for, and what a library's kernel needs to be lowered for it."""

import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    use_abstract_mesh,
)

from autopar import compat
from autopar.layouts.devices import compiles_only, platform_of
from autopar.layouts.mesh import AnyMesh
from autopar.ops.primitive import lower

AMPERE, HOPPER, BLACKWELL = 8, 9, 10  # the major numbers of their compute capabilities
_NAMES = {
    AMPERE - 1: r"Tesla|\b[TV]\d+\b",
    AMPERE: r"\b[AL]\d+[GS]?\b|RTX [34]0",
    BLACKWELL: r"\bG?B\d+\b|Blackwell|RTX 50",
}
_ASSUMED = ContextVar("hardware", default="")


class Target(NamedTuple):
    platform: str
    generation: int = HOPPER  # of an NVIDIA GPU
    described: AbstractDevice | None = None
    device: Any = None  # one to compile for, if there is any

    @property
    def is_live(self) -> bool:
        return self.device is not None and not compiles_only(self.device)


def generation_of(name: str) -> int:
    """Of an NVIDIA GPU that is known only by its name. One that says nothing counts as Hopper."""
    fitting = (number for number, words in _NAMES.items() if re.search(words, name, re.IGNORECASE))
    return next(fitting, HOPPER)


def target_of(platform: str, described: AbstractDevice | None = None, client: Any = None) -> Target:
    """`client` is the back end that will compile the program; by default, this process's."""
    family = {"cuda": "gpu"}.get(platform, platform)
    if described and described.platform != family:
        described = None
    devices = (client.local_devices() or client.devices()) if client else jax.local_devices()
    device = devices[0]
    name = described.device_kind if described else None
    if platform_of(device) != platform or name not in (None, device.device_kind):
        return Target(platform, generation_of(name or _ASSUMED.get()), described)
    generation = int(float(device.compute_capability)) if platform == "cuda" else HOPPER
    described = described or jax.sharding.Mesh([device], "device").abstract_mesh.abstract_device
    return Target(platform, generation, described, device)


def lowered_for(platform: str, context: mlir.LoweringRuleContext) -> Target:
    first: Any = context.avals_in[0]
    device = jax.sharding.get_abstract_mesh().abstract_device or first.sharding.mesh.abstract_device
    return target_of(platform, device, context.module_context.backend)


def planned_for(platform: str, name: str, mesh: AnyMesh | None) -> Target:
    """The mesh's own devices if they are of this platform, or else the hardware of this name."""
    if mesh is not None and (described := mesh.abstract_mesh.abstract_device):
        client = mesh.devices.flat[0].client if isinstance(mesh, Mesh) else None
        if (own := target_of(platform, described, client)).described:
            return own
    return Target(platform, generation_of(name))


@contextmanager
def assuming(name: str) -> Iterator[None]:
    """Ops lower for the hardware of this name, unless their mesh or this machine has its own."""
    token = _ASSUMED.set(name)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


@contextmanager
def one_device(target: Target) -> Iterator[Callable[..., Any]]:
    """Swap the mesh for one of a single device, and yield a shard_map over that.

    It lowers to nothing, but whatever surrounds the op, a kernel inside finds what it needs: no
    varying axes to declare, no partitioning to do, and a device to name.
    """
    names, device = jax.sharding.get_abstract_mesh().axis_names or ("device",), target.described
    if target.platform == "cuda" and not device:
        device = AbstractDevice("NVIDIA H100", None, "gpu")  # XLA compiles Triton's IR later.
    one = AbstractMesh(
        (1,) * len(names), names, (AxisType.Auto,) * len(names), abstract_device=device
    )
    whole = PartitionSpec()
    no_mesh = use_abstract_mesh(AbstractMesh((), ()))  # Only so may it shrink.
    with compat.no_mesh_is_set(), no_mesh, use_abstract_mesh(one):
        yield partial(jax.shard_map, in_specs=whole, out_specs=whole, check_vma=False)


@contextmanager
def lowering(kernel: str, target: Target) -> Iterator[Callable[..., Any]]:
    """What a fused kernel needs around its tracing and lowering. Yields as `one_device` does."""
    with ExitStack() as stack:
        if kernel == "tokamax":
            stack.enter_context(compat.triton_for_cuda_12())
        answers = {"cudnn": compat.cudnn_assumes, "tokamax": compat.triton_assumes}
        if kernel in answers and not target.is_live:
            stack.enter_context(answers[kernel](target.generation))
        yield stack.enter_context(one_device(target))


def lower_kernel(
    kernel: str,
    target: Target,
    compute: Callable[..., Any],
    context: mlir.LoweringRuleContext,
    *values: Any,
) -> Any:
    """The lowering of an op whose `compute` calls a fused kernel."""
    sides: list[Any] = [context.avals_in, context.avals_out]
    avals_in, avals_out = ([ShapedArray(t.shape, t.dtype) for t in types] for types in sides)
    with lowering(kernel, target) as isolate:
        bare = context.replace(avals_in=avals_in, avals_out=avals_out)
        return lower(isolate(compute), bare, *values)


def failure(kernel: str, target: Target, run: Callable[..., Any], *shapes: Any) -> str | None:
    """The error with which a kernel fails to lower, or to compile if there is a device."""
    where = target.device and NamedSharding(Mesh([target.device], "device"), PartitionSpec())
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes)

    def attempt() -> None:
        with lowering(kernel, target) as isolate:
            traced = jax.jit(isolate(run)).trace(*placed)
            lowered = traced.lower(lowering_platforms=(target.platform,))
        if target.device:
            lowered.compile()

    # A new thread has none of the caller's trace, mesh and lowering around it.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:
        error = thread.submit(attempt).exception()
    return _first_line(error) if error else None


@cache
def why_no_tokamax(adapter: str) -> str | None:
    """`adapter` is the module that imports it."""
    try:
        importlib.import_module(adapter)
    except ModuleNotFoundError as error:
        return f"{error.name} is missing, which autopar[cuda] installs from Python 3.12 on"
    except Exception as error:  # It, or a library under it, may lag behind JAX in any way.
        return f"tokamax cannot be imported ({_first_line(error)})"
    return None


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
