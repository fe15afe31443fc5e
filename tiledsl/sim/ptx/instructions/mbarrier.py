"""The mbarrier instructions."""

from functools import partial

import numpy as np

from ..barriers import MBarrier
from ..errors import EmulationError
from ..lanes import WARP_BITS, WIDTH, Array, Lanes
from ..machine import Block, Warpgroup
from ..operands import PRED, U32, U64, Address, Operands
from ..program import Effect
from ..vector_clocks import NEVER, TICK, Accessor, Entry, site_of
from .ordering import remember
from .table import SCOPES, Opcode, Rule, effect, family


def find(group: Warpgroup, warp: int, block: Block, address: int) -> MBarrier:
    """The barrier at an address, whose initialisation must be ordered before this warp's use of it."""
    barrier, program = block.mbarriers.get(address), group.launch.program
    if barrier is None:
        block.shared.locate(np.array([address]), 8, False)
        raise EmulationError("unwritten", f"no mbarrier has been initialised at {address:#x}")
    agent, stamp = block.shared.shadow.last_write(address)
    if (agent, stamp) != barrier.initialised:
        culprit = program.describe(site_of(stamp))
        raise EmulationError("invalid", f"the mbarrier at {address:#x} was overwritten by {culprit}")
    if stamp > group.clocks.table[group.first_warp + warp, agent]:
        origin = program.describe(site_of(stamp))
        raise EmulationError("race", f"this use of the mbarrier at {address:#x} is not ordered after {origin}")
    return barrier


def copy_accessor(group: Warpgroup, warp: int, barrier: MBarrier, time: int, is_async: bool) -> Accessor:
    """For a copy that completes on an mbarrier, which is then its agent."""
    barrier.agent = group.clocks.barrier_agent(barrier.rank, barrier.address)
    row, agent, stamp = np.array([group.first_warp + warp, barrier.agent, time - group.site]).reshape(3, 1, 1)
    return Accessor(group.clocks.table, row, agent, stamp, is_async)


def deliver(
    group: Warpgroup,
    warp: int,
    barrier: MBarrier,
    addresses: Array,
    values: Array,
    is_async: bool,
    to: Block | None = None,
) -> None:
    """Writes at once, by default to the barrier's block, and stays in flight until it counts its bytes on the barrier.

    TMA writes through the async proxy. `st.async` does not, and also releases all that the warp had done before it.
    """
    block, site, size = to or group.cluster.blocks[barrier.rank], group.site, values.itemsize
    writer, released = copy_accessor(group, warp, barrier, NEVER, is_async), group.clocks.blank()
    block.shared.store(addresses, values, writer)
    if not is_async:
        group.clocks.release(group.first_warp + warp, released)

    def complete() -> None:
        shadow, agent, stamp = block.shared.shadow, writer.agent.item(), barrier.time - site
        shadow.mark(shadow.cells(addresses, size), agent, stamp)
        block.copies_in_flight.remove(site)
        block.outlive(agent, stamp)
        np.maximum(barrier.arriving, released, out=barrier.arriving)
        barrier.expect(-size * len(addresses))

    block.copies_in_flight.append(site)
    group.cluster.completions.append((site, complete))


def _barriers(group: Warpgroup, lanes: Lanes, space: str, address: Address) -> list[tuple[int, MBarrier, list[int]]]:
    """Each pair of a warp and a barrier that it names, with the threads that do."""
    threads: dict[tuple[int, int], list[int]] = {}
    for thread, place in zip(lanes.index.tolist(), address.of(group.registers, lanes).tolist(), strict=True):
        threads.setdefault((thread >> 5, place), []).append(thread)
    return [(w, find(group, w, *group.shared_address(space, place)), who) for (w, place), who in threads.items()]


def _space(opcode: Opcode) -> str:
    opcode.option("release", "acquire", "relaxed")
    opcode.option(*SCOPES)
    opcode.require("b64")
    space = opcode.space()
    if space not in ("shared", "cluster", "generic"):
        raise opcode.unsupported()
    return space


@family("mbarrier.init")
def initialise(opcode: Opcode) -> Rule:
    space = _space(opcode)

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2)
        address, count = operands.address(texts[0]), operands.source(texts[1], U32)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            for thread, place in zip(lanes.index.tolist(), address.of(group.registers, lanes).tolist(), strict=True):
                block, offset = group.shared_address(space, place)
                block.shared.store(np.array([offset]), np.zeros(1, "V8"), group.accessor(np.array([thread])))
                # An mbarrier initialised again at the same address is the same agent, so its clock must continue.
                time = block.mbarriers[offset].time + TICK if offset in block.mbarriers else TICK
                barrier = MBarrier(
                    block.rank, offset, group.registers[count].view(U32).item(thread), group.clocks, time
                )
                barrier.initialised = block.shared.shadow.last_write(offset)
                block.mbarriers[offset] = barrier

        return run

    return effect(bind)


@family("mbarrier.inval")
def invalidate(opcode: Opcode) -> Rule:
    space = _space(opcode)

    def bind(operands: Operands) -> Effect:
        address = operands.address(operands.expect(1)[0])

        def run(group: Warpgroup, lanes: Lanes) -> None:
            for _, barrier, threads in _barriers(group, lanes, space, address):
                who = group.accessor(np.array(threads[:1]))
                group.block.shared.store(np.array([barrier.address]), np.zeros(1, "V8"), who)

        return run

    return effect(bind)


@family("mbarrier.arrive", "mbarrier.arrive_drop", "mbarrier.expect_tx", "mbarrier.complete_tx")
def arrive(opcode: Opcode) -> Rule:
    arrives, drops = "arrive" in opcode.name, "drop" in opcode.name
    counts_bytes = not arrives or opcode.flag("expect_tx")
    releases, sign = arrives and "relaxed" not in opcode.rest, -1 if "complete" in opcode.name else 1
    opcode.flag("noComplete")
    space = _space(opcode)

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(arrives + 2) if counts_bytes else operands.expect(2, 3)
        state = operands.target(texts[0], U64) if arrives and texts[0] != "_" else None
        address = operands.address(texts[arrives])
        amount = operands.source(texts[-1] if len(texts) == arrives + 2 else "1", U32)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            amounts, phases = group.registers[amount].view(U32), np.zeros(WIDTH, U64)
            group.launch.changes += 1
            for warp, barrier, threads in _barriers(group, lanes, space, address):
                if barrier.rank != group.block.rank:
                    group.visit(group.cluster.blocks[barrier.rank], warp)
                if releases:
                    group.clocks.release(group.first_warp + warp, barrier.arriving)
                elif arrives and (fenced := group.fenced.get(group.first_warp + warp)) is not None:
                    np.maximum(barrier.arriving, fenced, out=barrier.arriving)
                for thread in threads:
                    phases[thread], count = barrier.phase, 1 if counts_bytes else amounts.item(thread)
                    if counts_bytes:
                        barrier.expect(sign * amounts.item(thread))
                    if arrives:
                        barrier.count -= drops * count
                        barrier.arrive(count)
            if state is not None:
                group.registers[state] = phases

        return run

    return effect(bind, synchronises=True)


def _only_retries(group: Warpgroup, passed: int) -> bool:
    """Whether a failed test is retried at once, so that the thread may as well sleep."""
    branch = group.launch.program.steps[group.site + 1]
    return (branch.target, branch.guard, branch.negated) == (group.site, passed, True)


@family("mbarrier.try_wait", "mbarrier.test_wait")
def wait(opcode: Opcode) -> Rule:
    """`try_wait` may suspend the thread for a time that the system chooses. Here that is until it succeeds."""
    dtype, blocks = U32 if opcode.flag("parity") else U64, opcode.name.endswith("try_wait")
    acquires = "relaxed" not in opcode.rest
    space = _space(opcode)

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(3, 3 + blocks)
        target, address = operands.target(texts[0], PRED), operands.address(texts[1])
        phase = operands.source(texts[2], dtype)

        def run(group: Warpgroup, lanes: Lanes) -> int:
            phases, passed, stalled = group.registers[phase].view(dtype), np.zeros(WIDTH, bool), 0
            for warp, barrier, threads in _barriers(group, lanes, space, address):
                if barrier.rank != group.block.rank:
                    raise EmulationError("invalid", "a thread can wait only on an mbarrier of its own block")
                done = passed[threads] = phases[threads] & 1 != barrier.phase & 1
                if not done.all() and (blocks or _only_retries(group, target)):
                    stalled, group.reason = stalled | WARP_BITS[warp], barrier
                elif acquires and done.any():
                    group.clocks.acquire(group.first_warp + warp, barrier.completed)
                elif done.any():
                    remember(group, group.first_warp + warp, barrier.completed)
            group.registers[target] = passed
            return stalled

        return run

    return effect(bind, synchronises=True)


@family("cp.async.mbarrier.arrive")
def arrive_after_copies(opcode: Opcode) -> Rule:
    """The arrival stands for the thread's earlier cp.async, and for none of its other writes."""
    increments = not opcode.flag("noinc")
    space = _space(opcode)

    def complete(barrier: MBarrier, clock: Array, count: int) -> None:
        np.maximum(barrier.arriving, clock, out=barrier.arriving)
        for _ in range(count):
            barrier.arrive()

    def bind(operands: Operands) -> Effect:
        address = operands.address(operands.expect(1)[0])

        def run(group: Warpgroup, lanes: Lanes) -> None:
            for warp, barrier, threads in _barriers(group, lanes, space, address):
                clock = group.clocks.blank()
                agent = group.clocks.first(Entry.COPY) + group.first_warp + warp
                clock[agent] = group.copies[Entry.COPY].complete_until(warp, excluding=lanes.bits)
                barrier.pending += increments * len(threads)
                group.cluster.completions.append((group.site, partial(complete, barrier, clock, len(threads))))

        return run

    return effect(bind, synchronises=True)
