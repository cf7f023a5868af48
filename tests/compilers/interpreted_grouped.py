"""Checks tokamax's Triton grouped matmuls, behind our adapter, against XLA's dense product.

It is a script, since TRITON_INTERPRET=1 must be set before Triton is imported.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from autopar.ops.grouped import choice
from autopar.ops.grouped.call import Call
from autopar.ops.target import Target
from tests.compilers.interpreted_tokamax import interpret
from tests.support import floats

if __name__ == "__main__":
    interpret()
    sizes, types = np.array([130, 0, 7, 40], np.int32), (np.dtype("float32"),) * 3
    x, dy, w = floats(200, 40), floats(200, 24), floats(4, 40, 24)
    x[sizes.sum() :] = np.nan  # rows in no group
    clean = np.nan_to_num(x)

    def run(y, contracts=False, transposed=False):
        call = Call(200, 40, 24, 4, contracts, types, transposed=transposed)
        return choice.implementation("triton", call, Target("cuda"))(x, y, sizes)

    want = lax.ragged_dot(clean, w, sizes)
    for got in (run(w), run(jnp.asarray(w).mT, transposed=True)):
        np.testing.assert_allclose(got, want, atol=1e-4)
    groups = np.split(np.arange(200), sizes.cumsum())[:-1]
    np.testing.assert_allclose(run(dy, True), [x[at].T @ dy[at] for at in groups], atol=1e-4)
