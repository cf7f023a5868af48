"""What a Hardware holds, its file, and the rates of a mesh of it."""

import dataclasses
import json
import math
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from jax.sharding import AbstractMesh

import autopar as ap
from autopar.cost import calibration, host, presets, torus
from autopar.cost.attained import IN_FULL
from autopar.cost.machine import Machine
from autopar.exchange.transfer import transfer
from autopar.ops.target import generation_of

ROOT = Path(__file__).parents[2]
FIELDS = [field.name for field in dataclasses.fields(ap.Hardware)]
REQUIRED = FIELDS[: FIELDS.index("island_size") + 1]


def rates(hardware, sizes, axes, kind="all-gather"):
    """GB/s, and the latency in microseconds."""
    hardware = ap.Hardware.preset(hardware) if isinstance(hardware, str) else hardware
    machine = Machine(hardware, AbstractMesh(sizes, tuple("abc"[: len(sizes)])))
    per_byte, latency = machine.rates(transfer(kind, tuple(axes), 1, machine.mesh))
    return SimpleNamespace(gbs=1e-9 / per_byte, us=1e6 * latency)


@pytest.mark.parametrize("name", presets.CHIPS)
def test_every_preset_survives_its_file(name, tmp_path):
    hardware = ap.Hardware.preset(name)
    hardware.save(tmp_path / "chip.json")
    assert ap.Hardware.load(tmp_path / "chip.json") == hardware
    assert (hardware.matmul_share < 1) == (name != "cpu")


@pytest.mark.parametrize(
    ("kind", "memory", "cores", "capability"),
    [
        ("NVIDIA A100-SXM4-40GB", 42_298_834_944, 108, (8, 0)),
        ("NVIDIA A800-SXM4-80GB", 85_094_825_984, 108, (8, 0)),
        ("NVIDIA H100 PCIe", 84_942_979_072, 114, (9, 0)),
        ("NVIDIA H20", 97_285 * 2**20, 78, (9, 0)),
        ("NVIDIA B200", 191_502_876_672, 148, (10, 0)),
        ("NVIDIA GB200", 197_897_617_408, 152, (10, 0)),
        ("NVIDIA B300 SXM6 AC", 287_416_123_392, 148, (10, 3)),
        ("NVIDIA GB300", 297_020_948_480, 152, (10, 3)),
    ],
)
def test_a_gpu_is_as_its_driver_reports_it(kind, memory, cores, capability):
    hardware = ap.Hardware.preset(kind)
    assert hardware.memory_bytes == pytest.approx(memory * presets.gpu_share(), rel=1e-3)
    assert hardware.matmul_wave == cores * 128 * 256
    assert presets.GPUS[presets.chip_named(kind)].capability == capability


def test_attention_knows_each_gpu_by_its_names():
    for name, chip in presets.CHIPS.items():
        assert presets.chip_named(chip.kind) == name
        assert (name in presets.GPUS) == (chip.platform == "cuda")
    for name, gpu in presets.GPUS.items():
        assert generation_of(name) == generation_of(presets.CHIPS[name].kind) == gpu.capability[0]
    others = "Tesla T4", "NVIDIA A10G", "NVIDIA L4", "h100-mig-3g.40gb"
    assert list(map(generation_of, others)) == [7, 8, 8, 9]


@pytest.mark.parametrize("name", ["h100", "v5e", "cpu"])
def test_ten_fields_are_enough_for_a_real_forecast(name):
    preset = ap.Hardware.preset(name)
    brief = ap.Hardware(*(getattr(preset, field) for field in REQUIRED))
    assert brief == dataclasses.replace(preset, matmul_wave=0)


def test_a_file_of_the_first_version_is_taken_at_its_word(tmp_path):
    fields = {name: ap.Hardware.preset("v5e").to_json()[name] for name in REQUIRED}
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"format": "autopar hardware", "version": 1, **fields}))
    old = ap.Hardware.load(path)
    assert old == ap.Hardware(*fields.values(), **IN_FULL)
    assert vars(rates(old, (16, 16), "ab")) == pytest.approx({"gbs": 90, "us": 8})
    path.write_text(json.dumps({"format": "autopar hardware", "version": 4, **fields}))
    with pytest.raises(ap.AutoparError, match="version 4"):
        ap.Hardware.load(path)


@pytest.mark.parametrize("name", FIELDS[2:])
def test_every_figure_is_checked(name):
    for bad in (-1, math.nan, "1", True, None):
        with pytest.raises(ap.AutoparError, match=name):
            dataclasses.replace(ap.Hardware.preset("v5p"), **{name: bad})


@pytest.mark.parametrize(
    "change", [{"matmul_share": 1.5}, {"link_share": 0}, {"matmul_tile": 1.5}, {"overlap": 2}]
)
def test_shares_are_shares_and_counts_are_whole(change):
    with pytest.raises(ap.AutoparError, match=next(iter(change))):
        dataclasses.replace(ap.Hardware.preset("h100"), **change)


@pytest.mark.parametrize(
    ("chip", "sizes", "axes", "gbs"),
    [
        ("v5e", (16, 16), "b", 90),  # a ring, both ways round
        ("v5e", (16, 16), "ab", 180),
        ("v5e", (256,), "a", 180),
        ("v5e", (8, 8), "b", 45),  # a line
        ("v5e", (8, 16), "ab", 135),
        ("v5p", (16, 4), "a", 360),
        ("v5p", (16, 4), "b", 180),
        ("v5p", (64,), "a", 540),
        ("v5p", (4, 4), "a", 90),  # nothing wraps in less than a cube
        ("v5e", (2, 256), "b", 180),  # within each of two slices
        ("v5e", (2, 256), "a", 0.9 * 6.25),
        ("h100", (8,), "a", 360),
    ],
)
def test_a_gather_uses_the_links_that_its_axes_span(chip, sizes, axes, gbs):
    assert rates(chip, sizes, axes).gbs == pytest.approx(gbs)


def test_groups_that_interleave_share_links():
    assert torus.spans((4, 4, 16), (4, 4, 16), (True, False, False), 2, 16) == [torus.Side(4, 4, 2)]
    assert rates("v5e", (4, 4, 16), "a").gbs == pytest.approx(90 / 4)


def test_each_kind_of_collective_has_its_own_rate_on_a_torus():
    def of(kind):
        return rates("v5e", (16, 16), "ab", kind)

    # 128 devices send half of their bytes over the 32 links that cross the middle.
    assert of("all-to-all").gbs == pytest.approx(32 * 45 / (128 / 2) * 255 / 256)
    assert of("collective-permute").gbs == pytest.approx(45)
    assert of("all-reduce").us == pytest.approx(2 * of("all-gather").us) == 30


def test_calibrated_rates_come_back_from_the_model():
    figures = {
        "flops": 1e14,
        "memory_bandwidth": 1e12,
        "link_bandwidth": 3e11,
        "link_latency": 1e-5,
    }
    measured = calibration._with(ap.Hardware.preset("v5p"), "measured", figures, 64)
    assert (measured.matmul_share, measured.memory_share) == (1, 1)
    assert vars(rates(measured, (64,), "a", "all-reduce")) == pytest.approx({"gbs": 300, "us": 120})


def test_the_manual_lists_the_presets():
    assert presets.as_markdown() in (ROOT / "docs" / "hardware.md").read_text()


def test_a_file_of_the_second_version_gets_its_platforms_link_to_the_host(tmp_path):
    h100, path = ap.Hardware.preset("h100"), tmp_path / "old.json"
    fields = {name: x for name, x in h100.to_json().items() if not name.startswith("host_")}
    path.write_text(json.dumps({"format": "autopar hardware", "version": 2, **fields}))
    assert ap.Hardware.load(path) == h100 and h100.host_bandwidth > 0


def test_the_hosts_memory_is_the_least_of_its_own_and_its_groups_limits(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "own")
    assert host.host_memory_bytes() > 4096
    (tmp_path / "job" / "memory.max").write_text("4096\n")
    assert host.host_memory_bytes() == 4096


def test_xlas_limit_on_pinned_memory_is_the_presets(monkeypatch):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "200")
    assert ap.Hardware.preset("h100").host_memory_bytes == 200 * 2**30
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "lots")
    with pytest.raises(ap.AutoparError, match="must be a whole number"):
        ap.Hardware.preset("h100")


def test_copies_to_the_host_can_be_timed():
    mesh = jax.make_mesh((2,), ("link",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    small = calibration.Workload(8, "float32", 1024, 1024, 1)
    assert 0 < calibration.host_bandwidth(mesh, small) < math.inf
