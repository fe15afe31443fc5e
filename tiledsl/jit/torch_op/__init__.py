"""`kernel.torch_op`: a schema from the kernel's source or its IR, and the functions that torch calls."""

from tiledsl.jit.torch_op.operation import Operation

__all__ = ["Operation"]
