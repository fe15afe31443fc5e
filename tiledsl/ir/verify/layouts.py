"""Checks that the layouts which a kernel states are valid. Those that it leaves out are inferred later."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.limits import MAX_LAYOUT_REGISTERS
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.types import Field, FutureType


def check_layouts(kernel: KernelIR, malformed: Container[Op]) -> Iterator[Diagnostic]:
    roles = [role for role in kernel.roles if role not in malformed]
    for role in roles:
        yield from _check_registers(role.walk(), role.attrs["warps"])
    yield from _check_registers((op for top in kernel.body.ops if top.name != "role" for op in top.walk()), None)
    for op in kernel.body.walk():
        for buffer in () if op in malformed else _buffers(op):
            if buffer.layout and (fault := buffer.layout.fault(buffer.shape, buffer.dtype.itemsize)):
                yield Diagnostic(Code.LAYOUT, f"the layout of `{buffer.name}` is not valid: {fault}", op.location)


def _buffers(op: Op) -> tuple[Field, ...]:
    if op.name == "shared":
        return (Field(op.result.name or "shared", op.attrs["dtype"], op.attrs["shape"], op.attrs["layout"]),)
    return tuple(op.attrs["fields"]) if op.name == "pipeline" else ()


def _values(op: Op) -> list[Value]:
    return [*(argument for region in op.regions for argument in region.args), *op.results]


def _check_registers(ops: Iterable[Op], warps: int | None) -> Iterator[Diagnostic]:
    """Where no role says how many warps there are, the first layout does."""
    for op in ops:
        for value in _values(op):
            if value.layout is None:
                continue
            if value.is_tile or isinstance(value.type, FutureType):
                warps = warps or value.layout.warp_count
                fault = value.layout.fault(value.shape, warps)
                if not fault and (count := value.layout.register_count * warps) > MAX_LAYOUT_REGISTERS:
                    fault = f"it has {count} registers in all its warps, and the limit is {MAX_LAYOUT_REGISTERS}"
            else:
                fault = f"only tiles and futures have one, and this is {value.type}"
            if fault:
                message = f"the layout of `{value.name or op.name}` is not valid: {fault}"
                yield Diagnostic(Code.LAYOUT, message, op.location)
