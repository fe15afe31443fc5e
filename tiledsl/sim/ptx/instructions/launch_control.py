"""Cluster launch control: cancelling a cluster that has not started, so as to do its work.

The answer is opaque. Here its first word says whether one was cancelled, and its second gives that one's first block.
"""

from collections.abc import Sequence

import numpy as np

from ..machine import Warpgroup
from ..operands import B128, PRED, U32, U64, Operands, elements
from ..program import Effect, Step
from .mbarrier import deliver, find
from .table import Opcode, Rule, effect, family, pure
from .tcgen05 import address_of, by_each_thread

_SUCCESS = 0.7
"""On a GPU, others may start the remaining clusters first."""


@family("clusterlaunchcontrol.try_cancel")
def cancel(opcode: Opcode) -> Rule:
    opcode.require("async", "mbarrier::complete_tx::bytes", "b128")
    space = opcode.space()

    def bind(operands: Operands) -> Effect:
        addresses = list(map(operands.address, operands.expect(2)))

        def run(group: Warpgroup, thread: int) -> None:
            launch, answer = group.launch, np.zeros(4, U32)
            if launch.unstarted and launch.random.random() < _SUCCESS:
                answer[:2] = 1, launch.unstarted.pop() * launch.cluster
            (_, offset), place = (group.shared_address(space, address_of(group, thread, each)) for each in addresses)
            barrier = find(group, thread >> 5, *place)
            deliver(group, thread >> 5, barrier, np.array([offset]), answer.view(B128), is_async=True)

        return by_each_thread(run)

    return effect(bind, synchronises=True)


@family("clusterlaunchcontrol.query_cancel")
def query(opcode: Opcode) -> Rule:
    if opcode.flag("is_canceled"):
        opcode.require("pred", "b128")
        return pure(lambda answer: answer.view(U32)[::4] != 0, PRED, B128)
    opcode.require("get_first_ctaid::x", "b32", "b128")
    return pure(lambda answer: np.where(answer.view(U32)[::4], answer.view(U32)[1::4], U32.type(0xCDCDCDCD)), U32, B128)


@family("mov.b128")
def pack(opcode: Opcode) -> Rule:
    join = pure(lambda low, high: np.stack([low, high], axis=1).view(B128).ravel(), B128, U64, U64)

    def rule(step: Step, operands: Operands) -> Sequence[Step]:
        to, halves = operands.expect(2)
        operands.texts = [to, *elements(halves)]
        return join(step, operands)

    return rule
