"""Recording a forward or a backward as a warm launcher, since its Python costs several times what its launches do.

Such a function only allocates with `empty`, takes views, and calls `launch`, and what it does follows from its
arguments' signature: their layouts and constants. When a signature of torch tensors comes a second time, the call is
recorded, and `jit/launcher.py` generates a function that replays it. For a matmul that reads, simplified:

    def warm_launcher(args):
        a, b, = args
        if not same_layouts(a, b): return
        pa = a.data_ptr(); pb = b.data_ptr()
        if (pa | pb) & 15 or not is_current(): return
        c = allocate((64, 32), (32, 1), bfloat16); pc = c.data_ptr()
        start(stream(0), (pa, pb, pc))
        return c, ()

A call that does anything else, such as writing to an argument or launching on torch's copy of one, is not replayed.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.integrations import launching
from tiledsl.jit.arguments import PLAIN, constant_key
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.launcher import Buffer, LauncherWriter
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import Array, row_major_strides
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.gpu import ClusterError, GpuLauncher
from tiledsl.runtime.interop import address_of, is_tensor
from tiledsl.runtime.torch_state import is_intercepted
from tiledsl.targets import VECTOR_BYTES

_MAX_SIGNATURES = 1024
_MAX_REPLAYS = 8
"""For one signature, whose tensors may share memory in several ways, and which may run in several contexts."""
_MAX_FOLLOWERS = 4
_tensor_types: set[type] = set()


class _UnrepeatableError(Exception):
    pass


def signature_of(values: tuple[Any, ...]) -> Hashable:
    """A key for the constants and the tensors' layouts. It only finds warm launchers, whose guards then decide."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            parts += kind, value
        elif kind in _tensor_types:
            if not (address := value.data_ptr()):
                raise _UnrepeatableError
            parts += kind, value.shape, value.stride(), value.dtype, value.device, address % VECTOR_BYTES
            parts += value.requires_grad, value.is_neg()
        elif isinstance(value, tuple):
            parts += kind, signature_of(value)
        elif not hasattr(value, "shape"):
            parts.append(constant_key(value, ""))
        elif is_tensor(value) and kind in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter):
            _tensor_types.add(kind)
            return signature_of(values)
        else:
            raise _UnrepeatableError
    return tuple(parts)


def _storage(tensor: Any) -> Hashable:
    """Stands for a tensor's memory without keeping it, and is never equal for a later tensor at the same address."""
    key: Hashable = sys.modules["torch"].multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    return key


class _Recording:
    """Traces each tensor that a call launches on or returns back to an argument or an allocation."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self._writer = writer = LauncherWriter()
        writer.read("args", args, "args")
        writer.read_arrays()
        self._held = {Buffer(variable, writer.words[name]): x for name, (variable, x) in writer.arrays.items()}
        """The arguments, and later the allocations that are returned."""
        self._addresses = {buffer: address_of(tensor) for buffer, tensor in self._held.items()}
        writer.expect_alignments({buffer.address: address for buffer, address in self._addresses.items()})
        self._owners: dict[Hashable, Buffer] = {}
        self._shared: set[Buffer] = set()
        self._device = next((tensor.device for tensor in self._held.values()), None)
        self._is_repeatable, self._has_launched = True, False
        for buffer, tensor in self._held.items():
            # A view may come from any of the arguments that share its memory, so they must keep their distances.
            if (first := self._owners.setdefault(_storage(tensor), buffer)) is not buffer:
                self._shared.add(first)
                distance = self._addresses[buffer] - self._addresses[first]
                writer.refuse(f"{buffer.address} - {first.address} != {distance}")

    def allocated(self, tensor: Any) -> None:
        buffer = self._owners[_storage(tensor)] = self._writer.allocate(tensor)
        self._addresses[buffer] = tensor.data_ptr()
        self._is_repeatable &= tensor.device == self._device

    def _find(self, tensor: Any) -> tuple[Buffer, int]:
        """The buffer whose memory this tensor is in, and its offset from that in bytes."""
        if not (is_tensor(tensor) and tensor.numel() and (buffer := self._owners.get(_storage(tensor)))):
            raise _UnrepeatableError
        return buffer, tensor.data_ptr() - self._addresses[buffer]

    def launched(self, kernel: Kernel, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        try:
            self._add_launch(kernel, args, constants)
        except (_UnrepeatableError, ClusterError):
            self._is_repeatable = False

    def _add_launch(self, kernel: Kernel, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        prepared, arguments = kernel._prepared_for(args, constants, self._writer)
        if launching.is_changed() or not isinstance(launcher := prepared.launch, GpuLauncher):
            raise _UnrepeatableError
        arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
        places = {name: self._find(array.owner) for name, array in arrays.items()}
        # As long as only new allocations are written, no later call can fail the overlap checks that this one passed.
        if not all(places[name][0].layout for name in prepared.written_tensors):
            raise _UnrepeatableError
        # A specialization may rely on two arguments being one array.
        if len({array.address for array in arrays.values()}) != len(set(places.values())):
            raise _UnrepeatableError
        words = {
            n: f"{buffer.address} + {offset}" if offset else buffer.address for n, (buffer, offset) in places.items()
        }
        for name in set(launcher.wiring.names) - set(words):
            words[name] = self._writer.constant(launcher.wiring.value_of(name, arguments))
        device = driver.gpu(next(iter(arrays.values())).device).device_for(launcher.stream_for(arguments))
        if device._green:
            launcher.check_clusters(device)
        # The function may have chosen by the number of SMs, so the first launch makes sure that they are the same.
        expected, self._has_launched = None if self._has_launched else device, True
        self._writer.launch(prepared, words, [buffer for buffer, _ in places.values()], expected)

    def _expression(self, value: Any) -> str:
        """Python that rebuilds a part of the result."""
        k = self._writer.constant
        if isinstance(value, tuple):
            items = tuple_of(map(self._expression, value))
            return items if type(value) is tuple else f"{k(getattr(value, '_make', type(value)))}({items})"
        if not is_tensor(value):
            constant_key(value, "")  # refuses whatever could hide an array
            return k(value)
        for buffer, tensor in self._held.items():
            if tensor is value:
                return buffer.tensor
        (buffer, offset), shape, strides = self._find(value), tuple(value.shape), value.stride()
        if buffer.layout:
            # A dense view of a whole allocation is allocated in the view's own layout, which saves taking the view.
            ordered = sorted(zip(strides, shape, strict=True), reverse=True)
            steps, sizes = ([pair[part] for pair in ordered if pair[1] > 1] for part in (0, 1))
            is_whole = value.nbytes == value.untyped_storage().nbytes()
            if buffer in self._held or not is_whole or tuple(steps) != row_major_strides(tuple(sizes)):
                raise _UnrepeatableError
            self._held[buffer], buffer.layout = value, (shape, strides, value.dtype)
            return buffer.tensor
        if buffer in self._shared or value.dtype != self._held[buffer].dtype:
            raise _UnrepeatableError
        base = buffer.tensor
        return f"{base}.as_strided({shape}, {strides}, {base}.storage_offset() + {offset // value.itemsize})"

    def finish(self, result: Any) -> _Replay | None:
        if self._is_repeatable and self._has_launched:
            with contextlib.suppress(_UnrepeatableError, Error):
                returned = self._expression(result)
                return _Replay(self._writer.finish("args", returned, self._held))
        return None


def _start_recording(args: tuple[Any, ...]) -> _Recording | None:
    """None for a tensor without plain memory. The function itself words the error, if there is one."""
    with contextlib.suppress(Error, RuntimeError):
        return _Recording(args)
    return None


@dataclass(eq=False, slots=True)
class _Replay:
    warm_launcher: Callable[[tuple[Any, ...]], tuple[Any, ...] | None]
    """From a call's arguments to its result, or to None if it has done nothing."""
    followers: list[_Replay] = field(default_factory=list)
    """What came next at other times. A model calls in a cycle, so these are tried before a signature is worked out."""


def replayed(function: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """`function`, which is replayed where it can be."""
    # A signature has an empty list once it has been seen, and None if it cannot be replayed.
    known: dict[Hashable, list[_Replay] | None] = {}
    latest = _Replay(lambda _: None)

    def call(*args: Any) -> tuple[Any, ...]:
        nonlocal latest
        if launching.is_changed() or launching.recorder.get():
            return function(*args)
        for guess in latest.followers:
            if (result := guess.warm_launcher(args)) is not None:
                latest = guess
                return result
        result, replay = look_up(args)
        if replay:
            if replay not in latest.followers:
                latest.followers = [replay, *latest.followers][:_MAX_FOLLOWERS]
            latest = replay
        return result

    def look_up(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], _Replay | None]:
        if is_intercepted():  # A dispatch mode must see the same allocations and views in every call.
            return function(*args), None
        try:
            earlier = known.get(signature := signature_of(args), ())
        except (_UnrepeatableError, Error, RuntimeError, TypeError):  # torch's, for a tensor without plain memory
            earlier = None
        for replay in earlier or ():
            if (result := replay.warm_launcher(args)) is not None:
                return result, replay
        if earlier == ():
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
            known[signature] = []
        if not isinstance(earlier, list) or not (recording := _start_recording(args)):
            return function(*args), None
        with launching.recorded_by(recording):
            result = function(*args)
        made = recording.finish(result) if len(earlier) < _MAX_REPLAYS else None
        known[signature] = [made, *earlier] if made else None
        return result, made

    return call
