"""A random test as data: a kernel's statements, its arguments and its options."""

import re
import textwrap
from dataclasses import dataclass, field

import numpy as np

from tests.faults.views import integers, place
from tests.fuzz.extremes import extreme_values
from tiledsl.ir.dtypes import BY_NAME
from tiledsl.semantics import numpy_dtype


@dataclass(frozen=True)
class Statement:
    text: str
    body: tuple["Statement", ...] | None = None
    orelse: tuple["Statement", ...] = ()
    defines: tuple[str, ...] = ()
    simpler: str | None = None
    """A statement that defines the same variable from nothing, for shrinking."""

    def source(self):
        def block(statements):
            return textwrap.indent("\n".join(statement.source() for statement in statements) or "pass", "    ")

        text = self.text if self.body is None else f"{self.text}\n{block(self.body)}"
        return f"{text}\nelse:\n{block(self.orelse)}" if self.orelse else text


@dataclass(frozen=True)
class ArraySpec:
    """An array of whole numbers up to `bound` in size. Two parameters with one spec get the same array."""

    number: int
    dtype: str
    shape: tuple[int, ...]
    placement: str
    bound: int | None
    """With None, it holds extreme values instead."""
    seed: int = 0

    def build(self):
        dtype = numpy_dtype(BY_NAME[self.dtype])
        if self.bound is None:
            return place(extreme_values(self.shape, dtype, self.seed), self.placement)
        if self.placement == "broadcast":
            return np.broadcast_to(place(integers((1, *self.shape[1:]), dtype, self.bound, self.seed)), self.shape)
        return place(integers(self.shape, dtype, self.bound, self.seed), self.placement)

    def __str__(self):
        values = f"values up to {self.bound}" if self.bound else "extreme values"
        return f"array {self.number}: {self.dtype}{list(self.shape)}, {self.placement}, {values}"


def mentions(text, name):
    return re.search(rf"(?<![\w.]){name}\b", text) is not None


@dataclass(frozen=True)
class Case:
    seed: int
    body: tuple[Statement, ...]
    parameters: dict[str, ArraySpec | int]
    options: dict[str, int | bool | tuple[str, ...]] = field(default_factory=dict)
    """Those of `with_options`, except that `plan` lists the changes that make a random plan."""
    family: str = "whole numbers"
    """Or another of `FAMILIES`."""

    def used_parameters(self):
        text = "\n".join(statement.source() for statement in self.body)
        return {name: spec for name, spec in self.parameters.items() if mentions(text, name)}

    def source(self):
        function = Statement(f"def fuzz({', '.join(self.used_parameters())}):", self.body)
        return f"import math\n\nimport tiledsl as tile\n\n\n@tile.kernel\n{function.source()}\n"

    def arguments(self):
        """Fresh arguments, which are the same each time."""
        specs = self.used_parameters()
        arrays = {spec: spec.build() for spec in specs.values() if isinstance(spec, ArraySpec)}
        return {name: arrays.get(spec, spec) for name, spec in specs.items()}

    def __str__(self):
        notes = [f"# {name} = {spec}" for name, spec in self.used_parameters().items()]
        return "\n".join([f"# seed {self.seed}, options {self.options}", *notes, self.source()])
