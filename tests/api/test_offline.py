"""What `offline_mesh` says without its compilers. tests/compilers has the rest."""

import importlib.metadata
import sys

import pytest

import autopar as ap


@pytest.mark.parametrize(("hardware", "extra"), [("v5e", "tpu"), ("h100", "cuda")])
def test_a_missing_compiler_names_its_extra(hardware, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    with pytest.raises(ap.AutoparError, match=rf"pip install 'autopar\[{extra}\]'"):
        ap.offline_mesh({"data": 4}, hardware)


@pytest.mark.parametrize(
    ("shape", "hardware", "message"),
    [
        ((4, 4), "v5e", "shape must map axis names to sizes"),
        ({"data": 0}, "v5e", "shape must map axis names to sizes"),
        ({"data": 2**20}, "h100", "too many"),
        ({"data": 12}, "v5e", "No v5e pod has 12 devices"),
        ({"data": 4}, "mi300x", "no offline compiler for mi300x"),
        ({"data": 4}, "cpu", "no offline compiler for cpu"),
        ({"data": 4}, "v9", "Unknown hardware"),
    ],
)
def test_bad_requests(shape, hardware, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", sys)  # so that it is not what is missing
    with pytest.raises(ap.AutoparError, match=message):
        ap.offline_mesh(shape, hardware)
