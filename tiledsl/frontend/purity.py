"""What the result of a library's function depends on, besides its arguments.

Most depend on nothing else. A *query* reads a setting, and is called again before each launch. A *volatile* one gives a
new value each time, which a compiled kernel cannot reproduce.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import re
import stat
import sys
from types import ModuleType
from typing import Any

from tiledsl.frontend.pytrees import leaves

CACHED_FUNCTION = type(functools.cache(len))
MAX_COMPARED_BYTES = 1 << 14
"""Comparing more bytes would take longer than a launch."""

_SETTINGS = {"torch", "cupy", "sys", "contextvars", "threading", "thread", "platform", "locale", "shutil", "ctypes"}
_SETTINGS |= {"pathlib", "glob", "posixpath", "genericpath", "importlib", "multiprocessing", "decimal", "logging"}
_SYSTEM = {"os", "posix"}
_VOLATILE = {"time", "timeit", "uuid", "secrets", "resource", "tempfile", "queue", "subprocess", "socket", "select"}
_VOLATILE |= {"urllib", "http", "sqlite3", "shelve", "dbm", "mmap"}
_QUERY = re.compile(
    r"_?(get|is|are|has|current|expand|find_)|.*(exists|count|glob|enabled)$|(listdir|iterdir|l?stat|which|access|cwd)$"
)
_CLOCKS = {"now", "utcnow", "today"}
_PURE = {"fspath", "fsencode", "fsdecode", "uuid3", "uuid5", "UUID", "getLogger", "getChild"}
_MEMORY = ("__array__", "__dlpack__", "__cuda_array_interface__", "tobytes")
_POSITION = ("__next__", "getstate", "bit_generator", "manual_seed")


class Purity(enum.Enum):
    PURE = enum.auto()
    QUERY = enum.auto()
    VOLATILE = enum.auto()
    RANDOM = enum.auto()
    """It may draw from a global generator."""


def receiver_of(function: object) -> Any:
    receiver = getattr(function, "__self__", None)
    return None if isinstance(receiver, ModuleType) else receiver


def modules_of(thing: Any) -> list[str]:
    """The path of the module that defines a function, method or class, with `_io` as `io`."""
    receiver = receiver_of(thing)
    owner = getattr(thing, "__objclass__", type(thing)) if receiver is None else receiver
    name = getattr(thing, "__module__", None) or (owner if isinstance(owner, type) else type(owner)).__module__
    return [part.lstrip("_") for part in str(name).split(".")]


def purity_of(function: Any, has_arguments: bool) -> Purity:
    modules, name, receiver = modules_of(function), getattr(function, "__name__", ""), receiver_of(function)
    home = modules[0]
    if name in _PURE or receiver is os.environ:  # `guards` compares the environment itself.
        return Purity.PURE
    if home in _VOLATILE or (home == "datetime" and name in _CLOCKS) or function is input:
        return Purity.VOLATILE
    if home in _SYSTEM:
        return Purity.QUERY if _QUERY.match(name) else Purity.VOLATILE
    is_nullary = not has_arguments and receiver is None and not isinstance(function, type)
    if _QUERY.match(name) and (is_nullary or home in _SETTINGS) and not is_opaque(receiver):
        return Purity.QUERY
    if "random" in modules and home in ("random", "numpy", "cupy"):
        # A generator that is given no seed takes one from the system.
        is_unseeded = not has_arguments and (receiver is None or name == "seed")
        return Purity.VOLATILE if is_unseeded or (home == "cupy" and receiver is None) else Purity.RANDOM
    if home == "torch":
        return Purity.VOLATILE if name == "seed" else Purity.RANDOM
    return Purity.PURE


def has_settings(owner: object) -> bool:
    """Whether the attributes of a module or object may be a library's settings."""
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0] in _SETTINGS
    return any(modules_of(kind)[0] in _SETTINGS for kind in type(owner).__mro__) and not is_opaque(owner)


def has_position(value: object) -> bool:
    """Whether using it advances it, as with an iterator or a random generator."""
    return any(hasattr(type(value), marker) for marker in _POSITION) and not hasattr(type(value), "write")


def is_opaque(value: object) -> bool:
    """Whether a value has state that cannot be compared: memory, an iterator's position or a generator's seed."""
    return has_position(value) or any(hasattr(type(value), marker) for marker in _MEMORY)


def global_generators(home: str) -> object:
    """The state of a library's global random generators."""
    library: Any = sys.modules.get(home)
    if home == "random":
        return library.getstate()
    if home == "numpy":
        return repr([v.tobytes() if hasattr(v, "tobytes") else v for v in leaves(library.random.get_state(False))])
    state: list[object] = []
    if home == "torch":
        # Neither can be read under some of torch's modes, such as a graph's capture.
        with contextlib.suppress(RuntimeError):
            state.append(library.default_generator.get_state().numpy().tobytes())
        with contextlib.suppress(RuntimeError):
            state += [generator.get_offset() for generator in library.cuda.default_generators]
    return state


def file_state(path: str) -> object:
    """A small file is compared by content, since two writes may share a timestamp."""
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_COMPARED_BYTES:
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    with open(path, "rb", buffering=0) as file:
        return file.read()
