import pytest

from tests.rules.field import CASES
from tests.rules.running import EAGER_TO_SPLIT, sent


@pytest.mark.parametrize("name", CASES)
def test_sends_no_more_than_an_expert(name):
    fn, args, in_specs, out_specs, sizes, best = CASES[name]
    assert sent(fn, args, in_specs, out_specs, sizes) <= round(best)


@pytest.mark.parametrize("name", CASES)
def test_the_quickest_plan_agrees_with_one_device_and_with_its_forecast(name):
    sent(*CASES[name][:5], strategy="auto", hardware=EAGER_TO_SPLIT)
