"""A plan's timelines as an SVG picture. It is built as a tree, so a name can only ever be text."""

from __future__ import annotations

from xml.etree import ElementTree

from tiledsl.integers import cdiv
from tiledsl.passes.plan import LoopPlan, Plan
from tiledsl.plans.timeline import Bar, heading, keyed_steps, lanes, printable

_WIDTH, _LEFT, _RIGHT, _MARGIN = 1200, 180, 1176, 16
_LANE, _LINE, _CHARACTER = 30, 18, 7.3
_TICKS, _LEGEND_COLUMNS = 8, 3
_GROUP_COLOURS = ("#9ecae9", "#ffbf79", "#a1d99b", "#d6b5e0")
_SHARED_COLOUR = "#d0d0d0"


def draw(plan: Plan, title: str) -> str:
    """One interval of each loop's steady state. A bar has the colour of the warpgroup that it works for."""
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    background = _add(root, "rect", width=_WIDTH, fill="white")
    _text(root, title, _MARGIN, 26, font_size=16, font_weight="bold")
    y = 52
    for loop in plan.all_loops:
        y = _loop(root, loop, y) + 2 * _LINE
    if not plan.all_loops:
        _text(root, "The scheduler pipelined no loop of this kernel.", _MARGIN, y)
        y += _LINE
    background.set("height", str(y))
    root.attrib |= {"width": str(_WIDTH), "height": str(y), "viewBox": f"0 0 {_WIDTH} {y}"}
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def _add(parent: ElementTree.Element, tag: str, **attributes: str | float) -> ElementTree.Element:
    spelled = {name.replace("_", "-"): v if isinstance(v, str) else f"{v:.6g}" for name, v in attributes.items()}
    return ElementTree.SubElement(parent, tag, spelled)


def _text(parent: ElementTree.Element, text: str, x: float, y: float, **attributes: str | float) -> None:
    style = {"font_family": "DejaVu Sans Mono, Menlo, Consolas, monospace", "font_size": 12} | attributes
    _add(parent, "text", x=x, y=y, **style).text = printable(text)  # type: ignore[arg-type]


def _clipped(text: str, width: float) -> str:
    room = int(width / _CHARACTER)
    return text if len(text) <= room else text[: room - 1] + "…" if room > 4 else text[: min(room, 1)]


def _loop(root: ElementTree.Element, loop: LoopPlan, y: int) -> int:
    rows, interval = lanes(loop), loop.initiation_interval
    _text(root, heading(loop), _MARGIN, y)
    top = y + 32
    bottom = top + len(rows) * _LANE
    _text(root, "cycle", _MARGIN, top - 8, fill="#666666")
    for tick in range(_TICKS + 1):
        x = _LEFT + (_RIGHT - _LEFT) * tick / _TICKS
        _add(root, "line", x1=x, x2=x, y1=top - 3, y2=bottom, stroke="#dddddd")
        _text(root, str(tick * interval // _TICKS), x, top - 8, text_anchor="middle", fill="#666666")
    for number, lane in enumerate(rows):
        _text(root, _clipped(lane.name, _LEFT - _MARGIN), _MARGIN, top + number * _LANE + 19)
        for bar in lane.bars:
            _bar(root, bar, interval, top + number * _LANE + 3)
    steps, width = keyed_steps(loop), (_RIGHT - _MARGIN) / _LEGEND_COLUMNS
    height = cdiv(len(steps), _LEGEND_COLUMNS)
    for number, (key, step) in enumerate(steps):
        column, line = divmod(number, height)
        entry = _clipped(f"{key} (stage {step.time // interval}) {step.label}", width - _CHARACTER)
        _text(root, entry, _MARGIN + column * width, bottom + 26 + line * _LINE)
    return bottom + 8 + height * _LINE


def _bar(root: ElementTree.Element, bar: Bar, interval: int, y: int) -> None:
    scale, step = (_RIGHT - _LEFT) / interval, bar.step
    x, width = _LEFT + bar.start * scale, max((bar.stop - bar.start) * scale, 1.5)
    colour = _SHARED_COLOUR if bar.group is None else _GROUP_COLOURS[bar.group % len(_GROUP_COLOURS)]
    group = _add(root, "g")
    tip = f"{bar.key}: {step.label}; stage {step.time // interval}, {step.cycles} cycles"
    _add(group, "title").text = printable(tip)
    _add(group, "rect", x=x, y=y, width=width, height=_LANE - 6, fill=colour, stroke="#444444", stroke_width=0.6)
    if label := _clipped(f"{bar.key} {step.label}", width if width < 2 * _CHARACTER else width - 4):
        _text(group, label, x + min(3, (width - _CHARACTER) / 2), y + 16)
