"""What a rule is given to replace ops with an equal form that splits better."""

from __future__ import annotations

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from autopar.ir.builder import Builder
from autopar.ir.program import Op, Origin, Value
from autopar.ir.promotion import standard_promotion
from autopar.layouts.mesh import MeshShape
from autopar.spmd.geometry import Boxes
from autopar.spmd.signature import Signature, can_be_summed
from autopar.traversal import post_order

if TYPE_CHECKING:
    from autopar.spmd.rule import OpTraits, RuleTable

SPLICE = "splice"  # the op that rewrites make of any copies of boxes
_LARGEST_CONSTANT = 2**22  # elements
_WITHOUT_EFFECT = ("sharding", "out_sharding", "weak_type")  # on the contents of a result


class Rewriter(Builder):
    def __init__(
        self, mesh: MeshShape, rules: RuleTable, constants: Mapping[Value, Any] | None = None
    ) -> None:
        super().__init__(mesh)
        self.rules = rules
        self._can_splice = SPLICE in rules and rules[SPLICE].is_builtin
        self.uses: Counter[Value] = Counter()  # in the block as it was traced
        self._constants: dict[Value, np.ndarray | None] = dict(constants or {})
        self.revisit: Callable[[Op], list[Value]] | None = None  # adds an op, or its rewrite

    @standard_promotion()
    def call(
        self, fn: Callable[..., Any], operands: Sequence[Value], origin: Origin
    ) -> list[Value]:
        """The new ops may in turn be rewritten, so they must be nearer to their final form."""
        if self.revisit is None:
            return super().call(fn, operands, origin)
        builder = Builder(self.mesh)
        final: dict[Value, Value] = {}
        results = builder.call(fn, operands, origin)
        for op in builder.ops:
            final |= dict(zip(op.results, self.revisit(op), strict=True))
        return [final.get(value, value) for value in results]

    def traits(self, op: Op) -> OpTraits:
        return self.rules.rule_for(op).traits

    def has_rule(self, op: Op) -> bool:
        return self.rules.has_rule(op)

    def meaning(self, op: Op) -> OpTraits:
        """The traits that say what an op computes, which only its own built-in rule can."""
        return self.rules.meaning_of(op)

    def boxes(self, op: Op) -> Boxes | None:
        describe = self.meaning(op).boxes
        return describe(op) if describe else None

    def signature(self, op: Op) -> Signature:
        return self.rules.signature_for(op)

    def may_restate(self, op: Op) -> bool:
        """Whether an op may be folded into a splice: the user has neither pinned it, nor taken or
        replaced its rule, and its type has the zeros with which a splice starts."""
        if not (self._can_splice and self.meaning(op).derive):
            return False
        return not op.result_pin and all(map(can_be_summed, op.results))

    def divides_better(self, size: int, other: int) -> bool:
        """Whether the mesh can split `size` more ways than `other`."""
        return math.gcd(size, self.mesh.devices) > math.gcd(other, self.mesh.devices)

    def is_few(self, count: int, size: int) -> bool:
        """Whether so many rows from each device are at most half of a dimension that they share."""
        ways = math.gcd(size, self.mesh.devices)
        return ways > 1 and 0 < 2 * count * ways <= size

    def scalar(self, value: Value) -> np.ndarray | None:
        """The number in a 0-D constant. None for any other value."""
        return None if value.ndim else self.constant(value)

    def constant(self, value: Value) -> np.ndarray | None:
        """The contents of an index array or a scalar, if the program alone determines them."""
        known = self._constants

        def evaluator(x: Value) -> Callable[..., Any] | None:
            return (
                self.meaning(x.producer).evaluate if x.producer and _is_worth_knowing(x) else None
            )

        def needs(x: Value) -> Sequence[Value]:
            return x.producer.operands if x.producer and x not in known and evaluator(x) else ()

        for x in post_order([value], needs):
            if x not in known:
                op, evaluate, operands = x.producer, evaluator(x), [known[y] for y in needs(x)]
                is_known = all(operand is not None for operand in operands)
                known[x] = (
                    _evaluated(op, evaluate, operands) if op and evaluate and is_known else None
                )
        return known[value]


def _is_worth_knowing(value: Value) -> bool:
    if jnp.issubdtype(value.dtype, np.floating):
        return value.size == 1
    return value.size <= _LARGEST_CONSTANT and getattr(value.dtype, "kind", "") in ("b", "i", "u")


def attributes_for(op: Op, evaluate: Callable[..., Any]) -> dict[str, Any] | None:
    """None if the op has an attribute that `evaluate` does not take, such as one new to JAX."""
    given = {k: v for k, v in op.params.items() if v is not None and k not in _WITHOUT_EFFECT}
    return given if given.keys() <= _keywords(evaluate) else None


def _evaluated(op: Op, evaluate: Callable[..., Any], operands: Sequence[Any]) -> np.ndarray | None:
    if (given := attributes_for(op, evaluate)) is None:
        return None
    with np.errstate(all="ignore"):  # integers wrap around, as they do in XLA
        contents = evaluate(*operands, **given)
    if contents is None:
        return None
    (result,) = op.results
    return np.broadcast_to(np.asarray(contents).astype(result.dtype), result.shape)


@functools.cache
def _keywords(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)
