"""What a rule is given to replace its op with an equal form that splits better."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autopar.layouts.mesh import MeshShape
from autopar.program.builder import Builder
from autopar.program.ir import Op, Value

_LARGEST_CONSTANT = 2**22  # elements


class Rewriter(Builder):
    def __init__(
        self,
        mesh: MeshShape,
        evaluator: Callable[[Op], Callable[..., Any] | None],
        constants: dict[Value, np.ndarray | None],
        has_rule: Callable[[str], bool],
    ) -> None:
        super().__init__(mesh)
        self._evaluator = evaluator
        self._constants = constants
        self.has_rule = has_rule

    def constant(self, value: Value) -> np.ndarray | None:
        """The contents of an index array, if the program alone determines them."""
        pending = [value]
        while pending:  # not recursive: a chain of index arithmetic can be long
            top = pending[-1]
            op = top.producer
            small = top.size <= _LARGEST_CONSTANT and getattr(top.dtype, "kind", "") in (
                "b",
                "i",
                "u",
            )
            evaluate = self._evaluator(op) if op and small else None
            if top in self._constants:
                pending.pop()
            elif op is None or evaluate is None:
                self._constants[top] = None
            elif unread := [v for v in op.operands if v not in self._constants]:
                pending += unread
            else:
                operands = [self._constants[v] for v in op.operands]
                known = all(operand is not None for operand in operands)
                self._constants[top] = (
                    np.broadcast_to(
                        np.asarray(evaluate(op, *operands)).astype(top.dtype), top.shape
                    )
                    if known
                    else None
                )
        return self._constants[value]
