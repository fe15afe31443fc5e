"""Running a kernel on host arrays: its IR in the interpreter, or its PTX in the emulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiledsl.diagnostics import Code, Location, error
from tiledsl.ir.launch import AddressParameter, LaunchDescription, Parameter, ScalarParameter
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.ranks import peer_arrays
from tiledsl.runtime import ranks
from tiledsl.runtime.arrays import ALLOCATION_ALIGNMENT, Arguments, Array, aligned_bytes
from tiledsl.runtime.expressions import bit_pattern, evaluate
from tiledsl.runtime.interop import HOST_DEVICE
from tiledsl.runtime.parameters import block_count, map_layout, workspace_bytes
from tiledsl.runtime.programs import order_of, runs

_POISON = 0xFF
"""Fills a workspace that is not zeroed. It reads as NaN in every float type."""
_CODES = {
    "deadlock": Code.DEADLOCK,
    "race": Code.RACE,
    "unwritten": Code.UNWRITTEN,
    "bounds": Code.OUT_OF_BOUNDS,
    "alignment": Code.OUT_OF_BOUNDS,
    "trap": Code.ASSERTION,
}


def interpret(kernel: KernelIR, arguments: Arguments, seed: int) -> None:
    from tiledsl.sim.interpreter import run
    from tiledsl.verifier import require_order

    if peer_arrays(kernel):  # The interpreter itself finds no race between ranks.
        require_order(kernel)
    rank = ranks.joined(kernel, arguments)
    run(kernel, _as_numpy(arguments), seed=seed, pause=rank.pause if rank else None)


def _as_numpy(arguments: Arguments) -> dict[str, Any]:
    return {name: value.as_numpy() if isinstance(value, Array) else value for name, value in arguments.items()}


def _assemble(op: Op, inputs: Sequence[Any]) -> Any:
    from tiledsl.semantics import numpy_dtype
    from tiledsl.sim import ptx

    try:
        return ptx.evaluate_inline(op.attrs["text"], inputs, numpy_dtype(op.result.dtype))
    except ptx.EmulationError as fault:
        raise error(Code.EMULATOR, fault.message, op.location) from None


def emulate(
    description: LaunchDescription, text: str, arguments: Arguments, seed: int, kernel: KernelIR | None = None
) -> None:
    """PTX does not tell apart the iterations of one block, so the interpreter first dry-runs `kernel`, its IR."""
    from tiledsl.sim import interpreter, ptx

    if kernel:
        interpreter.dry_run(kernel, _as_numpy(arguments), seed, _assemble)
    interface, memory = description.interface, ptx.Memory()
    addresses = {
        argument.name: memory.map(arguments[argument.name].as_numpy(), argument.written)
        for argument in interface.arguments
        if isinstance(arguments[argument.name], Array)
    }
    rank = ranks.joined(kernel, arguments)
    for workspace in interface.workspaces:
        buffer = aligned_bytes(workspace_bytes(workspace, arguments), 0 if workspace.zero else _POISON)
        addresses[workspace.name] = memory.map(buffer, True)

    def value_of(parameter: Parameter, arguments: Arguments) -> Any:
        if isinstance(parameter, ScalarParameter):
            dtype = parameter.value[-1].dtype
            return bit_pattern(evaluate(parameter.value, arguments), dtype).to_bytes(dtype.itemsize, "little")
        if isinstance(parameter, AddressParameter):
            return addresses[parameter.array].to_bytes(8, "little")
        address = ALLOCATION_ALIGNMENT if arguments[parameter.array].is_empty else addresses[parameter.array]
        return ptx.TensorMap(address, *map_layout(parameter, arguments))

    try:
        for number, indices in runs(order_of(description), arguments):
            launch, known = description.launches[number], {**arguments, **indices}
            if blocks := block_count(launch, known, HOST_DEVICE):
                ptx.run(
                    text,
                    [value_of(parameter, known) for parameter in launch.parameters],
                    memory,
                    blocks=blocks,
                    threads=launch.threads,
                    shared_bytes=launch.shared_bytes,
                    cluster=launch.cluster,
                    seed=seed,
                    symbol=launch.symbol,
                    cooperative=launch.cooperative,
                    rank=rank,
                )
    except ptx.EmulationError as fault:
        location = interface.location
        if fault.file and fault.line:
            location = Location(fault.file, fault.line, fault.column or 1)
        raise error(_CODES.get(fault.kind, Code.EMULATOR), fault.message, location) from None
