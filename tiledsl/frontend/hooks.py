"""What instrumented code calls. Each hook does what Python would, and tells the `Watch` what the result depends on."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

import tiledsl.frontend.expressions as expressions
import tiledsl.frontend.inspection as inspection
import tiledsl.frontend.purity as purity
import tiledsl.frontend.stacks as stacks
from tiledsl.diagnostics import Code, Error
from tiledsl.frontend.context import ACTIVE
from tiledsl.frontend.guards import MISSING, held_by, is_foreign, is_namespace, is_ours, is_own
from tiledsl.frontend.instrument import DESCRIPTIONS, instrumented_text, is_instrumented
from tiledsl.frontend.locations import is_installed, is_library
from tiledsl.frontend.purity import CACHED_FUNCTION, Purity
from tiledsl.frontend.pytrees import leaves
from tiledsl.frontend.source import nested_code
from tiledsl.frontend.tiles import Symbol
from tiledsl.frontend.watching import PASS_IT, WATCH, Watch, watching
from tiledsl.ir.dtypes import DType

_PLAIN = (int, float, str, bytes, type(None))
_REPORTING = {"tiledsl", "logging", "warnings", "traceback"}
"""Calls into these do not affect the trace, and look at their caller's frame, so they are not wrapped."""
_WHOLE_READERS = {"dataclasses", "copy", "json", "pickle", "inspect", "pprint"}
_NO_FILES = {"builtins", "posixpath", "genericpath", "re", "functools", "itertools", "operator", "collections"}
_DRAW = "draw a seed outside the kernel, pass it as an argument, and use `tile.random`"
_OPERATORS = dict(zip(["Eq", "NotEq", "Lt", "LtE", "Gt", "GtE"], ["eq", "ne", "lt", "le", "gt", "ge"], strict=True))


def noted(value: Any) -> Any:
    """Note that a value's contents are used."""
    if isinstance(value, str):
        inspection.check_text(value)
        if watch := WATCH.get():
            watch.search.mention(value)
    elif not isinstance(value, Symbol) and (watch := WATCH.get()):
        _check_comparable(watch, value)
    return value


def compared(value: Any) -> Any:
    """Note an operand of a comparison, or the key of a subscript."""
    for part in value if type(value) in (tuple, list, set, dict) and not is_namespace(value) else ():
        inspection.check_text(part)
    return noted(value)


def item(owner: Any, key: Any) -> Any:
    return stacks.picked(owner, key) if stacks.is_pick(owner, key) else owner[key]


def compare(relations: Sequence[str], left: Any, right: Any) -> Any:
    parts = [part for side in (left, right) for part in (side if isinstance(side, tuple | list | set) else [side])]
    name = relations[0]
    if ACTIVE.get() and (name in ("Is", "IsNot") or any(isinstance(part, DType) for part in parts)):
        return expressions.compare(relations, left, right)
    if name in _OPERATORS:
        return getattr(operator, _OPERATORS[name])(left, right)
    return (left is right) == (name == "Is") if name in ("Is", "IsNot") else (left in right) == (name == "In")


def matched(subject: Any, *patterns: object) -> Any:
    if ACTIVE.get():
        inspection.check_match(noted(subject), patterns)
    return subject


def caught() -> None:
    """Keep `except Exception` from swallowing a NOT_CONSTANT error, which plain Python would not have raised."""
    fault = sys.exception()
    if ACTIVE.get() and isinstance(fault, Error) and fault.diagnostics[0].code == Code.NOT_CONSTANT:
        raise fault


def imported() -> None:
    if watch := WATCH.get():
        watch.reach()


def attribute(owner: Any, name: str, is_used: bool = True) -> Any:
    """`owner.name`. `is_used` is false if the result is only compared with None, or asked for its shape or dtype."""
    watch = WATCH.get()
    if name == "__class__":
        inspection.check_type(owner)
    if not watch or isinstance(owner, Symbol):
        return getattr(owner, name)
    is_module = isinstance(owner, ModuleType)
    if is_module and is_foreign(owner) and not purity.has_settings(owner):
        return getattr(owner, name)
    if not (is_module or watch.search.has_reached(owner)):
        if name in DESCRIPTIONS and purity.modules_of(type(owner))[:2] == ["torch", "nn"]:
            # A parameter that came from a library's method, as in `next(model.parameters()).dtype`.
            watch.follow((id(owner), name), functools.partial(getattr, owner, name, MISSING))
        return getattr(owner, name)
    watch.search.attributes.add(name)
    watch.reach(owner)
    is_description = id(owner) in watch.search.opaque and name in DESCRIPTIONS
    if not is_description:
        _check_comparable(watch, owner)
    value = MISSING
    try:
        value = getattr(owner, name)
    finally:
        if value is MISSING or is_description or _is_setting(owner, name, value):
            watch.follow((id(owner), name), functools.partial(getattr, owner, name, MISSING))
    if name == "__dict__" or (purity.has_settings(owner) and not _is_user_property(owner, name)):
        watch.reach(value)
    if is_used:
        _check_comparable(watch, value)
    return value


def _is_user_property(owner: object, name: str) -> bool:
    member = getattr(type(owner), name, None)
    getter = getattr(member, "fget", None) or getattr(member, "func", None)
    return isinstance(getter, FunctionType) and not is_library(getter.__code__.co_filename)


def _is_setting(owner: object, name: str, value: object) -> bool:
    """Whether a library keeps it somewhere that `Search` does not look."""
    if not purity.has_settings(owner) or _is_user_property(owner, name):
        return False
    if isinstance(owner, ModuleType):
        return isinstance(value, (*_PLAIN, list))
    is_method = isinstance(value, MethodType | BuiltinFunctionType)
    return not is_method and (isinstance(owner, threading.local) or name not in getattr(owner, "__dict__", ()))


def _check_comparable(watch: Watch, value: object) -> None:
    if id(value) in watch.search.opaque:
        watch.refuse(f"this uses a mutable {type(value).__name__} from outside, so a change to it would go unnoticed")


# Calls


def callee(function: Any) -> Any:
    if not ACTIVE.get():
        return function
    if ours := _INSPECTING.get(id(function)):
        return ours
    if not (watch := WATCH.get()):
        return function
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    inner = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(inner, FunctionType) and is_ours(inner):
        return function
    if isinstance(inner, FunctionType) and not is_library(inner.__code__.co_filename):
        if not is_instrumented(inner.__code__):
            watch.reach(inner)
            if not watch.instrument(inner):
                _check_unwatched(watch, inner.__code__, inner.__globals__, inner)
                if not is_installed(inner.__code__.co_filename) and inspection.may_inspect(inner.__code__):
                    return functools.partial(inspection.call_unseen, function)
        return function
    if isinstance(inner, CACHED_FUNCTION) and watch.search.has_reached(inner):
        return functools.partial(_call_cached, watch, function)
    if id(function) in _LEFT_ALONE or not callable(function) or is_own(function):
        return function
    if purity.modules_of(function)[0] in _REPORTING and purity.purity_of(function, True) is Purity.PURE:
        return function
    return functools.partial(_call_library, watch, function)


def _call_cached(watch: Watch, function: Any, /, *args: Any, **options: Any) -> Any:
    """Guard only the result of a `functools.cache` function, since Python keeps that even if its inputs change."""
    with watching(None):
        result = function(*args, **options)
    if not any(isinstance(leaf, Symbol) for leaf in leaves((args, options, result))):
        query = functools.partial(function, *args, **options)
        watch.follow((function, args, *options.items()), query)
        watch.reach(result)
    return result


def _call_library(watch: Watch, function: Any, /, *args: Any, **options: Any) -> Any:
    receiver, name = purity.receiver_of(function), getattr(function, "__name__", type(function).__name__)
    home, given = purity.modules_of(function)[0], [*args, *options.values()]
    _note_operands(watch, function, home, [receiver, *given])
    _follow_files(watch, name, home, [receiver, *args], options)
    kind = purity.purity_of(function, any(value is not None for value in given))
    if kind is Purity.QUERY:
        query = functools.partial(function, *args, **options)
        watch.follow((id(receiver), home, name, repr(given)), query)
    if id(function) in _HIGHER_ORDER and args[1:]:
        args = callee(args[0]), *args[1:]
    state = purity.global_generators(home) if kind is Purity.RANDOM else None
    result = function(*args, **options)
    if kind is Purity.RANDOM and state != purity.global_generators(home):
        watch.refuse(f"`{name}` uses a global random generator, but is called only while tracing", _DRAW, True)
    elif (kind is Purity.VOLATILE and (result is not None or name == "seed")) or (
        kind is Purity.QUERY and isinstance(result, Iterator)
    ):
        help = f"give the generator a seed, or {_DRAW}" if "random" in purity.modules_of(function) else PASS_IT
        watch.refuse(f"`{name}` may give another result on each call, but is called only while tracing", help)
    elif kind is Purity.QUERY or (isinstance(result, ModuleType) and home != "builtins") or function is __import__:
        watch.reach(result)
    elif home == "torch" and not given and receiver is None and isinstance(result, int | float | str):
        watch.follow(function, function)
    elif home == "torch" and isinstance(result, sys.modules[home].Tensor | sys.modules[home].finfo):
        watch.follow(default := sys.modules[home].get_default_dtype, default)
    if (isinstance(result, int | float) and name != "write") or name in ("get", "encode") or home == "re":
        for value in receiver, *args:
            inspection.check_text(value)
    return result


def _is_impure(value: object) -> bool:
    is_function = callable(value) and not isinstance(value, type) and hasattr(value, "__name__")
    return is_function and (id(value) in _INSPECTING or purity.purity_of(value, True) is not Purity.PURE)


def _note_operands(watch: Watch, function: Any, home: str, operands: list[Any]) -> None:
    """The first of `operands` is the receiver of a method, or None."""
    texts = [value for value in operands if isinstance(value, str)]
    watch.search.mention(*texts)
    for value in operands:
        _check_comparable(watch, value)
        if purity.has_position(value):
            watch.advanced.append(value)
        if is_namespace(value) and not texts:
            watch.search.mention(*value)
        elif (home in _WHOLE_READERS or function in (dir, str, repr)) and watch.search.has_reached(value):
            watch.search.attributes.update(field.name for field in _fields(value))
            watch.reach(None if callable(value) else getattr(value, "__dict__", None))
    if isinstance(function, FunctionType) and operands[1:]:  # `singledispatch` looks at the class of an argument.
        inspection.is_instance(operands[1], tuple(set(getattr(function, "registry", ())) - {object}))
    if isinstance(operands[0], io.IOBase) and watch.search.has_reached(operands[0]) and "read" in function.__name__:
        watch.refuse("this reads a file that was opened outside the kernel, but is called only while tracing")


def _fields(value: Any) -> Sequence[dataclasses.Field[Any]]:
    return dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()


def _follow_files(watch: Watch, name: str, home: str, operands: list[Any], options: Mapping[str, Any]) -> None:
    """Any function that is given the path of a file may read it."""
    opens = name == "open" or name.startswith(("read", "load"))
    if not opens and (home in _NO_FILES or home == "pathlib" or name.startswith(("write", "save", "dump"))):
        return
    paths = [value for value in operands if isinstance(value, str | os.PathLike)]
    if name == "open" and not re.search("[r+]", str(options.get("mode", paths.pop(1) if paths[1:] else "r"))):
        return
    paths += [value for value in options.values() if isinstance(value, str | os.PathLike) and os.path.isfile(value)]
    for path in (os.path.abspath(path) for path in paths if isinstance(path, os.PathLike) or "\0" not in path):
        if os.path.isfile(path) or (opens and not name.endswith("s") and not os.path.exists(path)):
            watch.follow(path, functools.partial(purity.file_state, path))
        elif opens and os.path.exists(path):
            watch.refuse(f"`{path}` is not a regular file, and is read only while tracing")


def _check_unwatched(watch: Watch, code: CodeType, namespace: Mapping[str, Any], function: FunctionType) -> None:
    """Code without source cannot be instrumented, so it must name no function that would need watching."""
    if is_installed(code.co_filename):
        return
    names = {name for inner in nested_code(code) for name in inner.co_names}
    found = [namespace.get(name, sys.modules.get(name)) for name in sorted(names)]
    found += map(held_by, function.__closure__ or ())
    for value in found:
        if isinstance(value, ModuleType) and is_foreign(value) and value.__name__ != "tiledsl":
            members = (vars(value).get(name) for name in sorted(names))
            found += [member for member in members if not any(member is other for other in found)]
        elif _is_impure(value) and not isinstance(purity.receiver_of(value), Mapping):
            message = f"`{value.__name__}` cannot be followed in `{code.co_name}`, whose source is missing or edited"
            watch.refuse(message, "define the helper in a file, or compute the value outside the kernel")


# Builtins that look at an object itself, or at the frame of their caller


def _getattr(owner: Any, name: str, /, *default: Any) -> Any:
    try:
        return attribute(owner, noted(name))
    except AttributeError:
        if not default:
            raise
        return default[0]


def _type(*args: Any, **options: Any) -> Any:
    inspection.check_type(args[0] if len(args) == 1 else None)
    return type(*args, **options)


def _reached(namespace: Any) -> Any:
    if watch := WATCH.get():
        watch.reach(namespace)
    return namespace


def _evaluate(run: Callable[..., Any], text: Any, /, globals: Any = None, locals: Any = None) -> Any:
    namespace, local = globals, locals
    if namespace is None:
        caller = sys._getframe(1)
        namespace, local = caller.f_globals, caller.f_locals if local is None else local
    code = text
    if not isinstance(text, CodeType):
        code = instrumented_text(os.fsdecode(noted(text)), run.__name__, sys.modules[__name__])
    if watch := WATCH.get():
        function = FunctionType(code, namespace)
        watch.reach(function)
        if code is text:
            _check_unwatched(watch, code, {**namespace, **(local or {})}, function)
    return run(code, namespace, local)


_INSPECTING: dict[int, Callable[..., Any]] = {
    id(isinstance): inspection.is_instance,
    id(type): _type,
    id(np.isscalar): inspection.is_scalar,
    id(operator.is_): inspection.identical,
    id(operator.is_not): lambda a, b: not inspection.identical(a, b),
    id(getattr): _getattr,
    id(hasattr): lambda owner, name: _getattr(owner, name, MISSING) is not MISSING,
    id(vars): lambda *owner: attribute(owner[0], "__dict__") if owner else sys._getframe(1).f_locals,
    id(globals): lambda: _reached(sys._getframe(1).f_globals),
    id(eval): functools.partial(_evaluate, eval),
    id(exec): functools.partial(_evaluate, exec),
}
_HIGHER_ORDER = set(map(id, [map, filter, iter, functools.reduce, itertools.starmap]))
"""They call their first argument from code that is not instrumented."""
_LEFT_ALONE = set(map(id, [print, locals, super, breakpoint, range, sys._getframe]))
