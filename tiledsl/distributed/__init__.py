"""Collectives and matmuls over several GPUs, as kernels on torch's symmetric memory. See `docs/distributed.md`."""

from tiledsl.distributed.emulation import emulate
from tiledsl.distributed.groups import Group
from tiledsl.distributed.operations import all_gather_matmul, all_reduce, matmul_reduce_scatter

__all__ = ["Group", "all_gather_matmul", "all_reduce", "emulate", "matmul_reduce_scatter"]
