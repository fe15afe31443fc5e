"""One pass of a formula, forward or backward: its plan for a class of calls, its source, and running that."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tiledsl as tile
from tiledsl.diagnostics import Code, Error
from tiledsl.fusion.emission.programs import Interface, Launch, Program, write_program
from tiledsl.fusion.graph.nodes import Expr, Tensor, cast, factors_of, ref, tensor, upstream, walk
from tiledsl.fusion.graph.reductions import Result, array_shape, stored_dtype
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.graph.scalars import Values, value_of
from tiledsl.fusion.planning.lowering import lower
from tiledsl.fusion.planning.setting import Layout, Machine, Parts, Rows, Setting
from tiledsl.fusion.planning.stages import Stage, staged
from tiledsl.fusion.planning.tiling import LONGEST_UNSPREAD
from tiledsl.fusion.stand_ins import stand_in
from tiledsl.integrations.arrays import empty, strides_of
from tiledsl.integrations.launching import constrained, launch, with_settings
from tiledsl.ir.dtypes import BY_NAME

T = TypeVar("T")
_DOES_NOT_FIT = (Code.SHARED_MEMORY, Code.REGISTERS, Code.WARPS, Code.LIMIT, Code.CONSTRAINTS)
_SHORT_ROW = 64
_MOST_KEPT = 1024
_CALLERS_TILE = types.SimpleNamespace(empty=empty, cdiv=tile.cdiv, **BY_NAME | {"bool_": tile.bool_})
"""All that a caller needs of the package, without the checks of a user's arguments."""
_lock = threading.RLock()
_kernel = functools.lru_cache(_MOST_KEPT)(lambda text: tile.from_source(text))


class Plan(NamedTuple):
    interface: Interface
    stages: list[Stage]
    setting: Setting
    notes: Notes
    programs: dict[Hashable, tuple[Program, Callable[..., None]]]
    whole: list[Expr]
    """The sizes of the axes that some kernel holds whole, by which `programs` differ."""


class Prepared(NamedTuple):
    plan: Plan
    program: Program
    calls: list[tuple[Any, list[Any]]]
    """Each kernel, with arguments that it may be compiled for but not launched on."""
    compiled: list[Any]


class _DoesNotFitError(Exception):
    pass


@contextlib.contextmanager
def _fitting(each: Launch) -> Iterator[None]:
    try:
        yield
    except Error as fault:
        if fault.diagnostics[0].code in _DOES_NOT_FIT:
            raise _DoesNotFitError(each.part.members) from fault
        raise


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    long = [at for at, size in enumerate(shape) if size != 1]
    joins = {at: bool(strides[at] == strides[after] * shape[after]) for at, after in itertools.pairwise(long)}
    unit = next((at for at in reversed(long) if strides[at] == 1), None)
    has_odd_rows = unit is not None and bool(shape[unit] > LONGEST_UNSPREAD and shape[unit] % 8)
    is_mappable = not any(strides[at] % 8 for at in long if at != unit)
    return Layout(unit, tuple(joins.get(at, False) for at in range(len(shape))), has_odd_rows, is_mappable)


def _by_axis(source: Tensor, layout: Layout) -> Layout:
    """A dimension of a result's array may have several axes, or none."""
    if not isinstance(source.attr, Result):
        return layout
    dims = [dim for dim, count in enumerate(source.attr.factors) for _ in range(count)]
    is_last = [dim not in dims[at + 1 :] for at, dim in enumerate(dims)]
    unit = next((at for at, dim in enumerate(dims) if dim == layout.unit and is_last[at]), None)
    joins = tuple(layout.joins[dim] or not last for dim, last in zip(dims, is_last, strict=True))
    return layout._replace(unit=unit, joins=joins)


def _width(size: int) -> tuple[int, bool]:
    """Four widths to an octave, so that rows of ever new lengths seldom compile."""
    step = 1 << max(int((size - 1).bit_length()) - 3, 0)
    width = int(-(-size // step)) * step
    return width, bool(size == width)


class Pass:
    """`wide` are recomputed by the other pass, so they are never rounded. `options` are for every kernel."""

    def __init__(
        self,
        interface: Interface,
        notes: Notes,
        wide: Collection[Tensor],
        options: Mapping[str, Any],
    ) -> None:
        self.interface, self._notes, self._wide, self._options = interface, notes, wide, options
        self._filled = [each for each in interface.results if all(size.number != 0 for size in each.shape)]
        tensors = upstream(self._filled, interface.arrays.__contains__)
        nodes = walk(*(x for each in tensors if each not in interface.arrays for x in (each.body, *each.over)))
        sizes = [size for each in tensors for size in each.shape]
        sizes += [size for x in nodes for size in (x.attr[:1] if x.op == "axis" else x.attr if x.op == "merge" else ())]
        self._sizes = list(dict.fromkeys(x for size in sizes for x in factors_of(size) if x.op != "const"))
        self._plans: dict[Hashable, Plan] = {}
        self._refused: dict[Hashable, list[frozenset[Tensor]]] = {}

    def _key(self, values: Values, layouts: Sequence[Layout], machine: Machine) -> tuple[Any, ...]:
        return tuple([int((value_of(each, values) - 1).bit_length()) for each in self._sizes]), tuple(layouts), machine

    def plan(self, values: Values, layouts: Sequence[Layout], machine: Machine) -> Plan:
        with _lock:
            if (key := self._key(values, layouts, machine)) not in self._plans:
                if len(self._plans) >= _MOST_KEPT:
                    self._plans.clear()
                self._plans[key] = self._planned(key[0], layouts, machine, self._refused.get(key, ()))
            return self._plans[key]

    def _planned(
        self, bits: Sequence[int], layouts: Sequence[Layout], machine: Machine, refused: Collection[frozenset[Tensor]]
    ) -> Plan:
        if any(len(each) == 1 for each in refused):
            machine = machine._replace(longest_row=_SHORT_ROW, widest_operand=0)
        given, notes = self.interface.arrays, self._notes.copy()
        extents = {size: 1 << count for size, count in zip(self._sizes, bits, strict=True)}
        setting = Setting(machine, extents, {x: _by_axis(x, y) for x, y in zip(given, layouts, strict=True)})
        lowered = dict(zip(self._filled, lower(self._filled, given, self._wide, setting, notes), strict=True))
        results: dict[Tensor, str] = {}
        for old, name in self.interface.results.items():
            if (new := lowered.get(old, old)) in results:  # Two that differed only in their gradients.
                new = tensor("map", new.axes, (), cast(ref(new, new.axes), stored_dtype(new)), stored_dtype(new), name)
            results[new] = name
        roots = [new for new, old in zip(results, self.interface.results, strict=True) if old in lowered]
        may_stream = machine.fuses_dots and frozenset() not in refused
        stages, filling = staged(roots, given, setting, notes, [x for x in refused if len(x) > 1], may_stream)
        results = {filling.get(each, each): name for each, name in results.items()}
        return Plan(self.interface._replace(results=results), stages, setting, notes, {}, [])

    def program(self, plan: Plan, values: Values) -> tuple[Program, Callable[..., None]]:
        def width(size: Expr) -> tuple[int, bool]:
            if size.op == "const" or isinstance(size.attr, Parts):
                return plan.setting.bound(size), True
            if any(isinstance(each.attr, Rows) for each in walk(size)):
                return plan.setting.bound(size), False
            plan.whole.extend([size] * (size not in plan.whole))
            return _width(value_of(size, values))

        with _lock:
            if not (found := plan.programs.get(tuple(map(width, plan.whole)))):
                program = write_program(plan.interface, plan.stages, width)
                scope: dict[str, Any] = {
                    "tile": _CALLERS_TILE,
                    **{each.name: functools.partial(self._launch, each) for each in program.launches},
                }
                exec(compile(program.callers, f"<formula {plan.interface.name}>", "exec"), scope)
                found = plan.programs[tuple(map(width, plan.whole))] = program, scope[program.entry]
            return found

    def kernel(self, each: Launch) -> Any:
        kernel = _kernel(each.written.text)
        return constrained(kernel, **self._options) if self._options else kernel

    def _launch(self, each: Launch, /, *args: Any) -> None:
        with _fitting(each):
            launch(self.kernel(each), *args)

    def _fitted(self, values: Values, arrays: Sequence[Any], machine: Machine, use: Callable[[Plan], T]) -> T:
        """A fusion that the compiler refuses is cut, and all runs again."""
        layouts = [layout_of(x.shape, strides_of(x)) for x in arrays]
        while True:
            try:
                return use(self.plan(values, layouts, machine))
            except _DoesNotFitError as fault:
                refused = self._refused.setdefault(key := self._key(values, layouts, machine), [])
                if fault.args[0] in refused:
                    raise fault.__cause__ or fault from None
                refused.append(fault.args[0])
                self._plans.pop(key, None)

    def run(self, values: Values, machine: Machine, arrays: Sequence[Any], *others: Any) -> None:
        """`others` are the scalars and then the results."""
        self._fitted(values, arrays, machine, lambda plan: self.program(plan, values)[1](*arrays, *others))

    def prepare(self, values: Values, machine: Machine, given: Mapping[Tensor, Any], compiles: bool) -> Prepared:
        """What `run` would do. Any array that is not `given` is row-major."""
        like = next(iter(given.values()))

        def array(source: Tensor, sizes: Values) -> Any:
            shape = [value_of(size, sizes) for size in array_shape(source)]
            return given[source] if source in given else stand_in(shape, stored_dtype(source), like)

        def prepared(plan: Plan) -> Prepared:
            program, calls, compiled = self.program(plan, values)[0], [], []
            sizes = {**values, **program.counts}
            for each in program.launches:
                args = [array(x, sizes) for x in each.written.arrays]
                args += [value_of(x, sizes) for x in each.written.scalars]
                calls.append((kernel := with_settings(self.kernel(each)), args))
                with _fitting(each):
                    compiled += [kernel.compile(*args)] if compiles else []
            return Prepared(plan, program, calls, compiled)

        return self._fitted(values, [array(each, values) for each in self.interface.arrays], machine, prepared)
