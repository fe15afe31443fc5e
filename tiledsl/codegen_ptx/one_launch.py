"""The phases of one launch as one LLVM function. Each role walks the kernel's loops, and runs its part of each phase.

Iterations are dealt to the blocks round-robin, from where the last phase stopped, so every block knows which have work
in a phase, and so how many signals it is owed. A block without work skips the phase, waits and all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tiledsl.codegen_ptx import atomics
from tiledsl.codegen_ptx.context import Context, RoleContext, lowers
from tiledsl.codegen_ptx.counters import Counters
from tiledsl.codegen_ptx.emitter import Variable
from tiledsl.codegen_ptx.llvm_module import module_text
from tiledsl.codegen_ptx.mbarrier import start_cursors
from tiledsl.codegen_ptx.module import (
    Module,
    declarations,
    prefetch_maps_here,
    prepare_shared_memory,
    set_registers,
    symbol_of,
    thread_and_warp,
)
from tiledsl.diagnostics import Code, error
from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import Launch, constant_expression
from tiledsl.ir.nodes import Block, KernelIR, Op, Traversal
from tiledsl.ir.table import is_pipeline_step
from tiledsl.passes.allocation.ring import allocate_linked
from tiledsl.passes.allocation.warps import check_warps, warp_ranges
from tiledsl.passes.phases.split import Phase
from tiledsl.targets import WARP, Target

_ALL_SMS = 1 << 20


def link(
    kernel: KernelIR, phases: Sequence[Phase], finished: Sequence[KernelIR], target: Target, debug: bool, jitter: bool
) -> Module:
    """`finished` are the kernels of the `phases`, after the last passes."""
    allocations = allocate_linked(finished, target)
    ordered = sorted(finished, key=lambda each: -len(each.roles))
    roles = {role.attrs["name"]: role for each in ordered for role in each.roles}
    block = replace(kernel, body=Block(ops=list(roles.values())), traversal=Traversal((), resident=1))
    check_warps(block, target)
    outer = Context(kernel, allocations[0], target, debug, jitter)
    inner = [Context(*each, target, debug, jitter, outer) for each in zip(finished, allocations, strict=True)]
    _check_ring(inner)
    code, warps_of = outer.code, warp_ranges(block)
    warps = max((warps.stop for warps in warps_of.values()), default=1)
    code.locate(kernel.location)
    thread, warp = thread_and_warp(code, warps)
    prepare_shared_memory(inner, thread, warps * WARP)
    prefetch_maps = prefetch_maps_here(outer, thread.equals(0))

    def run(role: Op, own: range, barrier: int) -> None:
        set_registers(block, role, code)
        place = thread - own.start * WARP, warp - own.start, thread.equals(own.start * WARP)
        outer.role = RoleContext(role, *place, code.integer(0), code.integer(barrier), code.true)
        code.branch(outer.role.warp < role.attrs["warps"], partial(_Walk, outer, phases, inner, len(roles)))
        code.leave()

    for barrier, (role, own) in enumerate(warps_of.items(), 1):
        mine = code.true if len(roles) == 1 else (warp >= own.start) & (warp < own.stop)
        code.branch(mine, partial(run, role, own, barrier))
    prefetch_maps()
    shape = (constant_expression(_ALL_SMS),), 1, warps * WARP, allocations[0].total
    launch = Launch(symbol_of(kernel.name), tuple(outer.parameters), *shape, cooperative=True)
    return Module(module_text(outer, launch), launch)


def _check_ring(contexts: Sequence[Context]) -> None:
    """An mbarrier's counts are fixed, so in every phase one thread fills the ring and the same warps drain it."""
    ways = set()
    for context in contexts:
        for op in (op for op in context.kernel.body.ops if op.name == "pipeline" and op.attrs["ring"]):
            ring = context.selected.rings[op.attrs["name"]]
            steps = {
                (step.name, role.attrs["name"])
                for role in context.kernel.roles
                for step in role.walk()
                if is_pipeline_step(step) and step.operands[0] is op.result
            }
            ways.add((ring.commits, ring.releases, frozenset(steps)))
            is_padded = any(context.allocation.buffers[ring.name, f.name].padded for f in op.attrs["fields"])
            if len(ways) > 1 or is_padded or ring.commits != 1:
                message = "in every phase, one role must fill the ring by TMA with unpadded tiles, for the same readers"
                raise error(Code.STRUCTURE, message, op.location, "leave out `ring`")


class _Walk:
    """One role's way through the launch."""

    def __init__(self, outer: Context, phases: Sequence[Phase], inner: Sequence[Context], roles: int) -> None:
        self._outer, code = outer, outer.code
        self._parts = {phase.op: (phase, context) for phase, context in zip(phases, inner, strict=True)}
        self._blocks, self._first = code.special("nctaid.x"), Variable(code.special("ctaid.x"))
        """This block's first iteration of the next phase."""
        self._counters, self._roles = Counters(outer, len(phases)), dict[Context, RoleContext]()
        cursors: dict[str, object] = {}
        for context in inner:
            for op in (op for op in context.kernel.roles if op.attrs["name"] == outer.role.op.attrs["name"]):
                context.role = self._roles[context] = replace(outer.role, op=op, state={})
                start_cursors(context)
                for (step, pipeline), cursor in list(context.role.state.items()):
                    if pipeline.op.attrs["ring"]:
                        context.role.state[step, pipeline] = cursors.setdefault(step, cursor)
        outer.role.state["walk"] = self
        outer.lower(outer.kernel.body)
        self._counters.leave(roles)

    def phase(self, op: Op) -> None:
        (phase, context), outer, code = self._parts[op], self._outer, self._outer.code
        if not (grid := next((each for each in context.kernel.body.walk() if each.name == "grid"), None)):
            return
        context.role = self._roles.get(context, outer.role)
        for index, loop in zip(context.kernel.indices, phase.loops, strict=True):
            context[index] = outer[loop.regions[0].args[0]]
        needed = {value.op for value in context.uses.sources(controls(grid))}
        context.lower(Block(ops=[each for each in context.kernel.body.walk() if each in needed]))
        total = math.prod((context.scalar(n).at_least(0) for n in controls(grid)), start=code.integer(1, "i64"))
        first, blocks = self._first.get(), self._blocks
        if context in self._roles:
            context.role.state |= {"first": first.resize("i64"), "counters": (self._counters, phase.number)}
            code.branch(first.resize("i64") < total, partial(self._work, context))
        signals = sum(each.name == "signal" for each in context.kernel.body.walk())
        self._counters.expect(phase.number, total.at_most(blocks.resize("i64")) * signals)
        # Only the balance depends on this, so 32 bits will do.
        following = first - total.resize("i32") % blocks
        self._first.set(following + code.select(following < 0, blocks, 0))

    def _work(self, context: Context) -> None:
        role = context.role.op
        atomics.open_tables(context)
        context.lower(declarations(context))
        context.lower(role.regions[0])
        if [op.name for op in role.regions[0].ops[-1:]] != ["signal"]:
            context.synchronise()  # The next phase may use the role's scratch, and the next trip its buffers.


@lowers("phase")
def _phase(context: Context, op: Op) -> None:
    context.role.state["walk"].phase(op)
