"""A plan as text, with a timeline of each loop."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.passes.plan import LoopPlan, Plan
from tiledsl.plans.timeline import Lane, heading, keyed_steps, lanes, printable

_TICKS = 4
_LEAST_COLUMNS = 32


def _summary(plan: Plan) -> Plan:
    """Names are cleaned, since a line break in one would pass for a line of the summary."""
    roles = tuple(replace(role, name=printable(role.name)) for role in plan.roles)
    pipelines = tuple(replace(pipeline, name=printable(pipeline.name)) for pipeline in plan.pipelines)
    order = plan.traversal
    # A rasterization band means nothing without a second grid axis.
    order = replace(order, band=1) if order and len(order.order) < 2 else order
    order = order if order and order.order else None
    waits = tuple(
        replace(x, role=printable(x.role), place=printable(x.place), cause=printable(x.cause)) for x in plan.waits
    )
    phases = tuple(map(_summary, plan.phases))
    return replace(plan, roles=roles, pipelines=pipelines, loops=(), traversal=order, phases=phases, waits=waits)


def describe(plan: Plan, width: int = 120) -> str:
    loops = (f"{heading(loop)}\n\n{draw(loop, width)}\n\n{_legend(loop)}" for loop in plan.all_loops)
    return "\n\n".join([str(_summary(plan)), *loops])


def draw(loop: LoopPlan, width: int = 120) -> str:
    rows, interval = lanes(loop), loop.initiation_interval
    margin = max((len(lane.name) for lane in rows), default=5)
    columns = max(width - margin - 5, _LEAST_COLUMNS) // _TICKS * _TICKS
    axis = "".join(f"{tick * interval // _TICKS:<{columns // _TICKS}}" for tick in range(_TICKS))
    lines = [f"  {'cycle':{margin}}  {axis}".rstrip()]
    return "\n".join(lines + [f"  {lane.name:{margin}} |{_cells(lane, interval, columns)}|" for lane in rows])


def _cells(lane: Lane, interval: int, columns: int) -> str:
    """A bar is its key, then as much of its name as fits, then `=`. A crowded key moves to the right."""
    cells, next_free = [" "] * columns, 0
    bars = sorted(lane.bars, key=lambda bar: bar.start)
    for number, bar in enumerate(bars):
        left = max(min(max(bar.start * columns // interval, next_free), columns - len(bars) + number), 0)
        length = max(bar.stop * columns // interval - left, 1)
        # A wide character would push the rest of the lane out of line.
        name = printable(bar.step.label).encode("ascii", "replace").decode()
        text = f"{bar.key} {name} " if len(name) + 3 <= length else f"{bar.key} {name[: length - 4]}~ "
        cells[left : left + length] = (text if length > min(len(name) + 2, 7) else bar.key).ljust(length, "=")
        next_free = left + 1
    return "".join(cells)


def _legend(loop: LoopPlan) -> str:
    interval = loop.initiation_interval
    rows: list[tuple[str, ...]] = [("", "step", "issued by", "unit", "stage", "cycle", "takes")]
    for key, step in keyed_steps(loop):
        numbers = (*divmod(step.time, interval), step.cycles)
        rows.append((key, *map(printable, (step.label, step.agent, step.unit)), *map(str, numbers)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "".join(f"  {cell:{'<>'[column > 3]}{widths[column]}}" for column, cell in enumerate(row)) for row in rows
    )


def speed(seconds: float, flop: float, size: float) -> str:
    """A time, with the rates at which it does `flop` and moves `size` bytes."""
    parts = [f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"]
    if seconds and flop:
        parts.append(f"{flop / seconds / 1e12:.3g} TFLOP/s")
    if seconds and size:
        parts.append(f"{size / seconds / 1e9:.0f} GB/s")
    return ", ".join(parts)
