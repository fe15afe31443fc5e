"""Printing, failed assertions and traps, and the hints that change no result."""

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from ..errors import EmulationError
from ..lanes import Lanes
from ..machine import Warpgroup
from ..program import Effect, Symbol
from .table import Opcode, Rule, effect, family

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|j|t)?([diuoxXcspeEfFgGaA%])")


def _read(group: Warpgroup, thread: int, space: str, address: int, size: int) -> bytes:
    addresses = np.array([address], np.uint64).view(np.int64)
    memory, addresses, threads = next(group.resolve(space, addresses, np.array([thread])))
    return memory.load(addresses, size, group.accessor(threads)).tobytes()


def _argument(group: Warpgroup, thread: int, symbol: Symbol) -> int:
    return int.from_bytes(_read(group, thread, "local", symbol.offset, symbol.size), "little")


def _string(group: Warpgroup, thread: int, address: int) -> str:
    data = group.launch.data
    if 0 <= (offset := address - data.ctypes.data) < len(data):
        return data[offset:].tobytes().partition(b"\0")[0].decode(errors="replace")
    text = b""
    while (byte := _read(group, thread, "generic", address + len(text), 1)) != b"\0":
        text += byte
    return text.decode(errors="replace")


def _formatted(group: Warpgroup, thread: int, template: str, cursor: int) -> tuple[str, int]:
    """The text and the number of arguments. Each argument is aligned to its size, and a float comes as a double."""
    count = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal cursor, count
        flags, length, letter = match.groups()
        if letter == "%":
            return "%"
        size = 8 if letter in "speEfFgGaA" or length not in (None, "h", "hh") else 4
        cursor += -cursor % size
        raw = _read(group, thread, "generic", cursor, size)
        cursor, count = cursor + size, count + 1
        value: object
        if letter in "eEfFgGaA":
            number = struct.unpack("<d", raw)[0]
            value, letter = (number.hex(), "s") if letter in "aA" else (number, letter)
        else:
            value = integer = int.from_bytes(raw[: {"hh": 1, "h": 2}.get(length, 8)], "little", signed=letter in "di")
            if letter in "sp":
                value, letter = _string(group, thread, integer) if letter == "s" else hex(integer), "s"
            elif letter == "c":
                value = integer & 0xFF
        return f"%{flags}{letter}" % value

    return _CONVERSION.sub(convert, template), count


def _vprintf(results: list[Symbol], arguments: list[Symbol]) -> Effect:
    if len(arguments) != 2:
        raise EmulationError("invalid", "vprintf takes a format and the address of its arguments")

    def run(group: Warpgroup, lanes: Lanes) -> None:
        group.launch.changes += 1
        for thread in lanes.index.tolist():
            template, values = (_argument(group, thread, symbol) for symbol in arguments)
            text, count = _formatted(group, thread, _string(group, thread, template), values)
            sys.stdout.write(text)
            for result in results:
                start = thread * group.launch.program.local_bytes + result.offset
                group.local.bytes[start : start + 4].view(np.int32)[0] = count

    return run


def _assert_failed(results: list[Symbol], arguments: list[Symbol]) -> Effect:
    if len(arguments) != 5:
        raise EmulationError("invalid", "__assertfail takes five arguments")

    def run(group: Warpgroup, lanes: Lanes) -> None:
        thread = int(lanes.index[0])
        raise EmulationError("trap", _string(group, thread, _argument(group, thread, arguments[0])))

    return run


EXTERNAL_FUNCTIONS: dict[str, Callable[[list[Symbol], list[Symbol]], Effect]] = {
    "vprintf": _vprintf,
    "__assertfail": _assert_failed,
}


@family("trap")
def trap(opcode: Opcode) -> Rule:
    def run(group: Warpgroup, lanes: Lanes) -> None:
        thread = 128 * group.index + lanes.index[0]
        raise EmulationError("trap", f"thread {thread} of block {group.block.index} reached a trap")

    return effect(lambda operands: run)


@family(
    "fence.mbarrier_init.release.cluster",
    "griddepcontrol.launch_dependents",
    "griddepcontrol.wait",
    "nanosleep.u32",
    "prefetch.tensormap",
    "prefetch.param.tensormap",
    "prefetch.const.tensormap",
    "prefetch.global.L1",
    "prefetch.global.L2",
    "prefetch.L1",
    "prefetch.L2",
    "cp.async.bulk.prefetch.L2.global",
    *(f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global" for rank in range(1, 6)),
)
def hint(opcode: Opcode) -> Rule:
    opcode.flag("tile")
    opcode.cache_hints()
    return effect(lambda operands: lambda group, lanes: None)
