"""What users can rely on, read from whichever autopar is imported.

tests/data/released/README.md says how this wrote the release's list.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cli.main import COMMANDS, main

MODULES = (
    "collectives",
    "ops",
    "ops.attention",
    "solver",
    "testing",
    "training",
    "models.qwen2_vl",
)
SCRIPT = f"{__file__}:build"
JSON_COMMANDS = {
    "plan": ["plan", SCRIPT, "--mesh", "data=2,model=2"],
    "plan --devices": ["plan", SCRIPT, "--devices", "32"],
    "plan, too large": ["plan", SCRIPT, "--mesh", "data=2,model=2", "--memory-limit", "1"],
    "check": ["check", SCRIPT, "--mesh", "data=2,model=1", "--through", "tanh", "--op", "sin"],
    "audit": ["audit", f"{__file__}:build_jitted", "--mesh", "data=2,model=2"],
    "rules": ["rules", "add"],
    "calibrate": ["calibrate", "--devices", "2", "--out", "hardware.json"],
    "demo": ["demo", "--devices", "1", "--steps", "1"],
}
ARGUMENTS = tuple(jax.ShapeDtypeStruct(s, "float32") for s in ((16, 32), (32, 64), (64, 32)))
SPECS = (P("data"), P(None, "model"), P("model"))


def mlp(x, up, down):
    with jax.named_scope("mlp"):
        return jnp.sin(jnp.tanh(x @ up)) @ down


def build(mesh):
    return ap.parallelize(mlp, mesh, SPECS, out_specs=P("data"), strategy="propagate"), ARGUMENTS


def build_jitted(mesh):
    return jax.jit(mlp, in_shardings=[jax.NamedSharding(mesh, s) for s in SPECS]), ARGUMENTS


def mlp_plan():
    return build(AbstractMesh((2, 4), ("data", "model")))[0].plan(*ARGUMENTS)


def public_objects():
    """Each name in an `__all__`, and an instance of each class that is only handed out."""
    modules = [ap, *(importlib.import_module(f"autopar.{name}") for name in MODULES)]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    mesh, rules = AbstractMesh((2, 4), ("data", "model")), ap.RULES.without("sin")
    step = ap.parallelize(mlp, mesh, SPECS, strategy="propagate", rules=rules)
    with warnings.catch_warnings(action="ignore", category=ap.AutoparWarning):
        plan = step.plan(*ARGUMENTS)
    jitted, _ = build_jitted(Mesh(np.array([jax.devices()[:2]]), mesh.axis_names))
    return found | {
        "step": step,
        "collective": plan.collectives[0],
        "loss": plan.losses[0],
        "fallback": plan.fallbacks[0],
        "saved plan": plan._saved,
        "suggestion": ap.suggest_mesh(mlp, ARGUMENTS, 1)[0],
        "audit": ap.audit(jitted, *ARGUMENTS),
    }


def attributes(thing):
    """By name. A dataclass's field that has no default counts too."""
    if inspect.isfunction(thing) or inspect.ismodule(thing):
        return {}
    names = {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}
    return {name: getattr(thing, name, None) for name in sorted(names) if name[0] != "_"}


def parameters(thing):
    """As a signature spells them. Only plain defaults are given, and the others as `...`."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None
    rows = []
    for p in signature.parameters.values():
        plain = isinstance(p.default, str | int | float | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        rows.append(f"{p.kind.name.lower()} {p.name}{default}")
    return rows


def flags():
    """For each command, its flags and positional arguments, with their defaults."""
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"autopar.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = "required" if action.required else repr(action.default)
    return found


def json_keys(words):
    def keys(node, path):
        if isinstance(node, list):
            return {key for item in node for key in keys(item, path)}
        items = node.items() if isinstance(node, dict) else ()
        return {key for k, v in items for key in (f"{path}/{k}", *keys(v, f"{path}/{k}"))}

    with contextlib.redirect_stdout(out := io.StringIO()):
        main([*words, "--json"])
    return sorted(keys(json.loads(out.getvalue()), ""))


def documented_names(docs):
    """Every public name with its parameters, and those of its attributes that the docs mention."""
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in Path(docs).glob("*.md"))))
    found = {}
    for name, thing in public_objects().items():
        given = parameters(thing) if name.startswith("autopar.") else None
        found[name] = None if any(" _" in row for row in given or ()) else given
        for attribute, value in attributes(thing).items():
            if attribute in words and not hasattr((), attribute):
                found[f"{name}:{attribute}"] = (
                    parameters(value) if inspect.isroutine(value) else None
                )
    return found
