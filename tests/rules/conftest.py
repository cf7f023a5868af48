import pytest


@pytest.fixture(autouse=True)
def _every_test_compiles_quickly(quick_compilation):
    pass
