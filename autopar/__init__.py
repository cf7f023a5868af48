"""Automatic parallelism for JAX: write for one device, see the plan, run it on a mesh."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autopar import collectives, ops, testing
    from autopar.api.custom import custom_op
    from autopar.api.meshes import suggest_mesh
    from autopar.api.offline import offline_mesh
    from autopar.api.parallel import parallelize
    from autopar.api.pins import by_path
    from autopar.compiled.audit import audit
    from autopar.cost.hardware import Hardware
    from autopar.errors import AutoparError, AutoparWarning
    from autopar.layouts.layout import Layout
    from autopar.plan.plan import Plan
    from autopar.plan.saving import load_plan
    from autopar.rules import RULES
    from autopar.spmd.rule import Rule
    from autopar.transforms.pipeline import Pipeline

__all__ = [
    "RULES",
    "AutoparError",
    "AutoparWarning",
    "Hardware",
    "Layout",
    "Pipeline",
    "Plan",
    "Rule",
    "audit",
    "by_path",
    "collectives",
    "custom_op",
    "load_plan",
    "offline_mesh",
    "ops",
    "parallelize",
    "suggest_mesh",
    "testing",
]

# Each name loads on first use, so that `autopar --help` and the pytest plugin do not import JAX.
_HOMES = {
    "RULES": "rules",
    "AutoparError": "errors",
    "AutoparWarning": "errors",
    "Hardware": "cost.hardware",
    "Layout": "layouts.layout",
    "Pipeline": "transforms.pipeline",
    "Plan": "plan.plan",
    "Rule": "spmd.rule",
    "audit": "compiled.audit",
    "by_path": "api.pins",
    "custom_op": "api.custom",
    "load_plan": "plan.saving",
    "offline_mesh": "api.offline",
    "parallelize": "api.parallel",
    "suggest_mesh": "api.meshes",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"autopar.{_HOMES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and importlib.util.find_spec(f"autopar.{name}"):
            return importlib.import_module(f"autopar.{name}")
        raise AttributeError(f"module 'autopar' has no attribute {name!r}")

    def __dir__():
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
