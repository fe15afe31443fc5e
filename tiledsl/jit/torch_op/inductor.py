"""Keeping Inductor from reading an array after a kernel has overwritten it.

Inductor computes an elementwise result only where it is needed. Version 2.16 looks for those that read a written array
only after it has placed the custom operation, so `c` below would come from the new `x`. Our lowering looks before.

    c = 2 * x; y = operation(c); kernel(x); return c * y
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import wrapt


def order_reads_before(overload: Any, mutated: Sequence[int]) -> None:
    def register(lowering: Any) -> None:
        fall_back = lowering.fallback_handler(overload)

        def lower(*args: Any, **kwargs: Any) -> Any:
            for array in sys.modules["torch"].utils._pytree.tree_leaves([args[at] for at in mutated if at < len(args)]):
                if array is not None:
                    lowering.V.graph.mark_buffer_mutated(lowering.ir.ExternKernel.realize_input(array).get_name())
            return fall_back(*args, **kwargs)

        lowering.lowerings[overload] = lower

    wrapt.register_post_import_hook(register, "torch._inductor.lowering")
