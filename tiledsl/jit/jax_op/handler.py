"""The FFI handler: XLA calls it with a call frame, on any thread, and it calls the function that the frame names."""

from __future__ import annotations

import ctypes
import operator
import threading
import traceback
from collections.abc import Callable, Generator
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.dtypes import DType
from tiledsl.jit.jax_op import c_api, registry
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST, Array, row_major_strides
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.runtime.lending import Lender

Buffer = tuple[int, tuple[int, ...], DType]
"""An address, a shape and a dtype."""
Runner = Callable[[registry.Function, list[Buffer], list[Buffer], Any, int], None]
"""Takes a function, its inputs and outputs, and XLA's API and context."""


def run_on_host(function: registry.Function, inputs: list[Buffer], outputs: list[Buffer], api: Any, ctx: int) -> None:
    def view(address: int, shape: tuple[int, ...], dtype: DType, writable: bool) -> Any:
        return Array(address, dtype, shape, row_major_strides(shape), HOST, writable).as_numpy()

    function([view(*each, False) for each in inputs], [view(*each, True) for each in outputs])


def run_on_gpu(function: registry.Function, inputs: list[Buffer], outputs: list[Buffer], api: Any, ctx: int) -> None:
    """Temporaries come from XLA's allocator, since it holds most of the GPU's memory."""

    def allocate(size: int) -> int:
        request = c_api.new(c_api.Allocate, ctx=ctx, size=size, alignment=c_api.MAX_ALIGNMENT)
        return int(c_api.call(api, "DeviceMemory_Allocate", request).data)

    def free(address: int, size: int) -> None:
        c_api.call(api, "DeviceMemory_Free", c_api.new(c_api.Free, ctx=ctx, size=size, data=address))

    stream = c_api.call(api, "Stream_Get", c_api.new(c_api.StreamGet, ctx=ctx)).stream or driver.LEGACY_STREAM
    # XLA's own ordinal counts its devices, which need not be the driver's.
    with (
        driver.pushed(int(driver.call("cuStreamGetCtx", stream))),
        Lender(int(driver.call("cuCtxGetDevice")), stream, allocate, free) as lender,
    ):
        function(
            [DeviceArray(lender.view(*each, False)) for each in inputs],
            [DeviceArray(lender.view(*each, True)) for each in outputs],
        )


def _buffers(listed: Any) -> list[Buffer]:
    found = []
    for number in range(c_api.checked(listed).size):
        if listed.types[number] != c_api.BUFFER:
            raise error(Code.ARGUMENTS, "XLA passed an operand that is not a buffer")
        buffer = c_api.checked(c_api.Buffer.from_address(listed.args[number]))
        if buffer.dtype not in c_api.DTYPES:
            raise error(Code.DTYPE, f"XLA passed a buffer of its type {buffer.dtype}, which is not supported")
        found.append((buffer.data or 0, tuple(buffer.dims[: buffer.rank]), c_api.DTYPES[buffer.dtype]))
    return found


def _key(attributes: Any) -> str:
    for number in range(c_api.checked(attributes).size):
        if attributes.types[number] == c_api.STRING and c_api.text_at(attributes.names[number]) == "key":
            return c_api.text_at(attributes.attrs[number])
    raise error(Code.ARGUMENTS, "the custom call names no function")


def _describe(extension: Any, api: Any) -> None:
    """It claims no traits, so XLA keeps the call out of command buffers, whose replay would reuse freed temporaries."""
    metadata = c_api.checked(c_api.Metadata.from_address(c_api.checked(extension).metadata))
    minor = min(c_api.MINOR, api.api_version.minor_version)
    metadata.api_version, metadata.traits = c_api.new(c_api.Version, major_version=c_api.MAJOR, minor_version=minor), 0


class Handler:
    """For one platform, since a plugin has its own copy of XLA. `pointer` is its C function."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._api: Any = None
        """That of the latest frame. The first is the metadata query, at registration."""
        self.pointer: Any = c_api.Function(_Entry(self))

    def handle(self, address: int) -> int | None:
        try:
            frame = c_api.CallFrame.from_address(address)
            self._api = api = c_api.Api.from_address(frame.api)
            self._handle(frame, api)
        except BaseException as fault:
            return self.report(fault)
        return None

    def _handle(self, frame: Any, api: Any) -> None:
        if (major := api.api_version.major_version) != c_api.MAJOR:
            raise error(Code.DRIVER, f"version {major} of XLA's FFI is not supported")
        c_api.checked(api)
        extension = c_api.checked(frame).extension_start
        while extension:
            if (found := c_api.Extension.from_address(extension)).type == c_api.METADATA_EXTENSION:
                return _describe(found, api)
            extension = found.next
        if frame.stage != c_api.EXECUTE:
            raise error(Code.DRIVER, f"XLA called the handler in its stage {frame.stage}, and not to execute it")
        self._run(registry.find(_key(frame.attrs)), _buffers(frame.args), _buffers(frame.rets), api, frame.ctx)

    def report(self, fault: BaseException) -> int:
        """An `XLA_FFI_Error`, which XLA will own."""
        text = str(fault) if isinstance(fault, Error) else "".join(traceback.format_exception(fault))
        code = c_api.CANCELLED if isinstance(fault, KeyboardInterrupt) else c_api.UNKNOWN
        message = text.replace("\0", "\\0").encode(errors="backslashreplace")
        return int(self._api.Error_Create(ctypes.byref(c_api.new(c_api.ErrorCreate, message=message, errc=code))))


class _Entry(threading.local):
    """Calls `handler.handle` in such a way that no exception reaches ctypes, which would return garbage to XLA.

    A Ctrl-C that arrives while XLA has the main thread is raised on entry to the next Python function, ahead of any
    `try` in it. A generator, however, is resumed inside its `try`. Each thread has one, and C code alone leads to it.
    """

    __call__ = property(operator.attrgetter("_enter"))

    def __init__(self, handler: Handler) -> None:
        self._server = self._serve(handler)
        next(self._server)
        self._enter: Callable[[int], int | None] = self._server.send

    def _serve(self, handler: Handler) -> Generator[int | None, int, None]:
        answer = None
        while True:
            try:
                while True:
                    frame = yield answer
                    # A running generator cannot be entered again, as it would be by a function that uses JAX.
                    self._enter = handler.handle
                    answer = handler.handle(frame)
                    self._enter = self._server.send
            except GeneratorExit:
                return
            except BaseException as fault:
                answer, self._enter = handler.report(fault), self._server.send
