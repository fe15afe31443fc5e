"""Formulas under Dynamo, which records each call as the composite op `tiledsl::formula`.

That decomposes, by the call itself, into the custom ops of its specialization. Nothing here imports torch before
torch calls it.
"""

from __future__ import annotations

import functools
import sys
import threading
import uuid
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from tiledsl.jit.dynamo import holds_tensor, labelled
from tiledsl.jit.handles import handle_of, object_of
from tiledsl.jit.torch_op.cache_key import add_version_to_cache_key
from tiledsl.jit.torch_op.constants import has_pending_write, never_trace, run_while_tracing
from tiledsl.jit.torch_op.packing import pack, unpack

RECENT = threading.local()
"""Its `graph` is that of this thread's latest call."""


@never_trace
def _decompose(handle: str, nonce: str, *packed: Any) -> list[Any]:
    args, kwargs = unpack(*packed)
    results = object_of(handle)(*args, **dict(kwargs))
    return list(results) if isinstance(results, tuple) else [results]


@functools.cache
def _define(torch: ModuleType) -> Any:
    add_version_to_cache_key()
    library = torch.library.Library("tiledsl", "FRAGMENT")
    library.define(
        "formula(str handle, str nonce, Tensor[] tensors, SymInt[] integers, float[] floats, str[] layout) -> Tensor[]"
    )
    # The second key puts it above `torch.func`'s transforms, where its `autograd.Function`s may be applied.
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        library.impl("formula", _decompose, key)
    return library


wrapt.register_post_import_hook(_define, "torch")


def _guard(holds: Callable[[], bool], name: str) -> None:
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add(builder: Any, guard: Any) -> None:
        code = [f"the Python values that the formula `{name}` reads are unchanged"]
        root = builder.guard_manager.root
        try:
            root.add_lambda_guard(lambda _: holds(), code, None)
        except TypeError:  # Older versions take no stack.
            root.add_lambda_guard(lambda _: holds(), code)

    install_guard(GlobalStateSource().make_guard(add))


@run_while_tracing
def _handle(label: str) -> tuple[str, str]:
    """The nonce keeps the graph out of torch's disk cache, which cannot tell from a name what a function reads."""
    formula = labelled(label)
    return "" if has_pending_write(formula._function) else handle_of(formula), uuid.uuid4().hex


@run_while_tracing
def _guard_latest(label: str) -> bool:
    """Whether the call that was just recorded gives a tuple."""
    _guard(RECENT.graph.python_guards.hold, labelled(label).name)
    return bool(RECENT.graph.is_tuple)


def traced_call(formula: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    given = (args, tuple(kwargs.items()))
    handle, nonce = _handle(formula._label)
    if not (handle and holds_tensor(given)):
        torch._dynamo.graph_break("this formula has no tensor, or may read a Python value that this graph changes")
        return _untraced(formula, args, kwargs)
    results = torch.ops.tiledsl.formula(handle, nonce, *pack(given))
    return tuple(results) if _guard_latest(formula._label) else results[0]


def _untraced(formula: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return sys.modules["torch"].compiler.disable(formula._run)(args, kwargs)
