"""The emulator's entry point: checks a launch as the driver would, and runs it."""

from collections.abc import Iterator, Sequence
from math import prod
from random import Random

import numpy as np

from .decoder import decode
from .errors import EmulationError
from .host_memory import Memory
from .lanes import Array
from .machine import Launch
from .program import Program
from .ranks import Rank
from .scheduler import run_grid
from .spaces import SHARED_START, Buffer
from .tensor_map import TensorMap
from .waivers import Waiver

_SHARED_LIMIT = 227 * 1024
_EAGERNESS = (0.0, 1.0, 0.2)  # copies complete as late as possible, as early as possible, or in between


def run(
    ptx: str,
    arguments: Sequence[bytes | TensorMap],
    memory: Memory,
    *,
    blocks: int,
    threads: int,
    shared_bytes: int,
    cluster: int = 1,
    seed: int = 0,
    symbol: str | None = None,
    cooperative: bool = False,
    waivers: Waiver = Waiver.NONE,
    rank: Rank | None = None,
) -> None:
    """Runs the one kernel in `ptx`, or that of `symbol`, on a one-dimensional grid, or raises EmulationError.

    An argument is a tensor map, or the little-endian bytes of a scalar or an address. `shared_bytes` is the dynamic
    shared memory of a block. The seed fixes the order of blocks and warps, and when copies complete.

    The blocks of a `cooperative` launch all run at once, as one cluster would, and races between them are reported.
    So are races with other ranks, if this is the launch of a `rank`.
    """
    with np.errstate(all="ignore"):
        program = decode(ptx, symbol)
        problem = next(_problems(program, blocks, threads, shared_bytes, cluster), None)
        if problem:
            raise EmulationError("invalid", f"the driver would refuse this launch: {problem}")
        parameters, tensor_maps = _parameters(program, arguments)
        memory, data = memory.copy(), _module_data(program)
        memory.map(data)
        shape = blocks, threads, shared_bytes, blocks if cooperative else cluster
        timing = Random(seed), _EAGERNESS[seed % 3]
        run_grid(Launch(program, memory, parameters, tensor_maps, data, *shape, *timing, cooperative, waivers, rank))
        if rank:
            rank.end_launch()


def _problems(program: Program, blocks: int, threads: int, shared_bytes: int, cluster: int) -> Iterator[str]:
    directives = program.directives
    if not 1 <= blocks < 1 << 31:
        yield f"a grid has 1 to 2^31 - 1 blocks, not {blocks}"
    most = min(1024, prod(directives.get("maxntid", [1024])))
    if not 1 <= threads <= most:
        yield f"a block of this kernel has 1 to {most} threads, not {threads}"
    if threads != prod(directives.get("reqntid", [threads])):
        yield f"the kernel requires {prod(directives['reqntid'])} threads, not {threads}"
    if not 1 <= cluster <= 16 or blocks % cluster:
        yield f"{blocks} blocks cannot form clusters of {cluster}"
    if cluster != prod(directives.get("reqnctapercluster", [cluster])):
        yield f"the kernel requires clusters of {prod(directives['reqnctapercluster'])}, not {cluster}"
    total = program.dynamic_start - SHARED_START + shared_bytes
    if shared_bytes < 0 or total > _SHARED_LIMIT:
        yield f"a block has up to {_SHARED_LIMIT} bytes of shared memory, not {total}"


def _parameters(program: Program, arguments: Sequence[bytes | TensorMap]) -> tuple[Buffer, dict[int, TensorMap]]:
    symbols = program.parameters
    if len(arguments) != len(symbols):
        raise EmulationError("invalid", f"the kernel takes {len(symbols)} arguments, not {len(arguments)}")
    buffer = Buffer("parameter", 0, symbols[-1].offset + symbols[-1].size if symbols else 0, writable=False)
    tensor_maps = {}
    for number, (symbol, argument) in enumerate(zip(symbols, arguments, strict=True)):
        size = 128 if isinstance(argument, TensorMap) else len(argument)
        if size != symbol.size:
            raise EmulationError("invalid", f"argument {number} has {size} bytes, and its parameter {symbol.size}")
        if not isinstance(argument, TensorMap):
            buffer.bytes[symbol.offset : symbol.offset + size] = np.frombuffer(argument, np.uint8)
        elif symbol.offset % 64:
            raise EmulationError("alignment", f"parameter {number} holds a tensor map, and is not aligned to 64 bytes")
        else:
            tensor_maps[symbol.offset] = argument
    return buffer, tensor_maps


def _module_data(program: Program) -> Array:
    padded = np.zeros(len(program.data) + 256, np.uint8)
    data = padded[-padded.ctypes.data % 256 :][: len(program.data)]
    data[:] = np.frombuffer(program.data, np.uint8)
    for place, offset in program.pointers.items():
        data[place : place + 8].view(np.uint64)[0] = data.ctypes.data + offset
    return data
