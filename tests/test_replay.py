"""The benchmarks' replay of a TPU's schedule, on programs whose times can be worked out."""

import numpy as np
import pytest

from benchmarks.replay import replay
from benchmarks.torus import HOP_SECONDS, Chip, Torus

# A cycle, a FLOP and a byte over a link each take a second, so a hop's latency is lost in approx.
CHIP = Chip(hertz=1, flops=1, link_bytes=1, ring=4)
ROWS, COLUMNS = "replica_groups=[4,4]<=[16]", "replica_groups=[4,4]<=[4,4]T(1,0)"
GATHER = 3 * 100 / 2  # three shards of %x come in, over the two links of a ring


def torus(*sides):
    return Torus(CHIP, np.array(list(np.ndindex(sides))))


def computation(name, *statements):
    return "\n  ".join((f"{name} () -> () {{", "%x = f32[25] parameter(0)", *statements)) + "\n}\n"


def replayed(*statements, beside=""):
    return replay(beside + computation("ENTRY %main", *statements), torus(4, 4))


def work(cycles, more=""):
    estimate = f'backend_config={{"estimated_cycles":"{cycles}"}}'
    return f"%work.{cycles} = f32[25] fusion(%x){more}, {estimate}"


def gather(name, groups=ROWS):
    start = f"%{name} = (f32[25], f32[100]) all-gather-start(%x), {groups}"
    return start, f"%{name}.done = f32[100] all-gather-done(%{name})"


def test_the_core_waits_for_all_of_a_synchronous_collective():
    times = replayed(work(7), f"%g = f32[100] all-gather(%x), {ROWS}", work(9))
    assert times == pytest.approx((16 + GATHER, GATHER))


@pytest.mark.parametrize(("cycles", "expected"), [(100, (150, 50)), (400, (400, 0))])
def test_work_hides_an_asynchronous_collective(cycles, expected):
    start, done = gather("g")
    assert replayed(start, work(cycles), done) == pytest.approx(expected)


@pytest.mark.parametrize(("groups", "turns"), [(ROWS, 2), (COLUMNS, 1)])
def test_collectives_queue_only_for_the_same_links(groups, turns):
    starts, dones = zip(gather("a"), gather("b", groups), strict=True)
    assert replayed(*starts, *dones).seconds == pytest.approx(turns * GATHER)


def test_a_collective_that_each_of_its_fusions_repeats_is_sent_once():
    callees = ("%first", "%async_collective_fusion", "%last")
    times = replayed(
        "%async-collective-start.1 = f32[100] fusion(%x), calls=%first",
        work(100, ", calls=%async_collective_fusion"),
        "%async-collective-done.1 = f32[100] fusion(%work.100), calls=%last",
        work(9),
        beside="".join(computation(c, f"%g = f32[100] all-gather(%x), {ROWS}") for c in callees),
    )
    assert times == pytest.approx((GATHER + 9, GATHER - 100))


def test_a_sparse_core_sends_once_it_has_its_operands():
    times = replayed(
        "%start = () custom-call-start(), called_computations={%offloaded}",
        work(1000),
        "%fed = () custom-call-update(%start, %x)",
        work(100),
        "%done = f32[100] custom-call-done(%fed)",
        work(9),
        beside=computation("%offloaded", f"%g = f32[100] all-gather(%x), {ROWS}"),
    )
    assert times == pytest.approx((1009 + GATHER, GATHER - 100))


@pytest.mark.parametrize(("callee", "seconds"), [("%fused", 75), ("%all-reduce-scatter", 37.5)])
def test_an_all_reduce_in_a_fusion(callee, seconds):
    fused = computation(callee, f"%sum = f32[25] all-reduce(%x), {ROWS}")
    times = replayed(f"%f = f32[25] fusion(%x), calls={callee}", beside=fused)
    assert times.seconds == pytest.approx(seconds)


def loop(end):
    counter = "%i = s32[] get-tuple-element(%x), index=0"
    test = counter, f"%end = s32[] {end}", "ROOT %less = pred[] compare(%i, %end), direction=LT"
    body = (
        counter,
        work(7),
        f"%g = f32[100] all-gather(%x), {ROWS}",
        "%one = s32[] constant(1)",
        "%next = s32[] add(%i, %one)",
        "ROOT %carry = (s32[]) tuple(%next)",
    )
    return replayed(
        "%first = s32[] constant(2)",
        "%carry = (s32[]) tuple(%first)",
        "%loop = (s32[]) while(%carry), condition=%test, body=%body",
        beside=computation("%test", *test) + computation("%body", *body),
    )


def test_a_loop_counts_once_for_each_iteration():
    assert loop("constant(12)") == pytest.approx((10 * (7 + GATHER), 10 * GATHER))
    with pytest.raises(ValueError, match="iterations of loop"):
        loop("get-tuple-element(%x), index=1")


def kernel(name, results):
    call = 'custom-call(%table, %q, %k, %k), custom_call_target="tpu_custom_call"'
    arrays = "%table = s8[1,2,2] copy(%x)", "%q = bf16[2,8,4] copy(%x)", "%k = bf16[1,8,4] copy(%x)"
    return replayed(*arrays, f"%{name} = ({results}) {call}").seconds


def test_splash_attention_runs_its_causal_matmuls_at_half_the_peak_rate():
    matmul, dkv = 2 * (2 * 8 * 8 * 4) / 2 / 0.5, "bf16[1,8,4], bf16[1,8,4]"
    assert kernel("splash_mha_fwd", "bf16[2,8,4]") == 2 * matmul
    assert kernel("splash_mha_dkv", dkv) == 4 * matmul
    assert kernel("splash_mha_dkv", f"bf16[2,2,8,4], {dkv}") == 5 * matmul
    with pytest.raises(ValueError, match="cannot price"):
        kernel("another", dkv)


def test_an_estimate_is_read_past_the_line_breaks_of_a_kernels_metadata():
    metadata = ', frontend_attributes={kernel_metadata={\n"xprof_metadata":"{}"\n}}'
    assert replayed(work(7, metadata)).seconds == 7


@pytest.mark.parametrize(
    ("sides", "kind", "groups", "per_link", "hops"),
    [
        ((3,), "all-gather", [[0, 1, 2]], 200, 2),  # a line, with no wraparound
        ((4,), "all-gather", [[0, 2], [1, 3]], 200, 2),  # two groups share a link
        ((4, 4), "all-gather", [range(16)], 1500 / 4, 3),
        ((4,), "all-to-all", [range(4)], 50, 1.5),
        ((4,), "collective-permute", [[0, 1], [1, 2], [2, 3], [3, 0]], 100, 1),
        ((5,), "collective-permute", [[0, 3], [1, 2]], 200, 3),
    ],
)
def test_a_transfer_takes_as_long_as_its_busiest_link(sides, kind, groups, per_link, hops):
    seconds = torus(*sides).transfer(kind, np.array(groups), 100).seconds
    assert seconds - per_link == pytest.approx(hops * HOP_SECONDS)
