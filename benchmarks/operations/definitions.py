"""What a row of the table is, and how the rows are found."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from benchmarks import operations
from benchmarks.harness import Baseline, Case
from benchmarks.harness import gradients as gradients


@dataclass(frozen=True, kw_only=True)
class Row:
    title: str
    group: str
    make_arrays: Callable
    """Gives fresh arguments for all the functions below."""
    call: Callable
    """Returns a new tensor, or a tuple of them."""
    less: Callable | None = None
    """A part of `call` that does not count, such as the forward pass. It is timed by itself and subtracted."""
    baseline: Baseline | None = None
    flop: float = 0
    bytes: float = 0
    """The least that a call must compute, and move to or from memory."""
    dtype: str = "bf16"
    """Of the GEMM operands, for the roofline."""
    reference: Callable | None = None
    """Gives what `call` does, in a wider type."""
    error: Callable | None = None
    """In place of `reference`: from the tuple of results, and the arrays, to a number that `tolerance` bounds."""
    tolerance: float = Case.tolerance
    row_norms: Callable = Case.row_norms

    def __post_init__(self):
        if (self.reference is None) == (self.error is None):
            raise ValueError(f"the row {self.title!r} needs either `reference` or `error`")


@dataclass(frozen=True)
class Bench:
    """Where rows run: on the GPU, or in a rehearsal on the CPU."""

    device: str
    seed: int | None = None
    """Of a random draw of shapes, whose rows then take the place of the fixed ones."""
    packages: tuple[str, ...] = ()
    """Other packages of `benchmarks`, whose rows likewise take their place."""
    is_alone: bool = False
    """Whether the baselines are left out."""
    draws: int = 4
    """How many shapes of each kind `benchmarks.models` draws."""

    def size(self, full, tiny):
        return full if self.device == "cuda" else tiny

    def normal(self, *shape, scale=1.0, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).mul_(scale).to(dtype)

    def compile(self, function, **options):
        """`torch.compile` for one shape, put off until the first call."""
        compiled = functools.cache(lambda: torch.compile(function, **{"dynamic": False} | options))
        return self.size(lambda *args, **kwargs: compiled()(*args, **kwargs), function)


def _modules(bench):
    """Triton twins are imported by the rows that call them, so that the rest runs without Triton."""
    for package in [importlib.import_module(f"benchmarks.{name}") for name in bench.packages] or [operations]:
        for name in (module.name for module in pkgutil.iter_modules(package.__path__)):
            if name[0] != "_" and not name.endswith("_triton"):
                yield name, importlib.import_module(f"{package.__name__}.{name}")


def find_rows(bench, only):
    """By module and title, the rows for which one of those, or the group, holds one of the texts in `only`."""
    found = {}
    for name, module in _modules(bench):
        rows = getattr(module, "rows" if bench.seed is None else "drawn_rows", None)
        for row in rows(bench) if rows else ():
            if (name, row.title) in found:
                raise ValueError(f"two rows of {name} have the title {row.title!r}")
            if any(text in place for text in only for place in (name, row.group, row.title)):
                found[name, row.title] = replace(row, baseline=None) if bench.is_alone else row
    return found
