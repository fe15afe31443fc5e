"""What a comparison found, as data, text and JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from tiledsl.diagnostics import Diagnostic
from tiledsl.diagnostics.render import as_json, render
from tiledsl.plans.timeline import printable
from tiledsl.semantics import Array
from tiledsl.testing.cases import Case

_LISTED_TILES, _KEPT_TILES = 8, 1000
_MAP_ROWS, _MAP_COLUMNS = 16, 48


@dataclass(frozen=True)
class Tiles:
    """The tiles of an array that hold a wrong element."""

    shape: tuple[int, ...]
    grid: tuple[int, ...]
    """How many there are along each axis."""
    count: int
    wrong: tuple[tuple[int, ...], ...]
    """The coordinates of the first thousand wrong tiles."""

    @staticmethod
    def of(wrong: Array, shape: tuple[int, ...] | None) -> Tiles:
        shape = shape or tuple(max(size, 1) for size in wrong.shape)
        for axis, side in enumerate(shape):
            wrong = np.logical_or.reduceat(wrong, range(0, wrong.shape[axis], side), axis)
        numbers = np.argwhere(wrong)
        return Tiles(shape, wrong.shape, len(numbers), tuple(map(tuple, numbers[:_KEPT_TILES].tolist())))

    def __str__(self) -> str:
        listed = ", ".join(str(list(tile)) for tile in self.wrong[:_LISTED_TILES]) + ", ..." * (
            self.count > _LISTED_TILES
        )
        lines = [f"{self.count} of {math.prod(self.grid)} tiles of shape {list(self.shape)} are wrong: {listed}"]
        axes = [axis for axis, count in enumerate(self.grid) if count > 1]
        if len(axes) == 2 and self.grid[axes[0]] <= _MAP_ROWS and self.grid[axes[1]] <= _MAP_COLUMNS:
            marked = {(tile[axes[0]], tile[axes[1]]) for tile in self.wrong}
            for row in range(self.grid[axes[0]]):
                lines.append("  " + " ".join(".X"[(row, column) in marked] for column in range(self.grid[axes[1]])))
        return "\n".join(lines)


@dataclass(frozen=True)
class Failure:
    kind: Literal["mismatch", "input", "guard", "error"]
    """A wrong result, a changed input, a write outside an array, or a run that ended in `diagnostics`."""
    case: Case
    message: str
    array: str | None = None
    tiles: Tiles | None = None
    help: str | None = None
    diagnostics: tuple[Diagnostic, ...] = ()

    def __str__(self) -> str:
        lines = [printable(f"smallest failing case: {self.case}"), printable(self.message)]
        lines += [str(self.tiles)] * bool(self.tiles) + list(map(render, self.diagnostics))
        return "\n".join(lines + [f"help: {self.help}"] * bool(self.help))


@dataclass(frozen=True)
class Comparison:
    """It is true if the kernel passed."""

    kernel: str
    reference: str | None
    """None if the kernel was only compared with its own source."""
    backend: str
    cases: int
    """How many cases were judged, up to the first failure."""
    skipped: Mapping[str, int]
    """How many cases were skipped, for each reason."""
    share: float
    """The most of its tolerance that a passing case took."""
    failure: Failure | None
    """The smallest failure that was found."""
    first_failure: Failure | None = None
    """The larger one that it was shrunk from, whose pattern of wrong tiles may say more."""

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        against = f"`{self.reference}`" if self.reference else "its own source"
        where = f"on the {'GPU' if self.backend == 'gpu' else f'{self.backend} back end'}"
        if self.failure:
            lines = [printable(f"FAILED: `{self.kernel}` against {against}, {where}"), str(self.failure)]
            if (first := self.first_failure) and first.tiles:
                lines += ["", printable(f"first failing case: {first.case}"), str(first.tiles)]
            return "\n".join(lines)
        lines = [f"passed: `{self.kernel}` agrees with {against} in {self.cases} cases {where}"]
        lines.append(f"its worst error is {self.share:.0%} of the tolerance")
        lines += [f"skipped {count}: {reason}" for reason, count in self.skipped.items()]
        if not self.reference:
            lines.append("there is no reference, so this does not show that the source computes what you meant")
        return "\n".join(map(printable, lines))

    def as_json(self) -> dict[str, Any]:
        record = {"passed": self.passed, **asdict(self)}
        for name, failure in (("failure", self.failure), ("first_failure", self.first_failure)):
            if failure:
                record[name]["diagnostics"] = list(map(as_json, failure.diagnostics))
        return record
