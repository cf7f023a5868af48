"""Starts gathers early enough that there is a matmul for them to run behind.

XLA does that itself within a block, unless a barrier forbids it, but not across iterations.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from autopar.schedule.ir import (
    Barrier,
    Block,
    Buffer,
    Instruction,
    Move,
    Run,
    Schedule,
    is_backward,
    is_heavy,
    is_light,
    known_iterations,
    map_instructions,
    regions_of,
    with_inputs,
)
from autopar.spmd.graph import local_bytes

LEAST_BYTES = 2**20  # a smaller gather takes no longer than carrying its result would
_LEAST_ITERATIONS = (
    4  # the last iteration gathers for nothing, which a shorter loop may not make up for
)


def advance_gathers(block: Block) -> Block:
    """Puts each gather before the matmul ahead of its own, so that barriers let them overlap."""
    body: list[Instruction] = []
    since: list[Instruction] = []  # the last matmul, and what follows it
    for instruction in block.body:
        opens_backward = is_backward(instruction) and since and not is_backward(since[0])
        if is_heavy(instruction) or regions_of(instruction) or opens_backward:
            body += since
            since = []
        since.append(instruction)
        if _gathers(instruction) and is_heavy(since[0]):
            chain = _chain(since, instruction.outputs[0])
            if not any(chain[0].inputs[0] in each.outputs for each in since):
                body += chain
                since = _without(since, chain)
    return block._replace(body=body + since)


def with_prefetch(schedule: Schedule, ties: bool) -> Schedule:
    """Each iteration of a scan gathers the weights with which the next iteration begins.

    `ties` is for a compiler that stores every product anyway, so that a barrier on one is free.
    """
    return map_instructions(schedule, lambda each: _prefetching(each, schedule, ties))


def slice_gathers(loop: Run) -> dict[Buffer, list[Instruction]]:
    """What a loop gathers from its slices of stacks, each with the instructions that make it."""
    if not loop.traits.sliced:
        return {}
    (block,) = loop.regions
    slices = {block.inputs[i] for i in loop.traits.sliced(loop.op)}
    chains = (_chain(block.body, each.outputs[0]) for each in block.body if _gathers(each))
    return {chain[-1].outputs[0]: chain for chain in chains if chain[0].inputs[0] in slices}


def _prefetching(loop: Instruction, schedule: Schedule, ties: bool) -> Instruction:
    if not isinstance(loop, Run) or known_iterations(loop) < _LEAST_ITERATIONS:
        return loop
    chains = {
        gathered: chain
        for gathered, chain in slice_gathers(loop).items()
        if local_bytes(gathered.value, gathered.layout, schedule.mesh) >= LEAST_BYTES
        and not any(b.value.on_host for each in chain for b in (*each.inputs, *each.outputs))
    }
    if not chains or not (first := _needed_first(loop.regions[0], chains)):
        return loop
    (block,) = loop.regions
    rest = _without(block.body, [each for gathered in first for each in chains[gathered]])
    ahead = _without(block.body, rest)
    if ties:
        later = {b: _without(chain, ahead) for b, chain in chains.items() if b not in first}
        block = _tied(block._replace(body=rest), later)
        rest = block.body
    after = _start_of_cover(rest)
    return loop._replace(
        regions=(Block(block.inputs, ahead + rest, block.outputs, len(ahead), after),)
    )


def _start_of_cover(body: Sequence[Instruction]) -> Buffer | None:
    """The last product after which there is as much work as in the first matmul, whose weights are
    what is gathered. By then this iteration has most of its own."""
    heavy = [(x.outputs[0], x.node.signature.flops) for x in body if isinstance(x, Run) and x.node]
    heavy, left = [pair for pair in heavy if pair[1]], 0.0
    for product, flops in reversed(heavy):
        if left >= heavy[0][1]:
            return product
        left += flops
    return heavy[0][0] if len(heavy) > 1 else None


def _tied(block: Block, chains: Mapping[Buffer, list[Instruction]]) -> Block:
    """Makes each gather due with the matmul before its own, so that they take turns.

    XLA would leave some only a norm to hide behind, and put others behind the same matmul.
    """
    due = _due_with(block, chains)
    latest: dict[Buffer, Buffer] = {}  # each buffer so far, or what a barrier has made of it
    body: list[Instruction] = []
    for each in block.body:
        weights = [weight for weight, product in due.items() if product in each.outputs]
        for step in (*(link for weight in weights for link in chains[weight]), each):
            if not (step.outputs and step.outputs[0] in latest):
                body.append(with_inputs(step, tuple(latest.get(b, b) for b in step.inputs)))
                latest.update((buffer, buffer) for buffer in step.outputs)
        if weights:
            tied = (due[weights[0]], *weights)
            body.append(Barrier(tied, tuple(Buffer(b.value, b.layout) for b in tied)))
            latest.update(zip(tied, body[-1].outputs, strict=True))
    return Block(block.inputs, body, tuple(latest.get(b, b) for b in block.outputs))


def awaited_by_matmuls(block: Block) -> set[Buffer]:
    """All that a matmul or a loop of this block follows from."""
    awaited = set[Buffer]()
    for each in reversed(block.body):
        if isinstance(each, Barrier):
            awaited |= {a for a, b in zip(each.inputs, each.outputs, strict=True) if b in awaited}
        elif is_heavy(each) or regions_of(each) or not awaited.isdisjoint(each.outputs):
            awaited.update(each.inputs)
    return awaited


def _due_with(block: Block, gathered: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """The last product before the first reader of each of these, if there is one. Not a weight's
    gradient, behind which another gradient is sent."""
    last, awaited = None, awaited_by_matmuls(block)
    due: dict[Buffer, Buffer | None] = {}
    for each in block.body:
        due.update({b: last for b in each.inputs if b in gathered and b not in due})
        last = each.outputs[0] if is_heavy(each) and each.outputs[0] in awaited else last
    return {weight: product for weight, product in due.items() if product}


def _needed_first(block: Block, gathered: Collection[Buffer]) -> set[Buffer]:
    """Those of the first matmul to read any, and of others on its input, which XLA may merge."""
    sources = {buffer: {buffer} for buffer in gathered}
    first: set[Buffer] = set()
    shared: set[Buffer] = set()
    for each in block.body:
        reads = {source for buffer in each.inputs for source in sources.get(buffer, ())}
        if not (is_heavy(each) or regions_of(each)):
            sources.update((b, reads) for b in each.outputs if reads and b not in gathered)
        elif reads and (not first or not shared.isdisjoint(each.inputs)):
            shared = shared or {buffer for buffer in each.inputs if buffer not in sources}
            first |= reads
    return first


def _gathers(instruction: Instruction) -> bool:
    return isinstance(instruction, Move) and instruction.step.kind == "all-gather"


def _chain(body: Sequence[Instruction], buffer: Buffer) -> list[Instruction]:
    """The gathers, casts and the like that make a buffer from one other, in their order."""
    chain = []
    for each in reversed(body):
        if buffer in each.outputs:
            if len(each.inputs) != 1 or not (_gathers(each) or is_light(each)):
                break
            chain.append(each)
            (buffer,) = each.inputs
    return chain[::-1]


def _without(body: Sequence[Instruction], taken: Sequence[Instruction]) -> list[Instruction]:
    gone = set(map(id, taken))
    return [each for each in body if id(each) not in gone]
