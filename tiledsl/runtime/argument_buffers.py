"""Argument buffers: the host memory that the driver reads during a launch, kept from one call to the next.

A buffer has a 64-bit word for each address and scalar of a call, then each launch's `CUlaunchConfig` and table of
pointers to its parameters. Whatever follows from shapes and strides is written once, so a warm call writes only those
first words. The driver copies as many bytes as a parameter has, so a little-endian word serves every scalar.

Calls go through ctypes with arguments that are already converted, which is several times quicker than `cuda.bindings`.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tiledsl.ir import dtypes
from tiledsl.ir.launch import (
    AddressParameter,
    Expression,
    LaunchDescription,
    Parameter,
    ScalarParameter,
    TensorMapParameter,
)
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import Arguments
from tiledsl.runtime.expressions import bit_pattern, evaluator, scalars_read
from tiledsl.runtime.memo import by_identity
from tiledsl.runtime.parameters import (
    BACKED_BYTES,
    BACKED_FLAG,
    block_count,
    map_layout,
    misjudges_maps,
    workspace_bytes,
)
from tiledsl.runtime.programs import bounds, order_of, repeats, runs

KNOWN_MAPS = 256
"""Enough for each layer of a deep model to have several weights of one shape."""
_MAP_BYTES = 128
"""The size of a `CUtensorMap`, and the alignment that the driver's header gives it."""
_MAP_TYPES = {"u8": 0, "u16": 1, "u32": 2, "u64": 4, "f16": 6, "f32": 7, "f64": 8, "bf16": 9}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_256_BYTES, _FILL_WITH_ZERO = 0, 3, 0
"""Tensor maps ask L2 to fetch 256 bytes at a time. On an H100, GEMMs that stream their weights gain 3 to 7%."""
_as_pointer = ctypes.c_void_p.from_param

_CONFIG = struct.Struct("<7I4xQQI4x")
"""`CUlaunchConfig`: the sizes of the grid and of a block, shared bytes, the stream, the attributes and their count."""
_CONFIG_WORDS, _STREAM_WORD = _CONFIG.size // 8, 4
_DEPENDENT = (ctypes.c_uint64 * 9)(6, 1)
"""A `CUlaunchAttribute` that switches `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION` (PDL) on."""
_COOPERATIVE = (ctypes.c_uint64 * 9)(2, 1)
"""Likewise for `CU_LAUNCH_ATTRIBUTE_COOPERATIVE`."""
_COUNT_WORD, _ONE_ROW = 6, 1 << 32
"""Of a configuration: where it counts its attributes, and its first word without the number of blocks."""
Writes = tuple[tuple[int, int], ...]
"""Words and their values."""
_Computed = tuple[int, Callable[[Arguments], Any], dtypes.DType]
"""A word, what computes its scalar, and the scalar's dtype."""


def _expressions(parameter: Parameter) -> Sequence[Expression]:
    if isinstance(parameter, ScalarParameter):
        return [parameter.value]
    return parameter.expressions if isinstance(parameter, TensorMapParameter) else []


def _passed_on(parameter: Parameter) -> str | None:
    """The argument or workspace whose word is the parameter, if there is one. `struct` has no small floats."""
    if isinstance(parameter, AddressParameter):
        return parameter.array
    if isinstance(parameter, ScalarParameter) and len(parameter.value) == 1:
        name, dtype, inputs = parameter.value[0]
        if name == "argument" and not (dtype.is_float and dtype.bits < 32):
            return str(inputs[0])
    return None


def _word_format(dtype: dtypes.DType) -> str:
    return "f4x" if dtype is dtypes.float32 else "d" if dtype.is_float else "q" if dtype.kind == "int" else "Q"


def _scalars_of(expressions: Sequence[Expression]) -> dict[str, dtypes.DType]:
    return {name: dtype for expression in expressions for name, dtype in scalars_read(expression).items()}


class Wiring:
    """Where a description's values lie in an argument buffer. It serves every shape."""

    def __init__(self, description: LaunchDescription) -> None:
        self.launches, self.workspaces = description.launches, description.interface.workspaces
        parameters = [parameter for launch in self.launches for parameter in launch.parameters]
        derived = [expression for p in parameters if not _passed_on(p) for expression in _expressions(p)]
        derived += [count for launch in self.launches for count in launch.grid]
        derived += [size for workspace in self.workspaces for size in workspace.sizes]
        self.order, self.has_program = order_of(description), bool(description.program)
        indices = [each.index for each in repeats(description.program) if each.index]
        steering = {k: v for k, v in _scalars_of([*derived, *bounds(description.program)]).items() if k not in indices}
        scalars = _scalars_of([expression for p in parameters for expression in _expressions(p)]) | steering
        own = [*(workspace.name for workspace in self.workspaces), *indices]
        arrays = {p.array: dtypes.uint64 for p in parameters if not isinstance(p, ScalarParameter)}
        types = {name: dtype for name, dtype in (arrays | scalars).items() if name not in own}

        self.names = tuple(types)
        """The arguments that a launch takes, in order: an address for each array, and a number for each scalar."""
        self.arrays = frozenset(arrays)
        self.word_of = {name: number for number, name in enumerate([*self.names, *own])}
        self.pack = struct.Struct("<" + "".join(map(_word_format, types.values()))).pack_into
        self._singles = {name for name, dtype in types.items() if dtype is dtypes.float32}
        self.steering = {name: self.word_of[name] for name in steering}
        """The scalars that a grid, a workspace, a tensor map or another parameter is computed from."""
        self.steering_of: Callable[[Sequence[Any]], object] | None = None
        """Equal for two calls only if those scalars are. Floats never count as equal, since 0.0 equals -0.0."""
        if any(dtype.is_float for dtype in steering.values()):
            self.steering_of = lambda _: object()
        elif steering:
            self.steering_of = operator.itemgetter(*self.steering.values())

        self.words = len(self.word_of)
        self.configs: list[int] = []
        self.pointers: list[tuple[int, int]] = []
        """A word of a table, and the word that it points at."""
        self.expressions: dict[int, Expression] = {}
        """By their words, those of the scalars that are computed."""
        self.computed: list[_Computed] = []
        self.steered: list[_Computed] = []
        self.maps: list[tuple[int, TensorMapParameter]] = []
        for launch in self.launches:
            self.configs.append(self.words)
            table = self.words + _CONFIG_WORDS
            self.words = table + len(launch.parameters)
            for entry, parameter in enumerate(launch.parameters, table):
                if name := _passed_on(parameter):
                    self.pointers.append((entry, self.word_of[name]))
                elif isinstance(parameter, TensorMapParameter):
                    self.maps.append((entry, parameter))
                elif isinstance(parameter, ScalarParameter):
                    self.pointers.append((entry, self.words))
                    self.expressions[self.words] = parameter.value
                    self.computed.append(
                        computed := (self.words, evaluator(parameter.value), parameter.value[-1].dtype)
                    )
                    self.steered += [computed] if scalars_read(parameter.value) else []
                    self.words += 1

    def value_of(self, name: str, arguments: Arguments) -> Any:
        """What `pack` takes for an argument. It would refuse a float that overflows float32."""
        value = arguments[name]
        return value.address if name in self.arrays else ctypes.c_float(value).value if name in self._singles else value


wiring_of = by_identity(Wiring)


@functools.cache
def _packer(words: int) -> Callable[..., None]:
    return struct.Struct(f"{words}Q").pack_into


class TensorMap:
    """A TMA descriptor (`CUtensorMap`) for `address`. Those for earlier addresses are cached, since they recur."""

    def __init__(self, parameter: TensorMapParameter, word: int, gpu: driver.Gpu, arguments: Arguments) -> None:
        self.parameter, self.word, self._gpu = parameter, word, gpu
        self.is_steered = any(map(scalars_read, _expressions(parameter)))
        self.lay_out(arguments)

    def lay_out(self, arguments: Arguments) -> None:
        element, extents, strides, box, swizzle, steps, corners = map_layout(self.parameter, arguments)
        memory, rank = (ctypes.c_char * (2 * _MAP_BYTES))(), len(extents)
        offset = -ctypes.addressof(memory) % _MAP_BYTES
        self.pointer, self.address = ctypes.addressof(memory) + offset, -1
        self._bytes = memoryview(memory).cast("B")[offset : offset + _MAP_BYTES]
        self._known: dict[int, bytes] = {}
        self._empty = arguments[self.parameter.array].is_empty
        self._flags: ctypes.c_uint64 | None = None
        if misjudges_maps(self._gpu.capability):
            low, high = arguments[self.parameter.array].bounds
            if self.parameter.offset or high - low < BACKED_BYTES:
                self._flags = ctypes.c_uint64.from_buffer(memory, offset + 8)
        self._before = (ctypes.byref(memory, offset), _MAP_TYPES[element], rank)
        # A map of rank 1 has no strides, but the driver refuses a null pointer to them.
        self.sizes = (*extents, *strides)
        self._sizes = sizes = (ctypes.c_uint64 * (2 * rank))(*self.sizes)
        lower, upper = (struct.pack(f"{len(half)}i", *half) for half in (corners[: rank - 2], corners[rank - 2 :]))
        sides = (lower, upper, *box) if corners else (struct.pack(f"{rank}I", *box),)
        shapes = ctypes.byref(sizes), ctypes.byref(sizes, 8 * rank), *sides, struct.pack(f"{rank}I", *steps)
        self._encoder = "cuTensorMapEncodeIm2col" if corners else "cuTensorMapEncodeTiled"
        self._after = (*shapes, _NO_INTERLEAVE, _SWIZZLES[swizzle], _PROMOTE_256_BYTES, _FILL_WITH_ZERO)
        self._pack_sizes = _packer(len(self.sizes))

    def resize(self, sizes: tuple[int, ...]) -> None:
        """Take other extents and strides, of an array that is not empty."""
        self.sizes, self.address = sizes, -1
        self._pack_sizes(self._sizes, 0, *sizes)
        self._known.clear()

    def encode(self, address: int) -> None:
        if known := self._known.get(address):
            self._bytes[:], self.address = known, address
            return
        is_encoded, self.address = self.address >= 0, -1
        start = _as_pointer(self._gpu.placeholder if self._empty else address)
        if is_encoded:
            status = driver.entry("cuTensorMapReplaceAddress", False)(self._before[0], start)
        else:
            status = driver.entry(self._encoder)(*self._before, start, *self._after)
        if status:
            raise driver.failure(f"describing `{self.parameter.array}` to TMA", status)
        if self._flags is not None:
            self._flags.value &= ~BACKED_FLAG
        if len(self._known) >= KNOWN_MAPS:
            self._known.clear()
        self._known[address], self.address = bytes(self._bytes), address


class ArgumentBuffer:
    """The packed parameters and launch configurations for one call at a time, on the SMs of `device`."""

    def __init__(
        self, wiring: Wiring, functions: Sequence[int], gpu: driver.Gpu, device: driver.Device, arguments: Arguments
    ) -> None:
        self._wiring, self._functions, self._device = wiring, functions, device
        self.words = words = (ctypes.c_uint64 * wiring.words)()
        self.context = ctypes.c_uint64()
        self.context_out = ctypes.byref(self.context)
        self.steering: object = None
        base = ctypes.addressof(words)
        for entry, word in wiring.pointers:
            words[entry] = base + 8 * word
        self.maps = [TensorMap(p, wiring.word_of[p.array], gpu, arguments) for _, p in wiring.maps]
        self._compute(wiring.computed, arguments)

    def steer(self, arguments: Arguments) -> None:
        """Recompute the grids, tensor maps and parameters that depend on the scalars of `Wiring.steering`."""
        for tensor_map in self.maps:
            if tensor_map.is_steered:
                tensor_map.lay_out(arguments)
        self._compute(self._wiring.steered, arguments)

    def _compute(self, scalars: Sequence[_Computed], arguments: Arguments) -> None:
        wiring, words = self._wiring, self.words
        for word, value_of, dtype in scalars:
            words[word] = bit_pattern(value_of(arguments), dtype)
        for number, tensor_map in enumerate(self.maps):
            words[wiring.maps[number][0]] = tensor_map.pointer
        self.sizes = [workspace_bytes(workspace, arguments) for workspace in wiring.workspaces]
        self.calls: list[tuple[int, tuple[Any, ...], Writes]] = []
        """Of each launch that has blocks: its stream's word, the arguments of `cuLaunchKernelEx`, and its writes."""
        made: dict[int, tuple[Any, ...]] = {}
        for number, indices in runs(wiring.order, arguments):
            launch, config = wiring.launches[number], wiring.configs[number]
            if not (blocks := block_count(launch, {**arguments, **indices} if indices else arguments, self._device)):
                continue
            if number not in made:
                attribute = _COOPERATIVE if launch.cooperative else _DEPENDENT if launch.dependent else None
                shape = (blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
                _CONFIG.pack_into(
                    words, 8 * config, *shape, 0, *((ctypes.addressof(attribute), 1) if attribute else (0, 0))
                )
                table = ctypes.byref(words, 8 * (config + _CONFIG_WORDS)) if launch.parameters else None
                made[number] = (ctypes.byref(words, 8 * config), _as_pointer(self._functions[number]), table, None)
            # A phase may load before it waits, which is safe only once all that came before this call has ended.
            writes = (config, _ONE_ROW | blocks), (config + _COUNT_WORD, int(launch.dependent and bool(self.calls)))
            trips = ((wiring.word_of[name], index) for name, index in indices.items())
            self.calls.append((config + _STREAM_WORD, made[number], (*writes, *trips) if wiring.has_program else ()))

    def halve_blocks(self) -> bool:
        """Of a cooperative launch that the driver has refused. False if it had only one."""
        config = self._wiring.configs[0]
        blocks = self.words[config] % _ONE_ROW
        self.words[config] = _ONE_ROW | max(blocks // 2, 1)
        return bool(blocks > 1)
