"""Checks of a kernel with several grids: what may stand between them, and what the phases of one launch must share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tiledsl.diagnostics import Code, Diagnostic, Related
from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import Expressions, memory_name, written_arrays
from tiledsl.ir.limits import MAX_PHASES
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array
from tiledsl.ir.phases import holds_phases, index_names, is_one_launch, placed_phases, traversal_of
from tiledsl.ir.table import Effect, effect_of, is_scheduled, is_turn
from tiledsl.ir.verify.structure import LAUNCH_HELP, fault, suits_every_role

_THROUGH_MEMORY = "tiles pass between grids only through memory"


def views(kernel: KernelIR) -> Iterator[KernelIR]:
    """Each phase as a kernel of its own, for the checks that hold for any. They share the kernel's operations."""
    indices = tuple(index_names(kernel))
    kernel = replace(kernel, volatile=frozenset(memory_name(kernel, each) for each in written_arrays(kernel)))

    def visit(block: Block, before: list[Op]) -> Iterator[KernelIR]:
        for op in block.ops:
            if op.name in ("grid", "phase"):
                own, traversal = ([op], None) if op.name == "grid" else (op.regions[0].ops, traversal_of(op))
                body = Block(ops=[*before, *own])
                yield replace(kernel, body=body, traversal=traversal, is_phase=True, indices=indices)
            elif holds_phases(op):
                for region in op.regions:
                    yield from visit(region, list(before))
            else:
                before.append(op)

    return visit(kernel.body, [])


def check_phases(kernel: KernelIR) -> Iterator[Diagnostic]:
    """The kernel must be well typed."""
    placed = list(placed_phases(kernel.body))
    if len(placed) > MAX_PHASES:
        message, help = f"the kernel has {len(placed)} grids, and the limit is {MAX_PHASES}", "loop with `range`"
        yield Diagnostic(Code.LIMIT, message, placed[MAX_PHASES][0].location, help)
        return
    expressions = Expressions(kernel, index_names(kernel))
    for op in dict.fromkeys(op for phase, outer in placed for op in (*outer, phase)):
        if op.name == "while" or (op.name in ("for", "if") and not all(map(expressions.knows, controls(op)))):
            kind = "branch" if op.name == "if" else "loop"
            how = "" if op.name == "if" else ", as a `for` over a `range` without `break`"
            help = f"{LAUNCH_HELP}{how}; what depends on data belongs inside the grid"
            yield fault(op, f"a {kind} around a grid must be decided at launch", help)
            break
        elif op.results:
            name = _subject(op.results[0], *op.regions[0].args[1:])
            help = f"compute a scalar from the loop's index; {_THROUGH_MEMORY}"
            yield fault(op, f"{name} cannot be carried from one grid to another", help)
    phases = [op for op, _ in placed if op.name == "phase"]
    yield from _Between(kernel, bool(phases)).block(kernel.body)
    if kernel.traversal:
        message = "`traversal` belongs to a kernel of one grid"
        yield Diagnostic(Code.STRUCTURE, message, kernel.location, "give its fields to a `phase`")
    if phases:
        yield from _check_scheduled(phases, [op for op, _ in placed], is_one_launch(kernel))
    else:
        for op in [op for op in kernel.body.walk() if is_scheduled(op)][:1]:
            yield fault(op, "a kernel of several grids cannot have a schedule of its own", "call it by itself")


def _subject(*aliases: Value) -> str:
    return next((f"`{each.name}`" for each in aliases if each.name), "a value")


class _Between:
    """Code between grids runs again in each phase that needs it, so it must give that phase the same values."""

    def __init__(self, kernel: KernelIR, is_scheduled: bool) -> None:
        self._written = {memory_name(kernel, array) for array in written_arrays(kernel)}
        self._is_scheduled, self._kernel = is_scheduled, kernel
        self._loads: dict[Value, Op] = {}
        """For each value that comes from an array which some grid writes, the load."""

    def block(self, block: Block) -> Iterator[Diagnostic]:
        fresh, effects = set[Value](), list[Op]()
        for op in block.ops:
            is_holder, used = holds_phases(op), [value for value in op.uses() if value in self._loads]
            if op.name in ("require", "scratch") and block is not self._kernel.body:
                yield fault(op, f"`{op.name}` must stand directly in the kernel")
            if stale := [value for value in used if value not in fresh or (is_holder and op.name != "grid")]:
                load = self._loads[stale[0]]
                message = f"{_subject(stale[0])} is used past the first grid after its load"
                help = f"a grid writes `{root_array(load.operands[0]).name or 'that array'}`, so load it again there"
                note = (Related(op.location, "used here"),) if op.location else ()
                yield Diagnostic(Code.STRUCTURE, message, load.location, help, note)
            if is_holder:
                yield from map(self._stray, effects if op.name != "grid" else ())
                fresh, effects = set(), []
                for region in op.regions if op.name not in ("grid", "phase") else ():
                    yield from self.block(region)
                continue
            if self._is_scheduled and (op.regions or op.name == "load" or not suits_every_role(op)):
                yield fault(op, "outside its phases a kernel holds only scalars, spans and arrays")
            effects += [op] * (effect_of(op) is Effect.WRITES and op.name != "require")
            own = (x for x in op.walk() if x.name == "load" and self._is_written(x))
            if source := next(own, self._loads[used[0]] if used else None):
                self._loads.update(dict.fromkeys(op.results, source))
                fresh.update(op.results)
        yield from map(self._stray, effects)

    def _is_written(self, load: Op) -> bool:
        return memory_name(self._kernel, root_array(load.operands[0])) in self._written

    @staticmethod
    def _stray(op: Op) -> Diagnostic:
        inner = next(each for each in op.walk() if not each.regions and effect_of(each) is Effect.WRITES)
        return fault(inner, f"this `{inner.name}` belongs to no grid", "put it in a grid, or directly before one")


def _check_scheduled(phases: Sequence[Op], placed: Sequence[Op], is_one: bool) -> Iterator[Diagnostic]:
    for op in placed:
        if op.name == "grid":
            yield fault(op, "in a kernel that has phases, each grid belongs inside a role of one")
        elif any(holds_phases(inner) for inner in op.regions[0].ops):
            yield fault(op, "each grid of a phase belongs inside a role")
        elif is_one and op.attrs["launches"] != "one":
            yield fault(op, "all phases must have the same `launches`")
    first: dict[tuple[str, str], Op] = {}
    for phase in phases:
        rings = [op for op in phase.regions[0].ops if op.name == "pipeline" and op.attrs["ring"]]
        yield from (fault(op, "only one pipeline of a phase can use the ring") for op in rings[1:])
        for op in phase.regions[0].walk():
            if op.name in ("require", "scratch"):
                yield fault(op, f"`{op.name}` must stand directly in the kernel")
            elif not is_one and (op.name in ("signal", "wait_for") or op in rings):
                yield fault(op, f"`{'ring' if op in rings else op.name}` needs `launches=one`")
            elif op.name == "wait_for" and not all(0 <= number < len(phases) for number in op.attrs["phases"]):
                yield fault(op, f"the kernel's phases are numbered from 0 to {len(phases) - 1}")
            elif is_one and (is_turn(op) or op.name == "timestamp" or op.attrs.get("replicas", 1) > 1):
                yield fault(op, "the phases of one launch cannot have replicas, turns or timestamps")
            elif is_one and op.name == "pipeline" and any(each.space == "tensor" for each in op.attrs["fields"]):
                yield fault(op, "the phases of one launch cannot use tensor memory")
            elif is_one and (op.name == "role" or op in rings):
                shared = ("warps", "registers") if op.name == "role" else ("depth",)
                other = first.setdefault((op.name, op.attrs["name"] if op.name == "role" else ""), op)
                for name in (name for name in shared if op.attrs[name] != other.attrs[name]):
                    yield fault(op, f"in one launch, `{name}` must be the same in every phase", None, other, "as here")
        has_grid = any(op.name == "grid" for op in phase.walk())
        if (
            is_one
            and has_grid
            and (phase.attrs["resident"], phase.attrs["cluster"], phase.attrs["dynamic"]) != (1, 1, False)
        ):
            yield fault(phase, "the phases of one launch need `resident=1`, no clusters, and no `dynamic`")
