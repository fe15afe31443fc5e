"""Names for Python objects, such as functions, that a graph of torch must hold as text.

An object that its module holds under its own name is called by that name, which another process can find too.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import uuid
from typing import Any

from tiledsl.diagnostics import Code, error

_objects: dict[str, Any] = {}
_handles: dict[int, str] = {}


def importable_name(value: object) -> str | None:
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    return name if imported(name) is value else None


def imported(name: str) -> Any:
    """What an imported module holds under a name such as `"package.module:Class.function"`, or None."""
    module, _, path = name.partition(":")
    with contextlib.suppress(KeyError, AttributeError):
        return functools.reduce(getattr, path.split("."), sys.modules[module])
    return None


def handle_of(value: object) -> str:
    if id(value) not in _handles:
        name = importable_name(value)
        if not name or _objects.setdefault(name, value) is not value:
            _objects[name := f"{getattr(value, '__name__', type(value).__name__)}#{uuid.uuid4().hex}"] = value
        _handles[id(value)] = name
    return _handles[id(value)]


def object_of(handle: str) -> Any:
    if handle.startswith("tiledsl.ops."):  # Its modules are imported on demand.
        with contextlib.suppress(ImportError):
            importlib.import_module(handle.partition(":")[0])
    if (found := _objects.get(handle, imported(handle))) is None:
        message = f"this graph needs `{handle.partition('#')[0]}`, which this process does not have"
        raise error(Code.ARGUMENTS, message, help="define it at the top of a module, and import that module")
    return found
