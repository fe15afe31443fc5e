"""`signal` and `wait_for`: each phase of one launch has a counter in global memory, which only grows until the end.

    signal      bar.sync; one thread: red.release.gpu.add [counter], 1
    wait_for    one warp: ld.acquire.gpu [counters + lane], until each has what it is owed; bar.sync

Lane `n` of every warp keeps what phase `n` owes so far, so one load polls all the phases that a wait names. The last
role to leave clears the counters, so that a launch needs no memset.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg, Variable
from tiledsl.codegen_ptx.mbarrier import sleep_at_random
from tiledsl.ir.launch import PHASE_COUNTERS, AddressParameter
from tiledsl.ir.nodes import Op
from tiledsl.targets import WARP

_BYTES = 8


class Counters:
    def __init__(self, context: Context, phases: int) -> None:
        self._context, self._code, self._role, self._phases = context, context.code, context.role, phases
        self._owed = [Variable(self._code.integer(0, "i64")) for _ in range(0, phases, WARP)]

    def _address(self, number: Reg | int) -> Reg:
        offset = self._code.integer(number).resize("i64") * _BYTES
        return self._context.parameter(AddressParameter(PHASE_COUNTERS)) + offset

    def expect(self, phase: int, signals: Reg) -> None:
        owed = self._owed[phase // WARP]
        owed.set(owed.get() + self._code.select(self._role.lane.equals(phase % WARP), signals, 0))

    def signal(self, phase: int) -> None:
        self._context.synchronise()
        self._code.ptx("red.release.gpu.global.add.u64 [$0], 1;", self._address(phase), when=self._role.leader)

    def wait(self, phases: Sequence[int]) -> None:
        code, lane = self._code, self._role.lane

        def poll() -> None:
            for group, owed in enumerate(self._owed):
                if mask := sum(1 << number % WARP for number in set(phases) if number // WARP == group):
                    due = code.select((code.integer(mask) >> lane & 1).differs(0), owed.get(), 0)
                    code.branch(due.differs(0), partial(self._spin, self._address(lane + group * WARP), due))

        code.branch(self._role.warp.equals(0), poll)
        self._context.synchronise()

    def _spin(self, address: Reg, due: Reg) -> None:
        load = partial(self._code.ptx, "ld.acquire.gpu.global.u64 $0, [$1];", address, out=["i64"])
        with self._code.repeat(lambda: load()[0] < due):
            pass

    def leave(self, roles: int) -> None:
        code = self._code

        def count() -> None:
            (left,) = code.ptx("atom.acq_rel.gpu.global.add.u64 $0, [$1], 1;", self._address(self._phases), out=["i64"])
            code.branch((left + 1).equals((code.special("nctaid.x") * roles).resize("i64")), clear)

        def clear() -> None:
            for number in range(self._phases + 1):
                code.ptx("st.relaxed.gpu.global.u64 [$0], 0;", self._address(number))

        self._context.synchronise(warp_only=True)
        code.branch(self._role.leader, count)


@lowers("signal", "wait_for")
def _signal_or_wait(context: Context, op: Op) -> None:
    counters, phase = context.role.state["counters"]
    sleep_at_random(context)
    if op.name == "signal":
        counters.signal(phase)
    else:
        counters.wait(op.attrs["phases"])
    context.loaded = {}
