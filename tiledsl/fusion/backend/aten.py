"""ATen's operators as a formula's functions, with torch's gradients at kinks. A region is a program of these."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tiledsl.fusion.tracing import arithmetic, composites, reductions, shapes
from tiledsl.fusion.tracing.arithmetic import retyped, stop_gradient, where
from tiledsl.fusion.tracing.values import Value, as_value, call
from tiledsl.ir.dtypes import DType


class Slot(NamedTuple):
    """An argument of a program, or the result of one of its steps, in one numbering."""

    number: int


class Step(NamedTuple):
    name: str
    args: tuple[Any, ...]
    """All that its schema has, by position."""
    dtype: DType | None = None
    """What it computes in, which its operands are first converted to."""


def map_slots(change: Callable[[Slot], Any], value: Any) -> Any:
    if isinstance(value, Slot):
        return change(value)
    if isinstance(value, slice):
        return slice(*map_slots(change, (value.start, value.stop, value.step)))
    return tuple([map_slots(change, each) for each in value]) if isinstance(value, tuple) else value


def run(steps: Sequence[Step], results: tuple[Any, ...], arguments: Sequence[Any]) -> Any:
    values = list(arguments)
    for name, args, dtype in steps:
        values.append(LOWERINGS[name](dtype, *map_slots(lambda slot: values[slot.number], args)))
    return map_slots(lambda slot: values[slot.number], results)


def _in(dtype: DType, x: Any) -> Any:
    """As in Inductor, a conversion that an operator implies does not round."""
    return None if x is None else x if isinstance(x, float) and dtype.is_float else retyped(as_value(x), dtype)


def _pointwise(function: str | Callable[..., Any], count: int = 3) -> Callable[..., Any]:
    """Its first `count` arguments are operands."""
    run = functools.partial(call, function) if isinstance(function, str) else function
    return lambda dtype, *args: run(*(_in(dtype, x) for x in args[:count]), *args[count:])


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args: function(*args)


def _times(x: Any, factor: Any) -> Any:
    return x if type(factor) in (int, float) and factor == 1 else x * factor


def _divided(x: Value, y: Any, mode: str | None = None) -> Any:
    if mode == "trunc" and not x.dtype.is_float:
        return abs(x) // abs(y) * call("sign", x) * call("sign", y)
    return x / y if mode is None else x // y if mode == "floor" else call("trunc", x / y)


def _gelu(x: Value, approximate: str) -> Any:
    if approximate == "tanh":  # 1 + tanh would cancel.
        return x * call("sigmoid", x * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * (x * x)))
    return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))


def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Any:
    scaled = _times(x, beta)
    return where(scaled > threshold, x, call("log1p", call("exp", scaled)) / beta)


def _elu(x: Value, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return where(x > 0, _times(x, scale), _times(call("expm1", _times(x, input_scale)), alpha * scale))


def _hardtanh(x: Value, low: Any, high: Any) -> Any:
    return where(x <= low, low, where(x >= high, high, x))


def _power(x: Any, y: Any) -> Any:
    return 1 / call("power", x, -y) if type(y) is float and y in (-1, -2) else call("power", x, y)


def _root(x: Value) -> Any:
    """torch takes the gradient of a norm at 0 to be 0."""
    return where(x == 0, 0, call("sqrt", x))


def _axes(x: Value, dims: Any) -> Any:
    return dims if x.ndim and dims != () else None


def _reduction(name: str) -> Callable[..., Any]:
    def lower(dtype: DType, x: Value, dims: Any = None, keepdim: bool = False, *_: Any) -> Any:
        return _in(dtype, call(name, _in(dtype, x), _axes(x, dims), keepdims=keepdim))

    return lower


def _whole(name: str) -> Callable[..., Any]:
    return lambda dtype, x, *_: _reduction(name)(dtype, x)


def _position(name: str) -> Callable[..., Any]:
    return lambda _, x, dim, keepdim: call(name, x, _axes(x, dim), keepdims=keepdim)


def _with_position(name: str) -> Callable[..., Any]:
    return lambda _, x, dim, keepdim: tuple(call(each, x, dim, keepdims=keepdim) for each in (name, f"arg{name}"))


def _variance(x: Value, dims: Any, correction: Any, keepdim: bool) -> Any:
    return reductions.var(x, _axes(x, dims), ddof=1 if correction is None else correction, keepdims=keepdim)


def _norm(dtype: DType, x: Value, order: Any, dims: Any, keepdim: bool, _: Any) -> Any:
    x, total = _in(dtype, x), functools.partial(call, "sum", axis=_axes(x, dims), keepdims=keepdim)
    if order not in (1, 2):
        raise NotImplementedError(f"a norm of order {order}")
    return _root(total(x * x)) if order == 2 else total(abs(x))


def _softmax(dtype: DType, x: Value, dim: int, _: bool) -> Any:
    """With the `exp` that Triton has."""
    x = _in(dtype, x)
    weights = call("exp", x - stop_gradient(x.max(dim, keepdims=True)), approx=dtype.bits <= 32)
    return weights / weights.sum(dim, keepdims=True)


def _safe_softmax(dtype: DType, x: Value, dim: int, _: Any) -> Any:
    return where(_in(dtype, x).max(dim, keepdims=True) == -math.inf, 0, _softmax(dtype, x, dim, False))


def _last(shape: Sequence[Any]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _layer_norm(x: Value, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    return (composites.layer_norm(x, weight, bias, eps, _last(shape)),)


def _rms_norm(x: Value, shape: Sequence[Any], weight: Any, eps: float | None) -> tuple[Any, ...]:
    default = 2.0**-52 if x.dtype.bits == 64 else 2.0**-23
    return (composites.rms_norm(x, weight, default if eps is None else eps, _last(shape)),)


def _by_channel(x: Value, weight: Any, bias: Any, like: Value) -> tuple[Any, ...]:
    weight, bias = (y if y is None else _in(x.dtype, y).reshape(-1, *[1] * (x.ndim - 2)) for y in (weight, bias))
    x = x if weight is None else x * weight
    return (retyped(x if bias is None else x + bias, like.dtype),)


def _group_norm(x: Value, weight: Any, bias: Any, rows: Any, channels: Any, _: Any, groups: int, eps: float) -> Any:
    grouped = x.reshape(rows, groups, channels // groups, *x.shape[2:])
    normalized = composites.layer_norm(grouped, None, None, eps, tuple(range(2, grouped.ndim)))
    return _by_channel(normalized.reshape(x.shape), weight, bias, x)


def _nll_loss(x: Value, target: Value, weight: None, reduction: int, ignore_index: int) -> tuple[Any, ...]:
    """torch fails on the GPU where a target is no class."""
    if weight is not None or x.ndim != 2:
        raise NotImplementedError("a loss with weights")
    return (retyped(composites.nll_loss(x, target, ignore_index, ("none", "mean", "sum")[reduction]), x.dtype),)


def _addmm(bias: Value, x: Value, y: Value, beta: Any, alpha: Any) -> Any:
    product = _times(x @ y, alpha)
    return product if type(beta) in (int, float) and not beta else product + _times(bias, beta)


def _expanded(x: Value, sizes: Sequence[Any], *_: Any) -> Any:
    own = (*sizes[: len(sizes) - x.ndim], *x.shape)
    return shapes.broadcast_to(
        x, [old if type(new) is int and new < 0 else new for old, new in zip(own, sizes, strict=True)]
    )


def _squeezed(x: Value, dims: Any = None) -> Any:
    chosen = range(x.ndim) if dims is None else dims if isinstance(dims, tuple) else (dims,)
    return x.squeeze(tuple(at for at in chosen if x.ndim and x.shape[at] == 1))


def _along(x: Value, dim: int, index: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def _sliced(x: Value, dim: int, start: Any, stop: Any, step: Any) -> Any:
    return _along(x, dim, slice(start, None if type(stop) is int and stop >= 2**62 else stop, step))


def _split(x: Value, sizes: Any, dim: int) -> tuple[Any, ...]:
    sizes = sizes if isinstance(sizes, tuple) else (sizes,) * int(-(-x.shape[dim] // sizes))
    return tuple(_along(x, dim, slice(sum(sizes[:at]), sum(sizes[: at + 1]))) for at in range(len(sizes)))


def _range(dtype: DType, *bounds: Any) -> Any:
    return _in(dtype, arithmetic.arange(*bounds))


def _filled(dtype: DType, shape: Any, value: Any) -> Any:
    return arithmetic.full(shape, value, dtype)


_UNARY = "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh sigmoid erf abs sign floor ceil trunc isnan isinf"
_SAME = f"{_UNARY} maximum minimum fmax fmin remainder floor_divide bitwise_and bitwise_or bitwise_xor"
_LOGICAL = "logical_and logical_or logical_xor logical_not"
_SCALARS = "add sub mul truediv floordiv mod neg pow getitem"
COMPARED = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
DOTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")
SHARING = ("amax", "amin", "max", "min")
"""Their gradient is shared among ties, whereas a formula's goes to the first."""

POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: _pointwise(name) for name in (*_SAME.split(), *_LOGICAL.split())},
    **{name: _pointwise(function) for name, function in COMPARED.items()},
    "add": _pointwise(lambda x, y, alpha: x + _times(y, alpha), 2),
    "sub": _pointwise(lambda x, y, alpha: x - _times(y, alpha), 2),
    "rsub": _pointwise(lambda x, y, alpha: y - _times(x, alpha), 2),
    "mul": _pointwise("multiply"),
    "div": _pointwise(_divided, 2),
    "neg": _pointwise("negative"),
    "round": _pointwise(lambda x: call("rint", x)),
    "atan2": _pointwise("arctan2"),
    "bitwise_not": _pointwise("invert"),
    "reciprocal": _pointwise(lambda x: 1 / x),
    "pow": lambda dtype, x, y: _power(_in(dtype, x), float(y) if type(y) is int and dtype.is_float else _in(dtype, y)),
    "clamp": _pointwise(arithmetic.clip),
    "clamp_min": _pointwise(arithmetic.clip),
    "clamp_max": _pointwise(lambda x, high: arithmetic.clip(x, None, high)),
    "addcmul": _pointwise(lambda x, y, z, by: x + _times(y, by) * z),
    "addcdiv": _pointwise(lambda x, y, z, by: x + _times(y, by) / z),
    "where": lambda dtype, test, x, y: _in(dtype, where(test, _in(dtype, x), _in(dtype, y))),
    "masked_fill": lambda dtype, x, mask, value: where(mask, _in(dtype, value), x),
    "relu": _pointwise(lambda x: where(x <= 0, 0, x)),
    "leaky_relu": _pointwise(lambda x, slope: where(x > 0, x, x * slope), 1),
    "hardtanh": _pointwise(_hardtanh, 1),
    "hardsigmoid": _pointwise(lambda x: _hardtanh(x + 3, 0, 6) / 6),
    "hardswish": _pointwise(lambda x: x * _hardtanh(x + 3, 0, 6) / 6),
    "silu": _pointwise(lambda x: x * call("sigmoid", x)),
    "gelu": _pointwise(_gelu, 1),
    "elu": _pointwise(_elu, 1),
    "softplus": _pointwise(_softplus, 1),
    "mish": _pointwise(lambda x: x * call("tanh", _softplus(x))),
    "tril": _plain(functools.partial(call, "tril")),
    "triu": _plain(functools.partial(call, "triu")),
    "clone": lambda _, x, *layout: x,
    "_to_copy": lambda dtype, x, *_: arithmetic.astype(x, dtype),
    "flip": _plain(shapes.flip),
    "cat": lambda dtype, parts, dim: shapes.concatenate([_in(dtype, each) for each in parts], dim),
    "stack": lambda dtype, parts, dim: shapes.stack([_in(dtype, each) for each in parts], dim),
    "arange": lambda dtype, *args: _range(dtype, *args[:-4]),
    "scalar_tensor": lambda dtype, value, *_: _filled(dtype, (), value),
    "full": lambda dtype, shape, value, *_: _filled(dtype, shape, value),
    "zeros": lambda dtype, shape, *_: _filled(dtype, shape, 0),
    "ones": lambda dtype, shape, *_: _filled(dtype, shape, 1),
    "full_like": lambda dtype, x, value, *_: _filled(dtype, x.shape, value),
    "zeros_like": lambda dtype, x, *_: _filled(dtype, x.shape, 0),
    "ones_like": lambda dtype, x, *_: _filled(dtype, x.shape, 1),
    **dict.fromkeys(("view", "_unsafe_view"), _plain(shapes.reshape)),
    "alias": _plain(lambda x: x),
    "detach": _plain(stop_gradient),
    "expand": _plain(_expanded),
    "permute": _plain(shapes.transpose),
    "transpose": _plain(shapes.swapaxes),
    "t": _plain(shapes.transpose),
    "unsqueeze": _plain(shapes.expand_dims),
    "squeeze": _plain(_squeezed),
    "select": _plain(_along),
    "slice": _plain(_sliced),
    **dict.fromkeys(("split", "split_with_sizes"), _plain(_split)),
    "sym_size": _plain(lambda x, dim: x.shape[dim]),
    "sym_numel": _plain(lambda x: x.size),
    "scalar.sym_float": _plain(lambda x: x * 1.0),
    "scalar._sym_sqrt": _plain(functools.partial(call, "sqrt")),
    **{f"scalar.{name}": _plain(getattr(operator, name)) for name in _SCALARS.split()},
}
"""With views, new arrays and arithmetic on sizes: all that costs nothing to compute again."""

LOWERINGS: dict[str, Callable[..., Any]] = {
    **POINTWISE,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _plain(reductions.matmul)),
    **dict.fromkeys(("addmm", "baddbmm"), _plain(_addmm)),
    **{name: _whole(name) for name in ("sum", "mean", "prod", "max", "min")},
    **{f"{name}.dim": _reduction(name) for name in ("sum", "mean", "prod")},
    **{f"{name}.dim": _with_position(name) for name in ("max", "min")},
    **{name: _reduction(name) for name in ("amax", "amin")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    "cumsum": lambda dtype, x, dim, _: reductions.cumsum(_in(dtype, x), dim),
    "var.correction": _plain(_variance),
    "std.correction": _plain(lambda *args: _root(_variance(*args))),
    "linalg_vector_norm": _norm,
    "norm": lambda dtype, x, order, dims=None, keepdim=False, _=None: _norm(dtype, x, order, dims, keepdim, None),
    "logsumexp": lambda dtype, x, dims, keepdim: composites.logsumexp(_in(dtype, x), _axes(x, dims), keepdim),
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_log_softmax": lambda dtype, x, dim, _: composites.log_softmax(_in(dtype, x), dim),
    "nll_loss_forward": _plain(_nll_loss),
    "native_layer_norm": _plain(_layer_norm),
    "_fused_rms_norm": _plain(_rms_norm),
    "native_group_norm": _plain(_group_norm),
}
"""By an operator's name, which has its overload only where that changes the arguments."""
