"""The search for a counterexample: a small call on which the interpreter shows a fault.

The model checker may report a fault on an infeasible path. So a fault refutes a kernel only when small sizes are found
on which the scheduled interpreter, which shares no code with the model checker, fails too.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import random
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.integers import round_up
from tiledsl.ir.control_flow import controls
from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Block, KernelIR, Number, Op, Value
from tiledsl.ir.table import is_control_flow, is_elementwise, is_loop
from tiledsl.ir.types import ArrayType
from tiledsl.passes.rewrite import Rewriter
from tiledsl.semantics import as_array, evaluate, numpy_dtype
from tiledsl.sim.interpreter import run, run_all_at_once
from tiledsl.verifier.footprints import Site, equations, sites_of
from tiledsl.verifier.report import Counterexample
from tiledsl.verifier.symbolic_values import SymbolicValues, is_integer_scalar

_FAULTS = (Code.PROTOCOL, Code.DEADLOCK, Code.RACE, Code.UNWRITTEN, Code.OUT_OF_BOUNDS)
_MOST_ELEMENTS = 1 << 25
_MOST_ITERATIONS = 6_000
"""Over all loops and attempts together. With large tiles an iteration counts as several."""
_ELEMENTS_PER_ITERATION = 2048
_MOST_ATTEMPTS = 60
_SMALL_TILE = 256


def replay(kernel: KernelIR, call: Counterexample) -> None:
    """Run a call in the scheduled interpreter. A counterexample raises the `Error` that it shows."""
    sites = sites_of(kernel) if call.watched else []
    watched = {sites[place].op for place in call.watched or ()}
    with contextlib.redirect_stdout(io.StringIO()):
        arguments = arguments_of(kernel, call)
        run(kernel, arguments, seed=call.seed, blocks=1, watched=watched, spins=call.watched is not None)


def arguments_of(kernel: KernelIR, call: Counterexample) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(call.scalars)
    for param in kernel.params:
        if isinstance(param.type, ArrayType) and param.name:
            shape, dtype = _shape(param.type, call.sizes), numpy_dtype(param.dtype)
            if param.type.same_as:
                arguments[param.name] = arguments[param.type.same_as]
            elif param.name in call.contents:
                first, step = call.contents[param.name]
                arguments[param.name] = (first + step * np.arange(math.prod(shape))).reshape(shape).astype(dtype)
            else:
                arguments[param.name] = np.zeros(shape, dtype)
    return arguments


def _shape(array: ArrayType, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[size] if isinstance(size, str) else size or 0 for size in array.shape]


def first_failing(
    kernel: KernelIR, calls: Iterable[Counterexample], codes: Container[Code] = _FAULTS
) -> tuple[Counterexample, Diagnostic] | None:
    metered = _Metered(kernel)
    bounded = metered.run()
    for call in itertools.islice(calls, _MOST_ATTEMPTS):
        if _elements(kernel, call) > _MOST_ELEMENTS:
            continue
        try:
            replay(bounded, call)
        except Error as failure:
            if (found := failure.diagnostics[0]).code in codes:
                waits = found.message.removeprefix("deadlock: ").split("; ") if found.code == Code.DEADLOCK else []
                return replace(call, waits=tuple(waits)), found
        except (MemoryError, OverflowError, ValueError):
            continue  # NumPy cannot hold some array that the kernel derives, so this call shows nothing.
        except _OutOfIterations:
            break
    return None


def ends_all_at_once(kernel: KernelIR, call: Counterexample) -> bool:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run_all_at_once(_Metered(kernel).run(), arguments_of(kernel, call))
    except (Error, _OutOfIterations):
        return False
    return True


def first_collision(
    kernel: KernelIR, calls: Iterable[Counterexample], sites: Iterable[Site], code: Code
) -> tuple[Counterexample, Diagnostic] | None:
    """A race among `sites`. Storing equal bits is no race, so each call is also tried with distinct elements."""
    ops = {site.op for site in sites}
    watched = tuple(place for place, site in enumerate(sites_of(kernel)) if site.op in ops)
    arrays = [param for param in kernel.params if isinstance(param.type, ArrayType) and not param.type.same_as]
    ramps = {param.name or "": (1, 1) for param in arrays}
    tried = (
        replace(call, contents=contents, watched=watched)
        for call in (calls if watched else ())
        for contents in (call.contents, {**ramps, **call.contents})
    )
    found = first_failing(kernel, tried, [code])
    return found and (found[0], found[0].annotate(found[1]))


class _OutOfIterations(BaseException):
    pass


class _Metered(Rewriter):
    """Add a counter to every loop, since made-up data may keep one going for ever."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self._bodies = {op.regions[-1] for op in kernel.body.walk() if is_loop(op)}
        tiles = (math.prod(value.shape) for op in kernel.body.walk() for value in op.results if value.is_tile)
        self._iterations, self._weight = 0, 1 + max(tiles, default=0) // _ELEMENTS_PER_ITERATION

    def _count(self, zero: Any) -> Any:
        self._iterations += self._weight
        if self._iterations > _MOST_ITERATIONS:
            raise _OutOfIterations
        return zero

    def inline(self, block: Block) -> list[Value]:
        if block in self._bodies:
            self.builder.emit("inline_ptx", self.builder.constant(0), text="", dtype=int64, twin=self._count)
        return super().inline(block)


@dataclass(frozen=True)
class _Plan:
    trip_count: int
    iterations: int
    short: bool = False
    """Whether the last tile is partial."""
    chosen: Mapping[Value, int] = field(default_factory=dict)
    on_every_axis: bool = False

    def amount(self, value: Value, unit: int) -> int:
        if value in self.chosen:
            return self.chosen[value] if self.short else round_up(self.chosen[value], unit)
        return max(self.trip_count * unit - self.short * (unit - 1), 0)


class Calls:
    """Candidate calls, in which each size is a small multiple of the tile that loops and grids step through it by."""

    def __init__(self, symbolic: SymbolicValues) -> None:
        self._kernel = kernel = symbolic.kernel
        self._ranges, uses = symbolic.ranges, symbolic.uses
        self._inputs = [value for value in (*kernel.sizes.values(), *kernel.params) if is_integer_scalar(value)]
        ops = [*kernel.body.walk()]
        grids = {arg for op in ops if op.name == "grid" for arg in op.regions[0].args}
        tested = [value for op in ops if is_control_flow(op) and op.name != "grid" for value in controls(op)]
        tested += [part for op in ops if op.name in ("view", "skip") for part in op.operands[1:]]
        self._tested = uses.sources(tested, stop=grids.__contains__)
        self._counted = uses.sources(value for op in ops if op.name == "grid" for value in controls(op))
        self._on_place = not grids.isdisjoint(self._tested)
        self._data = [param for param in kernel.params if param in self._tested and isinstance(param.type, ArrayType)]
        self._depth = max((op.attrs["depth"] for op in ops if op.name == "pipeline"), default=1)
        self._units: dict[Value, int] = {}
        for op in sorted((op for op in ops if _step(op) > 1), key=_step):
            for value in uses.sources(op.operands[:2], stop=lambda value: value in grids or value in self._units):
                self._units.setdefault(value, _step(op))

    def near(self, least: Mapping[Value, int], iterations: int) -> Iterator[Counterexample]:
        """First a call with this many grid iterations and the inputs in `least`, then variations and random calls."""
        rng, most = random.Random(0), min(2 * self._depth + 4, 24)
        plans = [_Plan(1, iterations, short, least) for short in (False, True)]
        plans += [_Plan(n, iterations, short) for n in (1, 2, 3, 0, 4, 5, most) for short in (False, True)]
        plans += [_Plan(n, most, n % 2 == 0) for n in (1, 2, 0, 3, most)]
        seen = []
        for attempt in range(_MOST_ATTEMPTS):
            if attempt < len(plans):
                plan = plans[attempt]
            else:
                each = {value: rng.randrange(most * self._units.get(value, 1)) for value in self._inputs}
                plan = _Plan(rng.randrange(most), rng.choice((1, 2, 3, 5)), rng.random() < 0.5, each)
            amounts = {array.name or "": plan.amount(array, self._units.get(array, 1)) for array in self._data}
            contents = {name: ((n, 0), (0, n), (n, 1))[attempt % 3] for name, n in amounts.items()}
            call = self.call(self._numbers(plan), contents)
            # If control flow depends on the grid indices, another seed gives another order, which is worth a try.
            if call not in seen or self._on_place:
                seen.append(call)
                yield replace(call, seed=attempt)

    def across_the_grid(self) -> Iterator[Counterexample]:
        """Calls with several iterations along every axis."""
        counts = (2, 4, 12) if math.prod(self._units.values()) <= _SMALL_TILE else (2, 4)
        for count, step in itertools.product(counts, (0, 1) if self._data else (0,)):
            numbers = self._numbers(_Plan(count, count, on_every_axis=True))
            yield self.call(numbers, {array.name or "": (1, step * self._units.get(array, 1)) for array in self._data})

    def call(self, numbers: Mapping[Value, int], contents: Mapping[str, tuple[int, int]]) -> Counterexample:
        sizes = {name: numbers[size] for name, size in self._kernel.sizes.items()}
        scalars = (param for param in self._kernel.params if not isinstance(param.type, ArrayType))
        return Counterexample(sizes, {param.name or "": numbers.get(param, 1.0) for param in scalars}, contents)

    def _numbers(self, plan: _Plan) -> dict[Value, int]:
        numbers, iterations = {}, plan.iterations
        extents = {size for array in self._data if isinstance(array.type, ArrayType) for size in array.type.shape}
        for value in self._inputs:
            unit, known = self._units.get(value, 1), self._ranges.of(value)
            if value in self._tested:
                wanted = plan.amount(value, unit)
            elif value in self._counted:
                wanted, iterations = iterations * unit, iterations if plan.on_every_axis else 1 + self._on_place
            else:
                wanted = 64 if value.name in extents or plan.on_every_axis else unit
            multiple = known.divisor or 1
            numbers[value] = min(round_up(max(wanted, known.low), multiple), known.high)
        # Satisfy each required `==` of which one side is an input. The interpreter rejects a call that breaks any
        # other.
        for op in self._kernel.body.ops * 2:
            for equation in equations(op.operands[0]) if op.name == "require" else ():
                side, other = sorted(equation, key=lambda v: (v not in numbers, v in self._tested, v in self._counted))
                if side in numbers and (number := _scalars(self._kernel, numbers).get(other, -1)) >= 0:
                    numbers[side] = int(number)
        return numbers


def _step(op: Op) -> int:
    step = op.operands[2] if op.name == "for" else op.operands[1] if op.name in ("cdiv", "floordiv") else None
    return abs(int(step.constant)) if step and is_integer_scalar(step) and step.constant else 0


def _scalars(kernel: KernelIR, inputs: Mapping[Value, Number]) -> dict[Value, Number]:
    """The scalars outside all loops and branches that follow from the inputs."""
    known = dict(inputs)
    for op in itertools.chain(kernel.body.ops, *(role.regions[0].ops for role in kernel.roles)):
        if op.name == "constant":
            known[op.result] = op.attrs["value"]
        elif is_elementwise(op) and op.name != "inline_ptx" and all(v in known for v in op.operands):
            args = [as_array(known[operand], operand.dtype) for operand in op.operands]
            known[op.result] = evaluate(op.name, args, op.attrs, op.result.dtype).item()
    return known


def _elements(kernel: KernelIR, call: Counterexample) -> float:
    """The elements of a call's arrays, and the iterations of its grid, which the interpreter lists."""
    given = {**call.sizes, **call.scalars}
    inputs = (*kernel.sizes.values(), *kernel.params)
    known = _scalars(kernel, {value: given[value.name or ""] for value in inputs if value.is_scalar})
    arrays = (param.type for param in kernel.params if isinstance(param.type, ArrayType))
    shapes: list[Iterable[float]] = [_shape(array, call.sizes) for array in arrays]
    for op in kernel.body.walk():
        if op.name in ("scratch", "grid"):
            shapes.append([known.get(size, 1) for size in (controls(op) if op.regions else op.operands)])
    # NumPy refuses a huge shape even if it is empty, so a size of 0 counts as 1.
    return sum(math.prod(max(size, 1) for size in shape) for shape in shapes)
