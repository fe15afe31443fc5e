"""Writing a program: its kernels, and the functions that allocate for them and call them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tiledsl.fusion.emission.kernels import Context, Written, definition, unpacking, write_kernel
from tiledsl.fusion.emission.names import Names, noun
from tiledsl.fusion.emission.text import PYTHON, dtype_name, inline, tuple_of
from tiledsl.fusion.graph.nodes import Expr, Tensor, walk
from tiledsl.fusion.graph.reductions import array_shape, stored_dtype
from tiledsl.fusion.planning.bounds import Bounds, bounds_of
from tiledsl.fusion.planning.chunks import START, Chunk
from tiledsl.fusion.planning.kernels import Kernel
from tiledsl.fusion.planning.loops import Loop, Step, flattened, loops_in
from tiledsl.fusion.planning.partition import Part, plan_group
from tiledsl.fusion.planning.setting import Parts, Rows, Setting
from tiledsl.fusion.planning.stages import Stage
from tiledsl.fusion.planning.tiling import TILE

_IMPORTS = "import math\n\nimport tiledsl as tile\n"


class Interface(NamedTuple):
    name: str
    arrays: Mapping[Tensor, str]
    scalars: Mapping[Expr, str]
    results: Mapping[Tensor, str]
    sizes: Mapping[Expr, str]
    guards: Mapping[Expr, bool] = MappingProxyType({})
    """What the trace relied on."""


class Launch(NamedTuple):
    name: str
    written: Written
    kernel: Kernel
    bounds: Mapping[Loop, Bounds]
    part: Part
    stage: Stage


class Program(NamedTuple):
    launches: list[Launch]
    arrays: Mapping[Tensor, str]
    entry: str
    """The function that takes the arguments and then the results, and fills those."""
    callers: str
    counts: Mapping[Expr, int]
    """The sizes that the plan has chosen."""
    kernels: list[Launch]
    """Its launches, or the phases of its only one."""


def module_text(programs: Sequence[Program]) -> str:
    parts = (text for each in programs for text in (*(x.written.text for x in each.launches), each.callers))
    return "\n\n".join([_IMPORTS, *parts])


def _loops(steps: Sequence[Step | Loop], outer: tuple[Expr, ...] = ()) -> Iterator[tuple[Loop, tuple[Expr, ...]]]:
    for each in steps:
        if isinstance(each, Loop):
            yield each, outer
            yield from _loops(each.steps, (*outer, each.axis))


def _bounded(kernel: Kernel, setting: Setting) -> Iterator[tuple[Kernel, dict[Loop, Bounds]]]:
    """The kernel, after any that find the bounds of its loops."""
    bounds = {loop: bounds_of(loop, outer, kernel, setting) for loop, outer in _loops(kernel.steps)}
    for search in (each.search for each in bounds.values() if each.search):
        for each in plan_group(search, setting).kernels:
            if TILE // 2 <= max(each.tiling.tiles.values(), default=0) <= 2 * TILE:  # Latency bounds its few blocks.
                each.tiling = each.tiling._replace(cluster=(1, 8))
            yield from _bounded(each, setting)
    yield kernel, bounds


def _overwritten(kernels: Sequence[Kernel], temporaries: Collection[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Large temporaries that can take the place of one that their kernel is the last to read, element by element."""
    for at, kernel in enumerate(kernels):
        group, later = kernel.group, [x.attr.source for each in kernels[at + 1 :] for x in each.group.loads]
        # Without a loop, each tile is loaded only once.
        steps = flattened(kernel.steps)[-1 if loops_in(kernel.steps) else 0 :]
        pairs = [
            (group.stores[member.tensor], x)
            for member, is_store in steps
            for x in walk(member.body)
            if is_store and x.op == "load" and len(x.axes) > 1 and {*x.axes} == {*group.axes}
        ]
        for target, x in pairs if not (group.dots or kernel.atomic) else ():
            new, old = target.attr.source, x.attr.source
            is_alike = (x.args, x.dtype, x.attr[1:], old.shape) == (
                target.args,
                target.dtype,
                target.attr[1:],
                new.shape,
            )
            is_dead = old not in later and sum(each.attr.source is old for each in group.loads) == 1
            if is_alike and is_dead and old in temporaries and new in temporaries:
                yield new, old
                break


def write_program(interface: Interface, stages: Sequence[Stage], width: Callable[[Expr], tuple[int, bool]]) -> Program:
    kernels = [
        (stage, part, *each)
        for stage in stages
        for part, plan in zip(stage.partition.parts, stage.partition.planned, strict=True)
        for kernel in plan.kernels
        for each in _bounded(kernel, stage.partition.setting)
    ]
    arrays, symbols = {**interface.arrays, **interface.results}, {**interface.sizes, **interface.scalars}
    names, chunk = Names([*arrays.values(), *symbols.values()]), next((x.chunk for x in stages if x.chunk), None)
    views, totals = (chunk.views, chunk.totals) if chunk else ({}, {})
    stored = [x.attr.source for *_, kernel, _ in kernels for x in kernel.group.stores.values()]
    owned = dict.fromkeys(totals.get(each, each) for each in stored if each not in views)
    temporaries = {each: names.new(f"{noun(each)}_buffer") for each in owned if each not in arrays}
    for new, old in _overwritten([kernel for *_, kernel, _ in kernels], temporaries.keys() - totals.values()):
        temporaries[new] = temporaries[old]
    arrays = {**interface.arrays, **temporaries, **interface.results}
    arrays |= {view: names.new(f"{arrays[source]}_rows") for view, (source, _) in views.items()}
    arrays |= {each: arrays[target] for each, target in totals.items()}
    symbols |= {chunk.rows: names.new("rows"), START: names.new("start")} if chunk else {}
    is_one_launch = any(each.partition.setting.machine.streams for each in stages)
    context, launches = Context(arrays, symbols, width, is_one_launch), []
    for number, (stage, part, kernel, bounds) in enumerate(kernels):
        name = names.new(f"{interface.name}_{number}")
        launches.append(Launch(name, write_kernel(name, kernel, bounds, context), kernel, bounds, part, stage))
    sizes = walk(*(size for each in arrays for size in each.shape))
    sizes += [x for each in launches for x in each.written.scalars]
    counts = {START: 0} | {each: each.attr.number for each in sizes if isinstance(each.attr, Parts | Rows)}
    entry = names.new(f"{interface.name}_into")
    launched = [_joined(names.new(f"{interface.name}_phases"), launches, context)] if is_one_launch else launches
    callers = _Callers(interface, context, launched, temporaries).text(entry)
    return Program(launched, arrays, entry, callers, counts, launches)


def _joined(name: str, phases: Sequence[Launch], context: Context) -> Launch:
    """A kernel that calls them all. Its part is empty, so that no fusion is cut if the compiler refuses it."""
    parts = [each.written for each in phases]
    arrays = {context.arrays[x]: x for each in parts for x in each.arrays}
    scalars = dict(sorted((x for each in parts for x in each.scalars.items()), key=lambda x: "Const" in x[1]))
    given = [[*(context.arrays[x] for x in each.arrays), *(context.symbols[x] for x in each.scalars)] for each in parts]
    calls = [f"{each.name}({', '.join(names)})" for each, names in zip(phases, given, strict=True)]
    lines = definition(name, [*arrays, *(f"{context.symbols[x]}: {kind}" for x, kind in scalars.items())], calls)
    text = "\n\n".join([*(each.text for each in parts), "\n".join(['@tile.kernel(launches="one")', *lines, ""])])
    written = Written(text, list(arrays.values()), scalars, {})
    return phases[0]._replace(name=name, written=written, part=Part(frozenset(), frozenset()))


class _Callers:
    def __init__(
        self, interface: Interface, context: Context, launches: Sequence[Launch], temporaries: Collection[Tensor]
    ) -> None:
        self._interface, self._arrays, self._symbols = interface, context.arrays, context.symbols
        self._launches, self._used = launches, dict[Expr, str]()
        self._unallocated, self._live = {self._arrays[each]: each for each in temporaries}, list[str]()

    def _symbol(self, x: Expr) -> str:
        return str(x.attr.number) if isinstance(x.attr, Parts) else self._used.setdefault(x, self._symbols[x])

    def _spelled(self, size: Expr) -> str:
        return inline(size, self._symbol)

    def _allocation(self, source: Tensor) -> str:
        like, shape = next(iter(self._interface.arrays.values())), map(self._spelled, array_shape(source))
        return f"{self._arrays[source]} = tile.empty({like}, {tuple_of([*shape])}, {dtype_name(stored_dtype(source))})"

    def _allocations(self, tensors: Iterable[Tensor]) -> list[str]:
        new = [name for name in dict.fromkeys(self._arrays[each] for each in tensors) if name in self._unallocated]
        self._live += new
        return [self._allocation(self._unallocated.pop(name)) for name in new]

    def _launch(self, launch: Launch, kept: Collection[str] = ()) -> list[str]:
        names = [self._arrays[each] for each in launch.written.arrays]
        lines = self._allocations(launch.written.arrays)
        lines.append(f"{launch.name}({', '.join([*names, *map(self._spelled, launch.written.scalars)])})")
        later = self._launches[self._launches.index(launch) + 1 :]
        needed = {self._arrays[x] for each in later for x in each.written.arrays}
        needed.update(self._arrays[x] for each in later if each.stage.chunk for x, _ in each.stage.chunk.views.values())
        dead = [name for name in self._live if name not in needed and name not in kept]
        self._live = [name for name in self._live if name not in dead]
        return lines + [f"del {', '.join(dead)}"] * bool(dead and (later or launch.stage.chunk))

    def _loop(self, chunk: Chunk, launches: Sequence[Launch]) -> list[str]:
        start, rows, size = self._symbols[START], self._symbols[chunk.rows], self._spelled(chunk.size)
        lines, step = self._allocations(chunk.totals.values()), chunk.rows.attr.number
        body, kept = [f"{rows} = min({size} - {start}, {step})"], list(self._live)
        for view, (source, dim) in chunk.views.items():
            body.append(f"{self._arrays[view]} = {self._arrays[source]}[{':, ' * dim}{start} : {start} + {rows}]")
        body += [line for each in launches for line in self._launch(each, kept)]
        return [*lines, f"for {start} in range(0, {size}, {step}):", *(f"    {line}" for line in body)]

    def _definition(self, name: str, parameters: Sequence[str], lines: Sequence[str]) -> list[str]:
        arrays = self._interface.arrays.items()
        reads = [line for source, own in arrays for line in unpacking(own, source.shape, self._used)]
        self._used.clear()
        return definition(name, parameters, [*reads, *lines] or ["pass"])

    def _assertions(self) -> list[str]:
        """For a copy of the source. The kernels check that shapes agree, and take any size for one above 1."""
        arrays, lines = list(self._interface.arrays.values()), []

        def symbol(x: Expr) -> str:
            return self._symbols[x] if x.attr.dim is None else f"{arrays[x.attr.argument]}.shape[{x.attr.dim}]"

        for condition, answer in self._interface.guards.items():
            sizes = [x for x in condition.args if (x.op == "symbol" and x.attr.dim is not None) or x.number in (0, 1)]
            is_usual = len(sizes) == 2 and answer and condition.op in ("eq", "lt", "le")
            is_usual |= len(sizes) == 2 and condition.op == "eq" and all(x.op == "symbol" for x in sizes)
            is_usual |= answer and condition.op == "cast" and not {*walk(condition)} & self._interface.scalars.keys()
            is_spelled = all(x.op in (*PYTHON, "const", "symbol") for x in walk(condition))
            if is_spelled and not is_usual and any(x.op == "symbol" for x in walk(condition)):
                lines.append(f"assert {'not ' * (not answer)}{inline(condition, symbol)}")
        return list(dict.fromkeys(lines))

    def text(self, entry: str) -> str:
        interface, lines = self._interface, list[str]()
        for stage, group in itertools.groupby(self._launches, lambda each: each.stage):
            launches = list(group)
            lines += (
                self._loop(stage.chunk, launches) if stage.chunk else [x for y in launches for x in self._launch(y)]
            )
        given, results = [*interface.arrays.values(), *interface.scalars.values()], list(interface.results.values())
        into = self._definition(entry, [*given, *results], lines)
        lines = [
            *self._assertions(),
            *map(self._allocation, interface.results),
            f"{entry}({', '.join([*given, *results])})",
        ]
        whole = self._definition(interface.name, given, [*lines, f"return {', '.join(results)}"])
        return "\n".join([*into, "", "", *whole, ""])
