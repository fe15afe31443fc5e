"""Choosing layouts: of tiles in registers, and of buffers in shared memory."""

from tiledsl.ir.nodes import KernelIR
from tiledsl.passes.layout.registers import infer_register_layouts
from tiledsl.passes.layout.shared import infer_shared_layouts
from tiledsl.targets import Target


def infer_layouts(kernel: KernelIR, target: Target) -> KernelIR:
    """Fill in the layouts that a kernel with roles lacks. Those that it has are kept."""
    return infer_shared_layouts(infer_register_layouts(kernel, target), target)
