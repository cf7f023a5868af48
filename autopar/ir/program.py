"""The static graph. Calls are inlined; scan, while and cond keep their bodies as regions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

from autopar.layouts.layout import Shape
from autopar.layouts.specs import Pin


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: Any
    producer: Op | None = None  # None for the inputs of a program or a region
    name: str = ""  # an input's place among the arguments, as in `state[0]['w']`
    path: str = ""  # and as in `state/0/w`
    on_host: bool = False  # in the host's pinned memory, and so not in the device's
    # Every pass reads these often. They follow from the shape and dtype, which never change.
    ndim: int = field(init=False)
    size: int = field(init=False)
    itemsize: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.ndim, self.size, self.itemsize = (
            len(self.shape),
            math.prod(self.shape),
            self.dtype.itemsize,
        )
        self.nbytes = self.size * self.itemsize

    def like(self) -> Value:
        return Value(self.shape, self.dtype, None, "", "", self.on_host)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Context(NamedTuple):
    """What JAX notes with an equation besides its parameters."""

    settings: Any = None  # JAX's own record: compute_on, threefry_partitionable and the like
    metadata: tuple[tuple[str, Any], ...] = ()  # for XLA, with that of the calls around it


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the user's code an op comes from."""

    source: str = ""  # "file.py:line"
    scope: str = ""  # named scopes, without wrappers such as jvp(...)
    backward: bool = False  # made by transposition, as opposed to run or rerun forwards
    manual: frozenset[str] = frozenset()  # the axes of an enclosing shard_map of the user's
    traceback: Any = None
    name_stack: Any = None
    recomputed: bool = False  # rerun for the backward pass, so not the model's own work
    context: Context = field(default_factory=Context)
    divergent: bool = False  # in control flow that the shards over `manual` may take differently
    real_share: float = 1.0  # of the op's work; the rest is on rows that a pass has padded
    helper: str = ""  # the line within a helper function, if `source` is its caller's

    @property
    def is_forward(self) -> bool:
        return not (self.backward or self.recomputed)


@dataclass(eq=False, slots=True)
class Op:
    name: str  # a ForeignName, if the op is a user's own
    operands: list[Value]
    results: list[Value]
    params: dict[str, Any] = field(default_factory=dict)
    origin: Origin = Origin()
    primitive: Primitive | None = None
    regions: tuple[Program, ...] = ()
    has_effects: bool = False
    operand_pin: Pin | None = None  # on the first operand
    result_pin: Pin | None = None  # on the first result
    weak_types: tuple[bool, ...] = ()  # of the operands as they were traced

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self

    @property
    def path(self) -> str:
        return f"{self.origin.scope}/{self.name}" if self.origin.scope else self.name

    def copy(
        self, operands: list[Value], results: list[Value], regions: tuple[Program, ...] = ()
    ) -> Op:
        # Every pass calls this for every op, and dataclasses.replace takes three times as long.
        return Op(
            self.name, operands, results, self.params, self.origin, self.primitive, regions,
            self.has_effects, self.operand_pin, self.result_pin, self.weak_types,
        )  # fmt: skip

    def walk(self) -> Iterator[Op]:
        """This op, and all within its regions."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def kind(self) -> Hashable:
        """Equal for ops that do the same thing to operands of the same types."""
        params = tuple([(name, _comparable(x)) for name, x in self.params.items() if x is not None])
        types = tuple([(v.shape, v.dtype, v.on_host) for v in self.operands + self.results])
        place = self.origin.manual, self.origin.divergent, self.origin.context
        return self.name, self.primitive, params, types, place, self.operand_pin, self.result_pin

    def __repr__(self) -> str:
        return f"{self.path} at {self.origin.source}" if self.origin.source else self.path


@dataclass(eq=False, slots=True)
class Program:
    """A region sees nothing but its own inputs."""

    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def blocks(self) -> Iterator[Program]:
        """This program and every region within it."""
        yield self
        for op in self.ops:
            for region in op.regions:
                yield from region.blocks()

    def walk(self) -> Iterator[Op]:
        for block in self.blocks():
            yield from block.ops

    def copy(self, copies: dict[Any, Any] | None = None) -> Program:
        """With ops and values of its own. `copies` gets the copy of each block, op and value."""
        new = {} if copies is None else copies
        new.update((value, dataclasses.replace(value)) for value in self.inputs)
        new[self] = block = Program([new[x] for x in self.inputs], [], [])
        for op in self.ops:
            regions = tuple(region.copy(new) for region in op.regions) if op.regions else ()
            new[op] = op.copy(
                [new[x] for x in op.operands], [y.like() for y in op.results], regions
            )
            new.update(zip(op.results, new[op].results, strict=True))
            block.ops.append(new[op])
        block.outputs = [new[y] for y in self.outputs]
        return block

    def drop_dead_ops(self) -> None:
        live, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.has_effects or not live.isdisjoint(op.results):
                live.update(op.operands)
                kept.append(op)
        self.ops = kept[::-1]


def _comparable(param: Any) -> Hashable:
    if isinstance(param, (float, np.generic, np.ndarray)) and np.ndim(param) == 0:
        return np.asarray(param).tobytes()  # tells -0.0 from 0.0, and NaN equals itself
    try:
        hash(param)
    except TypeError:
        return id(param)
    kind: type = type(param)  # tells 1 from True
    return kind.__name__, param
