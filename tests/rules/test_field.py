import pytest

from tests.rules.field import CASES
from tests.rules.running import sent


@pytest.mark.parametrize("name", CASES)
def test_sends_no_more_than_an_expert(name):
    fn, args, in_specs, out_specs, sizes, best = CASES[name]
    assert sent(fn, args, in_specs, out_specs, sizes) <= round(best)
