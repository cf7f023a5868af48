"""Keeps a loop that sends from running beside any other collective, on CPUs.

XLA for CPU starts collectives in order, but does not wait for a loop or a branch that holds some to
end. Two different collectives can then meet, and the devices hang, crash or mix up their data. Only
a data dependence orders them, as barriers do not. So each such loop carries a token, an odd number
that XLA cannot foresee, and every collective within or after it selects its operands by that:

    a = psum(x)                 a = psum(x)
    y = scan(body, y)     ->    y, token = scan(body, (y, 1 | bool(a[0])))
    b = psum(z)                 b = psum(where(token != 0, z, 0))
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.sharding import Mesh

from autopar import compat
from autopar.exchange import device
from autopar.ir import memory
from autopar.ir.promotion import standard_promotion
from autopar.layouts.mesh import AnyMesh


def needs_order(mesh: AnyMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"


def in_order(fn: Callable[..., list[Array]], awaits_inputs: bool) -> Callable[..., list[Array]]:
    """The same per-device code. It is traced first, which finds the loops within rules too.

    With `awaits_inputs` it sends nothing until every input is ready, and so follows their makers.
    """

    @standard_promotion()
    def run(*inputs: Array) -> list[Array]:
        awaited = (x for x in inputs if not memory.is_on_host(x))
        token = functools.reduce(_after, awaited, jnp.uint32(1)) if awaits_inputs else None
        return _Order(token).run(jax.make_jaxpr(fn)(*inputs), inputs)

    return run


class _Order:
    """Runs the equations of one block."""

    def __init__(self, token: Array | None = None) -> None:
        self._token = token  # of the latest loop, which every collective waits for
        self._received: list[Array] = []  # since that loop, which the next one waits for

    def run(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            at_line = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with at_line, eqn.ctx.manager:
                results = (self._send if _sends(eqn) else _bind)(eqn, read(eqn.invars))
            env.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def token(self) -> Array:
        """It is ready only when all that was sent so far has arrived."""
        first = jnp.uint32(1) if self._token is None else self._token
        return functools.reduce(_after, self._received, first)

    def _send(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if control := _CONTROL.get(eqn.primitive.name):
            *results, self._token = control(eqn, operands, self.token())
            self._received = []
            return results
        if bodies := [x for x in eqn.params.values() if hasattr(x, "eqns")]:  # a call is inlined
            return self.run(bodies[0], operands)
        if self._token is not None:
            operands = [device.keep_where(self._token != 0, jnp.asarray(x)) for x in operands]
        results = _bind(eqn, operands)
        self._received += results
        return results


def _sends(eqn: JaxprEqn) -> bool:
    """Whether it is, or holds, a collective. Effects do not tell, as a permute has none."""
    if eqn.params.keys() & {"axis_name", "axis_index_groups"}:
        return eqn.primitive.name != "axis_index"
    return any(_sends(each) for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)


def _bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    made = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(made) if eqn.primitive.multiple_results else [made]


def _with_token(closed: Any, *inputs: Any) -> list[Any]:
    """A block with a token as its last input and result. It stays in order if XLA inlines it."""
    order = _Order(inputs[-1])
    return [*order.run(closed, inputs[:-1]), order.token()]


def _scan(eqn: JaxprEqn, operands: list[Any], token: Array) -> list[Any]:
    consts, carry = compat.scan_operand_counts(eqn.params)
    body, options = eqn.params["jaxpr"], {k: eqn.params[k] for k in ("length", "reverse", "unroll")}

    def step(state: tuple[list[Any], Array], xs: list[Any]) -> Any:
        *results, token = _with_token(body, *operands[:consts], *state[0], *xs, state[1])
        return (results[:carry], token), results[carry:]

    start, stacks = operands[consts : consts + carry], operands[consts + carry :]
    (ends, token), ys = lax.scan(step, (start, token), stacks, **options)
    return [*ends, *ys, token]


def _while(eqn: JaxprEqn, operands: list[Any], token: Array) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    last = first + eqn.params["body_nconsts"]

    def test(state: list[Any]) -> Any:
        return _with_token(eqn.params["cond_jaxpr"], *operands[:first], *state)[0]

    def step(state: list[Any]) -> list[Any]:
        *carry, token = _with_token(eqn.params["body_jaxpr"], *operands[first:last], *state)
        return [*carry, token * token]  # if only the test sends, XLA would see it never change

    return lax.while_loop(test, step, [*operands[last:], token])


def _cond(eqn: JaxprEqn, operands: list[Any], token: Array) -> list[Any]:
    traced = (jax.make_jaxpr(functools.partial(_with_token, b)) for b in eqn.params["branches"])
    branches = tuple(branch(*operands[1:], token) for branch in traced)
    return _bind(eqn, [*operands, token], branches=branches)


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond}


@jax.custom_batching.custom_vmap
def _after(token: Array, x: Array) -> Array:
    """A token that needs `x` too. The barrier lets XLA make it at once, and then free `x`."""
    data = jax.random.key_data(x) if device.is_key(x.dtype) else x
    if not data.size:
        return token
    later: Array = lax.optimization_barrier(token | data[(0,) * data.ndim].astype(bool))
    return later


@_after.def_vmap
def _after_all(size: int, batched: Sequence[bool], token: Array, x: Array) -> tuple[Array, bool]:
    """One token serves all examples, or every weight that it selects would be batched too."""
    return _after(_after(jnp.uint32(1), token), x), False
