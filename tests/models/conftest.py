import pytest

from autopar.models import qwen2_vl as qwen
from tests.models import fixtures


@pytest.fixture(scope="session")
def tiny():
    """The reference checkpoint's config and params."""
    return qwen.load(fixtures.TINY)


@pytest.fixture
def model_folder(tmp_path):
    return fixtures.make_model_folder(tmp_path / "model")
