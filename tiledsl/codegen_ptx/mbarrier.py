"""Pipelines and turns. On every target, a pipeline is a ring with a full and an empty mbarrier for each slot.

    producer   acquire: wait on empty[slot]     commit:  arrive on full[slot]
    consumer   wait:    wait on full[slot]      release: arrive on empty[slot]

A role has a cursor for each of these four steps: a slot, and a phase parity that flips on each lap of the ring. With
two slots, a consumer waits for (slot, parity) = (0, 0), (1, 0), (0, 1), (1, 1). A wait on parity 1 passes on a fresh
mbarrier, so producers start there and find every slot free.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from tiledsl.codegen_ptx import tcgen05
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg, Variable
from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_issuer, is_pipeline_step, is_turn
from tiledsl.passes.allocation.shared_memory import BARRIER_BYTES, may_block_warpgroups, turn_takers
from tiledsl.targets import WARPGROUP

_BYTES_IN_FLIGHT = 32 << 10
"""For each SM of a phase that streams: about what covers the latency of memory."""


def spin(barrier: Reg, parity: Reg | int, for_cluster: bool = False) -> None:
    """Wait until the phase with this parity completes.

    `for_cluster` acquires what other blocks did in shared memory, by a fence, since `.acquire.cluster` would flush L1.
    """
    wait = "try_wait" if barrier.code.features.try_wait else "test_wait"
    order = ".relaxed.cluster" if for_cluster else ""
    text = f"{{ .reg .pred p; again: mbarrier.{wait}.parity{order}.shared::cta.b64 p, [$0], $1; @!p bra again; }}"
    barrier.code.ptx(text, barrier, parity)
    if for_cluster:
        barrier.code.ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")


def initialise(barrier: Reg, arrivals: int) -> None:
    barrier.code.ptx(f"mbarrier.init.shared::cta.b64 [$0], {max(arrivals, 1)};", barrier)


def remote(address: Reg, rank: Reg) -> Reg:
    """The same place in the shared memory of the cluster's block `rank`."""
    return address.code.compute("mapa.shared::cluster.u32", address, rank, ty="i32")


def full_barrier(context: Context, name: str, slot: Reg | int) -> Reg:
    return context.shared_address(context.allocation.barriers[name]) + slot * BARRIER_BYTES


@dataclass(frozen=True)
class _Cursor:
    slot: Variable
    parity: Variable
    depth: int

    def advance(self) -> tuple[Reg, Reg]:
        slot, parity = self.slot.get(), self.parity.get()
        wraps = slot.equals(self.depth - 1)
        self.slot.set(slot.code.select(wraps, 0, slot + 1))
        self.parity.set(parity ^ wraps.resize("i32"))
        return slot if self.depth > 1 else slot.code.integer(0), parity

    def skip(self, count: Reg) -> None:
        place = self.slot.get() + (count.at_least(0) % (2 * self.depth)).resize("i32")
        self.slot.set(place % self.depth)
        self.parity.set(self.parity.get() ^ place // self.depth & 1)


@dataclass(frozen=True)
class _Counter:
    """A cursor in one register, for a depth that is a power of two. An issuer has many cursors and few registers."""

    count: Variable
    depth: int

    def advance(self) -> tuple[Reg, Reg]:
        self.count.set((count := self.count.get()) + 1)
        return count % self.depth, count // self.depth & 1


def initialise_barriers(context: Context, done: set[int]) -> None:
    """For one thread to run, before the warps branch to their roles. `done` gains the offset of each ring's first."""
    counts = [(context.shared_address(context.allocation.spare_barrier), 1)]
    for name, ring in context.selected.rings.items():
        is_new = context.allocation.barriers[name] not in done
        done.add(context.allocation.barriers[name])
        for slot in range(ring.depth * is_new):
            # The even block of a pair expects the bytes of both, so a slot that TMA fills needs only its arrival.
            commits = ring.commits * (1 + (ring.paired_step == "commit" and not ring.tma_writes))
            counts.append((full_barrier(context, name, slot), commits))
            releases = ring.releases * (context.cluster if ring.multicast or ring.paired_step == "release" else 1)
            counts.append((full_barrier(context, name, ring.depth + slot), releases))
    for role in context.allocation.turns:
        takers = turn_takers(role)
        counts += [
            (_turn_barrier(context, role, n), role.attrs["warps"] * role.attrs["replicas"] // takers)
            for n in range(takers)
        ]
    for barrier, count in counts:
        initialise(barrier, count)
    if context.code.target.copy.is_bulk:
        context.code.ptx("fence.mbarrier_init.release.cluster;")


def _turn_barrier(context: Context, role: Op, replica: Reg | int) -> Reg:
    return context.shared_address(context.allocation.turns[role]) + replica * BARRIER_BYTES


def _taker(context: Context) -> Reg:
    """The number of this thread's replica or warpgroup, in the order of turns."""
    role = context.role
    return role.replica if turn_takers(role.op) == role.op.attrs["replicas"] else role.warp // WARPGROUP


def _check_warpgroup_turn(context: Context, take: Op) -> None:
    """Only layouts tell whether a computation crosses warpgroups, so the verifier cannot."""
    following = context.uses.block[take].ops
    for op in following[following.index(take) + 1 :]:
        if op.name == "pass_turn":
            return
        if may_block_warpgroups(op, context.role.op, context.uses):
            raise error(
                Code.DEADLOCK, f"`{op.name}` may wait for a warpgroup that is waiting for its turn", op.location
            )


def start_cursors(context: Context) -> None:
    if context.role.op in context.allocation.turns:
        context.role.state["turn"] = Variable(_taker(context).equals(0).resize("i32"))
    for op in context.role.op.walk():
        if is_pipeline_step(op) and (op.name, op.operands[0]) not in context.role.state:
            depth, parity, key = context.selected.ring(op).depth, op.name == "acquire", (op.name, op.operands[0])
            if depth.bit_count() == 1 and is_issuer(context.role.op):
                context.role.state[key] = _Counter(Variable(context.code.integer(depth * parity)), depth)
            else:
                slot, phase = (Variable(context.code.integer(n)) for n in (0, parity))
                context.role.state[key] = _Cursor(slot, phase, depth)


@lowers(*is_pipeline_step)
def _transfer(context: Context, op: Op) -> None:
    code, role, ring = context.code, context.role, context.selected.ring(op)
    sleep_at_random(context)
    slot, parity = role.state[op.name, op.operands[0]].advance()
    barrier = full_barrier(context, ring.name, slot + ring.depth * (op.name in ("acquire", "release")))
    alone = role.op in ring.by_leader
    context.proxy_fence(op)
    if op.name == "acquire":
        # A thread that never arrives could fall a whole lap behind, so it must not wait, or else keep up with its warp.
        code.branch(role.leader if alone and not context.can_elect else code.true, lambda: spin(barrier, parity))
    elif op.name == "wait":
        spin(barrier, parity)
        if ring.cp_async_writes and ring.async_reads:
            code.ptx("fence.proxy.async.shared::cta;")
        tcgen05.copy_scales(context, op, slot)
    elif (role.op, op.name) in ring.by_dots:
        if ring.plain_reads:
            context.synchronise(warp_only=True)
        tcgen05.commit(context, barrier)
    elif op.name == ring.paired_step and ring.tma_writes:
        arrive(barrier, context.elected() & context.cluster_rank.equals(0))
    elif op.name == ring.paired_step:
        when = context.elected() if alone and op.name == "commit" else role.lane.equals(0)
        code.ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", remote(barrier, code.integer(0)), when=when)
    elif op.name == "commit":
        if not alone and ring.cp_async_writes:
            code.ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", barrier)
        if not alone:
            context.synchronise(warp_only=True)
        arrive(barrier, context.elected() if alone else role.lane.equals(0))
        if alone and ring.commits == 1 and context.is_streaming:
            _throttle(context, op, slot, parity)
    else:
        if ring.plain_reads:
            context.synchronise(warp_only=True)
        if ring.multicast:  # Every block of the cluster writes the slot, so lane `n` arrives in block `n`.
            theirs = remote(barrier, role.lane % context.cluster)
            # It publishes no write, and the slot's reads have ended, so the block's scope is enough.
            code.ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", theirs, when=role.lane < context.cluster)
        else:
            arrive(barrier, role.lane.equals(0))
    if op.results:
        context[op.result] = [slot]


def _throttle(context: Context, commit: Op, slot: Reg, parity: Reg) -> None:
    """Wait for an earlier slot to land. It needs nothing more of any role, so this cannot deadlock.

    An SM's stores, fences and polls queue behind the loads that it has asked for. With a whole ring in flight, a signal
    takes as long as the ring takes to fill, and so nothing is left to load while the other blocks wait for it.
    """
    ring, pipeline = context.selected.ring(commit), commit.operands[0].op
    assert pipeline
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in pipeline.attrs["fields"])
    if (behind := max(_BYTES_IN_FLIGHT // size - 1, 0)) < ring.depth - 1:
        wraps = slot < behind
        earlier = full_barrier(context, ring.name, slot - behind + context.code.select(wraps, ring.depth, 0))
        waits = context.code.true if context.can_elect else context.role.leader
        context.code.branch(waits, lambda: spin(earlier, parity ^ wraps.resize("i32")))


def await_releases(context: Context) -> None:
    """Wait until the cluster's other blocks have made all the releases that this role has, as CUTLASS's tail does."""
    for op in {context.selected.ring(op): op for op in context.role.op.walk() if op.name == "release"}.values():
        ring = context.selected.ring(op)
        for _ in range(ring.depth * ring.multicast):
            slot, parity = context.role.state[op.name, op.operands[0]].advance()
            spin(full_barrier(context, ring.name, slot + ring.depth), parity ^ 1)


def await_dots(context: Context) -> None:
    """A producer waits for the slots that the issuer's last dots release, since a block must outlive those arrivals."""
    role = context.role
    for ring, op in {context.selected.ring(op): op for op in role.op.walk() if op.name == "acquire"}.items():
        is_released = any(
            step == "release" and ("wait", op.operands[0]) in _steps(issuer) for issuer, step in ring.by_dots
        )
        for _ in range(ring.depth * is_released):
            slot, parity = role.state[op.name, op.operands[0]].advance()
            waits = role.leader if role.op in ring.by_leader and not context.can_elect else context.code.true
            context.code.branch(waits, partial(spin, full_barrier(context, ring.name, slot + ring.depth), parity))


def _steps(role: Op) -> set[tuple[str, Value]]:
    return {(op.name, op.operands[0]) for op in role.walk() if is_pipeline_step(op)}


def arrive(barrier: Reg, when: Reg) -> None:
    barrier.code.ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when=when)


@lowers("skip")
def _skip(context: Context, op: Op) -> None:
    """The IR verifier makes replicas that skip take turns. Parity tells only odd laps from even ones, so a replica
    that ran ahead would take an old slot for its own."""
    for name in "wait", "release":
        if cursor := context.role.state.get((name, op.operands[0])):
            cursor.skip(context.scalar(op.operands[1]))


@lowers(*is_turn)
def _turn(context: Context, op: Op) -> None:
    role = context.role
    sleep_at_random(context)
    if op.name == "take_turn":
        if turn_takers(role.op) != role.op.attrs["replicas"]:
            _check_warpgroup_turn(context, op)
        parity = role.state["turn"].get()
        spin(_turn_barrier(context, role.op, _taker(context)), parity)
        role.state["turn"].set(parity ^ 1)
    else:
        arrive(_turn_barrier(context, role.op, (_taker(context) + 1) % turn_takers(role.op)), role.lane.equals(0))


def sleep_at_random(context: Context) -> None:
    """With the `jitter` option, vary the warps' timing, so that races show."""
    if context.jitter:
        (clock,) = context.code.ptx("mov.u64 $0, %clock64;", out=["i64"])
        noise = clock.resize("i32") * 0x9E3779B1
        context.code.ptx("nanosleep.u32 $0;", noise >> 21, when=(noise >> 16 & 3).equals(0))
