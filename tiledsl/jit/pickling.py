"""Pickling a kernel: by name where a module holds it, as for a function, and otherwise by its text or its function.

Users store these pickles, so the functions that restore them keep their paths and parameters, and get only
what is public.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

from tiledsl.frontend.source import TEXT
from tiledsl.jit.handles import imported
from tiledsl.jit.options import NAMES, Options


def restore(how: str, origin: Any, options: dict[str, Any]) -> Any:
    """`how` names the public function that makes a kernel of `origin`, or is empty if that is a kernel already."""
    from tiledsl import plans

    kernel = getattr(sys.modules["tiledsl"], how)(origin) if how else origin
    return kernel.with_options(**options | ({"plan": plans.loads(options["plan"])} if options.get("plan") else {}))


def given(options: Options, name: str) -> dict[str, Any]:
    """Every option, as `restore` takes it."""
    from tiledsl import plans

    values = {each: getattr(options if hasattr(options, each) else options.constraints, each) for each in NAMES}
    if values["stream"] is not None:
        raise pickle.PicklingError(
            f"`{name}` has a stream, which belongs to this process: use `with_options(stream=None)`"
        )
    return values | {"plan": values["plan"] and plans.dumps(values["plan"])}


def reduce(kernel: Any) -> str | tuple[Any, ...]:
    source, function = kernel._source, kernel._source.function
    named = function and imported(f"{function.__module__}:{function.__qualname__}")
    if named is kernel:
        return str(function.__qualname__)
    if getattr(named, "_source", None) is source:
        how, origin = "", named
    elif not function:
        how, origin = "parse", source.text
    elif text := function.__globals__.get(TEXT):
        how, origin = "from_source", text
    else:
        how, origin = "kernel", function
    return restore, (how, origin, given(kernel._options, kernel.name))


_operations: dict[str, Any] = {}


def by_name(operation: Any, name: str, kernel: Any) -> Any:
    """Lets a result of `torch_op` be pickled. Its kernel goes along, so that unpickling imports the kernel's module."""
    operation.__reduce_ex__, operation.__deepcopy__ = lambda _: (find_operation, (name, kernel)), lambda _: operation
    _operations[name] = operation
    return operation


def find_operation(name: str, kernel: Any) -> Any:
    if name not in _operations:
        raise pickle.UnpicklingError(f"this process has no `{name}`: call `{kernel.name}.torch_op` before unpickling")
    return _operations[name]
