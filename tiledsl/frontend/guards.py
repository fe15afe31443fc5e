"""Guards: the state outside a kernel that its trace depends on.

Plain helpers run unchanged, so their reads cannot be watched. Instead the guards cover all that the code can reach:
the globals and closure values that it names, the contents of containers, and on any module, class or object that is
reached, each attribute whose name that code reads anywhere.
"""

from __future__ import annotations

import dis
import enum
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Location, error
from tiledsl.frontend.locations import is_library, span_of
from tiledsl.frontend.source import nested_code
from tiledsl.frontend.tiles import Symbol
from tiledsl.ir.dtypes import DType

_MISSING = object()
_IMMUTABLE = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype, DType, enum.Enum, Symbol)
_OPAQUE_CODE = (types.FunctionType, types.BuiltinFunctionType)
_IMPLICIT = ("__call__", "__init__", "__post_init__", "__getitem__", "__getattr__", "__iter__", "__func__")
# A larger array would take longer to compare than a launch takes.
_MAX_ARRAY_BYTES = 1 << 14

_Origin = tuple[str, Location | None]
"""The name through which a value was reached, and where the code says it."""


class Guards:
    def __init__(self) -> None:
        self.bindings: list[tuple[Mapping[str, Any], str, object]] = []
        self.cells: list[tuple[types.CellType, object]] = []
        self.tests: list[Callable[[], bool]] = []

    def hold(self) -> bool:
        """Whether tracing again would see what it saw the last time."""
        for namespace, name, value in self.bindings:
            if namespace.get(name, _MISSING) is not value:
                return False
        try:
            for cell, value in self.cells:
                if cell.cell_contents is not value:
                    return False
        except ValueError:
            return False
        return not self.tests or all(map(operator.call, self.tests))


def guards_of(function: Callable[..., object], constants: Iterable[object]) -> Guards:
    """The launcher compares `constants` themselves, so only the code within them is followed."""
    search = _Search()
    search.pending += [(function, ("", None)), *((value, None) for value in constants)]
    search.run()
    return search.guards


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType, file: str) -> tuple[dict[str, Location], set[str]]:
    """Where `code` first loads each global or closure value, and every name that it could use as an attribute."""
    loads: dict[str, Location] = {}
    attributes: set[str] = set()
    for inner in nested_code(code):
        attributes.update(text for text in inner.co_consts if isinstance(text, str))
        for instruction in dis.get_instructions(inner):
            name, at = instruction.argval, instruction.positions
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                attributes.add(name)
            outer = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (
                instruction.opname == "LOAD_DEREF" and name in code.co_freevars
            )
            if outer and name.isidentifier() and name not in loads and at:
                loads[name] = span_of(file, at.lineno or code.co_firstlineno, at.col_offset, at.end_col_offset, None)
    return loads, attributes


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _unchanged(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(before) and all(
        a is b or (type(a) is str and a == b) for a, b in zip(now, before, strict=True)
    )


class _Search:
    def __init__(self) -> None:
        self.guards = Guards()
        self.pending: list[tuple[Any, _Origin | None]] = []
        self._seen: dict[int, object] = {}
        self._bound: set[tuple[int, str]] = set()
        self._attributes: set[str] = set(_IMPLICIT)
        self._owners: list[tuple[Any, _Origin | None, set[str]]] = []

    def run(self) -> None:
        while self.pending:
            while self.pending:
                value, origin = self.pending.pop()
                if not isinstance(value, _IMMUTABLE) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value, origin)
            for owner, origin, done in list(self._owners):
                self._visit_attributes(owner, origin, self._attributes - done)
                done |= self._attributes

    def _bind(self, owner: object, namespace: Mapping[str, Any], name: str, origin: _Origin | None) -> None:
        if (id(owner), name) not in self._bound:
            self._bound.add((id(owner), name))
            if not _is_fixed(owner):
                self.guards.bindings.append((namespace, name, namespace.get(name, _MISSING)))
            self.pending.append((namespace.get(name), origin))

    def _visit(self, value: Any, origin: _Origin | None) -> None:
        parts: Iterable[object] = ()
        if isinstance(value, types.FunctionType) and not is_library(value.__code__.co_filename):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            parts = value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif isinstance(value, property | functools.cached_property):
            parts = [getattr(value, "fget", None), getattr(value, "func", None)]
        elif callable(value) and not isinstance(value, type) and "__wrapped__" in getattr(value, "__dict__", ()):
            parts = [value.__wrapped__]
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, list | set | deque | bytearray | Mapping):
            parts = before = _contents(value)
            self.guards.tests.append(functools.partial(_unchanged, value, before))
        elif isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES and value.dtype != object:
            state = value.shape, value.tobytes()
            self.guards.tests.append(lambda: (value.shape, value.tobytes()) == state)
        elif not isinstance(value, type) and _is_opaque(value):
            if origin:
                message = f"`{origin[0]}` is a mutable {type(value).__name__}, so a change to it would go unnoticed"
                help = "pass it as an array argument, or its value as a `tile.Const` parameter"
                raise error(Code.MUTATION, message, origin[1], help)
        elif not (isinstance(value, _OPAQUE_CODE) or (isinstance(value, type) and _is_foreign(value))):
            inherited = value.__bases__ if isinstance(value, type) else [type(value)]
            parts = [*inherited, *(value if isinstance(value, tuple | frozenset) else ())]
            self._owners.append((value, origin, set()))
        self.pending += [(part, origin) for part in parts]

    def _visit_function(self, function: types.FunctionType) -> None:
        code, defaults = function.__code__, function.__defaults__
        loads, attributes = _reads(code, code.co_filename)
        self._attributes |= attributes
        # Nobody patches tiledsl's own code, but it leads on to the user's, such as a score function.
        ours = (function.__module__ or "").startswith("tiledsl.")
        if len(self._seen) > 1 and not ours:
            self.guards.tests.append(lambda: function.__code__ is code and function.__defaults__ is defaults)
        self.pending += [(defaults, None), (tuple((function.__kwdefaults__ or {}).values()), None)]
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, location in loads.items():
            # The user cannot change how an installed package keeps its state, so only their own code is refused.
            origin = None if "-packages" in code.co_filename else (name, location)
            if name not in cells and ours:
                self.pending.append((function.__globals__.get(name), origin))
            elif name not in cells:
                self._bind(function.__globals__, function.__globals__, name, origin)
            elif cells[name] != types.CellType():
                self.guards.cells.append((cells[name], cells[name].cell_contents))
                self.pending.append((cells[name].cell_contents, origin))

    def _visit_attributes(self, owner: Any, origin: _Origin | None, names: set[str]) -> None:
        namespace, kind = getattr(owner, "__dict__", {}), owner if isinstance(owner, type) else type(owner)
        if owner is kind:
            # Operators are found without being named.
            names = names | {name for name, member in namespace.items() if name[:2] == "__" and callable(member)}
        elif isinstance(owner, types.ModuleType) and _is_foreign(owner):
            names = {name for name in names if isinstance(namespace.get(name), Mapping)}
        for name in sorted(names):
            path = origin and (f"{origin[0]}.{name}", origin[1])
            # An attribute that is inherited today may be set on the owner itself tomorrow.
            inherited = _MISSING if name[:2] == "__" else getattr(kind, name, _MISSING)
            if isinstance(inherited, types.MemberDescriptorType) and owner is not kind:
                held = getattr(owner, name, _MISSING)
                self.guards.tests.append(functools.partial(_still_has, owner, name, held))
                self.pending.append((held, path))
            elif name in namespace or inherited is not _MISSING:
                self._bind(owner, namespace, name, path)


def _is_fixed(owner: object) -> bool:
    """Whether it is one of tiledsl's own classes, or a frozen instance of one. Those may still hold the user's code."""
    kind = owner if isinstance(owner, type) else type(owner)
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return kind.__module__.startswith("tiledsl.") and (owner is kind or frozen)


def _still_has(owner: object, name: str, value: object) -> bool:
    return getattr(owner, name, _MISSING) is value


def _is_foreign(owner: type | types.ModuleType) -> bool:
    """Whether a module or class belongs to Python, an array library or tiledsl, none of which are reconfigured."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    return name == "tiledsl" or name in sys.builtin_module_names or (file is not None and is_library(file))


def _is_opaque(value: object) -> bool:
    """Whether a value has state that cannot be compared: memory, an iterator's position or a generator's seed."""
    markers = (
        "__array__",
        "__dlpack__",
        "__cuda_array_interface__",
        "__next__",
        "getstate",
        "bit_generator",
        "tobytes",
    )
    return any(hasattr(type(value), marker) for marker in markers) and not hasattr(type(value), "write")
