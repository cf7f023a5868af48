"""Brings stacks of layers to the stages that run them, and the stages' results back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from autopar.ir.program import Origin, Value
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.pipeline.schedule import PipelineSchedule
from autopar.transforms.pipeline.stacks import deal
from autopar.transforms.shard_scan import enter, leave
from autopar.transforms.tiling import rows
from autopar.transforms.tiling.cuts import Cut, Share


class Edges:
    """A stage keeps a row for each of its layers, or if the rows are cut, for each layer of each
    micro-batch in turn. Rows after those are spare."""

    def __init__(self, out: Rewriter, table: PipelineSchedule) -> None:
        self.out, self.table = out, table
        # So the backward pass finds weights and residuals where the forward pass left them.
        self._own: dict[tuple[Value, Share], Value] = {}

    def inside(self, origin: Origin) -> Origin:
        return dataclasses.replace(origin, manual=frozenset([self.table.axis]))

    def own_layers(self, stack: Value, share: Share, origin: Origin) -> Value:
        """`share` is what a micro-batch has of one row."""
        if (stack, share) not in self._own:
            table, inside = self.table, self.inside(origin)
            spare = table.rows * table.stages - table.layers
            x = self._call(lambda x: jnp.concatenate([x, x[:spare]]) if spare else x, stack, origin)
            x = deal(self.out, enter(self.out, x, (table.axis,), origin), table, inside, False)
            if isinstance(share, Cut):
                x = self._call(functools.partial(self._apart, cut=share), x, inside)
            self._own[stack, share] = x
        return self._own[stack, share]

    def all_layers(self, own: Value, share: Share, like: Value, origin: Origin) -> Value:
        table, inside = self.table, self.inside(origin)
        x = self._call(functools.partial(self._together, share=share), own, inside)
        x = leave(self.out, deal(self.out, x, table, inside, True), (table.axis,), origin)
        stack = self._call(lambda x: x[: table.layers].astype(like.dtype), x, origin)
        if share != "sum":
            self._own[stack, share] = own
        return stack

    def of_stage(self, own: Value, stage: int, origin: Origin) -> Value:
        return self.pick(self.of_all_stages(own, origin), stage, origin)

    def pick(self, of_all: Value, stage: int, origin: Origin) -> Value:
        row = functools.partial(lax.dynamic_index_in_dim, index=stage, keepdims=False)
        return self._call(row, of_all, origin)

    def of_all_stages(self, own: Value, origin: Origin) -> Value:
        row = self._call(lambda x: x[None], own, self.inside(origin))
        return leave(self.out, row, (self.table.axis,), origin)

    def _apart(self, x: Array, cut: Cut) -> Array:
        pieces = rows.stacked(x, cut._replace(dim=cut.dim + 1), self.table.microbatches)
        return pieces.reshape(-1, *pieces.shape[2:])

    def _together(self, x: Array, share: Share) -> Array:
        count, own = self.table.microbatches, self.table.rows
        if not isinstance(share, Cut):
            return x[:own]
        pieces = x[: count * own].reshape(count, own, *x.shape[1:])
        return rows.joined(pieces, share._replace(dim=share.dim + 1))

    def _call(self, fn: Callable[[Array], Any], x: Value, origin: Origin) -> Value:
        return self.out.call(fn, [x], origin)[0]
