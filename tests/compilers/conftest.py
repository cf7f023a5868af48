import importlib.util

import pytest

from autopar.api import offline


@pytest.fixture(autouse=True)
def _tpus_need_their_compiler(monkeypatch):
    if not importlib.util.find_spec("libtpu"):
        monkeypatch.setattr(offline, "_tpus", lambda *_: pytest.skip("libtpu is not installed"))
