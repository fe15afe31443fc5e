"""AdamW over many tensors in one launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, detached, dtype_of, permuted, reshape, strides_of
from tiledsl.integrations.checks import HALVES, INDICES, argument_error, check_array, check_number, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import in_place

_DTYPES = (*HALVES, tile.float32)
_SQUARES = (tile.bfloat16, tile.float32)
"""In float16, the squares of ordinary gradients would underflow, and the steps would be too large."""
_MAX_TENSORS = 320
"""Their addresses and sizes fill a launch's parameters."""


@tile.kernel(warps=8)
def adamw_step(
    params: Any,
    grads: Any,
    exp_avgs: Any,
    exp_avg_sqs: Any,
    step: Any,
    lr: Any,
    share1: float,
    share2: float,
    eps: float,
    weight_decay: float,
    B: tile.Const[int] = 4096,
) -> None:
    """A share is `1 - beta`, which keeps the bits that a float32 `beta` near 1 would lose."""
    p, g, m, v = (tile.chunks(arrays, B) for arrays in (params, grads, exp_avgs, exp_avg_sqs))
    for i in tile.grid(p.shape[0]):
        count, rate = (tile.astype(x[()] if isinstance(x, tile.Array) else x, tile.float32) for x in (step, lr))
        is_valid = (count >= 1) & (rate >= 0)
        assert is_valid, "`step` must be at least 1, and `lr` at least 0"
        if not is_valid:
            continue
        first, second = (-tile.expm1(count * tile.log1p(-share)) for share in (share1, share2))
        param, grad, mean, square = (x[i, :].astype(tile.float32) for x in (p, g, m, v))
        mean, square = mean + (grad - mean) * share1, square * (1 - share2) + grad * grad * share2
        p[i, :] = param * (1 - rate * weight_decay) - rate / first * mean / (
            tile.sqrt(square) * tile.rsqrt(second) + eps
        )
        m[i, :], v[i, :] = mean, square


def _flattened(number: int, named: dict[str, Tensor]) -> list[Tensor]:
    """Views, in the order of the parameter's memory."""
    first = named["params"]
    for name, x in named.items():
        dtypes = _SQUARES if name == "exp_avg_sqs" else _DTYPES
        check_array(f"{name}[{number}]", x, dtypes, None if x is first else first.shape, first)
    order = sorted(range(len(first.shape)), key=strides_of(first).__getitem__, reverse=True)
    views = {name: permuted(detached(x), *order) for name, x in named.items()}
    for name, x in views.items():
        steps = (math.prod(x.shape[axis + 1 :]) for axis in range(len(order)))
        if 0 not in x.shape and any(n > 1 and a != b for n, a, b in zip(x.shape, strides_of(x), steps, strict=True)):
            raise shape_error(
                f"`{name}[{number}]` must have "
                + ("no gaps in memory" if name == "params" else f"the strides of `params[{number}]`")
            )
    return [reshape(x, math.prod(x.shape)) for x in views.values()]


def _scalar(name: str, value: Any, low: float, high: float = math.inf, beside: Tensor = None) -> Any:
    if beside is not None and hasattr(value, "shape") and not isinstance(value, np.generic):
        check_array(name, value, (tile.float32, *INDICES), (), beside)
        return detached(value)
    if not low <= (number := check_number(name, value)) < high:
        raise argument_error(f"`{name}` must be at least {low} and below {high}, found {number}")
    return number


@in_place
def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    step: Any,
    *,
    lr: Any = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """One step of `torch.optim.AdamW`, in place on lists of arrays. `step` counts from 1.

    `step` and `lr` may be arrays without axes, which a CUDA graph reads again. If such a `step` is below 1, nothing is
    written. A parameter must have no gaps in memory, and its other arrays must have its strides. They may have other
    dtypes, but `exp_avg_sqs` cannot be float16. One launch serves up to 320 parameters that have the same dtypes.
    """
    lists = {"params": params, "grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    for name, given in lists.items():
        if not isinstance(given, tuple | list) or len(given) != len(params):
            raise argument_error(f"`{name}` must be a list, with an array for each parameter")
    if not (isinstance(betas, tuple | list) and len(betas) == 2):
        raise argument_error(f"`betas` must be two numbers, found {betas!r}")
    seen: dict[int, str] = {}
    groups: dict[object, list[list[Tensor]]] = {}
    for number, arrays in enumerate(zip(*lists.values(), strict=True)):
        check_array(f"params[{number}]", arrays[0], beside=params[0])
        for name, x in zip(lists, arrays, strict=True):
            if (earlier := seen.setdefault(id(x), own := f"{name}[{number}]")) != own:
                raise argument_error(f"`{own}` must be an array of its own, but is `{earlier}`")
        flat = _flattened(number, dict(zip(lists, arrays, strict=True)))
        groups.setdefault(tuple(map(dtype_of, flat)), []).append(flat)
    beside = params[0] if params else None
    scalars = [_scalar("step", step, 1, beside=beside), _scalar("lr", lr, 0, beside=beside)] if params else []
    scalars += [
        *(1 - _scalar("betas", x, 0, 1) for x in betas),
        _scalar("eps", eps, 0),
        _scalar("weight_decay", weight_decay, 0),
    ]
    for members in groups.values():
        for start in range(0, len(members), _MAX_TENSORS):
            launch(adamw_step, *zip(*members[start : start + _MAX_TENSORS], strict=True), *scalars)
