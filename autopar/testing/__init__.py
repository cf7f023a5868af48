"""Checks for users' own test suites."""

from autopar.testing.budgets import assert_budget, assert_no_fallbacks
from autopar.testing.reaches import assert_reaches
from autopar.testing.reference import assert_same_result
from autopar.testing.rule_check import check_rule
from autopar.testing.snapshots import assert_snapshot

__all__ = [
    "assert_budget",
    "assert_no_fallbacks",
    "assert_reaches",
    "assert_same_result",
    "assert_snapshot",
    "check_rule",
]
