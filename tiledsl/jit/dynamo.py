"""Direct calls of a kernel inside `torch.compile`, whose tracer would otherwise try to compile our compiler.

The tracer is shown `traced_call` in place of `Kernel.__call__`. That calls the kernel as a custom operation if a schema
can hold its arguments, and otherwise breaks the graph and launches it as usual. Both hooks are attributes that torch
looks for, so nothing here imports torch before torch calls it.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
import sys
import weakref
from typing import Any

from tiledsl.diagnostics import Error

_kernels: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_registered: set[str] = set()
_ACCEPTED = {
    "tensor": ("Tensor",),
    "tensors": ("Tensor[]",),
    "number": ("Scalar", "SymInt", "int", "float", "bool"),
    "numbers": ("Scalar[]", "int[]"),
    "text": ("str",),
}


def enrol(kernel: Any) -> str:
    """A label for a kernel. The tracer can hand a string to code that it does not trace, but not a kernel."""
    _kernels[label := str(next(_numbers))] = kernel
    _never_trace(type(kernel).__call__)
    return label


def _kind(value: Any, tensor: type) -> str:
    if isinstance(value, tuple):
        kinds = [_kind(item, tensor) for item in value]
        return kinds[0] + "s" if kinds and all(kind == kinds[0] for kind in kinds) else "other"
    if isinstance(value, tensor):
        return "tensor"
    if isinstance(value, (int, float)):
        return "number"
    return "none" if value is None else "text" if isinstance(value, str) else "other"


def _is_tracked(value: Any, tensor: Any) -> bool:
    if isinstance(value, tuple):
        return any(_is_tracked(item, tensor) for item in value)
    return isinstance(value, tensor) and bool(value.requires_grad)


def _operation_name(
    label: str, positional: tuple[str, ...], keywords: tuple[tuple[str, str], ...], tracked: tuple[bool, ...]
) -> str:
    """Of the operation in `torch.ops.tiledsl` that takes arguments of these kinds, or "" if there can be none."""
    from tiledsl.jit.torch_op import Operation

    kernel = _kernels[label]
    _never_trace(type(kernel).__call__)
    given = dict(zip(kernel.__signature__.parameters, positional, strict=False), **dict(keywords))
    try:
        operation = Operation(kernel._source, None, {}, {})
        parameters = {parameter.name: parameter for parameter in operation.parameters}
        if len(given) < len(positional) + len(keywords) or not given.keys() <= parameters.keys():
            return ""
        for name, kind in given.items():
            takes_none = parameters[name].optional or parameters[name].default is None
            if not (takes_none if kind == "none" else parameters[name].type in _ACCEPTED.get(kind, ())):
                return ""
        # The launch itself knows whether it writes a tensor that requires a gradient, and refuses to.
        if any(is_tracked and name in operation.mutated for name, is_tracked in zip(given, tracked, strict=True)):
            return ""
        # torch's caches on disk know an operation by its name alone.
        digest = hashlib.sha256(operation.twin_schema().encode()).hexdigest()[:8]
        name = f"{re.sub(r'[^A-Za-z]', '_', kernel.name)}_{label}_{digest}"
        if name not in _registered:
            operation.register(name, kernel._vetted(operation.check_writes), None, None)
            _registered.add(name)
    except Error:
        return ""
    return name


_operation_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _never_trace(function: Any) -> None:
    """After a break in the graph, the tracer would start again in this function, and in all that it calls."""
    with contextlib.suppress(KeyError, AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def traced_call(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    import torch

    positional = tuple([_kind(value, torch.Tensor) for value in args])
    keywords = tuple([(name, _kind(value, torch.Tensor)) for name, value in kwargs.items()])
    records = torch.is_grad_enabled()
    tracked = tuple([records and _is_tracked(value, torch.Tensor) for value in (*args, *kwargs.values())])
    if name := _operation_name(kernel._label, positional, keywords, tracked):
        getattr(torch.ops.tiledsl, name)(*args, **kwargs)
    else:
        torch._dynamo.graph_break(
            "this call of a tiledsl kernel needs `kernel.torch_op`, or writes a tensor with a gradient"
        )
