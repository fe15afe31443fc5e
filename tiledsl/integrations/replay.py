"""Repeating a forward or a backward without running its Python, which costs several times what its launches do.

Such a function only allocates with `empty`, takes views, and calls `launch`, and what it does follows from its
arguments' signature: their layouts and constants. When a signature of torch tensors comes a second time, the call is
recorded, and written as a function of the addresses. For a product it reads:

    def replay(tensors, addresses):
        t0, t1, = tensors
        p0, p1, = addresses
        if not (kernel._prepared is prepared and is_current()): return
        t2 = allocate((64, 32), (32, 1), bfloat16); p2 = t2.data_ptr()
        start(stream(0), (p0, p1, p2))
        return t2, ()

A call that does anything else, such as writing to an argument or launching on torch's copy of one, is not replayed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.integrations import launching
from tiledsl.integrations.signatures import Match, UnrepeatableError, sign, write_match
from tiledsl.jit.arguments import constant_key
from tiledsl.jit.guards import LaunchGuards
from tiledsl.jit.kernel import Kernel
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import Array, row_major_strides
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.gpu import ClusterError, GpuLauncher
from tiledsl.runtime.interop import allocator_on, is_tensor
from tiledsl.runtime.torch_state import is_intercepted

Replay = Callable[[Sequence[Any], Sequence[int]], tuple[Any, ...] | None]
"""From a call's tensors and their addresses to its result, or to None if it has done nothing."""

_MAX_SIGNATURES = 1024
_MAX_REPLAYS = 8
"""For one signature, whose tensors may share memory in several ways, and which may run in several contexts."""
_MAX_FOLLOWERS = 4


def _storage(tensor: Any) -> Hashable:
    """Stands for a tensor's memory without keeping it, and is never equal for a later tensor at the same address."""
    key: Hashable = sys.modules["torch"].multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    return key


class _Recording(LaunchGuards):
    """Tensor `n` is `tn` at the address `pn`. The arguments come first, and then what is allocated."""

    def __init__(self, tensors: list[Any]) -> None:
        super().__init__()
        self._given, self._addresses = tensors, [tensor.data_ptr() for tensor in tensors]
        self._owners: dict[Hashable, int] = {}
        self._shared: set[int] = set()
        self._conditions: dict[str, None] = {}
        self._layouts: dict[int, tuple[Any, ...]] = {}
        self._launches: list[tuple[list[str], set[int]]] = []
        self._returned: dict[int, Any] = {}
        self._stream = ""
        self._is_repeatable = bool(tensors) and all(self._addresses)
        for number, tensor in enumerate(tensors):
            # A view may come from any of the arguments that share its memory, so they must keep their distances.
            if (first := self._owners.setdefault(_storage(tensor), number)) != number:
                self._shared.add(first)
                self._conditions[f"p{number} - p{first} == {self._addresses[number] - self._addresses[first]}"] = None

    def allocated(self, tensor: Any) -> None:
        number = self._owners[_storage(tensor)] = len(self._addresses)
        self._addresses.append(tensor.data_ptr())
        self._layouts[number] = tuple(tensor.shape), tensor.stride(), tensor.dtype
        self._is_repeatable = self._is_repeatable and tensor.device == self._given[0].device

    def _find(self, tensor: Any) -> tuple[int, int]:
        """The number of the tensor whose memory this one is in, and how many bytes further on it starts."""
        if not (is_tensor(tensor) and tensor.numel()) or (number := self._owners.get(_storage(tensor))) is None:
            raise UnrepeatableError
        return number, tensor.data_ptr() - self._addresses[number]

    def launched(self, kernel: Kernel, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        try:
            self._add_launch(kernel, args, constants)
        except (UnrepeatableError, ClusterError):
            self._is_repeatable = False

    def _add_launch(self, kernel: Kernel, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        k, (key, arguments) = self.constant, kernel._binder.read(args, constants)
        prepared = kernel._prepared.get(key)
        if launching.is_changed() or not prepared or not isinstance(launcher := prepared.launch, GpuLauncher):
            raise UnrepeatableError
        arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
        places = {name: self._find(array.owner) for name, array in arrays.items()}
        # While only new memory is written, no call can fail the checks for overlap that this one passed.
        if any(places[name][0] not in self._layouts for name in prepared.written_tensors):
            raise UnrepeatableError
        # A specialization may count on two arguments being one array.
        if len({array.address for array in arrays.values()}) != len(set(places.values())):
            raise UnrepeatableError
        is_current = self.condition_of(prepared.is_current)
        self._conditions[f"{k(kernel)}._prepared is {k(kernel._prepared)} and {is_current}"] = None
        words = {name: f"p{number} + {offset}" if offset else f"p{number}" for name, (number, offset) in places.items()}
        words |= {n: k(launcher.wiring.value_of(n, arguments)) for n in launcher.wiring.names if n not in words}
        ordinal = next(iter(arrays.values())).device
        self._stream = f"{k(launcher.own_stream)}({ordinal})"
        if (card := driver.gpu(ordinal).device_for(launcher.stream_for(arguments)))._green:
            launcher.check_clusters(card)
        # The function may have chosen by the number of SMs, so the first launch makes sure that they are the same.
        lines = launcher.write_start(self, "stream", words, None if self._launches else card)
        self._launches.append((lines, {number for number, _ in places.values()}))

    def _expression(self, value: Any) -> str:
        if isinstance(value, tuple):
            items = tuple_of(map(self._expression, value))
            return items if type(value) is tuple else f"{self.constant(getattr(value, '_make', type(value)))}({items})"
        if not is_tensor(value):
            constant_key(value, "")  # refuses whatever could hide an array
            return self.constant(value)
        for number, tensor in (*enumerate(self._given), *self._returned.items()):
            if tensor is value:
                return f"t{number}"
        (number, offset), shape, strides = self._find(value), tuple(value.shape), value.stride()
        if number in self._layouts:
            ordered = sorted(zip(strides, shape, strict=True), reverse=True)
            steps, sizes = ([pair[part] for pair in ordered if pair[1] > 1] for part in (0, 1))
            is_whole = value.nbytes == value.untyped_storage().nbytes()
            if number in self._returned or not is_whole or tuple(steps) != row_major_strides(tuple(sizes)):
                raise UnrepeatableError
            self._returned[number], self._layouts[number] = value, (shape, strides, value.dtype)
            return f"t{number}"
        if number in self._shared or value.dtype != self._given[number].dtype:
            raise UnrepeatableError
        return f"t{number}.as_strided({shape}, {strides}, t{number}.storage_offset() + {offset // value.itemsize})"

    def replay(self, result: Any) -> Replay | None:
        try:
            returned = self._expression(result)
        except (UnrepeatableError, Error):
            return None
        if not (self._is_repeatable and self._launches):
            return None
        k, given = self.constant, range(len(self._given))
        lines = self.lines
        lines += [f"{tuple_of(f't{n}' for n in given)} = tensors", f"{tuple_of(f'p{n}' for n in given)} = addresses"]
        self.refuse(f"not ({' and '.join(self._conditions)})")
        lines.append(f"stream = {self._stream}")
        steps = [*self._launches, ([f"return {returned}"], set(self._returned))]
        # Memory is held only while it is needed, as the function itself may have taken care to do.
        last_use = {number: step for step, (_, numbers) in enumerate(steps) for number in numbers}
        waiting, allocate = dict(self._layouts), self.assign(f"{k(allocator_on(self._given[0].device))}()")
        for step, (work, numbers) in enumerate(steps):
            for n in sorted(numbers & waiting.keys()):
                shape, strides, dtype = waiting.pop(n)
                lines.append(f"t{n} = {allocate}({shape}, {strides}, {k(dtype)})")
                lines.append(f"p{n} = t{n}.data_ptr()")
            lines += [*work, *(f"del t{n}" for n in numbers if n in self._layouts and last_use[n] == step)]
        replay: Replay = self.function("replay(tensors, addresses)")
        return replay


@dataclass(eq=False, slots=True)
class _Recorded:
    match: Match
    replay: Replay
    followers: list[_Recorded] = field(default_factory=list)
    """What came next at other times. A model calls in a cycle, so these are tried before a signature is worked out."""


def replayed(function: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """`function`, which is replayed where it can be."""
    known: dict[Hashable, list[_Recorded] | None] = {}
    latest = _Recorded(lambda _: None, lambda *_: None)

    def call(*args: Any) -> tuple[Any, ...]:
        nonlocal latest
        if launching.is_changed() or launching.recorder.get():
            return function(*args)
        for guess in latest.followers:
            result = guess.replay(*found) if (found := guess.match(args)) else None
            if result is not None:
                latest = guess
                return result
        result, recorded = look_up(args)
        if recorded:
            if recorded not in latest.followers:
                latest.followers = [recorded, *latest.followers][:_MAX_FOLLOWERS]
            latest = recorded
        return result

    def look_up(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], _Recorded | None]:
        if is_intercepted():  # A mode must see the same allocations and views in every call.
            return function(*args), None
        try:
            signature, tensors, addresses = sign(args)
            earlier = known.get(signature, ())
        except (UnrepeatableError, Error, RuntimeError, TypeError):  # torch's, for a tensor without plain memory
            earlier = None
        for recorded in earlier or ():
            if (result := recorded.replay(tensors, addresses)) is not None:
                return result, recorded
        if earlier is None:
            return function(*args), None
        if not isinstance(earlier, list):
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
            known[signature] = []
            return function(*args), None
        with launching.recorded_by(recording := _Recording(tensors)):
            result = function(*args)
        replay = recording.replay(result) if len(earlier) < _MAX_REPLAYS else None
        made = _Recorded(write_match(args), replay) if replay else None
        known[signature] = [made, *earlier] if made else None
        return result, made

    return call
