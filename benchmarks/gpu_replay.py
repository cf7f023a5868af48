"""Times a program compiled for H100s by following the compiler's schedule. Nothing is run.

Kernels run one after another, each bound by its arithmetic or by the memory that it touches. A
collective or a copy to the host queues for its links, and the GPU stalls where the schedule needs
the result before it has come. Whatever cannot be priced raises ValueError.

The replay judges autopar's cost model, so its figures and formulas are kept apart from that.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autopar.compiled.hlo import Module, Statement
from autopar.compiled.inserted import device_groups

# What large kernels and messages attain on an H100, each second. Links are for one GPU, one way.
MATMUL_FLOPS = {"bf16": 660e12, "f16": 660e12, "f32": 330e12}
GROUPED_FLOPS = {"mosaic_gpu": 440e12, "triton_kernel_call": 570e12}  # as tokamax has measured
ATTENTION_FLOPS, MEMORY_BYTES = 450e12, 2.8e12
NVLINK_BYTES, NETWORK_BYTES, HOST_BYTES = 360e9, 45e9, 45e9
KERNEL_SECONDS, NVLINK_HOP_SECONDS, NETWORK_HOP_SECONDS = 3e-6, 1.5e-6, 5e-6
HOST_WAIT_SECONDS = 20e-6  # an estimate, for the host to read a loop's condition and go on
GPUS_IN_A_HOST = 8
CONTENTION = 0.1  # of a collective's time, by which it slows the kernels beside it

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_RAGGED = "ragged-all-to-all"
_NO_KERNEL = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple", "opt-barrier"}
_NO_KERNEL |= {"add-dependency", "after-all", "partition-id", "replica-id"}
_SLICES, _VIEWS = ("dynamic-slice", "gather", "slice"), ("bitcast", "convert", "transpose")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # the position of what is written
_HOST_MEMORY = "S(5)"

Scope = dict[str, Statement]


class _Transfer(NamedTuple):
    seconds: float
    links: tuple[str, ...]


def replay(hlo: str, experts: int = 0) -> Counter[str]:
    """Seconds of "matmuls", "attention", "other kernels" and "waiting", which add up to a step.

    Tokens spread evenly over so many `experts`. A grouped kernel that has some of them then has
    that share of the rows for which it has room.
    """
    module = Module(hlo)
    return _Replay(module, experts).run(module.entry)


class _Replay:
    def __init__(self, module: Module, experts: int) -> None:
        self.module, self.experts = module, experts
        self.scopes = {name: {x.name: x for x in xs} for name, xs in module.computations.items()}

    def run(self, computation: str) -> Counter[str]:
        """One pass through it, from idle links until the last of its transfers has come."""
        scope, spent = self.scopes[computation], Counter[str]()
        free_at, arrivals = dict[str, float](), dict[str, float]()

        def wait(until: float) -> None:
            spent["waiting"] += max(until - spent.total(), 0.0)

        for statement in scope.values():
            if statement.opcode.endswith("-done"):
                wait(arrivals.pop(statement.inputs()[0], 0.0))
            elif statement.opcode in _NO_KERNEL or "AllocateBuffer" in statement.rest:
                continue
            elif statement.opcode in ("while", "conditional", "call"):
                spent.update(self._nested(statement, computation))
            elif transfers := list(self._transfers(statement, scope)):
                for seconds, links in transfers:
                    end = max(spent.total(), *(free_at.get(link, 0.0) for link in links)) + seconds
                    free_at |= dict.fromkeys(links, end)
                    arrivals[statement.name] = end
                if not statement.opcode.endswith("-start"):
                    wait(arrivals.pop(statement.name))
                else:
                    sending = sum(x.seconds for x in transfers if x.links != ("host",))
                    spent["other kernels"] += CONTENTION * sending
            else:
                kind, seconds = self._kernel(statement, scope)
                spent[kind] += KERNEL_SECONDS + seconds
        wait(max(free_at.values(), default=0.0))
        return spent

    def _nested(self, statement: Statement, computation: str) -> Counter[str]:
        if statement.opcode != "while":
            branches = map(self.run, statement.called("(?:computations?|to_apply)"))
            return max(branches, key=Counter.total)
        iterations = self.module.iterations(statement, self.module.computations[computation])
        if iterations is None and self.experts and "on_owned_rows" in statement.rest:
            once = self.run(statement.called("body")[0])
            return once + Counter({"waiting": 2 * HOST_WAIT_SECONDS})
        if iterations is None:
            raise ValueError(f"The number of iterations of {statement.name} is not known.")
        once = self.run(statement.called("body")[0])
        return Counter({kind: iterations * seconds for kind, seconds in once.items()})

    def _inside(self, statement: Statement, scope: Scope) -> Iterator[tuple[Statement, Scope]]:
        """Itself, or what it wraps if it is a fusion or asynchronous."""
        if not (callees := statement.called("calls")):
            yield statement, scope
        for inner in map(self.scopes.__getitem__, callees):
            for each in inner.values():
                yield from self._inside(each, inner)

    def _transfers(self, statement: Statement, scope: Scope) -> Iterator[_Transfer]:
        for each, around in self._inside(statement, scope):
            if (kind := each.opcode.removesuffix("-start")) in _COLLECTIVES:
                size = sum(sum(around[name].sizes()) for name in each.inputs())
                yield _collective(kind, device_groups(each, self.module.devices), size)
            elif kind == _RAGGED:  # evenly loaded, so the smaller of its two arrays is full
                size = min(sum(around[name].sizes()) for name in each.inputs()[:2])
                yield _collective("all-to-all", device_groups(each, self.module.devices), size)
        ends = (statement, *(scope[name] for name in statement.inputs()))
        if any(_HOST_MEMORY in end.type for end in ends):
            is_copy = statement.opcode.startswith("copy")
            size = statement.sizes()[0] if is_copy else self._touched(statement, scope) / 2
            yield _Transfer(size / HOST_BYTES, ("host",))

    def _kernel(self, statement: Statement, scope: Scope) -> tuple[str, float]:
        if "__cudnn$fmha" in statement.rest:
            return "attention", _attention_flops(statement, scope) / ATTENTION_FLOPS
        for each, around in self._inside(statement, scope) if self.experts else ():
            if each.opcode == "custom-call" and any(name in each.rest for name in GROUPED_FLOPS):
                return "matmuls", self._grouped_seconds(each, around)
        arithmetic = sum(_matmul_seconds(*pair) for pair in self._inside(statement, scope))
        streaming = self._touched(statement, scope) / MEMORY_BYTES
        return "matmuls" if arithmetic else "other kernels", max(arithmetic, streaming)

    def _grouped_seconds(self, kernel: Statement, scope: Scope) -> float:
        """Of bfloat16: rows by their matrices, or rows summed into matrices."""
        shapes = [*(scope[name].shapes()[0] for name in kernel.inputs()[:2]), kernel.shapes()[0]]
        groups, k, n = next(shape for shape in shapes if len(shape) == 3)
        rows = shapes[0][0] * groups / self.experts
        rate = next(rate for name, rate in GROUPED_FLOPS.items() if name in kernel.rest)
        return max(2 * rows * k * n / rate, 2 * (rows * (k + n) + groups * k * n) / MEMORY_BYTES)

    def _touched(self, statement: Statement, scope: Scope) -> float:
        """Bytes read and written. Of an array that is only sliced or updated, just that part."""
        opcode, operands = statement.opcode, [scope[name] for name in statement.inputs()]
        if callees := statement.called("calls"):
            inner = self.scopes[callees[0]]
            given = [each for each in inner.values() if each.opcode == "parameter"]
            if len(inner) == len(given) + 1:
                return self._touched([*inner.values()][-1], inner)
            return _written([*inner.values()][-1], inner) + sum(_read(x, inner) for x in given)
        if opcode in _UPDATES or opcode in _SLICES:
            return 2 * _written(statement, scope)
        made = statement.sizes()[: 1 if opcode == "custom-call" else None]  # less a workspace
        return sum(made) + sum(sum(x.sizes()) for x in operands)


def _written(result: Statement, scope: Scope) -> float:
    operands = [scope[name] for name in result.inputs()]
    if result.opcode in ("tuple", "bitcast"):
        return sum(_written(x, scope) for x in operands)
    return sum((operands[_UPDATES[result.opcode]] if result.opcode in _UPDATES else result).sizes())


def _read(array: Statement, scope: Scope) -> float:
    whole, parts = sum(array.sizes()), []
    for user in (each for each in scope.values() if array.name in each.inputs()):
        is_first = user.inputs()[0] == array.name
        if user.opcode in _VIEWS:
            parts.append(whole * _read(user, scope) / max(sum(user.sizes()), 1))
        elif is_first and user.opcode in _UPDATES:
            parts.append(0.0)
        else:
            parts.append(sum(user.sizes()) if is_first and user.opcode in _SLICES else whole)
    return min(sum(parts), whole) if parts else whole


def _matmul_seconds(statement: Statement, scope: Scope) -> float:
    is_blas, is_library = "__cublas" in statement.rest, statement.opcode == "custom-call"
    if statement.opcode == "convolution" or (is_library and not is_blas):
        if re.search("cub_|DeviceRadixSort|AllocateBuffer", statement.rest):
            return 0.0
        raise ValueError(f"{statement.name} is a kernel that the replay cannot price.")
    if statement.opcode != "dot" and not is_blas:
        return 0.0
    left = scope[statement.inputs()[0]]
    summed = re.search(r"lhs_contracting_dim\w+\W+?([\d\",]*)[\]}]", statement.rest)
    depth = math.prod(left.shapes()[0][int(d)] for d in re.findall(r"\d+", summed[1]))
    return 2 * math.prod(statement.shapes()[0]) * depth / MATMUL_FLOPS[left.type.split("[")[0]]


def _attention_flops(kernel: Statement, scope: Scope) -> float:
    """Over whole rows, or half of each under a causal mask. Backward has five matmuls to two."""
    q, k, *_ = (scope[name].shapes()[0] for name in kernel.inputs())
    share = 0.5 if re.search(r'"mask_type": ?"\w*CAUSAL', kernel.rest) else 1
    return share * (5 if "Backward" in kernel.rest else 2) * 2 * math.prod(q) * k[1]


def _collective(kind: str, groups: np.ndarray, size: float) -> _Transfer:
    """`size` is the bytes of one GPU's operands. A permute's groups are its pairs."""
    hosts = groups // GPUS_IN_A_HOST
    if kind == "collective-permute":
        if (hosts[:, 0] != hosts[:, 1]).any():
            return _Transfer(size / NETWORK_BYTES + 2 * NETWORK_HOP_SECONDS, ("network",))
        return _Transfer(size / NVLINK_BYTES + 4 * NVLINK_HOP_SECONDS, ("nvlink",))
    count, spanned = groups.shape[1], len(set(hosts[0]))
    near, passes = count // spanned, 2 if kind == "all-reduce" else 1
    if kind == "all-to-all":
        seconds = size / count * max((near - 1) / NVLINK_BYTES, (count - near) / NETWORK_BYTES)
    else:  # a ring leaves a host through the cards of all its members there
        rate = min(NVLINK_BYTES, near * NETWORK_BYTES) if spanned > 1 else NVLINK_BYTES
        seconds = passes * size * (count - 1) / (1 if kind == "all-gather" else count) / rate
    latency = (near - 1) * NVLINK_HOP_SECONDS + math.log2(spanned) * NETWORK_HOP_SECONDS
    links = ("nvlink",) * (near > 1) + ("network",) * (spanned > 1)
    return _Transfer(seconds + passes * latency, links or ("nvlink",))
