"""Launching a kernel that was compiled ahead of time."""

from __future__ import annotations

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.export.cubins import pack, unpack
from tiledsl.export.overlaps import disjoint_pairs
from tiledsl.ir.launch import LaunchDescription
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.jit import pickling
from tiledsl.jit.arguments import Binder, read_scalar
from tiledsl.jit.call_site import at_call_site, errors_at_call_site
from tiledsl.jit.launcher import Prepared, WarmLauncher, decline, write_warm_launcher
from tiledsl.jit.options import Options
from tiledsl.jit.sources import signature_of
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST, Arguments, Array
from tiledsl.runtime.checks import Checker, check_types, common_device
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.runtime.interop import is_tensor, stream_handle
from tiledsl.runtime.torch_state import is_intercepted, is_traced, mark_written

_MAX_PREPARED = 4096


@errors_at_call_site
def load_compiled(file: str | os.PathLike[str] | bytes, /) -> LoadedKernel:
    """The kernel in a cubin that `tiledsl compile` or `compiled.save` wrote, given its path or its bytes."""
    if isinstance(file, bytes):
        return LoadedKernel(*unpack(file, "<bytes>"), Options())
    if not isinstance(file, str | os.PathLike):
        raise error(Code.ARGUMENTS, f"`tile.load_compiled` takes a path or bytes, found {type(file).__name__}")
    try:
        data = Path(file).read_bytes()
    except (OSError, ValueError) as fault:
        raise error(Code.TARGET, f"cannot read `{file}`: {getattr(fault, 'strerror', fault)}") from None
    return LoadedKernel(*unpack(data, os.fspath(file)), Options())


class LoadedKernel:
    """One specialization of a kernel. It takes the parameters of its IR, and refuses arguments that need another."""

    def __init__(self, cubin: bytes, description: LaunchDescription, options: Options) -> None:
        self._cubin, self._description, self._options = cubin, description, options
        self.name = self.__name__ = description.interface.name
        self.arch = description.arch
        declared = {argument.name: argument.type for argument in description.interface.arguments}
        self.__signature__ = signature_of(list(declared))
        self._binder = Binder(self.name, self.__signature__, frozenset(), declared)
        self._prepared: dict[Hashable, Prepared] = {}
        self._warm_launchers: dict[Hashable, WarmLauncher] = {}
        self._latest: WarmLauncher = decline

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}: {declared}" for name, declared in self._binder.declared.items())
        return f"<kernel {self.name}({parameters}) compiled for {self.arch}>"

    @errors_at_call_site
    def with_options(self, /, **options: Any) -> LoadedKernel:
        """This kernel on another `stream`. Every other option was fixed when it was compiled."""
        for name in options.keys() - {"stream"}:
            raise error(Code.OPTION, f"a loaded kernel has no option `{name}`", help="its only option is `stream`")
        return LoadedKernel(self._cubin, self._description, self._options.merged(options))

    def __deepcopy__(self, memo: object) -> LoadedKernel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        pickling.given(self._options, self.name)
        return pickling.restore, ("load_compiled", pack(self._cubin, self._description), {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            if not self._latest(args, kwargs):
                self._launch(args, kwargs)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    def _launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (is_watched := is_intercepted()) and is_traced() and any(map(is_tensor, (*args, *kwargs.values()))):
            message = f"`{self.name}` is a cubin, whose launch torch's tracers cannot see"
            raise error(Code.ARGUMENTS, message, help="call the kernel that it was compiled from")
        key, arguments = self._binder.read(args, kwargs)
        if prepared := self._prepared.get(key):
            prepared.check(arguments)
            if key not in self._warm_launchers and not (prepared.launch.foreign or is_watched):
                self._warm_launchers[key] = write_warm_launcher(self._binder, args, kwargs, arguments, prepared)
            self._latest = self._warm_launchers.get(key, decline)
        else:
            if len(self._prepared) >= _MAX_PREPARED:
                self._prepared, self._warm_launchers = {}, {}
            prepared = self._prepared[key] = self._prepare(self._binder.bind(args, kwargs), arguments)
        if prepared.written_tensors:
            mark_written(arguments, prepared.written_tensors)
        prepared.launch(arguments)

    def _prepare(self, values: dict[str, Any], arguments: Arguments) -> Prepared:
        interface = self._description.interface
        for name, declared in self._binder.declared.items():
            if name not in arguments:
                raise error(Code.ARGUMENTS, f"`{name}` must be {declared}, found {type(values[name]).__name__}")
            check_types([(name, declared, _type_of(arguments[name], values[name], name, declared))])
        check = Checker(interface, arguments)
        check(arguments)
        for name, other in disjoint_pairs(interface):
            if arguments[name].is_identical(arguments[other]) and not arguments[name].is_empty:
                advice = "compile a specialization for that, by passing one array twice to `kernel.compile`"
                raise error(Code.OVERLAP, f"`{name}` is written, but is the same array as `{other}`", help=advice)
        if (device := common_device(arguments)) == HOST:
            advice = "`tile.to_device(array)` copies a host array to a GPU"
            raise error(Code.DEVICE, f"`{self.name}` is a cubin, so its arrays must be on a GPU", help=advice)
        stream = stream_handle(self._options.stream)
        launch = GpuLauncher(self._description, self._cubin, driver.gpu(device), arguments, stream)
        written = [a.name for a in interface.arguments if a.written and is_tensor(arguments[a.name].owner)]
        return Prepared(lambda: True, check, launch, written)


def _type_of(read: object, given: object, name: str, declared: ArrayType | TileType) -> ArrayType | TileType:
    if isinstance(read, Array):
        return ArrayType(read.dtype, tuple(read.shape))
    scalar = read_scalar(given, name, declared)
    assert scalar, "the binder has read it as one"
    return TileType(scalar[1])
