"""The descriptors through which `wgmma` and `tcgen05` read shared memory. Those of `tcgen05` have version 1."""

from __future__ import annotations

from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.shared_memory import Buffer


class Descriptors:
    """A matrix in shared memory, for the tensor cores."""

    def __init__(self, buffer: Buffer, k_dim: int, share: Reg | int, version: int = 0) -> None:
        self.buffer, self.k_dim = buffer, k_dim
        self.transposed = buffer.contiguous_dim != k_dim
        swizzle, leading = buffer.layout.swizzle, buffer.panel_bytes if self.transposed else 16
        start = buffer.base + buffer.offset(self._coordinates(share, 0), within_view=False)
        self.low = (start >> 4 & 0x3FFF) + (leading >> 4 << 16)
        self.high = {128: 1, 64: 2, 32: 3}[swizzle] << 30 | version << 14 | 8 * swizzle >> 4

    def _coordinates(self, position: Reg | int, k: int) -> list[Reg | int]:
        return [position, k] if self.k_dim else [k, position]

    def descriptor(self, position: int, k: int, name: str, operand: int) -> tuple[str, Reg]:
        """PTX that sets the register `name`, and its operand. Left to LLVM, every descriptor would take a register."""
        step = self.buffer.offset(self._coordinates(position, k)) >> 4
        low = self.low if step.number is not None else self.low + step
        return f"add.u32 low, ${operand}, {step.number or 0}; mov.b64 {name}, {{low, {self.high}}};", low
