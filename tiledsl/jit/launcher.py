"""Warm launchers: the fast path. Each is Python that is generated for one call, and serves any later call like it.

A warm launcher has three parts: guards, which read the arguments and return None for a call that is different; steps,
which allocate and launch; and a result. A direct call of a kernel has one step. For `add(x, y, out)` on three tensors
it reads, simplified and with its constants named:

    def warm_launcher(args, kwargs):
        if kwargs: return
        v0, v1, v2, = args
        if not same_layouts(*args) or len(v0.untyped_storage()) < ...: return
        p0 = v0.data_ptr() ...
        if not is_current(): return
        if (p0, p1, p2) not in passed:
            if (p0 | p1 | p2) & 15 or nearest < p0 - p2 < farthest ...: return
            passed.add((p0, p1, p2))
        mark_written((v2,))
        start(stream(0), (p0, p1, p2))
        return True

An operation of `tiledsl.ops` has a step for each allocation and launch that `integrations/tracing.py` finds.
Whatever a warm launcher is unsure of, it leaves to the general path, which also words the errors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from tiledsl.frontend import element_name
from tiledsl.ir import dtypes
from tiledsl.jit.arguments import SCALARS, Binder, read_scalar
from tiledsl.jit.guards import LaunchGuards
from tiledsl.runtime.arrays import Arguments, Array, row_major_strides
from tiledsl.runtime.checks import Checker
from tiledsl.runtime.driver import Device
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import Layout, allocator_on, is_tensor, reader_for
from tiledsl.runtime.torch_state import FORWARD_AD, is_intercepted, version_bumper, watchers

WarmLauncher = Callable[[tuple[Any, ...], dict[str, Any]], bool | None]
"""Of a direct call. It launches and returns True, or else does nothing."""

_MISSING = object()
_FLOAT32_MAX = 3.4e38


def decline(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The warm launcher of a kernel that has none yet."""
    return False


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A cheap summary of a call, which picks the warm launchers that are worth trying."""
    values = (*args, *kwargs.values()) if kwargs else args
    try:
        shapes = tuple([getattr(v[0] if type(v) is tuple and v else v, "shape", None) for v in values])
        hash(shapes)
    except (TypeError, RuntimeError):
        return ()
    return shapes


@dataclass(slots=True)
class Prepared:
    """A specialization that is ready to launch on arrays of one layout."""

    is_current: Callable[[], bool]
    check: Checker
    launch: Any
    """A function of the arguments. It must be a `GpuLauncher` to have a warm launcher."""
    written_tensors: list[str]
    warm_launchers_left: int = 0
    variant: Hashable = None
    """Equal for calls that run the same cubin. None if a new shape needs more than a launcher's guards."""


@dataclass(eq=False)
class Buffer:
    """The variables in which a warm launcher holds a torch tensor and its address."""

    tensor: str
    address: str
    layout: tuple[tuple[int, ...], tuple[int, ...], Any] | None = None
    """Its shape, strides and dtype, if the launcher allocates it. It may be changed until `finish`."""


class LauncherWriter(LaunchGuards):
    """Generates a warm launcher, which keeps no reference to the arrays of the call that it is generated for.

    Call `read` for each argument, then `read_arrays`, then `allocate` and `launch` for each step, and last `finish`.
    Every guard goes ahead of every step, so a call that is declined has launched nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, tuple[str, Any]] = {}
        """For each array argument, the variable that holds it, and its value in this call."""
        self.words: dict[str, str] = {}
        """For each argument, the variable that holds its address or number."""
        self._scalars: dict[str, str] = {}
        """For each scalar, the variable that holds it as it was given."""
        self._streams: dict[object, str] = {}
        self._steps: list[tuple[list[str], Collection[Buffer]]] = []

    def read_call(self, binder: Binder, args: tuple[Any, ...], kwargs: dict[str, Any], callee: Prepared) -> None:
        """`read` each argument of a kernel, from the variables `args` and `kwargs`."""
        self.refuse(f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs")
        variables = self.unpack("args", len(args))
        variables += [self.assign(f"kwargs.get({keyword!r}, {self.constant(_MISSING)})") for keyword in kwargs]
        values = binder.values(args, kwargs)
        for name, position, is_constant in binder.slots(args, kwargs):
            value = values[position]
            variable = variables[position] if position < len(variables) else self.assign(self.constant(value))
            if is_constant:
                self.expect_constant(variable, value, name)
            else:
                self.read(variable, value, name, callee)

    def read(self, variable: str, value: Any, name: str, callee: Prepared | None = None) -> None:
        """Guard one argument. A number may vary if it is passed straight to a `callee`, and is otherwise a constant."""
        other_type = f"type({variable}) is not {self.constant(type(value))}"
        if isinstance(value, tuple):
            self.refuse(other_type)
            for number, item in enumerate(self.unpack(variable, len(value))):
                self.read(item, value[number], element_name(name, number), callee)
        elif callee and isinstance(value, SCALARS):
            self.refuse(other_type)
            self._scalars[name], self.words[name] = variable, self._read_scalar(variable, value, name, callee)
        elif reader_for(value):
            self.arrays[name] = variable, value
        else:
            self.expect_constant(variable, value, name)

    def _read_scalar(self, variable: str, value: Any, name: str, callee: Prepared) -> str:
        launcher: GpuLauncher = callee.launch
        declared = next(each.type for each in launcher.interface.arguments if each.name == name)
        _, dtype = read_scalar(value, name, declared) or (None, dtypes.bool_)
        if type(value) is int and dtype.is_integer:
            self.refuse(f"not {dtype.limits[0]} <= {variable} <= {dtype.limits[1]}")
        if (type(value) is int and dtype.is_integer) or (type(value) is bool and dtype is dtypes.bool_):
            return variable
        if type(value) is float and dtype is dtypes.float64:
            return variable
        converted = f"{self.constant(read_scalar)}({variable}, {name!r}, {self.constant(declared)})[0]"
        is_passed_on = name not in launcher.wiring.steering and name not in callee.check.scalars
        if type(value) is float and dtype is dtypes.float32 and is_passed_on:
            # `struct` rounds to float32 by itself, but raises an error where the value should become infinite.
            converted = f"{variable} if -{_FLOAT32_MAX} < {variable} < {_FLOAT32_MAX} else {converted}"
        return self.assign(converted)

    def read_arrays(self, layouts: Mapping[str, Layout] | None = None) -> None:
        """Guard the layouts of all the arrays, and which of them are one object, and read their addresses.

        `layouts` are as for `expect_layouts`.
        """
        distinct: dict[int, str] = {}
        for name, (variable, value) in self.arrays.items():
            if (first := distinct.setdefault(id(value), name)) != name:
                self.refuse(f"{variable} is not {self.arrays[first][0]}")
        tensors = {name: self.arrays[name] for name in distinct.values() if is_tensor(self.arrays[name][1])}
        if tensors and self.expect_layouts(dict(tensors.values()), layouts or {}):
            self.words |= {name: self.assign(f"{variable}.data_ptr()") for name, (variable, _) in tensors.items()}
        elif tensors:
            self.refuse(f"{self.constant(is_intercepted)}()")
            for variable, value in tensors.values():
                self.refuse(f"getattr({variable}, 'requires_grad', None) is not {value.requires_grad}")
        for name, (variable, value) in self.arrays.items():
            if name not in self.words:
                first = distinct[id(value)]
                self.words[name] = self.words.get(first) or self.expect_array(variable, value, name)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Buffer:
        """A new row-major tensor. It lives only from the first step that uses it to the last."""
        return Buffer(self.local(), self.local(), (shape, row_major_strides(shape), dtype))

    def launch(
        self,
        prepared: Prepared,
        words: Mapping[str, str],
        uses: Collection[Buffer] = (),
        expected: Device | None = None,
        arguments: Arguments | None = None,
    ) -> None:
        """A step that launches with `words`, an expression for the address or number of each parameter.

        The first launch may decline a call whose stream lacks the SMs of `expected`. A kernel that gets the call's own
        `arguments` has its checks repeated as guards. For any other, the caller must know that they cannot fail.
        """
        launcher: GpuLauncher = prepared.launch
        self.refuse(f"not {self.condition_of(prepared.is_current)}")
        if arguments:
            self._guard_scalars(prepared.check, launcher.layouts)
        stream = self._stream_of(launcher)
        bump = self.guard_autograd(prepared.written_tensors) if arguments and prepared.written_tensors else []
        tests = self._address_guards(prepared.check, arguments) if arguments else []
        self._steps.append((launcher.write_start(self, stream, words, expected, tests, bump), uses))

    def _stream_of(self, launcher: GpuLauncher) -> str:
        ordinal = next(value.device for value in launcher.layouts.values() if isinstance(value, Array))
        if not (stream := self._streams.get(key := (launcher.own_stream, ordinal))):
            stream = self._streams[key] = self.assign(f"{self.constant(launcher.own_stream)}({ordinal})")
        if launcher.joins_default_stream:
            self.refuse(stream)
        return stream

    def _guard_scalars(self, check: Checker, layouts: Arguments) -> None:
        k, (deciding, safe) = self.constant, check.owned
        if deciding:
            self.refuse(f"{tuple_of(self._scalars[name] for name in deciding)} not in {k(safe)}")
        if check.scalars:
            scalars = ", ".join(f"{name!r}: {self.words[name]}" for name in check.scalars)
            self.lines.append(f"{k(check.check_scalars)}({k(layouts)} | {{{scalars}}})")

    def guard_autograd(self, written: list[str]) -> list[str]:
        """Decline each call for which `mark_written` may do more than bump versions, and give the line that bumps."""
        self.refuse(f"{self.constant(sys.modules[FORWARD_AD])}._current_level >= 0")
        tracked = {name for name, (_, value) in self.arrays.items() if is_tensor(value) and value.requires_grad}
        if tracked.intersection(written):
            self.refuse(f"{self.constant(sys.modules['torch'].is_grad_enabled)}()")
        elif tracked:
            self.refuse(self.constant(watchers))
        return [f"{self.constant(version_bumper())}({tuple_of(self.arrays[name][0] for name in written)})"]

    def _address_guards(self, check: Checker, arguments: Arguments) -> list[str]:
        """Lines that guard alignment and aliasing. The launch places them, and skips them while no address changes."""
        k, words, addresses = self.constant, self.words, {name: arguments[name].address for name in self.arrays}
        with self.captured() as lines, self.once_for(words[name] for name in addresses):
            self.expect_alignments({words[name]: address for name, address in addresses.items()})
            first_at: dict[int, str] = {}
            for name, address in addresses.items():
                # The specialization may rely on two arguments being one array.
                if (first := first_at.setdefault(address, words[name])) != words[name]:
                    self.refuse(f"{words[name]} != {first}")
            if check.has_many_pairs:
                by_name = ", ".join(f"{name!r}: {words[name]}" for name in addresses)
                self.refuse(f"any({k(check.near_pairs)}({{{by_name}}}))")
            for name, other, nearest, farthest in () if check.has_many_pairs else check.pairs:
                distance, known = f"{words[other]} - {words[name]}", addresses[other] - addresses[name]
                near = f"{k(nearest)} < {distance} < {k(farthest)}"
                # Arrays whose byte ranges intersect have passed the exact overlap check at this one distance only.
                self.refuse(f"{near} and {distance} != {k(known)}" if nearest < known < farthest else near)
        return lines

    def finish(self, parameters: str, result: str, uses: Collection[Buffer] = ()) -> Callable[..., Any]:
        """The function, which runs the steps and returns the expression `result`."""
        steps = [*self._steps, ([f"return {result}"], uses)]
        last_use = {buffer: step for step, (_, used) in enumerate(steps) for buffer in used if buffer.layout}
        if waiting := set(last_use):
            _, first = next(iter(self.arrays.values()))
            allocate = self.assign(f"{self.constant(allocator_on(first.device))}()")
        for step, (lines, used) in enumerate(steps):
            for buffer in used:
                if buffer.layout and buffer in waiting:
                    waiting.remove(buffer)
                    shape, strides, dtype = buffer.layout
                    self.lines.append(f"{buffer.tensor} = {allocate}({shape}, {strides}, {self.constant(dtype)})")
                    self.lines.append(f"{buffer.address} = {buffer.tensor}.data_ptr()")
            # The recorded function may have freed a temporary early, to keep its peak memory low.
            self.lines += [*lines, *(f"del {buffer.tensor}" for buffer, last in last_use.items() if last == step)]
        return self.function(f"warm_launcher({parameters})")


def write_warm_launcher(
    binder: Binder, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments, prepared: Prepared
) -> WarmLauncher:
    """For a direct call that has passed `prepared.check`, and has no array that names a stream."""
    writer = LauncherWriter()
    writer.read_call(binder, args, kwargs, prepared)
    writer.read_arrays()
    writer.launch(prepared, writer.words, arguments=arguments)
    return writer.finish("args, kwargs", "True")
