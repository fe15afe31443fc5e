"""The launches of one call, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tiledsl.ir.launch import Expression, LaunchDescription, Repeat
from tiledsl.runtime.arrays import Arguments
from tiledsl.runtime.expressions import evaluate


def order_of(description: LaunchDescription) -> Sequence[int | Repeat]:
    return description.program or range(len(description.launches))


def runs(program: Sequence[int | Repeat], arguments: Arguments) -> Iterator[tuple[int, dict[str, int]]]:
    """The number of each launch or phase as it runs, with the indices of the loops around it."""

    def walk(steps: Sequence[int | Repeat], indices: dict[str, int]) -> Iterator[tuple[int, dict[str, int]]]:
        for each in steps:
            if isinstance(each, int):
                yield each, indices
                continue
            start, stop, step = (evaluate(x, {**arguments, **indices}) for x in (each.start, each.stop, each.step))
            for index in range(start, stop, step) if step else ():
                yield from walk(each.body, {**indices, each.index: index} if each.index else indices)

    return walk(program, {})


def repeats(program: Sequence[int | Repeat]) -> list[Repeat]:
    return [found for each in program if isinstance(each, Repeat) for found in (each, *repeats(each.body))]


def bounds(program: Sequence[int | Repeat]) -> list[Expression]:
    return [bound for each in repeats(program) for bound in (each.start, each.stop, each.step)]
