"""The cases of a test: a list that aims at each kind of mistake in turn, some random ones, and the largest last."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tiledsl.jit.sizes import SMALL, spell_sizes, typical_sizes
from tiledsl.testing.guard_bands import LAYOUTS
from tiledsl.testing.inputs import DISTRIBUTIONS
from tiledsl.testing.sizes import Sizes, SizeSpace

_PAST_A_PIPELINE = 10
"""A tile count that wraps around the deepest pipeline."""
_LONG = 1024
"""A tile count at which the rounding error of a narrow accumulator shows."""
_MANY = 400
"""A tile count at which each persistent block takes several on a GPU."""


@dataclass(frozen=True)
class Case:
    sizes: Sizes
    distribution: str = "normal"
    layout: str = LAYOUTS[0]
    seed: int = 0
    repeated: bool = False
    """It is run under several interleavings."""

    def __str__(self) -> str:
        sizes = f"{spell_sizes(self.sizes)}, " if self.sizes else ""
        return f"{sizes}{self.distribution} values, {self.layout} arrays"


def cases(space: SizeSpace, random_cases: int, seed: int, on_gpu: bool) -> Iterator[Case]:
    rng, seen = random.Random(seed), set()
    drawn = (_random(space, rng) for _ in range(random_cases))
    wanted = itertools.chain(_aimed(space, rng), drawn, _wide(space, 6 if on_gpu else 1))
    for number, (case, keep) in enumerate(wanted):
        sizes = space.near(case.sizes, keep)
        if sizes is not None and (key := (*sizes.values(), case.distribution, case.layout)) not in seen:
            seen.add(key)
            yield replace(case, sizes=sizes, seed=(seed << 20) + number)


def _aimed(space: SizeSpace, rng: random.Random) -> Iterator[tuple[Case, list[str]]]:
    """Each case, with the sizes that it is about."""

    def each(size: Callable[[int], int]) -> dict[str, int]:
        return {name: size(tiles[-1]) for name, tiles in space.tiles.items()}

    def ragged(count: int) -> dict[str, int]:
        return each(lambda tile: count * tile + rng.randrange(1, tile) if tile > 1 else rng.randint(2, count + 1))

    yield Case(ragged(2), repeated=True), []
    for size in (lambda tile: 1, lambda tile: max(tile - 1, 2), lambda tile: tile + 1, lambda tile: 2 * tile):
        yield Case(each(size)), []
    yield Case(each(lambda tile: tile)), []
    for distribution in [*DISTRIBUTIONS, "mixed"]:
        yield Case(ragged(1), distribution), []
    typical = typical_sizes(space.subject.ir)
    for name, tiles in space.tiles.items():
        tile, few = tiles[-1], each(lambda tile: min(max(tile - 1, 1), 17))
        yield Case(ragged(1) | {name: 0}), [name]
        if typical[name] == SMALL and tile == 1:
            yield Case(each(lambda tile: min(tile, 17)) | {name: _PAST_A_PIPELINE + 1}), [name]
            continue
        yield (
            Case(each(lambda tile: tile + (tile > 1)) | {name: _PAST_A_PIPELINE * tile + 1}, "rising", repeated=True),
            [name],
        )
        count = _LONG if name in space.subject.survey.looped else 3 * _PAST_A_PIPELINE
        yield Case(few | {name: count * tile + tile // 2}, "positive"), [name]
    for layout in LAYOUTS[1:]:
        yield Case(ragged(1), layout=layout), []


def _wide(space: SizeSpace, pairs: int) -> Iterator[tuple[Case, list[str]]]:
    """Many tiles along two sizes at once, those with the largest tiles first. These cost most."""
    few = {name: tiles[-1] + (tiles[-1] > 1) for name, tiles in space.tiles.items()}
    names = sorted(few, key=lambda name: -few[name])
    for pair in itertools.islice(itertools.combinations(names, 2), pairs):
        wide = {name: round(_MANY**0.5) * space.tiles[name][-1] - 1 for name in pair}
        yield Case(few | wide, repeated=True), list(pair)


def _random(space: SizeSpace, rng: random.Random) -> tuple[Case, list[str]]:
    sizes = {
        name: rng.choice(space.edges(name)[1:]) if rng.random() < 0.6 else rng.randint(1, 3 * tiles[-1])
        for name, tiles in space.tiles.items()
    }
    return Case(sizes, rng.choice([*DISTRIBUTIONS, *["mixed"] * 4])), []


def try_smaller(case: Case, space: SizeSpace, fails: Callable[[Case], bool]) -> None:
    """Give `fails` ever simpler forms of a failing case: plain values and strides, then smaller sizes."""
    for plain in ({"layout": LAYOUTS[0]}, {"distribution": "normal"}):
        simpler = replace(case, **plain)  # type: ignore[arg-type]
        case = simpler if simpler != case and fails(simpler) else case

    def attempt(name: str, size: int) -> bool:
        nonlocal case
        sizes = space.accepted({**case.sizes, name: size}, [name])
        smaller = sizes and sizes[name] < case.sizes[name] and all(sizes[n] <= case.sizes[n] for n in sizes)
        if sizes and smaller and fails(replace(case, sizes=sizes)):
            case = replace(case, sizes=sizes)
            return True
        return False

    # The smallest sizes go first, since they cost least to try, and make the rest cheaper.
    for name in sorted(space.tiles, key=lambda name: case.sizes[name] / space.tiles[name][-1]):
        passing = 0
        for size in space.edges(name)[1:]:
            if size >= case.sizes[name] or attempt(name, size):
                break
            passing = size
        while case.sizes[name] - passing > (1 if passing < space.edges(name)[-1] else passing // 8 + 1):
            middle = (case.sizes[name] + passing) // 2
            passing = passing if attempt(name, middle) else middle
