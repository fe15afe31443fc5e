"""The ways to run a call: each pick of its `tile.choice`s and `tile.auto`s that the kernel takes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend import Auto, Choice
from tiledsl.ir.nodes import Block, splat
from tiledsl.ir.table import writes_global
from tiledsl.jit.specialization import Request, Specialization, Specializations
from tiledsl.runtime.arrays import Arguments

MAX_COMBINATIONS = 256


class Candidate(NamedTuple):
    """One way to run a call."""

    specialization: Specialization
    picks: dict[str, int]
    """The number of the option taken for each `tile.choice`, and the size for each `tile.auto`."""
    changes: dict[str, Any]
    """Constraints on the plan, beyond the kernel's own."""


def _lines_on_tiles(candidate: Candidate) -> set[tuple[str, int]]:
    ops = candidate.specialization.kernel.body.walk()
    on_tiles = (op for op in ops if writes_global(op) or any(result.is_tile for result in op.results))
    return {(op.location.file, op.location.line) for op in on_tiles if op.location}


class Choices:
    """Those that a call leaves open."""

    def __init__(self, specializations: Specializations, values: Mapping[str, Any], arguments: Arguments) -> None:
        self.specializations, self.values, self.arguments = specializations, values, arguments
        self.options = {name: value.options for name, value in values.items() if isinstance(value, Choice)}
        self.autos = [name for name in self.options if isinstance(values[name], Auto)]

    def candidate(self, picks: Mapping[str, int]) -> Candidate:
        picked = {name: pick if name in self.autos else self.options[name][pick] for name, pick in picks.items()}
        request = Request(self.specializations.source, {**self.values, **picked}, self.arguments)
        request.chosen = picks.keys()
        return Candidate(self.specializations.get(request), dict(picks), {})

    def traced(self, picks: Mapping[str, int]) -> Candidate | None:
        with contextlib.suppress(Error):
            found = self.candidate(picks)
            return None if _is_refuted(found.specialization.kernel.body) else found
        return None

    def resized(self, base: Candidate, sizes: Mapping[str, int]) -> Candidate | None:
        """None also if a line of `base` no longer runs, as at BK=16 in `range(BK // 32)`. That would look fastest."""
        found = self.traced({**base.picks, **sizes})
        return found if found and _lines_on_tiles(base) <= _lines_on_tiles(found) else None

    def combinations(self) -> Iterator[Candidate]:
        """The picks of the `tile.choice`s that can be traced, each when it is asked for, with any sizes that can."""
        counts = {name: len(options) for name, options in self.options.items() if name not in self.autos}
        if (count := math.prod(counts.values())) > MAX_COMBINATIONS:
            raise error(Code.LIMIT, f"the choices make {count} combinations, and the limit is {MAX_COMBINATIONS}")
        for numbers in itertools.product(*map(range, counts.values())):
            yield from itertools.islice(self.sized(dict(zip(counts, numbers, strict=True))), 1)

    def sized(self, picks: Mapping[str, int]) -> Iterator[Candidate]:
        """`picks` with the other `tile.auto`s all of one size, and then with one of them different."""
        names = [name for name in self.autos if name not in picks]
        sizes = self.options[names[0]] if names else (0,)
        alike = [dict.fromkeys(names, size) for size in sizes]
        unlike = (each | {name: size} for each in alike[:2] for name in names for size in sizes if size != each[name])
        return filter(None, (self.traced({**picks, **each}) for each in itertools.chain(alike, unlike)))

    def any_accepted(self) -> Specialization | None:
        """For the interpreter, which has no schedule to rank: the first options, and sizes that pass the asserts."""
        sized = self.sized({name: 0 for name in self.options if name not in self.autos}) if self.autos else ()
        return next((each.specialization for each in sized if each.specialization.accepts(self.arguments)), None)


def _is_refuted(block: Block) -> bool:
    """Whether an assert in a loop is false whatever the data. It fails only if the loop runs, and a GPU skips it."""
    return any(
        splat(op.operands[0]) is False if op.name == "assert" else op.name != "if" and any(map(_is_refuted, op.regions))
        for op in block.ops
    )
