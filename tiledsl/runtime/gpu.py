"""Launching a compiled kernel on a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from tiledsl.diagnostics import Code, Diagnostic, Error, Related, error
from tiledsl.ir import dtypes
from tiledsl.ir.launch import TILE_COUNTER, Expression, LaunchDescription, Step
from tiledsl.runtime import dlpack, driver
from tiledsl.runtime.argument_buffers import ArgumentBuffer, wiring_of
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.runtime.device_array import Allocation
from tiledsl.runtime.driver import LEGACY_STREAM, PER_THREAD_STREAM
from tiledsl.runtime.expressions import bit_pattern, write_expression
from tiledsl.runtime.generated_python import FunctionWriter, tuple_of
from tiledsl.runtime.interop import is_cupy, is_tensor, torch_stream_getter
from tiledsl.runtime.lending import Loan, from_lender
from tiledsl.runtime.occupancy import fits_cluster, largest_cluster_on
from tiledsl.runtime.parameters import misjudges_maps, most_blocks
from tiledsl.runtime.workspaces import Allocator, from_cupy, from_torch, workspaces_of

_TRAPS = ("CUDA_ERROR_ASSERT", "CUDA_ERROR_LAUNCH_FAILED", "CUDA_ERROR_ILLEGAL_INSTRUCTION")
"""How the driver reports `__assertfail` and, depending on the GPU, `trap`."""
_TOO_MANY_BLOCKS = 720
"""`CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE`, as under MPS, which may give a process only some of the SMs."""


class ClusterError(Error):
    """Nothing was launched, since the stream's green context cannot place the kernel's clusters."""

    largest = 1
    """The largest cluster that it can place, in blocks."""


class GpuLauncher:
    """Launches one cubin for calls whose arrays are laid out as those of `arguments` are.

    `cubin` may instead be PTX, which the driver assembles. With `asserts`, which locates the kernel's assertions, it
    waits for each launch and reports how it ended.
    """

    def __init__(
        self,
        description: LaunchDescription,
        cubin: bytes,
        gpu: driver.Gpu,
        arguments: Arguments,
        stream: int | None = None,
        asserts: tuple[Related, ...] | None = None,
    ) -> None:
        self._gpu, self.interface, self._asserts = gpu, description.interface, asserts
        self.wiring = wiring = wiring_of(description)
        self._pack, self._steering_of = wiring.pack, wiring.steering_of
        self._get_context, self._launch = driver.entry("cuCtxGetCurrent", False), driver.entry("cuLaunchKernelEx")
        self._counts_sms = any(launch.resident or launch.cluster > 1 for launch in description.launches)
        try:
            self._functions = gpu.functions(cubin, description)
        except Error as fault:
            raise self._named(fault) from None
        arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
        self.foreign = [name for name, array in arrays.items() if array.stream is not None]
        """The arrays whose libraries name a stream."""
        self._waits = any(dlpack.is_capsule(array.owner) for array in arrays.values())
        self.own_stream: Callable[[int], int] | None = None
        """From the GPU's ordinal to the stream, unless the foreign arrays decide it."""
        self._allocator: Allocator | None = None
        has_tensors = any(is_tensor(array.owner) for array in arrays.values())
        if stream is None and has_tensors:
            self.own_stream = torch_stream_getter()
        elif stream is not None or not self.foreign:
            self.own_stream = lambda _: stream or 0
        elif is_cupy(arrays[self.foreign[0]].owner):
            self._allocator = from_cupy
        elif isinstance(arrays[self.foreign[0]].owner, Loan):
            self._allocator = from_lender
        if has_tensors:
            self._allocator = from_torch
        has_own = any(isinstance(array.owner, Allocation) and array.stream is None for array in arrays.values())
        self.joins_default_stream = has_own and stream is None and (has_tensors or bool(self.foreign))
        """Whether another library picks the stream, beside a `DeviceArray`, whose other work is on the default one."""
        self._lay_out(arguments)

    def _lay_out(self, arguments: Arguments) -> None:
        self.layouts = {name: x.disowned() if isinstance(x, Array) else x for name, x in arguments.items()}
        self._idle: list[ArgumentBuffer] = []
        """A call takes an argument buffer and puts it back, so that threads never share one."""
        self._idle_in_green: dict[int, list[ArgumentBuffer]] = {}
        """By the number of SMs."""

    def resized(self, arguments: Arguments) -> GpuLauncher:
        """A launcher for arrays of the same types as this one's, but of other shapes or strides."""
        other = object.__new__(GpuLauncher)
        other.__dict__ = self.__dict__.copy()
        other._lay_out(arguments)
        return other

    def stream_for(self, arguments: Arguments) -> int:
        return self.own_stream(self._gpu.device.ordinal) if self.own_stream else int(arguments[self.foreign[0]].stream)

    def __call__(self, arguments: Arguments) -> None:
        values = [self.wiring.value_of(name, arguments) for name in self.wiring.names]
        stream = self.stream_for(arguments)
        if not (self.foreign or self.joins_default_stream or self._waits):
            self.start(stream, values)
            return
        others = {arguments[name].stream or LEGACY_STREAM for name in self.foreign}
        if self.joins_default_stream:
            others.add(LEGACY_STREAM)
        others.discard(stream or LEGACY_STREAM)
        for other in others:
            self._gpu.order(other, stream)
        self.start(stream, values)
        for other in others:
            self._gpu.order(stream, other)
        if self._waits:
            # DLPack cannot tell the array's library to wait, and it may read or reuse the memory as soon as we return.
            with self._gpu.entered():
                self._wait(stream)

    def start(self, stream: int, values: Sequence[Any], expected: driver.Device | None = None) -> bool:
        """Launch on `stream`, with the `values` of `wiring.names`, unless its SMs are not the `expected` ones."""
        gpu, buffer = self._gpu, self._take(self._idle, self._gpu.device)
        self._get_context(buffer.context_out)
        is_primary = buffer.context.value == gpu.context
        device = current = gpu.device if is_primary else gpu.device_for(0)
        if stream > PER_THREAD_STREAM and (self._counts_sms or expected):
            device = gpu.device_for(stream)
        idle = self._idle
        try:
            if expected and device is not expected:
                return False
            if device is not gpu.device and self._counts_sms:
                self.check_clusters(device)
                idle.append(buffer)
                idle = self._idle_in_green.setdefault(device.sm_count, [])
                buffer = self._take(idle, device)
            if is_primary:
                self._start(buffer, stream, values)
            else:
                with gpu.current() if current is gpu.device else nullcontext():
                    self._start(buffer, stream, values)
        finally:
            idle.append(buffer)
        return True

    def _take(self, idle: list[ArgumentBuffer], device: driver.Device) -> ArgumentBuffer:
        try:
            return idle.pop()
        except IndexError:
            return ArgumentBuffer(self.wiring, self._functions, self._gpu, device, self.layouts)

    def check_clusters(self, device: driver.Device) -> None:
        """A cluster that can never be placed must not be queued."""
        for blocks in (launch.cluster for launch in self.wiring.launches):
            if not fits_cluster(device, blocks):
                largest = largest_cluster_on(device, 1 << (blocks - 1).bit_length() - 1)
                message = f"the {device.sm_count} SMs of this green context cannot hold a cluster of {blocks} blocks"
                advice = f"keep `split` and `cluster` to {largest}, or give the context more SMs"
                fault = ClusterError(self._named(error(Code.LIMIT, message, help=advice)).diagnostics)
                fault.largest = largest
                raise fault

    def _start(self, buffer: ArgumentBuffer, stream: int, values: Sequence[Any]) -> None:
        if self._steering_of and (steering := self._steering_of(values)) != buffer.steering:
            buffer.steering = None  # in case this fails halfway
            buffer.steer(self.layouts | {name: values[word] for name, word in self.wiring.steering.items()})
            buffer.steering = steering
        self._fire(buffer, stream, values)

    def _fire(self, buffer: ArgumentBuffer, stream: int, values: Sequence[Any]) -> None:
        words = buffer.words
        self._pack(words, 0, *values)
        returns: list[Callable[[], object]] = []
        try:
            for tensor_map in buffer.maps:
                if values[tensor_map.word] != tensor_map.address:
                    tensor_map.encode(values[tensor_map.word])
            if buffer.sizes:
                self._allocate(buffer, stream, returns)
            for word, call, writes in buffer.calls:
                words[word] = stream
                for place, value in writes:
                    words[place] = value
                while status := self._launch(*call):
                    if status != _TOO_MANY_BLOCKS or not buffer.halve_blocks():
                        raise driver.failure("the launch", status)
        except Error as fault:
            raise self._named(fault) from None
        finally:
            for give_back in returns:
                give_back()
        if self._asserts is not None:
            self._wait(stream)

    def write_start(
        self,
        writer: FunctionWriter,
        stream: str,
        variables: Mapping[str, str],
        expected: driver.Device | None = None,
        address_tests: Sequence[str] = (),
        before: Sequence[str] = (),
    ) -> list[str]:
        """Lines that do what `start` does, and return if it is false. `variables` hold each argument's value.

        A single launch of a fixed grid without scratch memory, on the whole GPU, is inlined and gets an argument buffer
        of its own. While that holds the call's addresses, it is not packed again and the `address_tests` are skipped.
        The lines `before` run just ahead of the launch.
        """
        k, gpu, values = writer.constant, self._gpu, [variables[name] for name in self.wiring.names]
        start = f"if not {k(self.start)}({stream}, {tuple_of(values)}, {k(expected)}): return"
        general = [*address_tests, *before, start]
        steering = writer.known({name: variables[name] for name in self.wiring.steering})
        has_scratch = any(each.name != TILE_COUNTER for each in self.wiring.workspaces)
        if steering is None or has_scratch or self._asserts is not None or (expected and expected._green):
            return general
        buffer = self._take([], gpu.device)
        if steering:
            buffer.steer(self.layouts | steering)
        if len(buffer.calls) != 1 or self.wiring.has_program:
            return general
        ((stream_word, call, _),), idle = buffer.calls, k([buffer])
        words, context = (k(memoryview(each).cast("B").cast("Q")) for each in (buffer.words, buffer.context))
        addresses = [variables[name] for name, value in self.layouts.items() if isinstance(value, Array)]
        held = {variable: writer.variable() for variable in (*addresses, stream)}
        has_scalars = not self.wiring.arrays.issuperset(self.wiring.names)
        out, primary = k(buffer.context_out), f"{k(gpu)}.context"
        is_elsewhere = f"{k(self._get_context)}({out}) or {context}[0] != {primary}"
        if self._counts_sms or expected:
            handle = k(ctypes.c_void_p.from_buffer(buffer.words, 8 * stream_word))
            ask = f"{k(driver.entry('cuStreamGetCtx', False))}({handle}, {out})"
            is_elsewhere += f" or ({stream} and ({ask} or {context}[0] != {primary}))"
        elif not (buffer.maps or self.wiring.workspaces):
            # On the default stream a launch runs in a green context, as it should, and fails in any other foreign one.
            is_elsewhere = f"({is_elsewhere}) if {stream} else {primary} < 0"
        counting = [f"  {words}[{self.wiring.word_of[each.name]}] = counter" for each in self.wiring.workspaces]
        if counting:
            with gpu.current():
                is_elsewhere += f" or not (counter := {k(workspaces_of(gpu).counter)}({stream}))"
        maps = ((k(each), values[each.word]) for each in buffer.maps)
        lines = [
            f"if is_new := {' or '.join(f'{now} != {last}' for now, last in held.items())}:",
            *(f"  {line}" for line in address_tests),
            f"  {held[stream]} = None; {words}[{stream_word}] = {stream}",
            f"{'' if has_scalars else '  '}{k(self._pack)}({words}, 0, {', '.join(values)})",
            *before,
            f"if not (falls_back := {is_elsewhere}):",
            *counting,
            "  if is_new:",
            *(f"    if {each}.address != {address}: {each}.encode({address})" for each, address in maps),
            *(f"    {last} = {now}" for now, last in held.items()),
            f"  falls_back = {k(self._launch)}{tuple_of(map(k, call))}",
        ]
        return [
            f"try: buffer = {idle}.pop()",
            "except IndexError:",
            *(f"  {line}" for line in (*address_tests, *before, "falls_back = True")),
            "else:",
            "  try:",
            *(f"    {line}" for line in lines),
            f"  finally: {idle}.append(buffer)",
            "if falls_back:",
            f"  {start}",
        ]

    def write_resized_start(
        self,
        writer: FunctionWriter,
        stream: str,
        variables: Mapping[str, str],
        leaf: Callable[[Step], str],
        before: Sequence[str],
        needs_all_sms: bool,
    ) -> bool:
        """As `write_start`, for arrays of other sizes, which `leaf` spells. False if it cannot be done.

        Only those of `layouts` may have a size of 1, and none has 0. It returns unless the whole GPU is current, and is
        the stream's too if the launch or the caller `needs_all_sms`.
        """
        k, gpu, wiring = writer.constant, self._gpu, self.wiring
        buffer = self._take([], gpu.device)
        if len(wiring.launches) != 1 or not buffer.calls or (buffer.maps and misjudges_maps(gpu.capability)):
            return False
        if wiring.has_program or wiring.launches[0].cooperative or any(x.parameter.corners for x in buffer.maps):
            return False

        def value(expression: Expression, least: int | None = None) -> str:
            found = write_expression(writer, expression, leaf)
            return found if least is None else f"({found} if {found} > {least} else {least})"

        (launch,), words = wiring.launches, k(memoryview(buffer.words).cast("B").cast("Q"))
        blocks = writer.assign(" * ".join(value(count, 0) for count in launch.grid))
        writer.refuse(f"not {blocks}")
        most, grid = most_blocks(launch, gpu.device), k(memoryview(buffer.words).cast("B").cast("I"))
        lines = [f"{grid}[{2 * wiring.configs[0]}] = {blocks} if {blocks} < {most} else {most}"]
        for word, expression in wiring.expressions.items():
            dtype, found = expression[-1].dtype, value(expression)
            bits = f"{k(bit_pattern)}({found}, {k(dtype)})" if dtype.is_float else f"{found} & {(1 << dtype.bits) - 1}"
            lines.append(f"{words}[{word}] = {bits}")
        for each in buffer.maps:
            name, axes, array = each.parameter.array, each.parameter.axes, self.layouts[each.parameter.array]
            sizes = [*map(str, each.sizes)]
            sizes[: len(axes)] = (value(extent, 1) for extent in each.parameter.extents)
            for place, axis in enumerate(axes[1:], (len(sizes) + 1) // 2):
                if each.parameter.view:
                    sizes[place] = value(each.parameter.strides[axes.index(axis) - 1])
                elif array.shape[axis] > 1:
                    sizes[place] = f"{leaf(Step('stride', dtypes.int64, (name, axis)))} * {array.dtype.itemsize}"
            lines.append(f"if (sizes := {tuple_of(sizes)}) != {k(each)}.sizes: {k(each)}.resize(sizes)")
        if wiring.workspaces:
            sizes = [
                " * ".join([str(each.dtype.itemsize), *(value(n, 0) for n in each.sizes)]) for each in wiring.workspaces
            ]
            lines.append(f"buffer.sizes = {tuple_of(sizes)}")
        context, out = k(memoryview(buffer.context).cast("B").cast("Q")), k(buffer.context_out)
        is_elsewhere = f"{k(self._get_context)}({out}) or {context}[0] != {k(gpu)}.context"
        if self._counts_sms or needs_all_sms:
            ask = f"{k(driver.entry('cuStreamGetCtx', False))}({k(ctypes.c_void_p)}({stream}), {out})"
            is_elsewhere += f" or ({stream} and ({ask} or {context}[0] != {k(gpu)}.context))"
        fire = f"{k(self._fire)}(buffer, {stream}, {tuple_of(variables[name] for name in wiring.names)})"
        body = (f"  {line}" for line in (f"if {is_elsewhere}: return", *lines, *before, fire))
        idle = k([buffer])
        writer.lines += [
            f"try: buffer = {idle}.pop()",
            "except IndexError: return",
            "try:",
            *body,
            f"finally: {idle}.append(buffer)",
        ]
        return True

    def _named(self, fault: Error) -> Error:
        name, location = self.interface.name, self.interface.location
        return Error(replace(d, message=f"`{name}`: {d.message}", location=location) for d in fault.diagnostics)

    def _allocate(self, buffer: ArgumentBuffer, stream: int, returns: list[Callable[[], object]]) -> None:
        lend = workspaces_of(self._gpu).lend
        for workspace, size in zip(self.interface.workspaces, buffer.sizes, strict=True):
            buffer.words[self.wiring.word_of[workspace.name]] = lend(workspace, size, stream, self._allocator, returns)

    def _wait(self, stream: int) -> None:
        if driver.is_capturing(stream):
            return
        (status,) = driver.api().cuStreamSynchronize(stream or LEGACY_STREAM)
        if not int(status):
            return
        name, location, asserts = self.interface.name, self.interface.location, self._asserts
        advice = "host arrays run in the interpreter, which names the line; this process cannot use the GPU again"
        if not (asserts and status.name in _TRAPS):
            raise error(Code.DRIVER, f"`{name}` failed on the GPU: {driver.describe_status(status)}", location, advice)
        message = f"an assertion of `{name}` failed on the GPU"
        if len(asserts) == 1:
            raise error(Code.ASSERTION, f"{message}: {asserts[0].message}", asserts[0].location, advice)
        raise Error([Diagnostic(Code.ASSERTION, message, location, advice, asserts)])
