"""Keeps a dimension split while its size is slightly off, as in `x[1:] - x[:-1]`.

No mesh divides those n - 1 rows. So every value that shares them is held in a frame of n rows,
at the offset where the least has to move. The spare rows hold garbage: whatever reduces over the
dimension masks them first, and whatever cannot work in the frame gets the rows cut out again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange.device import neutral
from autopar.exchange.routing import Copy
from autopar.layouts.layout import Reduction, Shape
from autopar.passes.editor import Editor
from autopar.passes.spans import Span, explore
from autopar.program.ir import Op, Origin, Program, Value
from autopar.rules.boxes import Part, Splice, all_of, with_entry
from autopar.spmd.rewriter import Rewriter

# The largest share of a frame that may be spare, without and with a matmul to pay for it.
_MOST_SPARE, _MOST_SPARE_IN_PRODUCTS = 1 / 4, 1 / 8


def frame_uneven_dims(block: Program, rewriter: Rewriter) -> None:
    if not any(list(_uneven_dims(op, rewriter)) for op in block.ops):
        return
    editor = Editor(block)
    seen: defaultdict[Value, set[int]] = defaultdict(set)
    for op in editor.visit():
        for value, dim in _uneven_dims(op, rewriter):
            if dim in seen[value]:
                continue
            span = explore(value, dim, editor, rewriter)
            for x, along in span.dims.items():
                seen[x].add(along)
            if frame := _best_frame(span, rewriter):
                for bare, framed in _put_in_frame(editor, rewriter, span, *frame).items():
                    seen[framed] = seen[bare] - {span.dims[bare]}  # so no span is explored twice
                break  # the op has been replaced
    editor.finish()


def _best_frame(span: Span, rewriter: Rewriter) -> tuple[int, int] | None:
    """The size of a frame and the span's offset there, if the span is worth one."""
    frames = [size for size, _ in span.borders if _can_frame(span.size, size, rewriter)]
    if span.is_tangled or not frames or span.leaving_bytes >= span.border_bytes:
        return None
    # Framing makes splices. It ends because each frame also enlarges some op that is not one.
    if all(Splice.of(op, rewriter) for op in span.inside):
        return None
    spare = min(frames) - span.size
    if span.is_heavy and spare > min(frames) * _MOST_SPARE_IN_PRODUCTS:
        return None
    staying = Counter[int]()
    for _, counts in span.borders:
        staying.update(counts)
    offsets = {min(max(offset, 0), spare) for offset in staying}
    return min(frames), min(sorted(offsets), key=lambda at: _moved(staying, at))


def _moved(staying: Counter[int], offset: int) -> int:
    return sum(abs(other - offset) * count for other, count in staying.items())


def _can_frame(size: int, frame: int, rewriter: Rewriter) -> bool:
    return 0 < frame - size <= frame * _MOST_SPARE and rewriter.divides_better(frame, size)


def _uneven_dims(op: Op, rewriter: Rewriter) -> Iterator[tuple[Value, int]]:
    """Dimensions that a splice cuts from, or pastes into, one that is a little longer."""
    splice = None if op.origin.manual else Splice.of(op, rewriter)
    for source, copy in splice.parts if splice else ():
        target = op.results[copy.target]
        for value, other in ((target, source), (source, target)):
            for dim, size in enumerate(value.shape):
                if _can_frame(size, other.shape[dim], rewriter):
                    yield value, dim


def _put_in_frame(
    editor: Editor, rewriter: Rewriter, span: Span, frame: int, offset: int
) -> dict[Value, Value]:
    """Returns each value of the span with its framed twin."""
    framed = {x: Value(with_entry(x.shape, dim, frame), x.dtype) for x, dim in span.dims.items()}
    needed_bare = {
        value
        for value in framed
        for user, position in editor.users[value]
        if not (isinstance(user, Op) and position in span.inside.get(user, ()))
    }

    def box(value: Value) -> tuple[Copy, Shape]:
        return all_of(value.shape), with_entry((0,) * value.ndim, span.dims[value], offset)

    def paste(value: Value, origin: Origin) -> Op:
        copy, start = box(value)
        return Splice([(value, copy._replace(target_start=start))]).making([framed[value]], origin)

    def cut_out(value: Value, origin: Origin) -> Op:
        copy, start = box(value)
        return Splice([(framed[value], copy._replace(source_start=start))]).making([value], origin)

    made_inside = {
        value
        for op, arrays in span.inside.items()
        for index, value in enumerate(op.results, len(op.operands))
        if index in arrays
    }
    for value in framed:
        if value not in made_inside:
            origin = (value.producer or next(iter(span.inside))).origin
            editor.insert_after(value.producer, [paste(value, origin)])
    for op in span.inside:
        rewriter.ops = []
        rewriter.add(_in_frame(op, span, framed, offset, rewriter))
        bare = (y for y in op.results if y in made_inside and y in needed_bare)
        editor.replace(op, [*rewriter.ops, *(cut_out(y, op.origin) for y in bare)])
    return framed


def _in_frame(
    op: Op, span: Span, framed: dict[Value, Value], offset: int, rewriter: Rewriter
) -> Op:
    arrays = enumerate((*op.operands, *op.results))
    new = [framed[value] if index in span.inside[op] else value for index, value in arrays]
    operands, results = new[: len(op.operands)], new[len(op.operands) :]
    if splice := Splice.of(op, rewriter):
        parts = [
            _reframed(source, copy, op.results[copy.target], span, framed, offset)
            for source, copy in splice.parts
        ]
        return Splice(parts, splice.fill).making(results, op.origin)
    if how := span.reduces.get(op):
        rows = range(offset, offset + span.size)
        for index, value in enumerate(op.operands):
            if index in span.inside[op]:
                operands[index] = _masked(framed[value], span.dims[value], rows, how, op, rewriter)
    padded, padding = op.copy(operands, results), rewriter.traits(op).padding
    assert padding is not None
    padded.params = op.params | padding.params(padded)
    return padded


def _reframed(
    source: Value, copy: Copy, target: Value, span: Span, framed: dict[Value, Value], offset: int
) -> Part:
    def shifted(start: Shape, value: Value) -> Shape:
        dim = span.dims.get(value)
        return start if dim is None else with_entry(start, dim, start[dim] + offset)

    old, new = shifted(copy.source_start, source), shifted(copy.target_start, target)
    source, size = framed.get(source, source), copy.size
    if (dim := span.dims.get(target)) is not None:
        frame = framed[target].shape[dim]
        if old[dim] == new[dim] and size[dim] == span.size and source.shape[dim] == frame:
            # The rows stay where they are. With the spare ones, nothing moves along them at all.
            old, new = with_entry(old, dim, 0), with_entry(new, dim, 0)
            size = with_entry(size, dim, frame)
    return source, copy._replace(source_start=old, target_start=new, size=size)


def _masked(x: Value, dim: int, rows: range, how: Reduction, op: Op, rewriter: Rewriter) -> Value:
    def mask(x: Array) -> Array:
        row = lax.broadcasted_iota(jnp.int32, x.shape, dim)
        real = (row >= rows.start) & (row < rows.stop)
        return lax.select(real, x, lax.full(x.shape, neutral(how, x.dtype), x.dtype))

    return rewriter.call(mask, [x], op.origin)[0]
