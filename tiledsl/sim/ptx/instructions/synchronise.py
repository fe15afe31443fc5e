"""Barriers of blocks and clusters, fences, and `setmaxnreg`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..barriers import WarpBarrier
from ..errors import EmulationError
from ..lanes import WARP_BITS, WIDTH, Lanes, lanes_of
from ..machine import Warpgroup
from ..operands import U32, Operands
from ..program import Effect, Step
from ..waivers import Waiver
from . import ordering
from .convert import predicate
from .table import SCOPES, Opcode, Rule, dtype_of, effect, family


def _wait(kind: str, reduction: str | None = None, target: int = 0) -> Effect:
    def run(group: Warpgroup, lanes: Lanes) -> int:
        stalled, results = group.incomplete_warps(lanes), [0] * 4
        for warp in lanes_of(lanes.bits & ~stalled).warps:
            if (kind, warp) not in group.phases:
                raise EmulationError("deadlock", "a warp waits at the cluster's barrier without having arrived")
            barrier, phase = group.phases[kind, warp]
            if phase.complete:
                del group.phases[kind, warp]
                group.clocks.acquire(group.first_warp + warp, phase.clock)
                results[warp] = {"and": all, "or": any}.get(reduction or "", sum)(phase.votes)
            else:
                stalled, group.reason = stalled | WARP_BITS[warp], barrier
        if reduction:
            group.registers[target] = np.array(results, U32 if reduction == "popc" else bool).repeat(32)
        return stalled

    return run


@family("bar", "barrier")
def block_barrier(opcode: Opcode) -> Rule:
    """`bar.sync` is two steps: it arrives, and then waits."""
    opcode.flag("cta")
    opcode.flag("aligned")
    action = opcode.choice(("sync", "arrive", "red"))
    reduction = opcode.choice(("popc", "and", "or")) if action == "red" else None
    dtype = dtype_of(opcode, ["u32" if reduction == "popc" else "pred"]) if reduction else U32

    def rule(step: Step, operands: Operands) -> Sequence[Step]:
        texts = operands.expect(*{"sync": (1, 2), "arrive": (2,), "red": (3, 4)}[action])
        target = operands.target(texts[0], dtype) if reduction else 0
        vote = predicate(operands, texts[-1]) if reduction else None
        name, *count = (operands.source(text, U32) for text in (texts[1:-1] if reduction else texts))

        def arrive(group: Warpgroup, lanes: Lanes) -> int:
            stalled, block, registers = group.incomplete_warps(lanes), group.block, group.registers
            for warp in lanes_of(lanes.bits & ~stalled).warps:
                threads = lanes_of(lanes.bits & WARP_BITS[warp]).index
                number = registers[name].view(U32).item(threads[0])
                expected = registers[count[0]].view(U32).item(threads[0]) if count else None
                if number > 15:
                    raise EmulationError("invalid", f"a block has barriers 0 to 15, and no barrier {number}")
                if expected is not None and (expected == 0 or expected % 32):
                    raise EmulationError("invalid", f"a barrier counts whole warps, not {expected} threads")
                if number not in block.barriers:
                    block.barriers[number] = WarpBarrier(f"barrier {number}", group.clocks)
                barrier = block.barriers[number]
                phase = barrier.arrive(group.first_warp + warp, expected and expected // 32, block.running)
                group.phases["block", warp] = barrier, phase
                group.launch.changes += 1
                if vote:
                    phase.votes += vote(registers)[threads].tolist()
            return stalled

        step.effect, step.synchronises = arrive, action == "arrive"
        if action == "arrive":
            return (step,)
        return step, replace(step, effect=_wait("block", reduction, target), synchronises=True)

    return rule


@family("barrier.cluster.arrive", "barrier.cluster.wait")
def cluster_barrier(opcode: Opcode) -> Rule:
    opcode.option("release", "relaxed", "acquire")
    opcode.flag("aligned")

    def arrive(group: Warpgroup, lanes: Lanes) -> int:
        stalled, cluster = group.incomplete_warps(lanes), group.cluster
        for warp in lanes_of(lanes.bits & ~stalled).warps:
            if ("cluster", warp) in group.phases:
                raise EmulationError("invalid", "a warp arrives at the cluster's barrier twice without waiting")
            phase = cluster.barrier.arrive(group.first_warp + warp, None, cluster.running)
            group.phases["cluster", warp] = cluster.barrier, phase
            group.launch.changes += 1
        return stalled

    return effect(lambda operands: arrive if opcode.name.endswith("arrive") else _wait("cluster"), synchronises=True)


@family("fence", "membar")
def fence(opcode: Opcode) -> Rule:
    opcode.option("sc", "acq_rel", "acquire", "release")
    opcode.option("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    opcode.choice((*SCOPES, "gl"))

    def run(group: Warpgroup, lanes: Lanes) -> None:
        for warp in lanes.warps:
            ordering.fence(group, group.first_warp + warp)

    return effect(lambda operands: run)


@family("fence.proxy.async")
def proxy_fence(opcode: Opcode) -> Rule:
    spaces = {"generic": ("shared", "global"), "global": ("global",)}.get(opcode.space(), ("shared",))

    def run(group: Warpgroup, lanes: Lanes) -> None:
        for warp in lanes.warps:
            for space in spaces:
                group.clocks.proxy_fence(group.first_warp + warp, space)

    return effect(lambda operands: run)


def by_whole_warps(name: str, run: Effect) -> Effect:
    """Runs an instruction for the warps that are all here, and stalls the others."""

    def aligned(group: Warpgroup, lanes: Lanes) -> int:
        stalled = group.incomplete_warps(lanes)
        if ready := lanes.bits & ~stalled:
            if any(ready & warp not in (0, warp) for warp in WARP_BITS):
                raise EmulationError("invalid", f"{name} needs all 32 threads of a warp")
            stalled |= run(group, lanes_of(ready)) or 0
        return stalled

    return aligned


def by_whole_warpgroup(run: Effect) -> Effect:
    """Stalls an instruction of the whole warpgroup until all of it is here. This orders no accesses."""

    def aligned(group: Warpgroup, lanes: Lanes) -> int | None:
        if (count := group.alive.bit_count()) != WIDTH:
            raise EmulationError("invalid", f"this needs a whole warpgroup, and it has {count} threads")
        group.reason = "the other threads of its warpgroup"
        return run(group, lanes) if lanes.bits == group.alive else group.alive

    return aligned


@family("setmaxnreg")
def set_register_budget(opcode: Opcode) -> Rule:
    """An increase waits until other warpgroups have given up enough registers."""
    opcode.choice(("inc", "dec"))
    opcode.require("sync", "aligned", "u32")

    def bind(operands: Operands) -> Effect:
        budget = operands.integer(operands.expect(1)[0])
        if budget % 8 or not 24 <= budget <= 256:
            raise EmulationError("invalid", f"a register budget is a multiple of 8 from 24 to 256, not {budget}")

        def run(group: Warpgroup, lanes: Lanes) -> int:
            spare = group.block.spare_registers + group.register_budget - budget
            if spare < 0:
                group.reason = f"{-spare} more registers a thread than the other warpgroups have given up"
                return lanes.bits
            group.block.spare_registers, group.register_budget = spare, budget
            return 0

        strict = by_whole_warpgroup(run)
        return lambda group, lanes: 0 if Waiver.DIVERGENT_SETMAXNREG in group.launch.waivers else strict(group, lanes)

    return effect(bind, synchronises=True)
