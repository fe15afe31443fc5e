"""Races between an asynchronous copy and later accesses to global memory by the role that started it.

A copy touches global memory at any time before it is awaited. A forward dataflow analysis follows each role through one
grid iteration, with the copies that may be in flight. Conflicts with a later grid iteration are left to `ownership`.
Stores in flight land in any order, although awaiting one awaits those before it.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args, root_array
from tiledsl.ir.table import is_reference, is_serial_loop
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.producers import filled_pipeline, pipeline_of
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import View
from tiledsl.verifier.footprints import Footprints, Site, sites_of
from tiledsl.verifier.report import Property, Report, related, unproved
from tiledsl.verifier.symbolic_values import SymbolicValues

COPIES = "running copies"
_Running = Mapping[Op, frozenset[Value]]
"""For each copy that may be running, the tokens whose `await` is certain to end it."""


def check_copies(kernel: KernelIR) -> Report:
    sites = sites_of(kernel)
    copies = [site for site in sites if site.op.name == "copy_async"]
    apart = unordered_writes(kernel, RangeAnalysis(kernel), Uses(kernel)) if copies else set()
    conflicts = {
        copy: [site for site in sites if site.role is copy.role and _must_follow(copy, site, apart)] for copy in copies
    }
    if not any(conflicts.values()):
        return Report()
    symbolic = SymbolicValues(kernel)
    footprints, flow = Footprints(symbolic), _Flow(symbolic, sites)
    flow.block(kernel.body, {})
    doubts = [
        (copy, site)
        for copy, others in conflicts.items()
        for site in others
        if (copy.op, site.op) in flow.concurrent
        and not all(footprints.keep_apart_within_iteration(copy, n, site, n) for n in range(copy.replicas))
    ]
    if not doubts:
        return Report((Property(COPIES, "proved"),))
    from tiledsl.verifier.counterexamples import Calls, first_collision  # A proof need not load the interpreter.

    certain = [site for pair in doubts if _still_runs(*pair, symbolic) for site in pair]
    found = first_collision(kernel, Calls(symbolic).across_the_grid(), certain, Code.RACE)
    if found and is_about_a_copy(found[1]):
        return Report((Property(COPIES, "refuted", witness=found[0]),), (found[1],))
    copy, site = doubts[0]
    message = f"cannot prove that this keeps clear of a running copy of `{site.array.name or 'scratch'}`"
    help = "await the copy first, or wait for its slot"
    diagnostic = unproved(message, site.op.location, help, related((copy.op, "may still be running")))
    return Report((Property(COPIES, "unknown"),), (diagnostic,))


def is_about_a_copy(race: Diagnostic) -> bool:
    return "a copy still" in race.message


def _must_follow(copy: Site, site: Site, apart: Container[Op]) -> bool:
    """Whether the access conflicts with the copy. Writes in `apart` never overlap another to the same parameter."""
    one_name = root_array(copy.reference.array) is root_array(site.reference.array)
    return copy.conflicts_with(site) and not (one_name and copy.op in apart)


def _still_runs(copy: Site, site: Site, symbolic: SymbolicValues) -> bool:
    """Whether the access comes after the copy, with nothing between that waits."""
    block = symbolic.uses.block[copy.op]
    if not (later := symbolic.uses.lift(site.op, block)):
        return False
    between = [op for top in block.ops[block.ops.index(copy.op) + 1 : block.ops.index(later) + 1] for op in top.walk()]
    return bool(between) and not any(op.name in ("await", "wait", "acquire", "take_turn") for op in between)


def _either(one: _Running, other: _Running) -> _Running:
    return {**one, **other, **{copy: one[copy] & other[copy] for copy in one.keys() & other.keys()}}


def _renamed(running: _Running, sources: Sequence[Value], targets: Sequence[Value]) -> _Running:
    moves = [*zip(sources, targets, strict=True)]
    return {
        copy: tokens.difference(targets).union(target for source, target in moves if source in tokens)
        for copy, tokens in running.items()
    }


class _Flow:
    def __init__(self, symbolic: SymbolicValues, sites: Sequence[Site]) -> None:
        self.concurrent: set[tuple[Op, Op]] = set()
        """A copy, and an access that its role may make while it runs."""
        self._symbolic, self._sites = symbolic, {site.op: site for site in sites}
        copies = (site for site in sites if site.op.name == "copy_async")
        self._landings = {copy.op: _landing(copy, symbolic.kernel, symbolic.uses.block[copy.op]) for copy in copies}

    def block(self, block: Block, running: _Running) -> _Running:
        for op in block.ops:
            self._symbolic.algebra.spend(1 + len(running))
            running = self._op(op, running)
        return running

    def _op(self, op: Op, running: _Running) -> _Running:
        if op in self._sites:
            self.concurrent.update((copy, op) for copy in running)
        if op.name == "copy_async":
            return self._start(op, running)
        if op.name == "await":
            return {copy: tokens for copy, tokens in running.items() if op.operands[0] not in tokens}
        if op.name == "wait":
            return {copy: tokens for copy, tokens in running.items() if self._landings[copy] is not op}
        if op.name == "if":
            return _either(*(_renamed(self.block(each, running), each.yields, op.results) for each in op.regions))
        if op.name in ("role", "grid"):
            self.block(op.regions[0], {})
        return self._loop(op, running) if is_serial_loop(op) else running

    def _start(self, op: Op, running: _Running) -> _Running:
        token = frozenset([op.result])
        stores = op.operands[1].made_by(*is_reference) is not None
        running = {
            copy: tokens | token if stores and self._sites[copy].writes else tokens - token
            for copy, tokens in running.items()
        }
        if op not in self._sites:
            return running
        # Loads finish in any order, so a new token says nothing of the same copy in an earlier loop iteration. A copy
        # into a slot completes on the slot's mbarrier, not on its token.
        is_told = stores or not (op in running or View.of(op.operands[1]).slot)
        return {**running, op: token if is_told else frozenset()}

    def _loop(self, op: Op, running: _Running) -> _Running:
        args, body = carried_args(op, op.regions[0]), op.regions[-1]
        top = _renamed(running, carried(op), args)
        while True:
            tested = self.block(op.regions[0], top) if op.name == "while" else top
            ended = self.block(body, _renamed(tested, args, carried_args(op, body)))
            if top == (top := _either(top, _renamed(ended, body.yields, args))):
                return _renamed(tested, args, op.results)


def _landing(copy: Site, kernel: KernelIR, block: Block) -> Op | None:
    """The role's own `wait` for the slot that a copy fills, if its only transfer is all in the copy's block."""
    if (pipeline := filled_pipeline(copy.op)) is None:
        return None
    own = (op for op in (copy.role or kernel.body).walk() if op.name in ("acquire", "commit", "wait", "skip"))
    steps = [op for op in own if pipeline_of(op) == pipeline]
    whole = [op.name for op in steps] == ["acquire", "commit", "wait"] and all(op in block.ops for op in steps)
    return steps[-1] if whole else None
