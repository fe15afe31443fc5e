"""Advice on where a kernel's time goes: dots, loops in serial order, loads that are waited for, and exact maths."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from tiledsl.advice.findings import Compiled, advice_at, is_short_gather
from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Op, root_array, splat, tile_bytes
from tiledsl.ir.table import is_elementwise, is_mma, is_serial_loop, product_of, writes_global
from tiledsl.passes.analysis.instructions import elementwise_cycles
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.analysis.references import Reference, access_target
from tiledsl.passes.analysis.tma import array_obstacle

_SMALL_BYTES = 1024
_FEW_WARPS = 24
"""With more on an SM, they hide each other's loads."""
_HAVE_APPROXIMATIONS = ("div", "exp", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid")
_COSTLY_SHARE, _COSTLY_FOR_A_BYTE = 0.15, 0.8
"""Accurate maths branches for each element, so it sets the pace long before `_BALANCE`."""
_MOST_OF_THE_WORK = 0.6
_OUTLASTS_DOTS = 3
_BALANCE = 6
"""The instructions, over all threads, that an SM can issue for each byte that it gets from memory, at a usual rate."""


def slow_dots(compiled: Compiled) -> Iterator[Diagnostic]:
    for op, way in compiled.selected.tilings.items():
        if isinstance(way, Obstacle):
            yield advice_at(op.location, Code.SLOW_DOT, "this dot does not use the tensor cores", way)


def serial_loops(compiled: Compiled) -> Iterator[Diagnostic]:
    for loop, obstacle in compiled.serial_loops.items():
        yield advice_at(loop.location, Code.SERIAL_LOOP, "this loop is not software-pipelined", obstacle)


def waiting_loads(compiled: Compiled) -> Iterator[Diagnostic]:
    uses = compiled.uses
    for op in () if compiled.is_by_hand else compiled.ops:
        loop = uses.loop_of(op)
        if not loop or not is_serial_loop(loop):
            continue
        obstacle = None
        if op.name == "copy_async" and op.operands[1].made_by("field") and _is_shallow(compiled, loop):
            obstacle = Obstacle("its pipeline has one slot", "use smaller tiles, so that shared memory holds two")
        elif op.name == "load" and tile_bytes(op.result) >= _SMALL_BYTES and uses.users[op.result] != [loop]:
            beside_dots = any(map(is_mma, loop.walk()))
            obstacle = (
                _why_waited_for(compiled, op, loop, beside_dots)
                if beside_dots or compiled.resident_warps < _FEW_WARPS
                else None
            )
        if obstacle:
            yield advice_at(op.location, Code.NOT_PIPELINED, "this load is not pipelined", obstacle)


def loads_beside_dots(compiled: Compiled) -> Iterator[Diagnostic]:
    """A kernel with dots has few warps, which is too few where most of its bytes come straight into their registers."""
    reads = {
        op: compiled.elements(op, ref) * ref.dtype.itemsize
        for op in compiled.ops
        if (ref := access_target(op)) and not writes_global(op)
    }
    in_dot_loops = {
        op for loop in filter(is_serial_loop, compiled.ops) if any(map(is_mma, loop.walk())) for op in loop.walk()
    }
    own = [op for op in reads if op.name == "load" and op not in in_dot_loops]
    if compiled.is_by_hand or not (compiled.has_dots and own and compiled.selected.rings):
        return
    largest = max(own, key=reads.__getitem__)
    if reads[largest] > sum(reads.values()) / 2:
        cause = "it is no dot's operand, so the few warps that fit beside the dots wait for most of the kernel's bytes"
        obstacle = Obstacle(cause, "use smaller tiles, so that more blocks share an SM, or give it a kernel of its own")
        yield advice_at(largest.location, Code.NOT_PIPELINED, "this load is not pipelined", obstacle)


def _is_shallow(compiled: Compiled, loop: Op) -> bool:
    """Of several pipelines with one slot, each is filled while another is read."""
    names = {pipeline_of(op) for op in loop.walk() if op.name == "acquire"}
    return [compiled.selected.rings[name].depth for name in names] == [1]


def _why_waited_for(compiled: Compiled, load: Op, loop: Op, beside_dots: bool) -> Obstacle | None:
    (ref, mask, fill), uses = load.operands, compiled.uses
    if root_array(ref) in compiled.selected.written:
        return Obstacle(
            f"the kernel may first write the same elements of `{root_array(ref).name}`", "write to another array"
        )
    if beside_dots and splat(fill) != 0:
        return Obstacle("its `fill` is not 0", "load with the default fill, and select with `where`")
    if beside_dots and mask.is_tile:
        return Obstacle("it has a mask", "load without it, and select with `where`")
    if beside_dots:
        return array_obstacle(Reference.of(ref), compiled.target.copy)
    if loop.name == "while":
        return Obstacle("a `while` loop cannot tell its next positions", "loop over a `range`")
    inside = [value for value in uses.sources([ref], stop=lambda value: not value.op) if uses.within(value, loop)]
    if any(value.made_by("load") or (not value.op and value is not loop.regions[0].args[0]) for value in inside):
        return Obstacle(
            "its positions come from the loop's own loads or results",
            "use smaller tiles, so that more warps hide the wait",
        )
    return None


def _dot_time(compiled: Compiled) -> float:
    """In the instructions, over all threads, that an SM could issue meanwhile."""
    dots, rates = filter(is_mma, compiled.ops), compiled.target.rates
    flop = sum(2 * compiled.elements(op, product_of(op)) * op.operands[0].shape[-1] for op in dots)
    return flop * rates.alu_lanes / rates.tensor_flop


def costly_maths(compiled: Compiled) -> Iterator[Diagnostic]:
    """Only where arithmetic, and not memory or the tensor cores, is likely to set the pace."""
    work: Counter[Op] = Counter()
    for op in filter(is_elementwise, compiled.ops):
        each = elementwise_cycles(op, compiled.uses, (), compiled.target.rates)[0]
        work[op] = int(each * compiled.elements(op, op.result))
    refs = {op: ref for op in compiled.ops if (ref := access_target(op)) and not is_short_gather(ref, compiled)}
    moved = sum(compiled.elements(op, ref) * ref.dtype.itemsize for op, ref in refs.items())
    exact = [
        op
        for op in work
        if op.name in _HAVE_APPROXIMATIONS and op.result.dtype == dtypes.float32 and not op.attrs["approx"]
    ]
    exact = [op for op in exact if op.result.is_tile]
    if exact and sum(map(work.__getitem__, exact)) > max(_COSTLY_SHARE * work.total(), _COSTLY_FOR_A_BYTE * moved):
        worst = max(exact, key=work.__getitem__)
        name = "/" if worst.name == "div" else worst.name
        remedy = (
            f"if its last bits do not matter, use {'' if name == '/' else '`approx=True` or '}the option `fast_math`"
        )
        obstacle = Obstacle(f"the accurate `{name}` takes several instructions", remedy)
        yield advice_at(worst.location, Code.COSTLY_MATHS, "arithmetic bounds this kernel", obstacle)
    elif work.total() > max(_BALANCE * moved, _OUTLASTS_DOTS * _dot_time(compiled)):
        lines: dict[object, list[Op]] = defaultdict(list)
        for op in work:
            lines[op.location and (op.location.file, op.location.line)].append(op)
        worst, *others = max(lines.values(), key=lambda ops: sum(map(work.__getitem__, ops)))
        if (share := sum(map(work.__getitem__, (worst, *others))) / work.total()) > _MOST_OF_THE_WORK:
            obstacle = Obstacle(f"this line does {share:.0%} of it", "apply it to fewer elements")
            yield advice_at(worst.location, Code.COSTLY_MATHS, "arithmetic bounds this kernel", obstacle)
