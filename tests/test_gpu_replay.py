"""The benchmarks' replay of a GPU's schedule, on programs whose times can be worked out."""

import pytest

from benchmarks import gpu_replay as rates
from benchmarks.gpu_replay import replay

SIDE = 8192
MATRIX, BYTES = f"bf16[{SIDE},{SIDE}]", 2 * SIDE**2
MATMUL = 2 * SIDE**3 / rates.MATMUL_FLOPS["bf16"] + rates.KERNEL_SECONDS
DOT = f"%dot = {MATRIX} dot(%x, %x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"


def computation(name, *statements):
    lines = (f"{name} () -> () {{", f"%x = {MATRIX} parameter(0)", *statements)
    return "\n  ".join(lines) + "\n}\n"


def replayed(*statements, beside=""):
    return replay("num_partitions=16\n" + beside + computation("ENTRY %main", *statements))


def gather(name, groups):
    start = f"%{name} = ({MATRIX}) all-gather-start(%x), replica_groups={groups}"
    return start, f"%{name}.done = {MATRIX} all-gather-done(%{name})"


def test_a_matmul_hides_a_gather_as_far_as_it_lasts():
    start, done = gather("g", "[2,8]<=[16]")
    sending = 7 * (BYTES / rates.NVLINK_BYTES + rates.NVLINK_HOP_SECONDS)
    assert replayed(start, done, DOT).total() == pytest.approx(sending + MATMUL)
    assert replayed(start, DOT, done).total() == pytest.approx(sending)
    hidden = replayed(start, DOT, DOT.replace("%dot", "%again"), done)
    assert hidden.total() == pytest.approx(2 * MATMUL + rates.CONTENTION * sending)


def test_a_pair_of_hosts_is_as_slow_as_one_card_and_leaves_nvlink_free():
    (near, near_done), (far, far_done) = (
        gather("a", "[2,8]<=[16]"),
        gather("b", "[8,2]<=[2,8]T(1,0)"),
    )
    crossing = BYTES / rates.NETWORK_BYTES + rates.NETWORK_HOP_SECONDS
    assert replayed(far, near, near_done, far_done).total() == pytest.approx(crossing)


def test_a_loop_that_sends_rows_to_the_host_waits_for_each():
    body = computation(
        "%body",
        f"%stack = bf16[5,{SIDE},{SIDE}]{{2,1,0:S(5)}} parameter(1)",
        f"%put = bf16[5,{SIDE},{SIDE}]{{2,1,0:S(5)}} dynamic-update-slice(%stack, %x)",
    )
    loop = '%loop = () while(%x), body=%body, backend_config={"known_trip_count":{"n":"5"}}'
    assert replayed(loop, beside=body)["waiting"] == pytest.approx(5 * BYTES / rates.HOST_BYTES)


def test_a_fusion_reads_only_what_it_slices():
    fused = computation(
        "%fused", f"%row = bf16[1,{SIDE}] dynamic-slice(%x)", f"%y = bf16[1,{SIDE}] tanh(%row)"
    )
    seconds = replayed(f"%f = bf16[1,{SIDE}] fusion(%x), calls=%fused", beside=fused).total()
    assert seconds - rates.KERNEL_SECONDS == pytest.approx(4 * SIDE / rates.MEMORY_BYTES)


def test_what_has_no_price_is_refused():
    with pytest.raises(ValueError, match="cannot price"):
        replayed(f'%k = {MATRIX} custom-call(%x), custom_call_target="mystery"')


def test_evenly_routed_experts_use_their_share_of_the_room():
    rows, room = f"%rows = bf16[{SIDE // 8},{SIDE}] parameter(1)", f"{MATRIX} "
    sent = f"%y = {room}ragged-all-to-all(%rows, %x), replica_groups=[2,8]<=[16]"
    seconds = BYTES / 8 * 7 / 8 / rates.NVLINK_BYTES + 7 * rates.NVLINK_HOP_SECONDS
    assert replayed(rows, sent).total() == pytest.approx(seconds)
    matrices = f"%w = bf16[2,{SIDE},{SIDE}] parameter(1)"
    kernel = f'%y = {room}custom-call(%x, %w), custom_call_target="mosaic_gpu_v2"'
    hlo = "num_partitions=16\n" + computation("ENTRY %main", matrices, kernel)
    seconds = 2 * SIDE**3 / 8 / rates.GROUPED_FLOPS["mosaic_gpu"] + rates.KERNEL_SECONDS
    assert replay(hlo, experts=16).total() == pytest.approx(seconds)
