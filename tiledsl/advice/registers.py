"""Advice on what a kernel holds: spills, dots that ptxas serialises, and occupancy."""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.advice.findings import Compiled, advice_at, described
from tiledsl.diagnostics import Code, Diagnostic, Location
from tiledsl.ir.nodes import Value, registers
from tiledsl.ir.table import is_control_flow, is_mma
from tiledsl.passes.analysis.instruction_selection import is_awaited_in_its_block
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.rematerialization import rematerializable

HARMLESS_SPILL_BYTES = 16
_FEW_WARPS = 16
_FEW_REGISTERS = 16


def _largest_tile(compiled: Compiled) -> tuple[Location | None, Obstacle]:
    """A tile that lives long is preferred: one that is carried, accumulated or loaded."""
    cheap = rematerializable(compiled.kernel.body)

    def weight(tile: Value) -> tuple[bool, int, bool]:
        lasts = tile.op is not None and (
            is_control_flow(tile.op) or is_mma(tile.op) or tile.op.name in ("load", "read")
        )
        return tile not in cheap, registers(tile), lasts

    tile = max((result for op in compiled.ops for result in op.results if result.layout), key=weight, default=None)
    if not tile or not tile.op or registers(tile) < _FEW_REGISTERS:
        return compiled.kernel.location, Obstacle(
            "many small values and addresses are live at once", "unroll less, or split the kernel"
        )
    cause = f"{described(tile)} takes {registers(tile)} registers a thread, beside the other live tiles"
    return tile.op.location, Obstacle(cause, "make it smaller, or share it among more `warps`")


def spills(compiled: Compiled) -> Iterator[Diagnostic]:
    if compiled.spill_bytes > HARMLESS_SPILL_BYTES:
        location, obstacle = _largest_tile(compiled)
        yield advice_at(location, Code.SPILL, f"each thread spills {compiled.spill_bytes} bytes of registers", obstacle)


def serialised_dots(compiled: Compiled) -> Iterator[Diagnostic]:
    dots = [op for op in compiled.ops if is_mma(op) and op in compiled.selected.asynchronous]
    for dot in (op for op in dots if op.operands[0].is_tile and not is_awaited_in_its_block(op, compiled.uses)):
        cause = "its first operand is in registers, and it is not waited for in the same block"
        obstacle = Obstacle(cause, "await or retire it there, or write that operand to a buffer")
        yield advice_at(dot.location, Code.SERIALISED, "this dot finishes before the next operation", obstacle)
    if compiled.serialised and dots:
        obstacle = Obstacle(
            compiled.serialised, "use smaller tiles, or await each dot before the end of its loop or branch"
        )
        yield advice_at(dots[0].location, Code.SERIALISED, "ptxas runs the dots one at a time", obstacle)


def occupancy(compiled: Compiled) -> Iterator[Diagnostic]:
    """Without dots, only other warps hide the latency of memory."""
    if (
        not compiled.has_dots
        and compiled.resident_warps < _FEW_WARPS
        and compiled.spill_bytes <= HARMLESS_SPILL_BYTES
        and compiled.registers > 128
    ):
        location, obstacle = _largest_tile(compiled)
        yield advice_at(location, Code.OCCUPANCY, f"only {compiled.resident_warps} warps fit on an SM", obstacle)
