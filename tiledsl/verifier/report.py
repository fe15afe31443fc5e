"""What the verifier answers: a verdict for each property, and the diagnostics that explain it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tiledsl.diagnostics import Code, Diagnostic, Location, Related
from tiledsl.ir.nodes import Number, Op

Verdict = Literal["proved", "refuted", "unknown"]
WITHIN, BETWEEN = "protocol within roles", "protocol between roles"
_WORST_FIRST: tuple[Verdict, ...] = ("refuted", "unknown", "proved")


@dataclass(frozen=True)
class Counterexample:
    """A call on which the kernel goes wrong, when one block takes the whole grid."""

    sizes: Mapping[str, int]
    scalars: Mapping[str, Number]
    contents: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Element `i` of an array, in row-major order, is `first + i * step`. The other arrays hold zeros."""
    seed: int = 0
    waits: tuple[str, ...] = ()
    """In a deadlock, what each role waits for."""
    watched: tuple[int, ...] | None = None
    """Unless None, a replay reports spin loops, and races among the accesses with these indices in `sites_of`."""

    def __str__(self) -> str:
        numbers = [f"{name} = {value}" for name, value in {**self.sizes, **self.scalars}.items()]
        arrays = [f"{name} = [{a}, {a + step}, ...]" for name, (a, step) in self.contents.items()]
        return ", ".join(numbers + arrays) or "any arguments"

    def annotate(self, diagnostic: Diagnostic) -> Diagnostic:
        return replace(diagnostic, message=f"{diagnostic.message} (with {self})")


@dataclass(frozen=True)
class Property:
    name: str
    verdict: Verdict
    assumptions: tuple[str, ...] = ()
    witness: Counterexample | None = None
    """The counterexample. A refutation has none if a static rule is broken, as with a type error."""


@dataclass(frozen=True)
class Report:
    properties: tuple[Property, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def verdict(self) -> Verdict:
        return min((each.verdict for each in self.properties), key=_WORST_FIRST.index, default="proved")

    def __getitem__(self, name: str) -> Property:
        return {each.name: each for each in self.properties}[name]

    def __add__(self, other: Report) -> Report:
        return Report(self.properties + other.properties, self.diagnostics + other.diagnostics)


def related(*notes: tuple[Op, str]) -> tuple[Related, ...]:
    return tuple(Related(op.location, label) for op, label in notes if op.location)


def unproved(message: str, location: Location | None, help: str, notes: tuple[Related, ...] = ()) -> Diagnostic:
    return Diagnostic(Code.UNPROVED, message, location, help, notes, "warning")
