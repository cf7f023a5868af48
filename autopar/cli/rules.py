"""List the ops that have a rule, or show one op's rule.

examples:
  autopar rules
  autopar rules topk
  autopar rules --markdown > docs/ops_table.md
"""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterable

from autopar.cli.common import print_json
from autopar.rules import FAMILIES, RULES

_LEGEND = {
    "a b": "Factors. A factor may be split over any mesh axes that divide it.",
    "(a b)": "One dimension made of two factors.",
    "...": "Any number of dimensions, which may all be split.",
    "_": "A dimension that stays whole.",
    "()": "A scalar.",
    "k: sum": "Splitting k leaves a partial sum; likewise max and min.",
    "n: exchange": "n can be split through the op's own collectives, which the plan counts.",
    "linear": "Partial sums pass through: operands 0 + 1 together, or 0; 1 one at a time.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="a JAX primitive, or a name in ap.ops")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--markdown", action="store_true", help="print the table as a page of the manual")
    add("--json", action="store_true", help="print the rules as JSON")


def run(args: argparse.Namespace) -> int:
    chosen = [RULES[args.op].name] if args.op else list(RULES)
    families = {
        family: names
        for family, rules in FAMILIES.items()
        if (names := [name for name in chosen if name in rules])
    }
    if args.json:
        rules = {n: {"family": f, "rule": repr(RULES[n])} for f in families for n in families[f]}
        print_json({"version": 1, "rules": rules})
    else:
        print(_markdown(families) if args.markdown else _text(families))
    return 0


def _by_rule(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(repr(RULES[name]).strip(), []).append(name)
    return {rule: sorted(group) for rule, group in groups.items()}


def _text(families: dict[str, list[str]]) -> str:
    lines = []
    for family, names in families.items():
        lines.append(family)
        for rule, group in _by_rule(names).items():
            lines += textwrap.wrap(
                ", ".join(group), 98, initial_indent="  ", subsequent_indent="  "
            )
            lines.append(f"      {rule}")
        lines.append("")
    lines += ["Notation", *(f"  {sign:<12} {meaning}" for sign, meaning in _LEGEND.items())]
    return "\n".join(lines)


def _markdown(families: dict[str, list[str]]) -> str:
    count = sum(map(len, families.values()))
    lines = [
        "# Ops and their rules",
        "",
        "<!-- Written by `make docs`, from `autopar rules --markdown`. -->",
        "",
        f"These {count} ops have a rule. Any other runs whole on every device, with a warning, and",
        "is listed in `plan.fallbacks`. A rule names the dimensions of the operands, then of the",
        "results, as derived for a typical op. Other attributes and dtypes give other forms.",
        "",
        "| Notation | Meaning |",
        "| --- | --- |",
        *(f"| `{sign}` | {meaning} |" for sign, meaning in _LEGEND.items()),
    ]
    for family, names in families.items():
        lines += ["", f"## {family}", "", "| Ops | Rule |", "| --- | --- |"]
        for rule, group in _by_rule(names).items():
            lines.append(f"| {', '.join(f'`{name}`' for name in group)} | `{rule}` |")
    return "\n".join(lines)
