"""Arguments that a mesh axis cannot split, since JAX stores an array only in equal blocks."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from autopar.ir.program import Value
from autopar.layouts.mesh import MeshShape
from autopar.schedule.ir import Schedule
from autopar.spmd.graph import local_bytes, pin_of


class Undivided(NamedTuple):
    largest: Value
    axis: str
    ways: int
    mesh: MeshShape  # one whose axes do divide it
    spare_bytes: int  # that each device would not hold on that mesh

    def __str__(self) -> str:
        name = self.largest.name
        return f"{self.axis}={self.ways} does not divide any size of {name}, {self.largest}"


def undivided(schedule: Schedule) -> Undivided | None:
    """For the axis of which a part would save the most."""
    mesh, inputs = schedule.mesh.whole, schedule.root.inputs
    saved: Counter[tuple[str, int]] = Counter()
    largest: dict[tuple[str, int], Value] = {}
    pairs = zip((buffer.value for buffer in inputs), schedule.seen(inputs), strict=True)
    for value, layout in sorted(pairs, key=lambda pair: -pair[0].nbytes):
        if not value.nbytes or pin_of(schedule.graph.made_by[value].node):
            continue
        sizes, held = layout.local_shape(value.shape, mesh), local_bytes(value, layout, mesh)
        for axis in (axis for axis in mesh.axes if axis not in layout.split_axes):
            parts = {math.gcd(size, mesh[axis]) for size in sizes}
            for part in parts - {1} if mesh[axis] not in parts else ():
                saved[axis, part] += held - held // part
                largest.setdefault((axis, part), value)
    if not saved:
        return None
    ((axis, part), spare), sizes_of = saved.most_common(1)[0], dict[str, int]()
    for name, size in mesh.items():
        sizes_of |= {f"{name}_outer": size // part, name: part} if name == axis else {name: size}
    return Undivided(largest[axis, part], axis, mesh[axis], MeshShape(sizes_of), spare)
