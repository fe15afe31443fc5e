"""Give one name to parameters that are the same array, so that alias analysis sees all accesses to it."""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.types import ArrayType
from tiledsl.passes.rewrite import Rewriter


def merge_identical_arrays(kernel: KernelIR) -> KernelIR:
    params = {param.name: param for param in kernel.params}
    rewriter = Rewriter(kernel)
    for param in kernel.params:
        if isinstance(param.type, ArrayType) and param.type.same_as:
            rewriter.values[param] = rewriter.get(params[param.type.same_as])
    return rewriter.run() if rewriter.values else kernel
