import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from importlib import resources

import jax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.report import pictures
from tests.report.programs import mlp_plan, nasty_plan, plan_of
from tests.support import floats, make_mesh

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_no_other_file():
    page = mlp_plan().html()
    links = {value for name, value in Parsed(page).attributes if name in ("href", "src")}
    assert links == {"data:,"} and not re.search(r"https?:|url\(|@import", page)


@pytest.mark.parametrize("method", ["html", "_repr_html_"])
def test_names_stay_text(method):
    parsed = Parsed(getattr(nasty_plan(), method)())
    assert not {"img", "i"} & set(parsed.tags) and parsed.tags.count("script") == 1
    assert r"""<img src=x onerror="document.title='run'">&amp; $x$ \x1b[31m\n模型""" in parsed.text


def test_a_notebook_keeps_its_own_styles_and_ids():
    css = resources.files("autopar.report").joinpath("page.css").read_text()
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/|\([^()]*\)", "", css))
    assert all(part.strip().startswith(".autopar") for s in selectors for part in s.split(","))
    parsed = Parsed(mlp_plan()._repr_html_())
    assert {"style", "body"} & set(parsed.tags) == {"style"}
    assert {"class", "id"} & dict(parsed.attributes).keys() == {"class"}


def test_a_forced_loss_is_marked_in_its_scope():
    assert "<mark>" not in mlp_plan().html()
    assert "head<mark>loses data</mark>" in mlp_plan(without=("sin",)).html()


def test_layers_share_a_row_that_shows_what_each_axis_splits():
    def shares(plan):
        row = re.search(r"layer_\*<small> 3x.*?</summary>", plan.html())[0]
        return re.findall(r"--share:(\d+)%", row)

    assert shares(mlp_plan()) == ["100", "100"]
    assert shares(mlp_plan(tensor=None)) == ["100", "0"]


def test_the_limit_is_drawn_if_it_is_near():
    assert 'class="limit"' in mlp_plan(memory_limit="20KiB").html()
    assert "The limit, 16.0 GiB, is far above." in mlp_plan(memory_limit="16GiB").html()


@pytest.mark.parametrize("spec", [P(), P("b"), P(None, ("c", "a")), P("c", "a", "b")])
def test_blocks_are_on_the_devices_where_jax_puts_them(spec):
    shape, mesh = (4, 4, 4), make_mesh(a=2, b=2, c=2)
    mesh = Mesh(mesh.devices[::-1], mesh.axis_names)
    plan = ap.parallelize(jax.numpy.sin, mesh, in_specs=spec).plan(floats(*shape))
    by_start = {}
    for device, index in NamedSharding(mesh, spec).devices_indices_map(shape).items():
        by_start.setdefault(tuple(part.start or 0 for part in index), set()).add(device.id)
    axes = plan._schedule.root.inputs[0].layout.split_axes
    for block, start in enumerate(sorted(by_start)):
        assert set(pictures.holders(plan._view, axes, block)) == by_start[start]


# Clicks as a reader would, and leaves what it saw in the page.
VISITOR = """<script>
const [first, second] = document.querySelectorAll(".autopar");
const table = second.querySelector(":not(.sides) > .scroll table");
const sent = () => [...table.tBodies[0].rows].map((row) => Number(row.cells[1].dataset.value));
const shown = (report) =>
  [...report.querySelectorAll(".maps figure")].map((f) => f.checkVisibility());
const seen = {buttons: table.querySelectorAll("button").length};
for (const click of ["once", "twice"]) {
  table.querySelectorAll("button")[1].click();
  seen[click] = sent();
}
const choice = second.querySelector("select");
choice.selectedIndex = 1;
choice.dispatchEvent(new Event("change"));
Object.assign(seen, {first: shown(first), second: shown(second), title: document.title});
seen.colour = getComputedStyle(second.querySelector("h2")).color;
seen.overflows = document.documentElement.scrollWidth > innerWidth;
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
@pytest.mark.parametrize(("scheme", "colour"), [(0, "rgb(255, 255, 255)"), (1, "rgb(0, 0, 0)")])
def test_in_a_browser(tmp_path, scheme, colour):
    sizes = [(16,), (1024,), (256,)]
    gathers = plan_of(lambda *xs: xs, *sizes, in_specs=P("data"), out_specs=P())
    file = tmp_path / "plan.html"
    more = gathers._repr_html_() + nasty_plan()._repr_html_() + VISITOR
    file.write_text(mlp_plan().html().replace("</body>", more), encoding="utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update", "no-proxy-server"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path / 'profile'}"]
    flags += [f"blink-settings=preferredColorScheme={scheme}"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), file.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body[^>]*>(\{.*\})", page)[1]))
    assert (seen["once"], seen["twice"]) == ([2048, 512, 32], [32, 512, 2048])
    assert seen["buttons"] == 7  # one for each column, though the script ran three times
    assert seen["first"][:2] == [True, False] and seen["second"][:2] == [False, True]
    assert seen["title"].startswith("Plan for") and seen["colour"] == colour
    assert not seen["overflows"]
