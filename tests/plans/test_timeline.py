"""Timelines, as data, text and SVG."""

from dataclasses import replace
from xml.etree import ElementTree

from tests.plans.samples import sample
from tiledsl.ir.nodes import Traversal
from tiledsl.passes.scheduler.op_costs import COPY
from tiledsl.plans import svg, terminal
from tiledsl.plans.timeline import lanes

HOSTILE = '</text><script a="&">\x1b[2J\n\0\ud800漢'


def test_warpgroups_are_staggered_and_steps_wrap_around():
    spans = {lane.name: sorted((bar.start, bar.stop) for bar in lane.bars) for lane in lanes(sample().loops[0])}
    assert spans == {
        "loader": [(100, 116)],
        "warpgroup 0": [(350, 750)],
        "warpgroup 1": [(0, 250), (850, 1000)],
        COPY: [(116, 416)],
        "tensor cores": [(0, 300), (300, 800), (800, 1000)],
        "ALU": [(0, 250), (350, 750), (850, 1000)],
    }


def test_the_text_is_to_scale_and_holds_no_control_characters():
    text = terminal.describe(sample(HOSTILE), width=117)
    assert all(line.isprintable() for line in text.split("\n"))
    rows = {line.split("|")[0].strip(): line.split("|")[1] for line in text.split("\n") if line.endswith("|")}
    assert {len(cells) for cells in rows.values()} == {100}
    assert (len(rows["warpgroup 0"].lstrip()), len(rows["warpgroup 0"].rstrip())) == (65, 75)


def test_a_band_on_a_grid_of_one_axis():
    assert "grid axes [0]" in terminal.describe(replace(sample(), traversal=Traversal((0,), band=8)))


def test_a_traversal_without_axes():
    assert "grid axes" not in terminal.describe(replace(sample(), traversal=Traversal(())))


def test_names_stay_text_in_the_picture():
    root = ElementTree.fromstring(svg.draw(sample(HOSTILE), HOSTILE).encode())
    assert {node.tag.partition("}")[2] for node in root.iter()} == {"svg", "g", "rect", "line", "text", "title"}
    assert '</text><script a="&">' in "".join(root.itertext())
