"""Every built-in rule against one device. AUTOPAR_THOROUGH=1 runs every layout on three meshes."""

import os

import pytest

import autopar as ap
from autopar.rules import FAMILIES
from tests.rules.running import EAGER_TO_SPLIT
from tests.rules.table import TABLE
from tests.support import make_mesh

THOROUGH = bool(os.environ.get("AUTOPAR_THOROUGH"))
PLAIN = ("Elementwise", "Linear algebra and FFT")  # many ops, none with per-device code of its own
MESHES = [{"x": 2, "y": 2}, {"x": 3, "y": 2}, {"x": 2, "y": 4}] if THOROUGH else [{"x": 3, "y": 2}]


@pytest.mark.parametrize("sizes", MESHES, ids=lambda sizes: "x".join(map(str, sizes.values())))
@pytest.mark.parametrize("name", TABLE)
def test_rule_agrees_with_one_device(name, sizes):
    fn, args, family = TABLE[name]
    sample = None if THOROUGH else 1 if family in PLAIN else 2
    options = {"op": FAMILIES[family], "sample": sample}
    assert ap.testing.check_rule(fn, *args, mesh=make_mesh(**sizes), **options) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLE)
def test_rule_agrees_with_one_device_under_auto(name):
    fn, args, _ = TABLE[name]
    mesh = make_mesh(**MESHES[0])
    ap.testing.assert_same_result(ap.parallelize(fn, mesh, hardware=EAGER_TO_SPLIT), *args)
