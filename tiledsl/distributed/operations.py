"""The public operations: their checks, and the choice of a group."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

import tiledsl as tile
from tiledsl.distributed import collectives
from tiledsl.distributed.groups import Group
from tiledsl.integrations.arrays import Tensor, detached
from tiledsl.integrations.checks import HALVES, argument_error, check_array, shape_error
from tiledsl.jit.call_site import errors_at_call_site

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SUMMED = (*HALVES, tile.float32, tile.float64, tile.int32, tile.int64)
_groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
"""By process group."""


def _collective(function: _Function) -> _Function:
    """`torch.compile` breaks its graph at one."""
    checked = errors_at_call_site(function)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        return (compiler.disable(checked) if compiler and compiler.is_compiling() else checked)(*args, **keywords)

    return cast(_Function, call)


def _group_of(given: Any, name: str, x: Tensor) -> Group:
    dist = sys.modules.get("torch.distributed")
    if not isinstance(given, Group):
        key = dist.group.WORLD if given is None and dist and dist.is_available() else given
        if not (dist and isinstance(key, dist.ProcessGroup) and key in _groups):
            made = Group(key)
            _groups[key] = made
        given = _groups[key]
    is_local = not hasattr(type(given._engine), "process_group")
    if not (hasattr(x, "requires_grad") or (is_local and isinstance(x, np.ndarray))):
        raise argument_error(f"`{name}` must be a torch tensor, found {type(x).__name__}")
    return cast(Group, given)


def _gradients(*tensors: Tensor) -> Any:
    """Their module, if autograd is to record the call."""
    if any(getattr(each, "requires_grad", False) for each in tensors) and sys.modules["torch"].is_grad_enabled():
        from tiledsl.distributed import gradients

        return gradients
    return None


def _check_matrices(a: Tensor, b: Tensor) -> None:
    dtype = check_array("a", a, (*HALVES, tile.float32), ("M", "K"))
    check_array("b", b, dtype, (a.shape[1], "N"), beside=a)


@_collective
def all_reduce(input: Tensor, group: Any = None) -> Tensor:
    """The sum of every rank's `input`, with the same bits on each. Floats are added in at least float32."""
    check_array("input", input, _SUMMED)
    group = _group_of(group, "input", input)
    if gradients := _gradients(input):
        return gradients.AllReduce.apply(input, group)
    return collectives.reduced(detached(input), group)


@_collective
def all_gather_matmul(a: Tensor, b: Tensor, group: Any = None) -> Tensor:
    """The rows of every rank's `a`, in the order of the ranks, times this rank's `b`."""
    _check_matrices(a, b)
    group = _group_of(group, "a", a)
    if gradients := _gradients(a, b):
        return gradients.AllGatherMatmul.apply(a, b, group)
    return collectives.gathered_product(detached(a), detached(b), group, False)[0]


@_collective
def matmul_reduce_scatter(a: Tensor, b: Tensor, group: Any = None) -> Tensor:
    """This rank's share of the rows of the sum of every rank's `a @ b`. Each product is rounded to its dtype first."""
    _check_matrices(a, b)
    if a.shape[0] % (group := _group_of(group, "a", a)).size:
        raise shape_error(f"the {group.size} ranks must divide the rows of `a`, found {a.shape[0]}")
    if gradients := _gradients(a, b):
        return gradients.MatmulReduceScatter.apply(a, b, group)
    return collectives.scattered_product(detached(a), detached(b), group)
