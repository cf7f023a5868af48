"""A random dropless mixture of experts, in random groups and shares, against one device."""

import jax
import numpy as np

import autopar as ap
from autopar.transforms.experts import ExpertExchange, ExpertGroups
from tests.fuzz.random_programs import MESHES, random_spec
from tests.fuzz.random_variants import divisor, forced
from tests.rules.running import assert_same
from tests.support import floats, make_mesh, sent_bytes
from tests.transforms import mixtures


def always_in(groups, shares, pieces=None):
    """Small programs seldom gain by it, so the search is left no choice."""
    if pieces:
        return forced(lambda graph: ExpertExchange(groups, shares, pieces))
    return forced(lambda graph: ExpertGroups(groups, shares))


def experts(rng):
    mixture = mixtures.Mixture(
        *(rng.choice(list(way)) for way in mixtures.WAYS), rng.randint(1, 3), rng.random() < 0.7
    )
    layers, is_checkpointed = rng.choice([(), (), (2,)]), rng.random() < 0.3
    layer = jax.checkpoint(mixture) if is_checkpointed else mixture
    fn = mixtures.with_gradients(mixtures.scanned(layer) if layers else layer)
    count, skew = rng.choice([4, 6, 12]), rng.choice([0, 3, 60])
    args = mixtures.weights(count, 6, 4, layers=layers, skew=skew), floats(24, 6)
    shares = rng.choice([n for n in (1, 1, 2, 3, 4, 6) if count % n == 0])
    groups = rng.choice([1, 2, 3, 4, 8, 12][shares == 1 :])
    pieces = None
    if shares > 1 and rng.random() < 0.6:
        groups = divisor(rng, 24 // shares)
        pieces = divisor(rng, 24 // shares // groups)
    sizes = dict(zip("xyz", rng.choice(MESHES), strict=False))
    specs = jax.tree.map(lambda x: random_spec(rng, x.shape, sizes), args)
    print(f"{mixture}, {layers=}, {is_checkpointed=}, {skew=}, {groups=}, {shares=}, {pieces=}")
    print(f"{specs} on {sizes}")
    step = ap.parallelize(fn, make_mesh(**sizes), specs, strategy="propagate")
    with always_in(groups, shares, pieces):
        compiled, plan = step.lower(*args).compile(), step.plan(*args)
    want = jax.jit(fn)(*args)
    largest = max(1, *(np.abs(y).max() for y in jax.tree.leaves(want)))
    assert_same(compiled(*jax.device_put(args, plan.in_shardings)), want, atol=2e-5 * largest)
    assert sent_bytes(compiled) <= plan.wire_bytes + 1
