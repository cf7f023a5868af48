"""Checks for users' own test suites."""

from autopar.testing.reaches import assert_reaches
from autopar.testing.rule_check import check_rule

__all__ = ["assert_reaches", "check_rule"]
