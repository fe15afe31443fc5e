"""Guards: the state outside a kernel that its trace depends on.

The guards cover all that the code can reach: the globals, closure values and modules that it names, the contents of
containers, and on any module, class or object that is reached, each attribute whose name that code reads anywhere.
`hooks` adds what only running the code shows, such as a computed name.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import importlib.util
import operator
import os
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MappingView
from typing import Any, NamedTuple

import numpy as np

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.frontend.locations import is_installed, is_library, span_of
from tiledsl.frontend.purity import MAX_COMPARED_BYTES, is_opaque, receiver_of
from tiledsl.frontend.source import closure_of, nested_code
from tiledsl.frontend.tiles import Symbol
from tiledsl.ir.dtypes import DType

MISSING = object()
_IMMUTABLE = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype, DType, Symbol)
_CONTAINERS = (list, set, deque, bytearray, Mapping, MappingView)
_MAX_THIRD_PARTY_FUNCTIONS = 64
"""Only the nearest are searched, since all that a package such as SymPy can reach would take minutes."""
_IMMUTABLE_TYPE = 1 << 8
"""CPython's `Py_TPFLAGS_IMMUTABLETYPE`, which most classes written in C have."""
_IMPLICIT = ("__call__", "__init__", "__post_init__", "__getitem__", "__getattr__", "__iter__", "__func__")

_Origin = tuple[str, Location | None]
"""The name through which a value was reached, and where that name is in the user's code, if anywhere."""
_NOWHERE: _Origin = "", None


class Guards:
    def __init__(self) -> None:
        self.bindings: list[tuple[Mapping[str, Any], str, object]] = []
        self.cells: list[tuple[types.CellType, object]] = []
        self.tests: list[Callable[[], bool]] = []

    def hold(self) -> bool:
        """Whether tracing again would see what it saw the last time."""
        for namespace, name, value in self.bindings:
            if namespace.get(name, MISSING) is not value:
                return False
        try:
            for cell, value in self.cells:
                if cell.cell_contents is not value:
                    return False
        except ValueError:
            return False
        return not self.tests or all(map(operator.call, self.tests))

    def expect(self, query: Callable[[], object], value: object) -> None:
        self.tests.append(lambda: is_same(answer(query), value))


def answer(query: Callable[[], object]) -> object:
    try:
        return query()
    except Exception as fault:
        return type(fault)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not is_opaque(a) and answer(lambda: a == b) is True)


class _Reads(NamedTuple):
    loads: dict[str, Location]
    """Where each global or closure value is first loaded."""
    attributes: set[str]
    strings: set[str]
    imports: dict[str, Location]


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType, file: str) -> _Reads:
    reads = _Reads({}, set(), set(), {})
    for inner in nested_code(code):
        reads.strings.update(text for text in inner.co_consts if isinstance(text, str))
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for number, step in enumerate(steps):
            name, at, places = step.argval, step.positions, None
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                reads.attributes.add(name)
            elif step.opname == "IMPORT_NAME":
                name, places = "." * steps[number - 2].argval + name, reads.imports
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (
                step.opname == "LOAD_DEREF" and name in code.co_freevars
            ):
                places = reads.loads if name.isidentifier() else None
            if places is not None and name not in places and at:
                places[name] = span_of(file, at.lineno or code.co_firstlineno, at.col_offset, at.end_col_offset, None)
    return reads


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _unchanged(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(before) and all(
        a is b or (type(a) is str and a == b) for a, b in zip(now, before, strict=True)
    )


class Search:
    """Finds and records what some values can reach. It can be given more values and names at any time."""

    def __init__(self, roots: list[tuple[Any, _Origin]]) -> None:
        self.attributes: set[str] = set(_IMPLICIT)
        self.functions: list[types.FunctionType] = []
        self.opaque: set[int] = set()
        """The ids of the values whose state cannot be compared."""
        self._guards = Guards()
        self._origins: dict[int, _Origin] = {}
        """The origin of each guard, by the guard's id."""
        self._roots, self._pending = roots, deque(roots)
        self._strings: set[str] = set()
        self._seen: dict[int, object] = {}
        self._bound: set[tuple[int, str]] = set()
        self._owners: list[tuple[Any, _Origin, set[str]]] = []
        self._namespaces: list[Mapping[str, Any]] = []
        self._imports: dict[str, _Origin] = {}
        self._extent: object = None
        self._package = re.sub(r"(-packages/[^/]+).*", r"\1/", roots[0][0].__code__.co_filename)
        self._third_party = 0
        self._refusal: Error | None = None

    def is_third_party(self, file: str) -> bool:
        """Whether it belongs to an installed package other than the kernel's own."""
        return is_installed(file) and not file.startswith(self._package)

    def has_reached(self, value: object) -> bool:
        return id(value) in self._seen

    def mention(self, *texts: object) -> None:
        """Any word of these strings may be used as the name of an attribute, a global or a module."""
        for text in texts:
            if isinstance(text, str):
                words = [text, *re.findall(r"\w+", text)]
                self._strings.update(words)
                self.attributes.update(words)

    def add(self, values: Iterable[object] = ()) -> None:
        fresh = [
            (value, _NOWHERE) for value in values if not (isinstance(value, _IMMUTABLE) or self.has_reached(value))
        ]
        self._roots += fresh
        self._pending += fresh
        while self._pending or self._extent != (len(self.attributes), len(self._strings), len(sys.modules)):
            while self._pending:
                value, origin = self._pending.popleft()
                is_leaf = isinstance(value, _IMMUTABLE) and not isinstance(value, enum.Enum)
                if not is_leaf and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value, origin)
            self._extent = len(self.attributes), len(self._strings), len(sys.modules)
            for owner, origin, done in list(self._owners):
                self._visit_attributes(owner, origin, self.attributes - done)
                done |= self.attributes
            for namespace in self._namespaces:
                for name in sorted(self._strings):
                    self._bind(namespace, namespace, name, (name, None))
            for name in [name for name in self._imports if sys.modules.get(name)]:
                origin = self._imports.pop(name)
                self._pending.append((sys.modules[name], origin))
                if not is_foreign(sys.modules[name]):
                    self._bind(sys.modules, sys.modules, name, origin)

    def changes(self) -> list[_Origin]:
        """The origins of the values that have changed since the search reached them."""
        guards = self._guards
        broken: list[object] = [entry for entry in guards.bindings if entry[0].get(entry[1], MISSING) is not entry[2]]
        broken += [entry for entry in guards.cells if held_by(entry[0]) is not entry[1]]
        broken += [test for test in guards.tests if not test()]
        return [self._origins[id(guard)] for guard in broken]

    def again(self) -> Search:
        search = Search(list(self._roots))
        search.attributes |= self.attributes
        search._strings |= self._strings
        search.add()
        return search

    def finish(self) -> Guards:
        self.add()
        if self._refusal:
            raise self._refusal
        self._guards.bindings += [(sys.modules, name, sys.modules.get(name, MISSING)) for name in self._imports]
        return self._guards

    def _guard(self, guards: list[Any], guard: object, origin: _Origin) -> None:
        guards.append(guard)
        self._origins[id(guard)] = origin

    def _test(self, test: Callable[[], bool], origin: _Origin) -> None:
        self._guard(self._guards.tests, test, origin)

    def _bind(self, owner: object, namespace: Mapping[str, Any], name: str, origin: _Origin) -> None:
        if (id(owner), name) not in self._bound:
            self._bound.add((id(owner), name))
            if not _is_fixed(owner):
                self._guard(self._guards.bindings, (namespace, name, namespace.get(name, MISSING)), origin)
            self._pending.append((namespace.get(name), origin))

    def _visit(self, value: Any, origin: _Origin) -> None:
        parts: Iterable[object] = ()
        is_owner = False
        if isinstance(value, types.FunctionType):
            is_owner = not is_ours(value)
            if is_library(value.__code__.co_filename):
                registry = getattr(value, "registry", None)
                is_owner = "__wrapped__" in vars(value) and not value.__module__.startswith("tiledsl.")
                cases = [registry] if is_owner else registry.values() if isinstance(registry, Mapping) else ()
                parts = [vars(value).get("__wrapped__"), *cases]
            elif is_ours(value) or not self.is_third_party(value.__code__.co_filename):
                self._visit_function(value)
            elif is_owner := self._third_party < _MAX_THIRD_PARTY_FUNCTIONS:
                self._third_party += 1
                self._visit_function(value)
        elif isinstance(value, types.MethodType):
            parts = value.__self__, value.__func__
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            parts = [receiver_of(value)] if isinstance(receiver_of(value), _CONTAINERS) else []
        elif isinstance(value, functools.partial | functools.partialmethod):
            parts = value.func, value.args, value.keywords
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self.mention(repr(value))
        elif isinstance(value, weakref.ref):
            parts = [value()]
        elif isinstance(value, weakref.WeakSet):  # Reaching its members would keep them alive.
            self._test(functools.partial(_unchanged, refs := vars(value)["data"], list(refs)), origin)
        elif isinstance(value, property | functools.cached_property):
            parts = [getattr(value, "fget", None), getattr(value, "func", None)]
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif value is os.environ:
            # Compare the raw data: `os.environ` decodes each item, which takes many times as long as a launch.
            self._test(functools.partial(operator.eq, data := vars(value)["_data"], dict(data)), origin)
        elif is_namespace(value):
            self._namespaces.append(value)
        elif isinstance(value, _CONTAINERS):
            parts = before = _contents(value)
            self._test(functools.partial(_unchanged, value, before), origin)
            is_owner = not is_foreign(type(value))
        elif isinstance(value, np.ndarray) and value.nbytes <= MAX_COMPARED_BYTES and value.dtype != object:
            state = value.shape, value.tobytes()
            self._test(lambda: (value.shape, value.tobytes()) == state, origin)
        elif not isinstance(value, type) and is_opaque(value):
            self.opaque.add(id(value))
            if origin[1] and not self._refusal:
                message = f"`{origin[0]}` is a mutable {type(value).__name__}, so a change to it would go unnoticed"
                help = "pass it as an array argument, or its value as a `tile.Const` parameter"
                self._refusal = error(Code.MUTATION, message, origin[1], help)
        elif is_kernel(value):
            parts = [getattr(value, "__wrapped__", None)]
        elif isinstance(value, enum.Enum):
            members = vars(type(value))
            parts = [members[name] for name in members if isinstance(members[name], types.FunctionType | property)]
            parts = [*parts, value._value_]
        elif not (isinstance(value, type) and is_foreign(value)):
            parts = [*value] if isinstance(value, tuple | frozenset) else []
            parts += [vars(value).get("__wrapped__")] if callable(value) and hasattr(value, "__dict__") else []
            is_owner = True
            if _is_library_container(value):
                self._visit_attributes(value, (origin[0], None), set(vars(value)))
        if is_owner:
            parts = [*parts, type(value), *(value.__bases__ if isinstance(value, type) else ())]
            self._owners.append((value, origin, set()))
        self._pending += [(part, origin) for part in parts]

    def _visit_function(self, function: types.FunctionType) -> None:
        code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
        reads = _reads(code, code.co_filename)
        self.attributes |= reads.attributes | reads.strings
        self._strings |= reads.strings
        # Nobody patches tiledsl's own code, but it can reach the user's, such as a score function.
        ours, is_kernel = is_ours(function), function is self._roots[0][0]
        if not ours:
            self.functions.append(function)
        if not (ours or is_kernel):
            self._test(
                lambda: (
                    function.__code__ is code
                    and function.__defaults__ is defaults
                    and function.__kwdefaults__ is keywords
                ),
                _NOWHERE,
            )
        # A call passes the kernel all of its arguments, so its defaults were read when it was decorated.
        named = tuple((keywords or {}).values()) if ours or is_kernel else keywords
        self._pending += [(defaults, _NOWHERE), (named, _NOWHERE)]
        cells = closure_of(function)
        # The user cannot change how an installed package keeps its state, so only their own code is refused.
        refusable = not is_installed(code.co_filename)
        for name, location in reads.loads.items():
            origin = name, location if refusable else None
            if name not in cells and ours:
                self._pending.append((function.__globals__.get(name), origin))
            elif name not in cells:
                self._bind(function.__globals__, function.__globals__, name, origin)
            elif (held := held_by(cells[name])) is not MISSING:
                if not ours:
                    self._guard(self._guards.cells, (cells[name], held), origin)
                self._pending.append((held, origin))
        for name, location in {} if ours else reads.imports.items():
            with contextlib.suppress(ImportError):
                path = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                for module in path, path.partition(".")[0]:
                    self._imports[module] = module, location if refusable else None

    def _visit_attributes(self, owner: Any, origin: _Origin, names: set[str]) -> None:
        namespace, kind = getattr(owner, "__dict__", {}), owner if isinstance(owner, type) else type(owner)
        if owner is kind:
            # Code calls special methods, such as operators, without naming them.
            names = names | special_methods(owner)
        elif isinstance(owner, types.ModuleType) and is_foreign(owner):
            names = {name for name in names if isinstance(namespace.get(name), Mapping)}
        elif isinstance(owner, types.FunctionType):
            names = names & namespace.keys()
        for name in sorted(names):
            path = f"{origin[0]}.{name}".lstrip("."), origin[1]
            # An inherited attribute is guarded too, since the owner may later shadow it.
            inherited = MISSING if name[:2] == "__" else getattr(kind, name, MISSING)
            if isinstance(inherited, types.MemberDescriptorType) and owner is not kind:
                held = getattr(owner, name, MISSING)
                self._test(functools.partial(_still_has, owner, name, held), path)
                self._pending.append((held, path))
            elif name in namespace or inherited is not MISSING:
                self._bind(owner, namespace, name, path)


def _is_library_container(value: object) -> bool:
    """Whether it is like torch's `ModuleList`, whose methods are not searched and so may use any of its attributes."""
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    return any(
        "__len__" in vars(kind) and is_foreign(kind) and not kind.__module__.startswith("tiledsl.")
        for kind in type(value).__mro__
    )


def held_by(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def special_methods(owner: type | types.ModuleType) -> set[str]:
    """Its dunder methods, except Python 3.14's `__annotate__`, through which a search would reach all of a class."""
    members = vars(owner).items()
    return {name for name, value in members if name[:2] == "__" and callable(value) and "__annotate" not in name}


def is_ours(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("tiledsl.")


def is_namespace(value: object) -> bool:
    """Whether it is `sys.modules` or the globals of a module, of which only the keys that are used are guarded."""
    return value is sys.modules or (type(value) is dict and "__name__" in value and "__builtins__" in value)


def _is_fixed(owner: object) -> bool:
    """Whether it is one of tiledsl's own classes, or a frozen instance of one. Those may still hold the user's code."""
    kind = owner if isinstance(owner, type) else type(owner)
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return kind.__module__.startswith("tiledsl.") and (owner is kind or frozen)


def _still_has(owner: object, name: str, value: object) -> bool:
    return getattr(owner, name, MISSING) is value


def is_foreign(owner: type | types.ModuleType) -> bool:
    """Whether a module or class belongs to Python, an array library or tiledsl."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    return name == "tiledsl" or name in sys.builtin_module_names or (file is not None and is_library(file))


def is_kernel(value: object) -> bool:
    """A call traces its function, and reads none of its state."""
    return type(value).__module__ == "tiledsl.jit.kernel"


def is_own(thing: object) -> bool:
    """Whether a module, a class or an object's class is the user's own, and so neither Python's nor a package's."""
    kind = thing if isinstance(thing, type | types.ModuleType) else type(thing)
    if isinstance(kind, type) and kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    module = sys.modules.get(kind.__module__) if isinstance(kind, type) else kind
    name, file = getattr(module, "__name__", ""), getattr(module, "__dict__", {}).get("__file__")
    return not (name.startswith(("tiledsl.", "_cython")) or is_foreign(kind) or is_installed(file or ""))
