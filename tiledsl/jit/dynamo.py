"""Direct calls of a kernel under torch's tracers, which record them as custom operations.

Dynamo would otherwise try to compile our compiler. It is shown `traced_call` in place of `Kernel.__call__`, and
likewise for `with_options`. These hooks are attributes that torch looks for, so nothing here imports torch before
torch calls it.
"""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from types import ModuleType
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.jit.torch_op.constants import has_pending_write, never_trace, run_while_tracing
from tiledsl.jit.torch_op.direct_calls import operation_for
from tiledsl.jit.torch_op.packing import pack

_kernels: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_variants = ModuleType("variants")
"""Results of `with_options`. The tracer takes a copy of a dict, but reads a module anew each time."""
_variant_names: dict[tuple[Any, ...], str] = {}


def enrol(kernel: Any) -> str:
    """A label for a kernel. Not every version of the tracer can hand the kernel to code that it does not trace."""
    _kernels[label := str(next(_numbers))] = kernel
    never_trace(type(kernel).__call__)
    return label


def labelled(label: str) -> Any:
    return _kernels[label]


def holds_tensor(value: Any) -> bool:
    """Dynamo traces NumPy's arrays too, but no operation takes those."""
    import torch

    if isinstance(value, tuple):
        return any([holds_tensor(item) for item in value])  # noqa: C419
    return isinstance(value, torch.Tensor)


def call_as_operation(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tensors, integers, floats, layout = pack((args, tuple(kwargs.items())))
    getattr(sys.modules["torch"].ops.tiledsl, operation_for(kernel, tuple(layout))[0])(*tensors, *integers, *floats)


@run_while_tracing
def _operation_name(label: str, layout: tuple[str, ...], tracked: tuple[bool, ...]) -> str:
    """Or "" where the launch itself should word the error, as for writing a tensor that requires a gradient."""
    never_trace(type(kernel := _kernels[label]).__call__)
    try:
        name, written = operation_for(kernel, layout)
    except Error:
        return ""
    return "" if any(tracked[at] for at in written) or has_pending_write(kernel._source.function) else name


def traced_call(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    import torch

    name, given = "", (args, tuple(kwargs.items()))
    if holds_tensor(given):
        tensors, integers, floats, layout = pack(given)
        tracked = tuple([torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors])
        name = _operation_name(kernel._label, tuple(layout), tracked)
    if name:
        getattr(torch.ops.tiledsl, name)(*tensors, *integers, *floats)
    else:
        torch._dynamo.graph_break(
            "this call of a tiledsl kernel has wrong arguments, writes a tensor with a gradient, "
            "or may read a Python value that this graph changes"
        )


@run_while_tracing
def _variant_name(label: str, names: tuple[str, ...], *values: Any) -> str:
    variant = _kernels[label].with_options(**dict(zip(names, values, strict=True)))
    if (key := variant._identity) not in _variant_names:
        setattr(_variants, _variant_names.setdefault(key, f"variant{variant._label}"), variant)
    return _variant_names[key]


def traced_with_options(kernel: Any, /, **options: Any) -> Any:
    # Asking for an index fixes an integer that the tracer has made symbolic.
    values = [operator.index(value) if type(value) is int else value for value in options.values()]
    return getattr(_variants, _variant_name(kernel._label, tuple(options), *values))
