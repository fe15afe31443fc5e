"""The `backward` and `setup_context` of an operation that has a definition."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tiledsl.jit.definitions import Definition
from tiledsl.jit.torch_op.operation import Operation


def derived_backward(operation: Operation, function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    definition = Definition(function, operation.inputs)

    def setup_context(
        ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Mapping[str, Any] = {}
    ) -> None:
        torch = sys.modules["torch"]
        leaves, ctx.structure = torch.utils._pytree.tree_flatten(tuple(inputs))
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in leaves))
        ctx.others, ctx.keywords = [None if torch.is_tensor(x) else x for x in leaves], keyword_only_inputs

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        torch = sys.modules["torch"]
        with torch.enable_grad():
            # Each gets a view of its own, since one tensor may be several arguments.
            leaves = [y if x is None else x.view_as(x) for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]
            results = definition(operation.values(ctx.structure.unflatten(leaves), ctx.keywords), gradients)
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        wanted = {at: x for at, x in enumerate(leaves) if pairs and getattr(x, "requires_grad", False)}
        roots, upstreams = zip(*pairs, strict=True) if pairs else ((), ())
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        found = dict(
            zip(wanted, pairs and torch.autograd.grad(roots, [*wanted.values()], upstreams, **options), strict=True)
        )
        inputs = ctx.structure.unflatten([found.get(at) for at in range(len(leaves))])
        is_tensors = [each.type.startswith("Tensor") for each in operation.parameters]
        return tuple(
            x if flag else None for x, flag in zip(inputs[: len(ctx.needs_input_grad)], is_tensors, strict=False)
        )

    return backward, setup_context
