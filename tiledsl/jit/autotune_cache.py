"""The autotune cache: the fastest candidate for each GPU and class of calls, kept in memory and on disk."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tiledsl import cache
from tiledsl.cache.records import Unstorable
from tiledsl.diagnostics import Code, Error, error
from tiledsl.integers import size_class
from tiledsl.ir.dtypes import DType
from tiledsl.jit.arguments import Binder
from tiledsl.jit.choices import Candidate, Choices
from tiledsl.jit.options import Options
from tiledsl.jit.sizes import pitch_of
from tiledsl.jit.stored import assembler_version
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import Arguments, Array, facts_along, find_unit_axis, first_identical
from tiledsl.runtime.interop import reader_for
from tiledsl.targets import VECTOR_BYTES

_KIND = "tuning"
Key = Callable[..., Hashable] | str | Sequence[str]


class KeyFunction:
    """A `key=` of `kernel.tune`, as a function of a call's value for each parameter."""

    def __init__(self, key: Key, binder: Binder) -> None:
        self.given, parameters = key, binder.parameters
        if callable(key):
            wanted = inspect.signature(key).parameters
            names = [name for name, p in wanted.items() if name in parameters or p.default is p.empty]
        else:
            names = [key] if isinstance(key, str) or not isinstance(key, Sequence) else list(key)
        if unknown := [name for name in names if not isinstance(name, str) or name not in parameters]:
            advice = f"give some of the names {', '.join(parameters)}, or a function whose parameters are among them"
            raise error(Code.ARGUMENTS, f"the key asks for {unknown[0]!r}, which is not a parameter", help=advice)
        self.names = names

    def __call__(self, values: Mapping[str, Any]) -> Hashable:
        if not callable(self.given):
            return tuple(_summary(values[name]) for name in self.names)
        found = self.given(**{name: values[name] for name in self.names})
        if not isinstance(found, Hashable) or reader_for(found):
            raise error(Code.ARGUMENTS, f"the key must give numbers, strings or tuples, found {type(found).__name__}")
        return _summary(found)


def _summary(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_summary, value))
    return tuple(value.shape) if reader_for(value) else value


@functools.lru_cache
def _class_of(offset: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> object:
    array = Array(offset, dtype, shape, strides, 0)
    return facts_along(array, find_unit_axis(array)), offset, pitch_of(array), *map(size_class, shape)


def class_of(arguments: Arguments) -> Hashable:
    """Equal for calls whose arrays neither tracing, the cost model nor autotuning's default key tells apart."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
    found = [_class_of(a.address % VECTOR_BYTES, a.dtype, a.shape, a.strides) for a in arrays.values()]
    if len({array.address for array in arrays.values()}) < len(arrays):
        found += [first_identical(name, arrays) for name in arrays]
    return tuple(found)


class Call(NamedTuple):
    """All that decides which candidate is fastest."""

    choices: Choices
    gpu: driver.Gpu
    options: Options

    @property
    def arguments(self) -> Arguments:
        return self.choices.arguments


class AutotuneCache:
    """Shared by a kernel and all of its `with_options` copies."""

    def __init__(self) -> None:
        self.keys: list[KeyFunction] = []
        """The keys that `kernel.tune` has been given, the latest first."""
        self.kernels: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that share it, whose launchers go stale when it changes."""
        self._known: dict[Hashable, Any] = {}

    def add_key(self, key: KeyFunction) -> bool:
        """Whether it is new. A `lambda` in a loop is a new function each time, but the same key."""
        code = getattr(key.given, "__code__", key.given)
        others = [other for other in self.keys if getattr(other.given, "__code__", other.given) != code]
        is_new, self.keys = len(others) == len(self.keys), [key, *others]
        return is_new

    def reads_scalars(self, arguments: Arguments) -> bool:
        """Whether any key may read a scalar. The elements of a tuple have names that start with its own."""
        names = tuple(name for key in self.keys for name in key.names)
        return any(name.startswith(names) and not isinstance(value, Array) for name, value in arguments.items())

    def find(self, call: Call, keys: Sequence[KeyFunction | None] | None = None) -> Candidate | None:
        """The cached best candidate. One whose asserts refuse these exact sizes is skipped."""
        for key in [*self.keys, None] if keys is None else keys:
            if not (cache_key := _cache_key(call, key)):
                continue
            if cache_key not in self._known:
                self._known[cache_key] = cache.read(_KIND, name) if (name := _name_on_disk(cache_key)) else None
            if found := self._known[cache_key]:
                with contextlib.suppress(Error):
                    best = call.choices.candidate(found["picks"])
                    if best.specialization.accepts(call.arguments):
                        return best._replace(changes=found["changes"])
        return None

    def keep(self, call: Call, key: KeyFunction | None, best: Candidate) -> None:
        if cache_key := _cache_key(call, key):
            self._known[cache_key] = {"picks": best.picks, "changes": best.changes}
            if name := _name_on_disk(cache_key):
                cache.write(_KIND, name, self._known[cache_key])


def _cache_key(call: Call, key: KeyFunction | None) -> tuple[Any, ...] | None:
    """The cache key. The first combination's IR stands for the kernel, its other constants and its arrays' facts."""
    if not (first := next(call.choices.combinations(), None)):
        return None
    options, device = call.options, call.gpu.device
    choices = tuple((name, *map(_spelled, given)) for name, given in call.choices.options.items())
    shapes = (value.shape for value in call.arguments.values() if isinstance(value, Array))
    powers = tuple(tuple(max(size - 1, 0).bit_length() for size in shape) for shape in shapes)
    sizes = (tuple(key.names), key(call.choices.values)) if key else powers
    target = call.gpu.target(options.arch).name
    return (
        first.specialization,
        choices,
        bool(key),
        sizes,
        device.name,
        device.sm_count,
        target,
        options.constraints,
        options.debug,
    )


def _spelled(option: object) -> str:
    """A function's `repr` holds its address, which differs between runs."""
    return getattr(option, "__qualname__", None) or repr(option)


def _name_on_disk(cache_key: tuple[Any, ...]) -> str | None:
    specialization, *rest = cache_key
    with contextlib.suppress(Unstorable):
        if cache.is_enabled() and specialization.digest:
            return cache.key_of(specialization.digest, rest, assembler_version())
    return None
