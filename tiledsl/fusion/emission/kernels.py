"""Writing one kernel: its parameters, its grid, and its loops with their accumulators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tiledsl.fusion.algebra.repair import correction, recentered
from tiledsl.fusion.emission.lazy_rescaling import Lag, lag_of, scaled
from tiledsl.fusion.emission.names import Names, noun
from tiledsl.fusion.emission.text import Text, dtype_name, inline, operation, tuple_of
from tiledsl.fusion.emission.values import ValueWriter
from tiledsl.fusion.graph.nodes import Expr, Tensor, apply, axis, cast, const, node, reads, walk, where
from tiledsl.fusion.graph.reductions import EXTREMES, POSITIONS, array_shape, identity
from tiledsl.fusion.planning.bounds import BLOCK, Bounds, with_dense_trips
from tiledsl.fusion.planning.groups import Member
from tiledsl.fusion.planning.kernels import Kernel
from tiledsl.fusion.planning.loops import Loop, Step
from tiledsl.fusion.planning.masks import padded
from tiledsl.fusion.planning.tiling import GRID, SPLIT, WHOLE
from tiledsl.ir.dtypes import DType, bool_, float32, int64
from tiledsl.semantics import numpy_dtype

_WIDTH = 120
_MOST_OVERLAPPED = 3
"""More dots leave no registers for a second trip in flight."""
_ARITHMETIC = ("add", "sub", "mul", "div")
_COMBINE = {"max": "maximum", "min": "minimum"}


class Context(NamedTuple):
    """What the kernels of one program share."""

    arrays: Mapping[Tensor, str]
    symbols: Mapping[Expr, str]
    width: Callable[[Expr], tuple[int, bool]]
    """For the size of a whole axis: that of its tile, and whether the two are equal."""
    is_one_launch: bool


class Written(NamedTuple):
    text: str
    arrays: list[Tensor]
    scalars: dict[Expr, str]
    """With their annotations."""
    loops: dict[Expr, str]
    """The variable of each axis."""


def definition(name: str, parameters: Sequence[str], body: Sequence[str]) -> list[str]:
    header = [f"def {name}({', '.join(parameters)}):"]
    if len(header[0]) > _WIDTH:
        header = [f"def {name}(", *(f"    {each}," for each in parameters), "):"]
    return [*header, *(f"    {line}" for line in body)]


def unpacking(name: str, shape: Sequence[Expr], unbound: dict[Expr, str]) -> list[str]:
    """Statements that take some `unbound` symbols, which are then removed, from an array's shape."""
    targets = [unbound.pop(size, "_") for size in shape]
    found = [(at, each) for at, each in enumerate(targets) if each != "_"]
    if len(found) == 1:
        return [f"{found[0][1]} = {name}.shape[{found[0][0]}]"]
    return [f"{', '.join(targets)} = {name}.shape"] * bool(found)


class _KernelWriter:
    def __init__(self, kernel: Kernel, bounds: Mapping[Loop, Bounds], context: Context) -> None:
        self._kernel, self._bounds, self._context, tiling = kernel, bounds, context, kernel.tiling
        self._names = Names([*context.arrays.values(), *context.symbols.values()])
        self._symbols: dict[Expr, str] = {}
        self._constants, self._fitting = list[str](), list[str]()
        self._accumulators: dict[Tensor, Text] = {}
        self._extras: dict[Tensor, list[Text]] = {}
        self.loops = {each: self._variable(each) for each in tiling.roles}
        # The verifier cannot know that a slice lies within its array, and would warn of padding in a reduction.
        sliced = {x for load in kernel.group.loads for index in load.args if index.op == "slice" for x in index.axes}
        reduced = {x for each in kernel.group.members.values() if each.kind != "dot" for x in each.over}
        self._exact = [x for x in tiling.axes(WHOLE) if context.width(x.size)[1] and x not in sliced & reduced]
        ragged = [x for x in tiling.tiles if x not in self._exact]
        self._group = padded(with_dense_trips(kernel.group, bounds.values()), tiling.tiles, ragged)
        extremes = [each for each in self._group.members.values() if each.kind == "max" and not kernel.part]
        self._lags = {x.tensor: lag for x in extremes if (lag := lag_of(x, self._group, kernel.repairs))}
        self._bases: dict[Tensor, Text] = {}
        self._out = ValueWriter(self._group, self._names, context.arrays, self._symbol, context.is_one_launch)
        self._out.widths.update({each: self._width(each) for each in tiling.roles if each in tiling.tiles})

    def _symbol(self, x: Expr) -> str:
        return self._symbols.setdefault(
            x, self._context.symbols.get(x) or self._symbols.get(x) or self._names.new("parts")
        )

    def _variable(self, along: Expr) -> str:
        own = self._context.symbols.get(along.size, "i").lower()
        return self._names.new(own if len(own) == 1 else "i", *"ijlpqrst")

    def _width(self, along: Expr) -> str:
        if along in self._exact:
            return self._out.value(along.size).code
        size: object = "tile.auto" if self._group.dots else self._kernel.tiling.tiles[along]
        if any(each.blocked for each in self._bounds.values()) and self._has_narrow_operands():
            # The compiler would take bounds from memory for short ones, and pick small tiles.
            is_halved = len(self._group.dots) > 2 and self._kernel.tiling.roles[along] != GRID
            size = min(self._kernel.tiling.tiles[along], BLOCK // (1 + is_halved))
        size = self._context.width(along.size)[0] if self._kernel.tiling.roles[along] == WHOLE else size
        self._constants.append(
            f"{(name := self._names.new(f'B{self.loops[along].upper()}'))}: tile.Const[int] = {size}"
        )
        return name

    def _has_narrow_operands(self) -> bool:
        tiling = self._kernel.tiling
        is_half = all(each.body.args[0].dtype.itemsize == 2 for each in self._group.dots)
        return is_half and all(tiling.tiles.get(each, 1) <= BLOCK for each in tiling.axes(WHOLE))

    def _bind(self, along: Expr, name: str) -> None:
        self._out.variables[along] = Text(name, (along,) * (along in self._out.widths), self._out.depth)

    def _bind_whole(self, axes: Sequence[Expr]) -> None:
        out = self._out
        for each in axes:
            out.blocks[-1].append(f"{self.loops[each]} = tile.span(0, {out.widths[each]}, {out.value(each.size).code})")
            self._bind(each, self.loops[each])
            self._fitting.append(f"assert {inline(each.size, self._symbol)} <= {out.widths[each]}")

    def write(self, name: str) -> Written:
        out, kernel, tiling = self._out, self._kernel, self._kernel.tiling
        grid = sorted(tiling.axes(GRID), key=lambda each: each in tiling.tiles)
        if kernel.part:
            self.loops[kernel.part] = self._names.new("part")
            grid.insert(len(grid) if self._group.dots else sum(x not in tiling.tiles for x in grid), kernel.part)
        self._grid, sizes = grid, [out.value(each.size).code for each in grid]
        ranges = [
            f"tile.tiles({n}, {out.widths[x]})" if x in out.widths else n for x, n in zip(grid, sizes, strict=True)
        ]
        ragged = [each for each in tiling.axes(WHOLE) if each not in self._exact]
        self._bind_whole(ragged * self._context.is_one_launch)
        out.enter()
        for each in grid:
            self._bind(each, self.loops[each])
        self._bind_whole([each for each in ragged if each not in out.variables])
        self._steps(kernel.steps)
        out.leave(f"for {', '.join(self.loops[x] for x in grid) or '_'} in tile.grid({', '.join(ranges) or 1}):")
        body, out.blocks[0] = out.blocks[0], []
        used = {source for source, _ in out.views}
        arrays = list({name: each for each, name in self._context.arrays.items() if each in used}.values())
        prologue, scalars = self._prologue(arrays)
        parameters = [self._context.arrays[each] for each in arrays]
        fixed = walk(*(each.size for each in self._exact))
        kinds = {x: "float" if x.dtype.is_float else "tile.Const[int]" if x in fixed else "int" for x in scalars}
        parameters += [f"{self._symbols[x]}: {kind}" for x, kind in kinds.items()]
        lines = definition(name, [*parameters, *self._constants], [*prologue, *body])
        options = ["overlap=False"] * (len(self._group.dots) > _MOST_OVERLAPPED or tiling.takes_turns)
        options += ["warps=12"] * tiling.takes_turns
        options += [f"split={tiling.cluster[0]}, warps={tiling.cluster[1]}"] if tiling.cluster else []
        decorator = f"@tile.kernel({', '.join(options)})" if options else "@tile.kernel"
        return Written("\n".join([decorator, *lines, ""]), arrays, kinds, self.loops)

    def _prologue(self, arrays: Sequence[Tensor]) -> tuple[list[str], list[Expr]]:
        """It reads the sizes and asserts the shapes. Also gives the symbols that no shape has."""
        shapes = {each: [inline(size, self._symbol) for size in array_shape(each)] for each in arrays}
        unbound, lines, asserts = dict(self._symbols), [], []
        for each, spelled in shapes.items():
            name, before = self._context.arrays[each], len(unbound)
            lines += unpacking(name, array_shape(each), unbound)
            asserts += [f"assert {name}.shape == {tuple_of(spelled)}"] * (before - len(unbound) < len(spelled))
        blocked = dict.fromkeys(each.blocked for each in self._bounds.values() if each.blocked)
        asserts += [f"assert {BLOCK} % {self._out.widths[each]} == 0" for each in blocked if each]
        return [*lines, *asserts, *self._fitting], list(unbound)

    def _steps(self, steps: Sequence[Step | Loop]) -> None:
        following = [each.member for each in steps if isinstance(each, Step) and not each.is_store]
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
            elif step.is_store:
                self._store(self._group.members[step.member.tensor])
            else:
                self._accumulate(self._group.members[step.member.tensor], following)

    def _store(self, member: Member) -> None:
        out, target, body = self._out, self._group.stores[member.tensor], member.body
        is_unread = not any(member.tensor in reads(each.body) for each in self._group.members.values())
        if member.kind in ("map", "scatter") and is_unread:  # A store converts by itself.
            is_narrowing = body.op == "cast" and body.dtype.is_float and body.args[0].dtype.is_float
            value = out.value(body.args[0] if is_narrowing else body)
        else:
            value = out.value(member.ref)
        name, index = out.place(target)
        if member.tensor in self._kernel.atomic:
            line = f"tile.atomic_add({name}.at[{index.code}], {value.along(index.axes).code})"
        else:
            line = f"{name}[{index.code}] = {value.along(index.axes).code}"
        covered = [
            *member.all_axes,
            *[self._kernel.part] * any(x in member.all_axes for x in self._kernel.tiling.axes(SPLIT)),
        ]
        firsts = [f"{self.loops[x]}{'.start' * (x in out.widths)} == 0" for x in self._grid if x not in covered]
        out.blocks[-1] += [f"if {' and '.join(firsts)}:", f"    {line}"] if firsts else [line]

    def _range(self, loop: Loop) -> str:
        out, along, bounds = self._out, loop.axis, self._bounds[loop]
        starts, stops = list(bounds.starts), list(bounds.stops)
        width = self._known(Text(out.widths[along])) if along in out.widths else const(1)
        if self._kernel.tiling.roles[along] == SPLIT:
            part = self._kernel.part
            assert part
            share = self._known(out.named(out.value(apply("cdiv", along.size, part.size * width) * width), "share"))
            starts, stops = [*starts, part * share], [*stops, (part + 1) * share]
        if not starts and not stops:
            size = out.value(along.size).code
            whole = f"tile.tiles({size}, {out.widths[along]})" if along in out.widths else f"range({size})"
            is_reversed = any(each.along is along and each.is_reversed for each in self._group.members.values())
            return f"reversed({whole})" if is_reversed else whole
        start = functools.reduce(functools.partial(apply, "maximum"), starts or [const(0)])
        start = apply("maximum", start, 0) // width * width if bounds.starts and starts else start
        stop = functools.reduce(functools.partial(apply, "minimum"), [*stops, along.size])
        if along not in out.widths:
            return f"range({out.value(start).code}, {out.value(stop).code})"
        # Whole tiles need no ragged tensor map.
        ends = [out.value(start), out.named(out.value(apply("cdiv", stop, width) * width), "stop")]
        return f"tile.tiles({ends[0].code}, {ends[1].code}, {out.widths[along]})"

    def _known(self, text: Text, dtype: DType = int64) -> Expr:
        """An expression that stands for a variable."""
        self._out.remember(x := node("variable", text.axes, dtype, axis(const(1))), text)
        return x

    def _full(self, axes: Sequence[Expr], fill: Expr, name: str) -> Text:
        shape, dtype = self._out.shape(axes), dtype_name(fill.dtype)
        filled = "zeros(" + shape if fill.number == 0 else f"full({shape}, {self._out.value(fill).code}"
        code = f"tile.{filled}, {dtype})"
        return self._out.named(Text(code, tuple(axes)), name, self._out.depth)

    def _loop(self, loop: Loop) -> None:
        out, members = self._out, [self._group.members[each.tensor] for each in loop.starts]
        for member in members:
            key, axes, dtype = member.tensor, out.tile_axes(member.axes), member.body.dtype
            name = "best" if member.kind in POSITIONS else noun(key)
            self._accumulators[key] = self._full(axes, identity(member.kind, dtype), name)
            if lag := self._lags.get(key):
                for x, wanted in (lag.usual, "usual_factor"), (lag.exact, "exact_factor"):
                    if x.args:
                        out.assigned(x, wanted)
                self._bases[key] = self._full(axes, lag.start, "base")
            elif member.kind in POSITIONS:
                kept = self._full(out.tile_axes(member.all_axes), const(0, dtype), "kept")
                self._extras[key] = [kept, self._full(axes, const(0), "first")]
            elif any(each.mean for each in self._kernel.repairs.get(key, ())):
                self._extras[key] = [
                    self._full((), const(0, dtype), "count"),
                    self._full(axes, const(0, dtype), "mean"),
                ]
        header = self._range(loop)
        out.enter()
        self._bind(loop.axis, self.loops[loop.axis])
        is_bounded = any(self._bounds[loop][:2]) or self._kernel.tiling.roles[loop.axis] == SPLIT
        (out.overrun.add if is_bounded else out.overrun.discard)(loop.axis)
        self._steps(loop.steps)
        out.leave(f"for {self.loops[loop.axis]} in {header}:")
        for member in members:
            out.remember(member.ref, self._finished(member))

    def _finished(self, member: Member) -> Text:
        out, key = self._out, member.tensor
        result = self._accumulators[key]
        if member.kind in POSITIONS:
            kept, first = self._extras[key]
            within = [out.reduced(member, kept)] if member.over[0] in out.widths else []
            return out.named(operation("add", [first, *within], first.axes), member.kind) if within else first
        for source, rate, _ in self._kernel.repairs.get(key, ()) if key not in self._kernel.partial else ():
            if lag := self._lags.get(source.tensor):
                self._assign(result, self._current(result, float32) * self._caught_up(source, lag))
            elif rate and not self._meets_nan(member, source):  # Each term was the exponential of -inf less itself.
                is_hidden = apply("eq", source.ref, identity(source.kind, source.body.dtype))
                fixed = out.value(where(is_hidden, float("nan"), self._known(result, member.body.dtype)))
                out.blocks[-1].append(f"{result.code} = {fixed.along(result.axes).code}")
        return result

    def _caught_up(self, source: Member, lag: Lag) -> Expr:
        """The factor that brings a sum from the base to the max. It makes that of a hidden row NaN."""
        base, greatest = (self._current(each[source.tensor], float32) for each in (self._bases, self._accumulators))
        factor = self._known(self._shared((source.tensor, "last"), lag.factor(base), "factor"), float32)
        lead = apply("fma", greatest, factor, -scaled(base, factor))
        return self._known(self._shared((source.tensor, "lag"), apply("exp2", -lead), "catch_up"), float32)

    def _lag_behind(self, member: Member, lag: Lag) -> None:
        out, base = self._out, self._bases[member.tensor]
        old = self._known(out.named(base, "old_base", out.depth), float32)
        self._assign(base, lag.moved(old, self._current(self._accumulators[member.tensor], float32)))
        factor = self._known(out.assigned(lag.factor(new := self._current(base, float32)), "factor"), float32)
        shift = out.assigned(scaled(new, factor), "shift")
        self._extras[member.tensor] = [out.assigned(scaled(old, factor), "old_shift"), shift]
        weights = apply("exp2", apply("fma", member.body, factor, -self._known(shift, float32)))
        out.remember(lag.weights, out.assigned(weights, "weights"))

    def _meets_nan(self, member: Member, source: Member) -> bool:
        """Whether it is only ever combined with a smaller sum that follows the same extreme, as by a division."""
        members, repairs = self._group.members, self._kernel.repairs
        followers = [key for key, found in repairs.items() if any(x.source.tensor is source.tensor for x in found)]
        nans = {members[key].ref for key in followers if len(members[key].axes) < len(member.axes)}
        nodes = walk(*(self._group.term(each) for each in members.values()), *self._group.stores.values())
        for x in nodes:
            nans.update([x] * (x.op in _ARITHMETIC and not nans.isdisjoint(x.args)))
        is_copied = member.tensor in self._group.stores or any(x.body is member.ref for x in members.values())
        return not is_copied and all(x in nans for x in nodes if member.ref in x.args)

    def _assign(self, variable: Text, value: Expr) -> None:
        self._out.blocks[-1].append(f"{variable.code} = {self._out.value(value, True).along(variable.axes).code}")

    def _current(self, text: Text, dtype: DType) -> Expr:
        return self._known(text._replace(depth=self._out.depth), dtype)

    def _count(self, member: Member) -> Expr:
        """Of the elements that a trip adds."""
        count = const(1)
        for each in (x for x in member.over if x in self._out.widths):
            ends = [node(end, (each,), int64) for end in ("start", "stop")]
            count *= each.size if each in self._exact else apply("minimum", ends[1], each.size) - ends[0]
        return cast(count, member.body.dtype)

    def _accumulate(self, member: Member, beside: Sequence[Member]) -> None:
        out, key, dtype = self._out, member.tensor, member.body.dtype
        total, repairs = self._accumulators[key], self._kernel.repairs
        old = self._current(total, dtype)
        if member.kind in POSITIONS:
            return self._search(member, old)
        if member.kind == "count":
            return self._assign(total, old + self._count(member))
        for source, rate, mean in repairs.get(key, ()):
            if rate:
                is_lazy = source.tensor in self._lags
                # The compiler skips a factor of 1 only if it is computed in the accumulator's rank.
                ends = [x.along(total.axes) if is_lazy else x for x in self._extras[source.tensor]]
                before, after = (self._current(each, dtype) for each in ends)
                factor = apply("exp2", before - after) if is_lazy else correction(source.kind, before, after, rate)
                old *= self._known(self._shared((source.tensor, rate, ends[0].axes), factor, "rescale"), dtype)
            elif mean:
                old = self._recenter(member, source, mean, old)
        term = self._current(out.reduced(member), dtype)
        if member.kind not in EXTREMES:
            is_plain = old.op == "variable" and member.kind != "prod"
            line = f"{total.code} += {out.value(term).along(total.axes).code}"
            return (
                out.blocks[-1].append(line)
                if is_plain
                else self._assign(total, old * term if member.kind == "prod" else old + term)
            )
        is_followed = any(each.source.tensor is key for x in beside for each in repairs.get(x.tensor, ()))
        lag = self._lags.get(key)
        previous = out.named(total, f"old_{member.kind}", out.depth) if is_followed and not lag else None
        op = {"max": "or", "min": "and"}[member.kind] if dtype == bool_ else _COMBINE[member.kind]
        self._assign(total, apply(op, old, term))
        if lag:
            self._lag_behind(member, lag)
        elif previous:  # The sums measure from a finite value, since a row's first tiles may be all masked.
            limit = float(np.finfo(numpy_dtype(dtype)).max)
            finite = apply(op, self._current(total, dtype), -limit if member.kind == "max" else limit)
            self._extras[key] = [previous, out.remember(member.ref, out.named(out.value(finite), "shift"))]
        return None

    def _shared(self, key: Hashable, factor: Expr, name: str) -> Text:
        out, marker = self._out, node("variable", (), factor.dtype, key)
        return out.known.maps[0].get(marker) or out.remember(marker, out.assigned(factor, name, out.depth))

    def _recenter(self, member: Member, source: Member, mean: Expr, old: Expr) -> Expr:
        out, dtype = self._out, member.body.dtype
        count, center = self._extras[member.tensor]
        counted = self._known(out.named(count, "counted", out.depth), dtype)
        before = self._known(out.named(center, "old_mean", out.depth), dtype)
        self._assign(count, counted + self._count(member))
        self._assign(center, self._current(self._accumulators[source.tensor], dtype) / self._current(count, dtype))
        out.remember(mean, center._replace(depth=out.depth))
        return recentered(old, counted, before, self._current(center, dtype))

    def _search(self, member: Member, best: Expr) -> None:
        """Keeping the best tile costs less than searching each. As in a tile's `argmax`, the first NaN wins."""
        out, dtype, (along,) = self._out, member.body.dtype, member.over
        kept, first = self._extras[member.tensor]
        terms = out.named(out.term(member), "terms", out.depth)
        found = self._known(out.named(out.reduced(member, terms, member.kind[3:]), "found"), dtype)
        is_better = ~(found <= best if member.kind == "argmax" else found >= best) & apply("eq", best, best)
        better = self._known(out.named(out.value(is_better), "better"), bool_)
        self._assign(self._accumulators[member.tensor], where(better, found, best))
        self._assign(kept, where(better, self._known(terms, dtype), self._current(kept, dtype)))
        start = node("start", (along,), int64) if along in out.widths else along
        self._assign(first, where(better, start, self._current(first, int64)))


def write_kernel(name: str, kernel: Kernel, bounds: Mapping[Loop, Bounds], context: Context) -> Written:
    return _KernelWriter(kernel, bounds, context).write(name)
