"""Automatic parallelism for JAX: write for one device, see the plan, run it on a mesh."""

from autopar import collectives, ops, testing
from autopar.calling.pins import by_path
from autopar.custom import custom_op
from autopar.errors import AutoparError, AutoparWarning
from autopar.layouts.layout import Layout
from autopar.parallel import parallelize
from autopar.plan import Plan
from autopar.planning.hardware import Hardware
from autopar.planning.saving import load_plan
from autopar.rules import RULES
from autopar.spmd.rule import Rule

__all__ = [
    "RULES",
    "AutoparError",
    "AutoparWarning",
    "Hardware",
    "Layout",
    "Plan",
    "Rule",
    "by_path",
    "collectives",
    "custom_op",
    "load_plan",
    "ops",
    "parallelize",
    "testing",
]
