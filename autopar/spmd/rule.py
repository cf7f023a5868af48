"""A Rule holds all that autopar knows of one op. A RuleTable maps op names to Rules."""

from __future__ import annotations

import abc
import copy
import difflib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from autopar.errors import AutoparError
from autopar.exchange.transfer import Transfer
from autopar.ir.names import ForeignName
from autopar.ir.program import Op, Program, Value
from autopar.layouts.layout import Layout, Reduction
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.spmd import examples, inference, notation, printing
from autopar.spmd.geometry import Boxes, Sliding, Window
from autopar.spmd.intervals import Bounding, Interval
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.routing import Part
from autopar.spmd.signature import Label, Signature, signature, whole_signature
from autopar.spmd.site import Site

Slot = tuple[Op | Program, int]  # an operand of an op, or an output of a region
Rewrite = Callable[[Op, Rewriter], Sequence[Value] | None]  # what stands in for the op's results


class Padding(NamedTuple):
    """Says that an op can take spare rows along a factor, as it does not care where a row is."""

    params: Callable[[Op], dict[str, Any]] = lambda op: {}  # to suit the op's new shapes
    allows: Callable[[Op, Hashable], bool] = lambda op, factor: True
    masks: Reduction | None = (
        None  # along an exchange factor too, if spare rows are neutral to this
    )


class KernelUse(NamedTuple):
    """The kernel that runs an op, and how its time differs from that of the platform's best."""

    name: str
    reason: str | None = None  # why it is not a quicker one
    slowdown: float = 1.0  # of its arithmetic
    moved_bytes: float = 0.0  # between its steps
    launches: float = 0.0

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


class Port(NamedTuple):
    """Values that cross the edge of a region together, and so share one layout."""

    sources: tuple[Slot, ...]
    targets: tuple[Value, ...]
    # A scan's operand or a checkpoint's: gathering it first would hold what was split to save room.
    stays_split: bool = False
    reduced: bool = False  # never a partial sum
    manual: frozenset[str] = frozenset()  # axes along which the values differ from device to device


class OpTraits(NamedTuple):
    """What a built-in rule can say beyond its notation."""

    derive: Callable[[Op], Signature] | None = None  # when dimensions depend on attributes
    example: Callable[[str], Op] | None = None  # a typical op of this name, to show the rule by
    local: Callable[..., Any] | None = None  # (site, *operands); by default the op itself
    exchange: Callable[[Site], list[Transfer]] | None = None  # what `local` sends
    allows: Callable[[Site], bool] | None = None  # limits that the factors cannot express
    # (site, platform, the hardware's name, the mesh if kernels are to be tried on its devices)
    kernel: Callable[[Site, str, str, AnyMesh | None], KernelUse] | None = None
    attends: bool = False  # its kernel is attention's, and not a matmul's
    # If its arrays have room for more rows than it is likely to get: the share in use of each.
    in_use: Callable[[Op], Sequence[float]] | None = None
    # Bytes that one device of a platform holds while the op runs, beyond operands and results.
    scratch: Callable[[Site, str], int] | None = None
    allocates: bool = False  # its results' memory waits for no operand, so XLA takes it early
    rewrite: Rewrite | None = None  # to a form that splits better
    # The plain JAX to plan in the op's place, if its rule is of no use on this mesh.
    definition: Callable[[Op, MeshShape], Callable[..., Any] | None] | None = None
    # If the op wastes work in a way that only the user can mend: what it does, and the fix.
    warning: Callable[[Op], str | None] | None = None
    boxes: Callable[[Op], Boxes | None] | None = None  # if it only copies boxes
    # (op, dim): the op that does the same if all its arrays lie backwards along that dimension.
    mirror: Callable[[Op, int], Op] | None = None
    window: Callable[[Op], Window] | None = None  # if it pads its operand for a sliding window
    # If its result is its operand's elements in their order: the dimensions that repeat them.
    repeats: Callable[[Op], Sequence[int] | None] | None = None
    permutes: Callable[[Op], Sequence[int]] | None = None  # the operand's dimension for each
    contracts: Callable[[Op], Any] | None = None  # a plain matmul's dimension numbers
    formula: Callable[[Op], Callable[..., Any] | None] | None = None  # of a pointwise op
    addends: tuple[int, ...] = ()  # operands of which its result is one, plus what the others give
    sums: Callable[[Op], Sequence[int]] | None = None  # the dimensions, if it only adds them up
    sliding: Callable[[Op], Sliding] | None = None  # if it can take over a pad of any kind
    bounds: Bounding | None = None  # an op that only moves data needs none
    # (op, the Interval of any value, devices): parameters that say how far from home it reaches.
    localize: Callable[[Op, Callable[[Value], Interval | None], int], dict[str, Any]] | None = None
    padding: Padding | None = None
    pieces: Padding | None = None  # likewise for running on just some rows; by default `padding`
    # (op, *operands): operands with which rows padded onto the end of any factor change nothing.
    avoids_spare: Callable[..., Sequence[Any]] | None = None
    # (op, dim, row numbers, *operands): those rows of a result that depends on where they are.
    at_rows: Callable[..., Any] | None = None
    evaluate: Callable[..., Any] | None = None  # (*arrays, **attributes) in NumPy, or None
    routing: Callable[[Op], Part | None] | None = None  # its part in a mixture of experts
    ports: Callable[[Op], list[Port]] | None = None  # instead of a signature
    iterations: Callable[[Op], int | None] | None = None  # of each region; None if unknown
    # The operands of which each iteration gets one slice. Its `local` must honour `Site.ahead`.
    sliced: Callable[[Op], Sequence[int]] | None = None
    call: Callable[..., Any] | None = None  # the function that makes the op, for `infer`
    alternatives: bool = False  # just one of the regions runs
    cheap: bool = False  # made again for each consumer, in the layout that it wants
    stateful: bool = False  # two calls differ, though JAX lists no effect for it
    aliases: bool = False  # each result is its operand's own memory
    reads_row: bool = False  # of a stack, as a scan reads one of each operand in an iteration
    writes_row: bool = False  # its second operand, into the memory of its first, which it returns
    overwrites: bool = False  # a part of its first operand, in place if XLA is free to
    is_residual: bool = False  # it keeps its operand for the backward pass, in a layout of its own
    changes_memory: bool = False  # it may copy its operand to or from the host
    moves_data: bool = False  # it copies or widens elements, so zeros stay without a bit set
    pointwise: bool = False  # in a large graph, it may share one decision with its like
    fuses: bool = False  # XLA computes it inside its consumers, so it seldom reaches memory


class _Notation:
    """A Rule's field, which for a built-in rule is derived only when it is read."""

    def __get__(self, rule: Rule | None, owner: type | None = None) -> str:
        if rule is None:
            raise AttributeError("notation")  # which tells dataclass that there is no default
        written: str = vars(rule)["notation"]
        return printing.form_of(_typical_signature(rule)) if rule.traits.example else written

    def __set__(self, rule: Rule, text: str) -> None:
        vars(rule)["notation"] = text


@dataclass(frozen=True)
class Rule:
    """How an op may be split, in einsum-like factors.

    >>> Rule("m k, k n -> m n", linear=[(0,), (1,)])
    m k, k n -> m n  [linear in 0; in 1]

    A factor that a result lacks leaves it a partial sum, or the "max" or "min" that `reduce` names.
    Factors in `whole`, and dimensions written `_`, are never split. `(a b)` is a dimension made of
    two factors and `...` any batch dimensions. `linear` lists groups of operands in which the op
    is jointly linear, so that their partial sums pass through it unreduced.
    """

    notation: _Notation = _Notation()
    _: KW_ONLY
    whole: Sequence[str] = ()
    reduce: Mapping[str, Reduction] = field(default_factory=dict, hash=False)
    linear: Sequence[Sequence[int]] = ()
    # Internal: set by the built-in rules, and by the table.
    traits: OpTraits = field(default=OpTraits())
    name: str = field(default="", compare=False)
    first_name: str = field(default="", compare=False)  # which a rule keeps if it is lent

    def __post_init__(self) -> None:
        whole = self.whole.split() if isinstance(self.whole, str) else self.whole
        groups = ((group,) if isinstance(group, int) else tuple(group) for group in self.linear)
        object.__setattr__(self, "whole", tuple(whole))
        object.__setattr__(self, "linear", tuple(groups))
        object.__setattr__(self, "reduce", MappingProxyType(dict(self.reduce)))
        if self.is_builtin:
            return
        parsed = notation.parse(self.notation)
        names = parsed.names(parsed.operands + parsed.results)
        if unknown := [name for name in (*self.whole, *self.reduce) if name not in names]:
            raise AutoparError(f"The rule {self.notation!r} has no factor {unknown[0]!r}.")
        if not set(self.reduce.values()) <= {"sum", "max", "min"}:
            raise AutoparError(f"reduce takes 'sum', 'max' or 'min', not {dict(self.reduce)}.")
        if any(not 0 <= i < len(parsed.operands) for group in self.linear for i in group):
            raise AutoparError(f"linear={self.linear} names an operand that {self} does not have.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reduce": dict(self.reduce)}  # a mapping proxy cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, reduce=MappingProxyType(state["reduce"]))

    @property
    def is_builtin(self) -> bool:
        """Whether code derives its factors, and its notation shows them for a typical op."""
        return bool(self.traits.derive or self.traits.ports)

    def infer(
        self, mesh: AnyMesh, shapes: Sequence[Any], in_specs: Sequence[Any], **attributes: Any
    ) -> tuple[tuple[PartitionSpec, ...], tuple[Layout, ...]]:
        """The specs that the op needs of operands that arrive so, and its results' Layouts.

        `shapes` are tuples or ShapeDtypeStructs. `attributes` are the op's keyword arguments.
        """
        return inference.forwards(self._question(MeshShape.of(mesh), shapes, attributes), in_specs)

    def infer_reverse(
        self, mesh: AnyMesh, shapes: Sequence[Any], out_specs: Sequence[Any], **attributes: Any
    ) -> tuple[tuple[PartitionSpec, ...], tuple[Layout, ...]]:
        """As `infer`, but from the specs that are wanted of the results."""
        question = self._question(MeshShape.of(mesh), shapes, attributes)
        return inference.backwards(question, out_specs)

    def _question(
        self, mesh: MeshShape, shapes: Sequence[Any], attributes: Mapping[str, Any]
    ) -> inference.Question:
        traits = self.traits
        if traits.ports:
            raise AutoparError(f"{self.name} takes its layouts from its body. Plan a function.")
        if traits.derive:
            op = examples.traced_op(self.name, traits.call, mesh, shapes, attributes)
        else:
            op = examples.described_op(self.name, notation.parse(self.notation), shapes)
        return inference.ask(op, signature_of(self, op), traits, mesh, shapes)

    def __repr__(self) -> str:
        if self.traits.example:
            return printing.described(_typical_signature(self))
        notes = [f"{name}: whole" for name in self.whole]
        notes += [f"{name}: {how}" for name, how in self.reduce.items()]
        return printing.with_notes(self.notation, notes, self.linear)


def builtin(
    example: Callable[[str], Op], derive: Callable[[Op], Signature] | None, **traits: Any
) -> Rule:
    """A rule whose Signature depends on the op's attributes, and is shown for `example`."""
    return Rule("", traits=OpTraits(derive, example, **traits))


def _typical_signature(rule: Rule) -> Signature:
    assert rule.traits.example is not None
    return signature_of(rule, rule.traits.example(rule.first_name))


def signature_of(rule: Rule, op: Op) -> Signature:
    if rule.traits.derive:
        return rule.traits.derive(op)
    if rule.traits.ports:
        return _through_ports(op, rule.traits.ports(op))
    return notation.apply(notation.parse(rule.notation), op, rule.whole, rule.reduce, rule.linear)


def _through_ports(op: Op, ports: Sequence[Port]) -> Signature:
    """Arrays share factors if they share a port. An extra dimension is a scan's stack."""
    labels: dict[Slot | Value, list[Label]] = {}
    for number, port in enumerate(ports):
        arrays: dict[Slot | Value, Value] = {slot: value_at(slot) for slot in port.sources}
        arrays.update(zip(port.targets, port.targets, strict=True))
        rank = min(value.ndim for value in arrays.values())
        for end, value in arrays.items():
            labels[end] = [None] * (value.ndim - rank) + [(number, dim) for dim in range(rank)]
    operands = [labels[op, position] for position in range(len(op.operands))]
    return signature(op, operands, [labels[result] for result in op.results])


def value_at(slot: Slot) -> Value:
    owner, position = slot
    return (owner.operands if isinstance(owner, Op) else owner.outputs)[position]


def _named(rule: Rule, name: str) -> Rule:
    if rule.name != name:
        rule = copy.copy(rule)  # `replace` would read, and so derive, the notation
        vars(rule).update(name=name, first_name=rule.first_name or name)
    return rule


_NO_TRAITS = OpTraits()
FALLBACK = builtin(examples.example("8 -> 8"), whole_signature)


class RuleTable(Mapping[str, Rule]):
    """An immutable mapping from op name to Rule."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        if not isinstance(rules, Mapping):
            raise AutoparError(f"rules must map op names to Rules, as ap.RULES does: {rules!r}")
        for name, rule in rules.items():
            if not isinstance(rule, Rule):
                raise AutoparError(f"The rule for {name!r} is {rule!r}. Wrap it in ap.Rule(...).")
        self._items = {name: _named(rule, name) for name, rule in rules.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, name: str) -> Rule:
        if name not in self._items:
            close = difflib.get_close_matches(str(name), self._items)
            hint = f"Did you mean {' or '.join(close)}?" if close else "`autopar rules` lists them."
            raise UnknownOp(f"There is no rule for an op named {name!r}. {hint}")
        return self._items[name]

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def rule_for(self, op: Op) -> Rule:
        """FALLBACK if there is none. A custom op carries its own, which the table may override."""
        if "definition" in op.params and isinstance(
            definition := op.params["definition"], CarriesRule
        ):
            return definition.rule_in(self, op)
        if isinstance(op.name, ForeignName):
            return self.users_rule(str(op.name)) or FALLBACK
        rule = self._items.get(op.name, FALLBACK)
        if (op.regions or op.primitive is None) and (rule is FALLBACK or not rule.is_builtin):
            raise AutoparError(
                f"{op} cannot run without its built-in rule. Start from the built-in table, as in "
                "rules=ap.RULES | {'my_op': rule}, and leave that rule in it."
            )
        return rule

    def meaning_of(self, op: Op) -> OpTraits:
        """The traits of the op's own built-in rule, or none. A rule that was lent to another op
        says how that op splits, but not what it computes."""
        rule = self.rule_for(op)
        return rule.traits if op.name == rule.first_name else _NO_TRAITS

    def has_rule(self, op: Op) -> bool:
        return self.rule_for(op) is not FALLBACK

    def users_rule(self, name: str) -> Rule | None:
        """The rule for a user's op of this name, which is never that of a built-in namesake."""
        rule = self._items.get(name)
        return None if rule and rule.is_builtin and rule.first_name == name else rule

    def signature_for(self, op: Op) -> Signature:
        return signature_of(self.rule_for(op), op)

    def without(self, *names: str) -> RuleTable:
        """The table less these rules. Their ops then run whole, as fallbacks."""
        for name in names:
            self[name]
        return RuleTable({name: rule for name, rule in self.items() if name not in names})

    def __or__(self, more: Mapping[str, Rule]) -> RuleTable:
        return RuleTable({**self, **more})

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {self[name]}" for name in sorted(self))


class CarriesRule(abc.ABC):
    @abc.abstractmethod
    def rule_in(self, table: RuleTable, op: Op) -> Rule: ...


class UnknownOp(AutoparError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])
