"""One initiation interval of a loop's steady state, as lanes of bars: one for each warpgroup, loader and unit.

Every iteration is the last one shifted by the interval, so times are taken modulo it. With an interval of 2048, a step
of 528 cycles at 1123 runs from 1123 to 1651 on the first of two warpgroups, and from 99 to 627 on the second.
"""

from __future__ import annotations

import string
from dataclasses import dataclass

from tiledsl.passes.plan import LoopPlan, StepPlan
from tiledsl.passes.scheduler.op_costs import TENSOR


@dataclass(frozen=True)
class Bar:
    """A step's time on a lane. A step that wraps around the end of the interval has two bars."""

    key: str
    step: StepPlan
    group: int | None
    """The warpgroup that it works for; None when it serves all."""
    start: int
    stop: int


@dataclass(frozen=True)
class Lane:
    name: str
    bars: tuple[Bar, ...]


def printable(text: str) -> str:
    """Names are the user's, and neither a terminal nor XML can hold control characters."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def heading(loop: LoopPlan) -> str:
    place = f"at line {loop.line}" if loop.line else str(loop.number)
    stages = f"{loop.stages} stage{'s' * (loop.stages > 1)}"
    return printable(
        f"loop {place}: an iteration every {loop.initiation_interval} cycles in {stages}, {loop.proof} "
        f"(bound {loop.bound}, by the {loop.bottleneck})"
    )


def keyed_steps(loop: LoopPlan) -> list[tuple[str, StepPlan]]:
    """The steps in the order of their start within an iteration, each with a character that stands for it."""
    keys = string.ascii_uppercase + string.ascii_lowercase
    return [(keys[n : n + 1] or "#", step) for n, step in enumerate(sorted(loop.steps, key=lambda step: step.time))]


def lanes(loop: LoopPlan) -> list[Lane]:
    interval = loop.initiation_interval
    agents: dict[str, list[Bar]] = {}
    units: dict[str, list[Bar]] = {}
    for key, step in keyed_steps(loop):
        repeated = step.agent == "compute" if step.agent else step.unit == TENSOR
        for group in range(loop.groups) if repeated else (None,):
            start = (step.time + (group or 0) * interval // loop.groups) % interval
            stop = start + min(max(step.cycles, 1), interval)
            bars = [Bar(key, step, group, start, min(stop, interval))]
            bars += [Bar(key, step, group, 0, stop - interval)] * (stop > interval)
            if step.agent:
                several = group is not None and loop.groups > 1
                agents.setdefault(f"warpgroup {group}" if several else step.agent, []).extend(bars)
            if step.unit:
                units.setdefault(step.unit, []).extend(bars)
    by_itself = {step.unit for step in loop.steps if not step.agent}
    ordered = [*agents.items(), *sorted(units.items(), key=lambda item: (item[0] not in by_itself, item[0]))]
    return [Lane(printable(name), tuple(bars)) for name, bars in ordered]
