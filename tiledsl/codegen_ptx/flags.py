"""Signals, waits and barriers between ranks, on the pads that `ir/ranks.py` describes.

    signal_flag     the role's TMA stores land; bar.sync; st.release.sys [flag], epoch
    wait_for_flag   each warp: ld.acquire.sys [flag], until it holds the epoch; fence.proxy.async

A wait needs no barrier, so it may stand wherever a scalar load may. At its time limit it traps without a message, since
a call in a kernel makes ptxas serialise its dots. A rank that has died is usually missed at a barrier, which has one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tiledsl.codegen_ptx.addresses import Array
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.mbarrier import sleep_at_random
from tiledsl.codegen_ptx.output import fail_assertion
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.ranks import DIGEST_BITS, DIGEST_FACTOR, MISMATCH, TIMEOUT, declaration_of, names_a_rank, pads_of
from tiledsl.ir.table import is_flag_wait, writes_global
from tiledsl.targets import WARP

_BYTES = 8
# Clearing `now` leaves no trace of an attempt, by which the emulator tells that a loop spins.
_SPIN = (
    "{ .reg .pred p; .reg .b64 now, last; mov.u64 last, %globaltimer; add.u64 last, last, $3; "
    "again: mov.u64 now, %globaltimer; setp.lt.u64 p, now, last; mov.u64 now, 0; "
    "ld.acquire.sys.global.u64 $0, [$1]; setp.lt.and.u64 p, $0, $2, p; @p bra again; }"
)


class _Pads:
    def __init__(self, context: Context, op: Op) -> None:
        self._context, self._code, flags = context, context.code, declaration_of(op)
        self._arrays = [Array.of(context, each) for each in pads_of(flags)]
        self.rank, *sizes = map(context.scalar, flags.operands[1:])
        self._sizes, self.ranks = [size.at_least(0) for size in sizes], len(self._arrays)
        self._nanoseconds = self._code.integer(int(flags.attrs["timeout"] * 1e9), "i64")
        self.room = self._arrays[0].highs[0]

    def address(self, rank: Reg, word: Reg | int) -> Reg:
        base = self._arrays[0].base
        for number, each in enumerate(self._arrays[1:], 1):
            base = self._code.select(rank.equals(number), each.base, base)
        return base + self._arrays[0].strides[0] * word * _BYTES

    def epoch(self) -> Reg:
        return self._code.ptx("ld.relaxed.gpu.global.u64 $0, [$1];", self.address(self.rank, 0), out=["i64"])[0]

    def words(self, position: Sequence[Value]) -> tuple[Reg, Reg]:
        """The first of the flags whose positions start so, and their number, which is 0 outside."""
        first, count = self._code.integer(0, "i64"), self._code.integer(1, "i64")
        for index, size in zip(map(self._context.scalar, position), self._sizes, strict=False):
            first, count = first * size + index, self._code.select((index >= 0) & (index < size), count, 0)
        for size in self._sizes[len(position) :]:
            first, count = first * size, count * size
        return first + 1 + self.ranks, count

    def release(self, rank: Reg, word: Reg, value: Reg, when: Reg) -> None:
        is_rank = (rank >= 0) & (rank < self.ranks)
        self._code.ptx("st.release.sys.global.u64 [$0], $1;", self.address(rank, word), value, when=when & is_rank)

    def spin(self, word: Reg, least: Reg) -> Reg:
        """The word, which is less only if time has run out."""
        return self._code.ptx(_SPIN, self.address(self.rank, word), least, self._nanoseconds, out=["i64"])[0]


@lowers("signal_flag")
def _signal(context: Context, op: Op) -> None:
    pads, code, thread = _Pads(context, op), context.code, context.role.thread
    epoch, is_one = pads.epoch(), names_a_rank(op)
    word, count = pads.words(op.operands[1 + is_one :])
    if code.target.copy.is_bulk and any(x.name == "copy_async" and writes_global(x) for x in context.role.op.walk()):
        code.ptx("cp.async.bulk.wait_group 0; fence.proxy.async.global;")
    sleep_at_random(context)
    context.synchronise()
    rank, who = (context.scalar(op.operands[1]), context.role.leader) if is_one else (thread.resize("i64"), code.true)
    pads.release(rank, word, epoch, who & count.differs(0) & context.role.is_real)


@lowers(*is_flag_wait)
def _wait(context: Context, op: Op) -> None:
    pads, code = _Pads(context, op), context.code
    epoch, (first, count) = pads.epoch(), pads.words(op.operands[1:])
    is_alone = context.selected.needs_one_thread(context.role.op)
    sleep_at_random(context)
    lane = code.integer(0, "i64") if is_alone else context.role.lane.resize("i64")
    with code.loop(lane, count, 1 if is_alone else WARP) as number:
        code.ptx("trap;", when=pads.spin(first + number, epoch) < epoch)
    if not is_alone:
        context.synchronise(warp_only=True)
    if code.target.copy.is_bulk and any(each.name == "copy_async" for each in context.role.op.walk()):
        code.ptx("fence.proxy.async.global;")
    context.loaded = {}
    if op.results:
        context[op.result] = [code.integer(0, "i64")]


@lowers("barrier")
def _barrier(context: Context, op: Op) -> None:
    pads, code, other = _Pads(context, op), context.code, context.role.thread.resize("i64")
    first, count = pads.words(())

    def check(holds: Reg, message: str) -> None:
        code.branch(~holds, partial(fail_assertion, context, message, op.location))

    def meet() -> None:
        check((pads.rank >= 0) & (pads.rank < pads.ranks) & (first + count <= pads.room), "the flags fit the pads")
        epoch, digest = pads.epoch() + 1, code.integer(0, "i64")
        for number in op.operands[1:]:
            digest = (digest + context.scalar(number)) * DIGEST_FACTOR
        gate = epoch << DIGEST_BITS | digest >> 64 - DIGEST_BITS
        context.synchronise(warp_only=True)
        code.ptx("st.relaxed.gpu.global.u64 [$0], $1;", pads.address(pads.rank, 0), epoch, when=other.equals(0))
        pads.release(other, pads.rank + 1, gate, code.true)
        code.branch(other < pads.ranks, partial(hear, epoch, gate))

    def hear(epoch: Reg, gate: Reg) -> None:
        """A rank that is already past the barrier has made the comparison itself."""
        theirs = pads.spin(other + 1, epoch << DIGEST_BITS)
        check(theirs >> DIGEST_BITS >= epoch, TIMEOUT)
        check(theirs.equals(gate) | (theirs >> DIGEST_BITS > epoch), MISMATCH)

    sleep_at_random(context)
    code.branch(other < WARP, meet)
