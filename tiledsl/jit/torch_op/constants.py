"""Python objects that a graph of Dynamo holds as constants: kernels, and functions such as a `score_mod`.

The tracer can hand an object to a function that it does not trace, if torch finds a certain attribute on that function.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from tiledsl.frontend.locations import is_library
from tiledsl.jit.handles import handle_of

F = TypeVar("F", bound=Callable[..., Any])
_MOST_VISITED = 10_000


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_trace(function: F) -> F:
    """After a break in the graph, the tracer would start again in this function, and in all that it calls."""
    with contextlib.suppress(KeyError, AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def current_tracer() -> Any:
    tracing = sys.modules.get("torch._dynamo.symbolic_convert")
    return tracing and getattr(tracing.tls, "current_tx", None)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def has_pending_write(root: object) -> bool:
    """Whether the code that Dynamo has traced so far has changed a Python value that `root` may read.

    Such a change takes place only after the graph has run, so a kernel within the graph would read the old value.
    """
    if not (tracer := current_tracer()):
        return False
    effects = tracer.output.side_effects
    assigned = {name for each in effects.store_attr_mutations.values() for name in each}
    changed = {key for key, variable in effects.id_to_variable.items() if effects.is_modified(variable)}
    seen, waiting = set[int](), [root] * bool(assigned or changed)
    while waiting and len(seen) < _MOST_VISITED:
        if id(value := waiting.pop()) in seen or isinstance(value, ModuleType | sys.modules["torch"].Tensor):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if not is_library(value.__code__.co_filename):
                if (names := _names(value.__code__)) & assigned:
                    return True
                waiting += [value.__globals__.get(name) for name in names]
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif id(value) in changed:
            return True
        elif isinstance(value, type):
            waiting += [] if value.__module__.partition(".")[0] in ("builtins", "torch") else vars(value).values()
        elif not isinstance(value, CodeType):
            waiting += gc.get_referents(value)
    return bool(waiting)


@run_while_tracing
def _handle_of_local(name: str) -> str:
    """For a variable of the function that is being traced, or "" if the graph must break.

    Given the value itself, Dynamo would guard only a function's code, which all of its closures share.
    """
    from torch._dynamo import guards, variables

    never_trace(_untraced_handle)
    variable = current_tracer().output.current_tx.symbolic_locals[name].realize()
    if variable.source:
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
    if variable.source and isinstance(variable, variables.UserDefinedObjectVariable):
        value = variable.value
    else:
        try:
            value = variable.as_python_constant()
        except NotImplementedError:
            return ""
    return "" if has_pending_write(value) else handle_of(value)


def _untraced_handle(value: object) -> str:
    return handle_of(value)


_untraced_handle._torchdynamo_disable = True  # type: ignore[attr-defined]


def guarded_handle(value: object) -> str:
    import torch

    if torch.compiler.is_dynamo_compiling():
        if handle := _handle_of_local("value"):
            return handle
        torch._dynamo.graph_break("tiledsl was given an object that this graph makes, or whose values it changes")
    return _untraced_handle(value)
