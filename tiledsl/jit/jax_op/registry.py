"""The keys by which compiled programs name Python functions.

A key is given out when a program is lowered, and is never used again in the process. It is a name and a count, so a
script that is run again lowers to the same text and hits JAX's persistent cache. A hit is always right: the cached
program holds the same keys as the one that was just lowered, and those name this process's functions.

A function is dropped once nothing can call it. JAX holds its `Registration` for as long as the lowered program, but an
executable may outlive that, in `jit`'s C++ cache or in a queue. So its key is only retired, and `sweep` decides.
"""

from __future__ import annotations

import collections
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax.extend

from tiledsl.diagnostics import Code, error

Function = Callable[[Sequence[Any], Sequence[Any]], object]
SWEEP_AFTER = 256
"""Retired keys. A sweep prints every live executable, so it also waits until their number has doubled."""

_KEY = re.compile(r"\w+@\d+", re.ASCII)
_functions: dict[str, Function] = {}
_counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_retired: set[str] = set()
_survivors = 0


def name_of(function: object) -> str:
    named = getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__))


class Registration:
    def __init__(self, function: Function) -> None:
        if len(_retired) >= SWEEP_AFTER + 2 * _survivors:
            sweep()
        name = re.sub(r"\W", "_", name_of(function), flags=re.ASCII)
        self.key = f"{name}@{next(_counts[name])}"
        _functions[self.key] = function
        weakref.finalize(self, _retired.add, self.key).atexit = False

    def __reduce__(self) -> NoReturn:
        """In another process the key might name another function."""
        message = f"a program that calls `{self.key.partition('@')[0]}` cannot be serialized"
        raise error(Code.ARGUMENTS, message, help="use JAX's persistent compilation cache")


def find(key: str) -> Function:
    if (function := _functions.get(key)) is None:
        raise error(Code.ARGUMENTS, f"this process has no function `{key}`", help="trace and compile the program here")
    return function


def sweep() -> None:
    """Drop the retired functions that no executable names, unless some computation has yet to finish."""
    global _survivors
    unused, clients = _retired.copy(), list(jax.extend.backend.backends().values())
    # In this order, an executable that is not listed has been dispatched for the last time before the test.
    executables = [executable for client in clients for executable in client.live_executables()]
    try:
        if not all(array.is_ready() for client in clients for array in client.live_arrays()):
            return
        for module in (module for executable in executables for module in executable.hlo_modules()):
            unused.difference_update(_KEY.findall(module.to_string()))
    except RuntimeError:  # Another thread has deleted an array, or an executable does not show its HLO.
        return
    _retired.difference_update(unused)
    for key in unused:
        _functions.pop(key, None)
    _survivors = len(_retired)
