"""In an installed library's model, reports name a line that the user can find."""

import pytest
from jax.sharding import PartitionSpec as P

from tests.report.programs import plan_of

FILES = {
    "keras/src/backend/jax/numpy.py": "def matmul(x, w):\n    return x @ w",
    "keras/src/layers/core/dense.py": "def dense(x, w):\n    return matmul(x, w)",
    "zoo/models/llama/decoder.py": "def model(x, w):\n    x = -x\n    return dense(x, w)",
}


@pytest.mark.parametrize("folder", ["/env/site-packages", "/site-packages/env/dist-packages"])
def test_a_line_is_the_models_and_starts_with_its_package(folder):
    names = {}
    for file, text in FILES.items():
        exec(compile(text, f"{folder}/{file}", "exec"), names)
    specs = {"in_specs": (P(None, "model"), P("model")), "out_specs": P()}
    plan = plan_of(names["model"], (4, 8), (8, 16), **specs)
    assert "dot_general at zoo/models/llama/decoder.py:3" in plan.collectives[0].reason
