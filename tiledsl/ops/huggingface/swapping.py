"""Patching one module, by giving it a subclass of its class.

A `forward` stored on the instance would make a reference cycle, which holds a deleted model's memory, and would tie
every shallow copy, such as a replica of `DataParallel`, to the first module's weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tiledsl.ops.huggingface import register


class Patched:
    """Comes before a class of `transformers` in the bases, so `super().forward` is the fallback."""

    obstacle: Callable[[], str | None]
    """Why a call would now fall back, in whole or in part."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


@functools.cache
def subclass(patched: type, original: type) -> type:
    """It keeps the name, by which `transformers` saves a model, and decides what to shard and what to initialize."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, (patched, original), names)


def _blank(patched: type, original: type) -> object:
    """Pickles name this function and the subclasses of `Patched`."""
    register()
    return object.__new__(subclass(patched, original))
