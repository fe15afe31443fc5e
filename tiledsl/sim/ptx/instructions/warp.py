"""Instructions that exchange values within a warp."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from ..errors import EmulationError
from ..lanes import EVERY_LANE, LANE, THREAD, Array, Lanes, bits_of, lanes_of, whole_warps
from ..machine import Warpgroup
from ..operands import PRED, U32, DType, Operands
from ..program import Effect, Registers, assign
from .convert import predicate
from .table import REDUCTIONS, Opcode, Rule, dtype_of, effect, family

# From the registers and each thread's mask of the lanes that take part with it, a value for each target.
Exchange = Callable[[Registers, Array], Sequence[Array]]

_LANE_BIT = (1 << LANE).astype(U32)


def _ballot(mask: Array) -> Array:
    return np.packbits(mask, bitorder="little").view(U32).repeat(32)


def _collective(operands: Operands, member_text: str, targets: list[int], exchange: Exchange) -> Effect:
    """Waits until every member that has not exited is here."""
    member_mask = operands.source(member_text, U32)

    def run(group: Warpgroup, lanes: Lanes) -> int:
        members, stalled = group.registers[member_mask].view(U32), 0
        if (lanes.mask & (members & _LANE_BIT == 0)).any():
            raise EmulationError("invalid", "a thread is not in the member mask that it gives")
        if lanes.bits != EVERY_LANE:
            absent = _ballot(lanes_of(group.alive & ~lanes.bits).mask)
            stalled = whole_warps(bits_of(lanes.mask & (members & absent != 0)))
            members, group.reason = members & _ballot(lanes.mask), "the other threads of its member mask"
        assign(group.registers, targets, exchange(group.registers, members))
        return stalled

    return run


def _of_members(function: Callable[[Array, Array], Array], result: DType, source: DType) -> Rule:
    """The rule of `op d, a, membermask`, where d is a function of the warp's `a` and each thread's members."""

    def bind(operands: Operands) -> Effect:
        to, text, member_text = operands.expect(3)
        read = predicate(operands, text) if source is PRED else itemgetter(operands.source(text, source))

        def exchange(registers: Registers, members: Array) -> Sequence[Array]:
            return [function(read(registers).view(source), members)]

        return _collective(operands, member_text, [operands.target(to, result)], exchange)

    return effect(bind)


def _value_and_predicate(operands: Operands, text: str) -> list[int]:
    return [operands.target(part, dtype) for part, dtype in zip(text.split("|"), (U32, PRED), strict=False)]


@family("shfl.sync")
def shuffle(opcode: Opcode) -> Rule:
    mode = opcode.choice(("up", "down", "bfly", "idx"))
    opcode.require("b32")

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(5)
        value, lane, control = (operands.source(text, U32) for text in texts[1:4])

        def exchange(registers: Registers, members: Array) -> Sequence[Array]:
            b, c = registers[lane].view(U32) & 31, registers[control].view(U32)
            segment = c >> 8 & 31
            first = LANE & segment
            bound = first | c & 31 & ~segment
            if mode == "idx":
                source = first | b & ~segment
            else:
                source = LANE ^ b if mode == "bfly" else LANE - b if mode == "up" else LANE + b
            inside = source >= bound if mode == "up" else source <= bound
            source = np.where(inside, source, LANE)
            # What a lane reads from one that takes no part is undefined.
            values = np.where(members >> source & 1, registers[value].view(U32)[THREAD - LANE + source], 0xCDCDCDCD)
            return values, inside

        return _collective(operands, texts[4], _value_and_predicate(operands, texts[0]), exchange)

    return effect(bind)


@family("vote.sync")
def vote(opcode: Opcode) -> Rule:
    mode = opcode.choice(("all", "any", "uni", "ballot"))
    dtype = dtype_of(opcode, ["b32" if mode == "ballot" else "pred"])

    def tally(condition: Array, members: Array) -> Array:
        ayes = _ballot(condition) & members
        some, every = ayes != 0, ayes == members
        return np.asarray({"ballot": ayes, "any": some, "all": every, "uni": every | ~some}[mode])

    return _of_members(tally, dtype, PRED)


def _by_warp(values: Array) -> Array:
    """For each thread, the values of the 32 lanes of its warp."""
    return values.reshape(4, 32).repeat(32, axis=0)


@family("redux.sync")
def reduce(opcode: Opcode) -> Rule:
    name, dtype = opcode.choice(REDUCTIONS), dtype_of(opcode, ("u32", "s32", "b32"))
    identity = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": ~dtype.type(0)}.get(name, 0)

    def total(values: Array, members: Array) -> Array:
        values = np.where(members[:, None] & _LANE_BIT[:32], _by_warp(values), identity)
        return np.asarray(REDUCTIONS[name].reduce(values, axis=1, dtype=dtype))

    return _of_members(total, dtype, dtype)


@family("match.any.sync")
def match_any(opcode: Opcode) -> Rule:
    def matches(values: Array, members: Array) -> Array:
        return np.packbits(_by_warp(values) == values[:, None], bitorder="little").view(U32) & members

    return _of_members(matches, U32, dtype_of(opcode, ("b32", "b64")))


@family("elect.sync")
def elect(opcode: Opcode) -> Rule:
    def exchange(registers: Registers, members: Array) -> Sequence[Array]:
        leader = np.bitwise_count((members & -members) - 1).astype(U32)
        return leader, leader == LANE

    def bind(operands: Operands) -> Effect:
        to, member_text = operands.expect(2)
        return _collective(operands, member_text, _value_and_predicate(operands, to), exchange)

    return effect(bind)


@family("bar.warp.sync")
def converge(opcode: Opcode) -> Rule:
    return effect(lambda operands: _collective(operands, operands.expect(1)[0], [], lambda *_: ()))


@family("activemask")
def active_mask(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, ["b32"])

    def bind(operands: Operands) -> Effect:
        target = operands.target(operands.expect(1)[0], dtype)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            group.registers[target] = _ballot(lanes.mask)

        return run

    return effect(bind)
