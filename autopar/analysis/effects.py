"""Which ops may be moved, repeated or run on only some devices."""

from __future__ import annotations

from autopar.ir.program import Op
from autopar.spmd.rule import RuleTable


def is_pure(op: Op, rules: RuleTable) -> bool:
    """Whether it only computes on the device, outside any shard_map. Random bits follow from their
    key, so they are pure. A callback is not."""
    return not any(
        x.has_effects
        or x.origin.manual
        or rules.rule_for(x).traits.stateful
        or any(value.on_host for value in (*x.operands, *x.results))
        for x in op.walk()
    )


def may_repeat(op: Op, rules: RuleTable) -> bool:
    """Whether it may run twice, or in a loop. Nothing is known of an op that has no rule."""
    return is_pure(op, rules) and all(map(rules.has_rule, op.walk()))


def may_run_apart(op: Op, rules: RuleTable) -> bool:
    """Whether some devices may run it while others do not. A pin is about all of them."""
    edges = (rules.get(name) for name in ("shard_map_enter", "shard_map_exit"))
    is_pinned = any(x.result_pin or x.operand_pin for x in op.walk())
    return all(rule and rule.is_builtin for rule in edges) and is_pure(op, rules) and not is_pinned
