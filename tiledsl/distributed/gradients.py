"""The operations in torch's autograd. Each backward pass is the transpose of its collective."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tiledsl import ops
from tiledsl.distributed.collectives import gathered_product, reduced, scattered_product
from tiledsl.distributed.groups import Group


class AllReduce(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, group: Group) -> Any:
        ctx.group = group
        return reduced(x.detach(), group)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Any) -> Any:
        return reduced(upstream.detach(), ctx.group), None


class AllGatherMatmul(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, group: Group) -> Any:
        out, rows = gathered_product(a.detach(), b.detach(), group, b.requires_grad)
        ctx.group = group
        ctx.save_for_backward(rows, b)
        return out.detach()

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Any) -> Any:
        (rows, b), upstream = ctx.saved_tensors, upstream.detach().contiguous()
        d_a = scattered_product(upstream, b.detach().T, ctx.group) if ctx.needs_input_grad[0] else None
        return d_a, ops.matmul(rows.T, upstream) if ctx.needs_input_grad[1] else None, None


class MatmulReduceScatter(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, group: Group) -> Any:
        ctx.group = group
        ctx.save_for_backward(a, b)
        return scattered_product(a.detach(), b.detach(), group)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Any) -> Any:
        a, b = (each.detach() for each in ctx.saved_tensors)
        d_a, rows = gathered_product(upstream.detach().contiguous(), b.T, ctx.group, ctx.needs_input_grad[1])
        return d_a, ops.matmul(a.T, rows) if ctx.needs_input_grad[1] else None, None
