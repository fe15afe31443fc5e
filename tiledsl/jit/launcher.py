"""Warm launches: a function, written for one call, that launches any later call which is just like it.

For `add(x, y, out)` on three tensors it reads, with its constants named for clarity:

    def shortcut(args, kwargs):
        if len(args) != 3 or len(kwargs) != 0: return
        v0, v1, v2, = args
        if not (same_layouts(v0, v1, v2) and is_current()) or len(v0.untyped_storage()) < ...: return
        p0 = v0.data_ptr() ...
        if (p0, p1, p2) not in passed:
            if p0 & 15 != 0 ... or nearest < p0 - p2 < farthest ...: return
            passed.add((p0, p1, p2))
        mark_written((v2,))
        start(stream(0), (p0, p1, p2))
        return True

It only ever accepts. Whatever it is unsure of goes the general way, which also words the errors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tiledsl.frontend import element_name
from tiledsl.ir import dtypes
from tiledsl.jit.arguments import Binder, read_scalar
from tiledsl.jit.guards import LaunchGuards
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.runtime.checks import Checker
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import is_tensor, read_array
from tiledsl.runtime.torch_state import FORWARD_AD, is_intercepted, version_bumper, watchers

WarmLauncher = Callable[[tuple[Any, ...], dict[str, Any]], bool | None]
"""Launches a call and returns True, or else does nothing."""

_MISSING = object()
_FLOAT32_MAX = 3.4e38


def decline(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return False


def hint(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Cheaply tells most unlike calls apart."""
    values = (*args, *kwargs.values()) if kwargs else args
    try:
        return hash(tuple([getattr(v[0] if type(v) is tuple and v else v, "shape", None) for v in values]))
    except (TypeError, RuntimeError):
        return 0


class _Writer(LaunchGuards):
    def __init__(self, binder: Binder, arguments: Arguments, check: Checker, launcher: GpuLauncher) -> None:
        super().__init__()
        self._binder, self._arguments, self._check, self._launcher = binder, arguments, check, launcher
        self._given: dict[str, tuple[str, Any]] = {}
        """For each array, the variable that holds it, and what that held in the first call."""
        self.words: dict[str, str] = {}
        """For each argument, the variable that holds its address or number."""
        self._scalars: dict[str, str] = {}
        """For each scalar, the variable that holds it as it was given."""

    def read_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.refuse(f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs")
        variables = self.unpack("args", len(args))
        variables += [self.assign(f"kwargs.get({keyword!r}, {self.constant(_MISSING)})") for keyword in kwargs]
        values = self._binder.values(args, kwargs)
        for name, position, is_constant in self._binder.slots(args, kwargs):
            value = values[position]
            variable = variables[position] if position < len(variables) else self.assign(self.constant(value))
            if is_constant:
                self.expect_constant(variable, value, name)
            else:
                self._read(variable, value, name)

    def _read(self, variable: str, value: Any, name: str) -> None:
        other_type = f"type({variable}) is not {self.constant(type(value))}"
        if isinstance(value, tuple):
            self.refuse(other_type)
            for number, item in enumerate(self.unpack(variable, len(value))):
                self._read(item, value[number], element_name(name, number))
        elif isinstance(self._arguments.get(name), Array):
            self._given[name] = variable, value
        else:
            self.refuse(other_type)
            if value is not None:
                self._scalars[name], self.words[name] = variable, self._read_scalar(variable, value, name)

    def _read_scalar(self, variable: str, value: Any, name: str) -> str:
        declared = next(each.type for each in self._launcher.interface.arguments if each.name == name)
        _, dtype = read_scalar(value, name, declared) or (None, dtypes.bool_)
        if type(value) is int and dtype.is_integer:
            self.refuse(f"not {dtype.limits[0]} <= {variable} <= {dtype.limits[1]}")
        if (type(value) is int and dtype.is_integer) or (type(value) is bool and dtype is dtypes.bool_):
            return variable
        if type(value) is float and dtype is dtypes.float64:
            return variable
        converted = f"{self.constant(read_scalar)}({variable}, {name!r}, {self.constant(declared)})[0]"
        is_passed_on = name not in self._launcher.wiring.steering and name not in self._check.scalars
        if type(value) is float and dtype is dtypes.float32 and is_passed_on:
            # Packing rounds it, but refuses to overflow.
            converted = f"{variable} if -{_FLOAT32_MAX} < {variable} < {_FLOAT32_MAX} else {converted}"
        return self.assign(converted)

    def read_arrays(self) -> None:
        distinct: dict[int, str] = {}
        for name, (variable, value) in self._given.items():
            if (first := distinct.setdefault(id(value), name)) != name:
                self.refuse(f"{variable} is not {self._given[first][0]}")
        tensors = {name: self._given[name] for name in distinct.values() if is_tensor(self._given[name][1])}
        if tensors and self.expect_layouts(dict(tensors.values())):
            self.words |= {name: self.assign(f"{variable}.data_ptr()") for name, (variable, _) in tensors.items()}
        elif tensors:
            self.refuse(f"{self.constant(is_intercepted)}()")
            for variable, value in tensors.values():
                self.refuse(f"getattr({variable}, 'requires_grad', None) is not {value.requires_grad}")
        for name, (variable, value) in self._given.items():
            if name not in self.words and (first := distinct[id(value)]) != name:
                self.words[name] = self.words[first]
            elif name not in self.words:
                self.refuse(f"type({variable}) is not {self.constant(type(value))}")
                array = self.assign(f"{self.constant(read_array)}({variable}, {name!r})")
                self.refuse(f"not {array} or {array}.layout != {self.constant(self._arguments[name].layout)}")
                self.words[name] = self.assign(f"{array}.address")
                if not self._arguments[name].is_empty:
                    self.refuse(f"not {self.words[name]}")

    def _check_distances(self, arrays: Mapping[str, Array]) -> None:
        self.expect_alignments({self.words[name]: array.address for name, array in arrays.items()})
        first_at: dict[int, str] = {}
        for name, array in arrays.items():
            word = self.words[name]
            # The specialization may count on two arguments being one array.
            if (first := first_at.setdefault(array.address, word)) != word:
                self.refuse(f"{word} != {first}")
        for name, other, nearest, farthest in self._check.pairs:
            distance, known = f"{self.words[other]} - {self.words[name]}", arrays[other].address - arrays[name].address
            near = f"{self.constant(nearest)} < {distance} < {self.constant(farthest)}"
            # Arrays whose bounds meet were found harmless at this one distance.
            self.refuse(f"{near} and {distance} != {self.constant(known)}" if nearest < known < farthest else near)

    def launch(self, written: Iterable[str]) -> None:
        launcher, device = self._launcher, next(self._arguments[name].device for name in self._given)
        deciding, safe = self._check.owned
        if deciding:
            self.refuse(f"{tuple_of(self._scalars[name] for name in deciding)} not in {self.constant(safe)}")
        if self._check.scalars:
            scalars = ", ".join(f"{name!r}: {self.words[name]}" for name in self._check.scalars)
            self.lines.append(
                f"{self.constant(self._check.check_scalars)}({self.constant(launcher.layouts)} | {{{scalars}}})"
            )
        stream = self.assign(f"{self.constant(launcher.own_stream)}({device})")
        if launcher.joins_default_stream:
            self.refuse(stream)
        bump = []
        if tensors := [self._given[name][0] for name in written]:
            self._check_autograd(written)
            bump.append(f"{self.constant(version_bumper())}({tuple_of(tensors)})")
        with self.captured() as tests, self.once_for(self.words[name] for name in self._given):
            self._check_distances({name: self._arguments[name] for name in self._given})
        self.lines += [*launcher.write_start(self, stream, self.words, None, tests, bump), "return True"]

    def _check_autograd(self, written: Iterable[str]) -> None:
        """Leaves to `mark_written` every call of which it could have more to say."""
        self.refuse(f"{self.constant(sys.modules[FORWARD_AD])}._current_level >= 0")
        tracked = {name for name, (_, value) in self._given.items() if is_tensor(value) and value.requires_grad}
        if tracked.intersection(written):
            self.refuse(f"{self.constant(sys.modules['torch'].is_grad_enabled)}()")
        elif tracked:
            self.refuse(self.constant(watchers))


def write_warm_launcher(
    binder: Binder,
    call: tuple[tuple[Any, ...], dict[str, Any]],
    arguments: Arguments,
    is_current: Callable[[], bool],
    check: Checker,
    launcher: GpuLauncher,
    written_tensors: Iterable[str],
) -> WarmLauncher:
    """`call` must have passed `check`, and have no array that names a stream. The result keeps none of its arrays."""
    writer = _Writer(binder, arguments, check, launcher)
    writer.read_call(*call)
    writer.read_arrays()
    writer.refuse(f"not {writer.condition_of(is_current)}")
    writer.launch(written_tensors)
    return writer.function("shortcut(args, kwargs)")
