"""Type rules: each gives an operation's result types, or raises `IllTyped` with the reason."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tiledsl.diagnostics import Code
from tiledsl.ir import block_scales, dtypes
from tiledsl.ir.limits import MAX_IM2COL_RANK, MAX_STEP, MAX_TILE_ELEMENTS
from tiledsl.ir.nodes import Block, Op, Value
from tiledsl.ir.ranks import is_peers
from tiledsl.ir.types import (
    BOOL,
    CARRIABLE,
    INDEX,
    SPACES,
    ArrayType,
    FutureType,
    PipelineType,
    RefType,
    Shape,
    Shaped,
    SharedType,
    SlotType,
    SpanType,
    TileType,
    TokenType,
    Type,
    as_rows,
)

T = TypeVar("T")

_NOUNS: dict[type, str] = {
    TileType: "a tile or scalar",
    RefType: "a reference to global memory",
    SharedType: "a buffer",
    FutureType: "a future",
    ArrayType: "an array",
    PipelineType: "a pipeline",
    SlotType: "a slot",
}


class IllTyped(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def _need(condition: object, code: Code, message: str) -> None:
    if not condition:
        raise IllTyped(code, message)


def _is(value: Value, kind: type[T]) -> T:
    if not isinstance(value.type, kind):
        raise IllTyped(Code.OPERANDS, f"expected {_NOUNS[kind]}, found {value.type}")
    return value.type


def _either(value: Value, first: type[Shaped], second: type[Shaped]) -> Shaped:
    if not isinstance(value.type, first | second):
        raise IllTyped(Code.OPERANDS, f"expected {_NOUNS[first]} or {_NOUNS[second]}, found {value.type}")
    return value.type


def _exactly(values: Sequence[Value], expected: Type) -> None:
    for value in values:
        _need(value.type == expected, Code.DTYPE, f"expected {expected}, found {value.type}")


def _positive(shape: Shape) -> Shape:
    _need(all(size > 0 for size in shape), Code.SHAPE, f"every size of a tile must be positive, found {shape}")
    return shape


def _axis(op: Op, rank: int) -> int:
    axis: int = op.attrs["axis"]
    _need(0 <= axis < rank, Code.SHAPE, f"axis {axis} is out of range for rank {rank}")
    return axis


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _common_shape(values: Sequence[Value]) -> Shape:
    shapes = [shape for value in values if (shape := _is(value, TileType).shape)]
    common = tuple(map(max, zip(*shapes, strict=False)))
    fits = all(len(s) == len(common) and all(a in (1, b) for a, b in zip(s, common, strict=True)) for s in shapes)
    _need(fits, Code.SHAPE, f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return common


def _common_dtype(values: Sequence[Value]) -> dtypes.DType:
    found = list(dict.fromkeys(_is(value, TileType).dtype for value in values))
    _need(len(found) == 1, Code.DTYPE, f"the dtypes must match, found {' and '.join(map(str, found))}")
    return found[0]


def _fits(value: Value, dtype: dtypes.DType, shape: Shape) -> None:
    tile = _is(value, TileType)
    _need(tile.dtype == dtype, Code.DTYPE, f"expected {dtype}, found {tile.dtype}")
    fits = not tile.shape or (
        tile.rank == len(shape) and all(a in (1, b) for a, b in zip(tile.shape, shape, strict=True))
    )
    _need(fits, Code.SHAPE, f"a tile of shape {tile.shape} does not broadcast to {shape}")


def _computable(dtype: dtypes.DType, kinds: str = "bool int uint float") -> None:
    _need(not dtype.is_narrow, Code.DTYPE, f"{dtype} is for storage and dots; convert it first")
    _need(dtype.kind in kinds.split(), Code.DTYPE, f"it is not defined for {dtype}")


# Elementwise operations


def constant(op: Op) -> list[Type]:
    value, dtype = op.attrs["value"], op.attrs["dtype"]
    if not dtype.is_float:
        low, high = dtype.limits
        _need(isinstance(value, int) and low <= value <= high, Code.DTYPE, f"{value} is not a value of {dtype}")
    return [TileType(dtype)]


def iota(op: Op) -> list[Type]:
    size, dtype = op.attrs["size"], op.attrs["dtype"]
    _need(dtype.is_integer and size - 1 <= dtype.limits[1], Code.DTYPE, f"{dtype} cannot count {size} positions")
    return [TileType(dtype, _positive((size,)))]


def cast(op: Op) -> list[Type]:
    return [TileType(op.attrs["dtype"], _common_shape(op.operands))]


def bitcast(op: Op) -> list[Type]:
    source, dtype = _is(op.operands[0], TileType), op.attrs["dtype"]
    _need(source.dtype.bits == dtype.bits, Code.DTYPE, f"{source.dtype} and {dtype} differ in width")
    return [TileType(dtype, source.shape)]


def arithmetic(kinds: str) -> Callable[[Op], list[Type]]:
    def rule(op: Op) -> list[Type]:
        dtype = _common_dtype(op.operands)
        _computable(dtype, kinds)
        return [TileType(dtype, _common_shape(op.operands))]

    return rule


def compare(op: Op) -> list[Type]:
    _computable(_common_dtype(op.operands))
    return [TileType(dtypes.bool_, _common_shape(op.operands))]


def where(op: Op) -> list[Type]:
    shape = _common_shape(op.operands)
    _fits(op.operands[0], dtypes.bool_, shape)
    return [TileType(_common_dtype(op.operands[1:]), shape)]


# Shapes


def broadcast(op: Op) -> list[Type]:
    dtype, shape = _is(op.operands[0], TileType).dtype, _positive(op.attrs["shape"])
    _fits(op.operands[0], dtype, shape)
    return [TileType(dtype, shape)]


def reshape(op: Op) -> list[Type]:
    source = _is(op.operands[0], TileType)
    result = TileType(source.dtype, _positive(op.attrs["shape"]))
    _need(source.size == result.size, Code.SHAPE, f"cannot reshape {source.shape} to {result.shape}")
    return [result]


def transpose(op: Op) -> list[Type]:
    source, axes = _either(op.operands[0], TileType, SharedType), op.attrs["axes"]
    _outside_tensor_memory(op.operands, "it cannot be transposed")
    _need(sorted(axes) == list(range(source.rank)), Code.SHAPE, f"{axes} does not permute the axes of {source}")
    shape = tuple(source.shape[axis] for axis in axes)
    return [(TileType if isinstance(source, TileType) else SharedType)(source.dtype, shape)]


def _box(source: Shaped, starts: Shape, steps: Shape, shape: Shape) -> Shape:
    _need(len(starts) == len(steps) == len(shape) == source.rank > 0, Code.SHAPE, f"it needs each axis of {source}")
    for start, step, size, limit in zip(starts, steps, _positive(shape), source.shape, strict=True):
        inside = step != 0 and 0 <= start < limit and 0 <= start + (size - 1) * step < limit
        _need(inside, Code.INDEX, f"{size} elements from {start} in steps of {step} leave an axis of size {limit}")
    return shape


def slice_(op: Op) -> list[Type]:
    source = _is(op.operands[0], TileType)
    return [TileType(source.dtype, _box(source, op.attrs["starts"], op.attrs["steps"], op.attrs["shape"]))]


def _match_except(values: Sequence[Value], axis: int) -> None:
    shapes = [value.shape for value in values]
    others = {(len(shape), _with_size(shape, axis, 1)) for shape in shapes}
    _need(len(others) == 1, Code.SHAPE, f"shapes {' and '.join(map(str, shapes))} differ outside axis {axis}")


def concatenate(op: Op) -> list[Type]:
    _need(op.operands, Code.OPERANDS, "it needs at least one tile")
    dtype, shape = _common_dtype(op.operands), op.operands[0].shape
    axis = _axis(op, len(shape))
    _match_except(op.operands, axis)
    return [TileType(dtype, _with_size(shape, axis, sum(tile.shape[axis] for tile in op.operands)))]


def take(op: Op) -> list[Type]:
    source, indices = (_is(value, TileType) for value in op.operands)
    _need(indices.dtype.is_integer, Code.INDEX, f"indices must be integers, found {indices.dtype}")
    _match_except(op.operands, _axis(op, source.rank))
    return [TileType(source.dtype, indices.shape)]


# Dots, reductions and scans


def _scales_in_a_row(values: Shaped, scales: Shaped) -> int:
    group = block_scales.group_size(values.dtype, scales.dtype)
    formats = "fp8 with e8m0 scales, or packed e2m1, as u8, with e8m0 or e4m3 scales"
    _need(group, Code.DTYPE, f"it takes {formats}; found {values.dtype} with {scales.dtype}")
    count, rest = divmod(k := values.shape[1] * block_scales.values_in(values.dtype), group or 1)
    _need(not rest, Code.SHAPE, f"a row of {k} values does not divide into groups of {group}")
    return count


def dequantize(op: Op) -> list[Type]:
    (values, scales), dtype = (_is(value, TileType) for value in op.operands), op.attrs["dtype"]
    _need(values.rank == 2, Code.SHAPE, f"it needs a matrix, found {values}")
    _need(dtype in (dtypes.bfloat16, dtypes.float16), Code.DTYPE, f"it gives bf16 or f16, found {dtype}")
    shape = values.shape[0], _scales_in_a_row(values, scales)
    _need(scales.shape == shape, Code.SHAPE, f"the scales must have shape {shape}, found {scales.shape}")
    return [TileType(dtype, (shape[0], values.shape[1] * block_scales.values_in(values.dtype)))]


SPARSE_TILE = 64
"""A sparse dot has a multiple of this many rows and columns, which give each thread whole words of metadata."""


def _is_metadata(found: Shaped) -> None:
    _need(found.dtype.is_integer and found.dtype.bits == 16, Code.DTYPE, f"metadata has 16 bits, found {found.dtype}")


def decompress(op: Op) -> list[Type]:
    values, metadata = (_is(value, TileType) for value in op.operands)
    is_whole = values.rank == 2 and values.shape[1] % 8 == 0
    _need(is_whole, Code.SHAPE, f"it needs a matrix with a multiple of 8 columns, found {values}")
    _need(values.dtype.bits >= 8 and values.dtype.kind != "bool", Code.DTYPE, f"it is not defined for {values.dtype}")
    _is_metadata(metadata)
    shape = values.shape[0], values.shape[1] // 8
    _need(metadata.shape == shape, Code.SHAPE, f"the metadata must have shape {shape}, found {metadata.shape}")
    return [TileType(values.dtype, (shape[0], 2 * values.shape[1]))]


def _matmul(op: Op, a: Shaped, b: Shaped, acc: Shaped | None) -> tuple[dtypes.DType, Shape]:
    _need(a.rank == b.rank == 2, Code.SHAPE, f"it multiplies matrices, found shapes {a.shape} and {b.shape}")
    is_sparse = op.name != "dot_into" and len(op.operands) == 4
    _need(a.shape[1] * (1 + is_sparse) == b.shape[0], Code.SHAPE, f"the inner sizes of {a.shape} and {b.shape} differ")
    matched = a.dtype == b.dtype or (a.dtype.is_fp8 and b.dtype.is_fp8)
    _need(matched, Code.DTYPE, f"the dtypes must match, found {a.dtype} and {b.dtype}")
    is_defined = a.dtype.kind != "bool" and a.dtype.is_fp8 == a.dtype.is_narrow
    _need(is_defined, Code.DTYPE, f"it is not defined for {a.dtype}")
    precision = op.attrs["precision"]
    allowed = {"full": True, "tf32": a.dtype == dtypes.float32, "fast": a.dtype.is_fp8}[precision]
    _need(allowed, Code.DTYPE, f"precision {precision} does not apply to {a.dtype}")
    scales = [] if is_sparse else op.operands[4 if op.name == "dot_into" else 3 :]
    if is_sparse:
        _is_metadata(given := _is(op.operands[3], TileType) if op.name == "dot" else _is(op.operands[3], SharedType))
        _need(a.dtype.is_float and a.dtype.bits == 16, Code.DTYPE, f"a sparse dot takes 16-bit floats, found {a.dtype}")
        is_whole = a.shape[0] % SPARSE_TILE == 0 and b.shape[0] % SPARSE_TILE == 0
        _need(is_whole, Code.SHAPE, f"a sparse dot needs M and K in multiples of {SPARSE_TILE}")
        count = math.prod(a.shape) // 8
        _need(math.prod(given.shape) == count, Code.SHAPE, f"the metadata must have {count} elements, found {given}")
    dtype, shape = dtypes.float32 if scales else dtypes.accumulator(a.dtype), (a.shape[0], b.shape[1])
    _need(len(scales) != 1, Code.OPERANDS, "it needs the scales of both operands, or of neither")
    for each, rows in zip(scales, shape, strict=False):
        found = _is(each, TileType) if op.name == "dot" else _is(each, SharedType)
        _need(found.dtype == scales[0].dtype, Code.DTYPE, "the scales must have one dtype")
        blocked = block_scales.blocked_shape(rows, _scales_in_a_row(a, found))
        _need(blocked, Code.SHAPE, "a scaled operand needs a multiple of 128 rows, with a multiple of 4 scales in each")
        _need(found.shape == blocked, Code.SHAPE, f"the scales must have the blocked shape {blocked}, found {found}")
    if acc:
        _need(acc.dtype == dtype, Code.DTYPE, f"the accumulator must be {dtype}, found {acc.dtype}")
        _need(acc.shape == shape, Code.SHAPE, f"the accumulator must have shape {shape}, found {acc.shape}")
    return dtype, shape


def dot(op: Op) -> list[Type]:
    a, b, *acc = (_is(value, TileType) for value in op.operands[:3])
    return [TileType(*_matmul(op, a, b, acc[0] if acc else None))]


def reduce(op: Op) -> list[Type]:
    source = _is(op.operands[0], TileType)
    _computable(source.dtype, "int uint float" if op.attrs["kind"] in ("add", "mul") else "bool int uint float")
    return [TileType(source.dtype, _with_size(source.shape, _axis(op, source.rank), 1))]


def cluster_reduce(op: Op) -> list[Type]:
    source, parts = _is(op.operands[0], TileType), op.attrs["parts"]
    axis = _axis(op, source.rank)
    _need(source.dtype.bits >= 32, Code.DTYPE, f"it needs elements of 32 or 64 bits, found {source.dtype}")
    size = source.shape[axis]
    _need(parts > 0 and size % parts == 0, Code.SHAPE, f"an axis of size {size} does not have {parts} equal parts")
    return [TileType(source.dtype, _with_size(source.shape, axis, size // parts))]


def scan(op: Op) -> list[Type]:
    tiles = [_is(value, TileType) for value in op.operands]
    _need(len({tile.shape for tile in tiles}) == 1, Code.SHAPE, "it needs one or more tiles of one shape")
    _axis(op, tiles[0].rank)
    scalars = [TileType(tile.dtype) for tile in tiles]
    _region(op.regions[0], scalars * 2, scalars)
    return list(tiles)


def fold(op: Op) -> list[Type]:
    scan(op)
    return [TileType(tile.dtype, _with_size(tile.shape, op.attrs["axis"], 1)) for tile in op.operands]


# Global memory


def span(op: Op) -> list[Type]:
    _exactly(op.operands, INDEX)
    return [SpanType(*_positive((op.attrs["size"],)))]


def _indexed(op: Op) -> ArrayType:
    array, indices = _is(op.operands[0], ArrayType), op.operands[1:]
    _need(len(indices) == array.rank, Code.INDEX, f"{array} needs {array.rank} indices, found {len(indices)}")
    for index in indices:
        if not (op.name == "at" and isinstance(index.type, SpanType)):
            integer = isinstance(index.type, TileType) and index.dtype.is_integer
            _need(integer, Code.INDEX, f"{index.type} cannot be an index")
    return array


def at(op: Op) -> list[Type]:
    dtype = _indexed(op).dtype
    shapes = [(i.type.size,) if isinstance(i.type, SpanType) else i.shape for i in op.operands[1:]]
    return [RefType(dtype, tuple(size for shape in shapes for size in shape))]


def pick(op: Op) -> list[Type]:
    return [RefType(_indexed(op).dtype, _common_shape(op.operands[1:]))]


def window(op: Op) -> list[Type]:
    array = _is(op.operands[0], ArrayType)
    _axis(op, array.rank)
    _exactly(op.operands[1:], INDEX)
    return [ArrayType(array.dtype, (None,) * array.rank)]


def stack(op: Op) -> list[Type]:
    arrays = [_is(operand, ArrayType) for operand in op.operands]
    _need(
        len({(each.dtype, each.rank) for each in arrays}) == 1, Code.OPERANDS, "it needs arrays of one dtype and rank"
    )
    if chunk := op.attrs["chunk"]:
        _need(0 < chunk <= MAX_TILE_ELEMENTS, Code.OPERANDS, f"a chunk has 1 to {MAX_TILE_ELEMENTS} elements")
        _need(arrays[0].rank == 1 and not op.attrs["peers"], Code.OPERANDS, "chunks are cut from vectors of one rank")
    return [ArrayType(arrays[0].dtype, (None,) * (1 + arrays[0].rank))]


def flags(op: Op) -> list[Type]:
    pads, *numbers = op.operands
    is_pads = is_peers(pads) and (pads.dtype, _is(pads, ArrayType).rank) == (dtypes.int64, 2)
    _need(is_pads, Code.OPERANDS, "its pads must be a peer array of i64, with one axis on each rank")
    _need(all(each.type == INDEX for each in numbers), Code.DTYPE, "its rank and sizes must be scalars of i64")
    _need(0 < op.attrs["timeout"] <= 1e9, Code.OPERANDS, "its timeout must be above 0 and at most 1e9 seconds")
    return [ArrayType(dtypes.int64, (None,) * (len(numbers) - 1))]


def on_flags(op: Op) -> list[Type]:
    array, *numbers = op.operands
    _need(array.made_by("flags") is not None, Code.OPERANDS, "its first operand must be the result of `flags`")
    _need(all(each.type == INDEX for each in numbers), Code.DTYPE, "its other operands must be scalars of i64")
    spare = _is(array, ArrayType).rank - len(numbers)
    fits = op.name == "barrier" or (spare in (0, -1) if op.name == "signal_flag" else spare >= 0)
    _need(fits, Code.SHAPE, f"the flags have {spare + len(numbers)} axes, and it gives {len(numbers)} positions")
    return [INDEX] * (op.name == "after_flag")


def stride(op: Op) -> list[Type]:
    _axis(op, _is(op.operands[0], ArrayType).rank)
    return [INDEX]


def _array(dtype: dtypes.DType, rank: int) -> ArrayType:
    _need(dtype in dtypes.DTYPES, Code.DTYPE, f"an array holds {dtype} packed, as u8")
    return ArrayType(dtype, (None,) * rank)


def restride(op: Op) -> list[Type]:
    _is(op.operands[0], ArrayType)
    _need(not op.operands[0].made_by("window"), Code.OPERANDS, "take the window after changing the shape or dtype")
    _exactly(op.operands[1:], INDEX)
    _need(len(op.operands) % 2, Code.OPERANDS, "it needs as many strides as sizes")
    return [_array(op.attrs["dtype"], len(op.operands) // 2)]


def subsample(op: Op) -> list[Type]:
    (source, *starts), steps = op.operands, op.attrs["steps"]
    array = _is(source, ArrayType)
    _need(not source.op or source.op.name == "restride", Code.OPERANDS, "it needs a parameter or a `restride`")
    _exactly(starts, INDEX)
    _need(
        len(starts) == len(steps) == array.rank - 1, Code.OPERANDS, f"{array} needs {array.rank - 1} starts and steps"
    )
    _need(steps and all(1 <= step <= MAX_STEP for step in steps), Code.OPERANDS, f"steps must be from 1 to {MAX_STEP}")
    return [ArrayType(array.dtype, (None,) * array.rank)]


def im2col(op: Op) -> list[Type]:
    (source, *counts), made = op.operands, op.operands[0].made_by("subsample")
    _need(made and made.attrs["steps"][0] == 1, Code.OPERANDS, "it needs a `subsample` whose first step is 1")
    array = _is(source, ArrayType)
    _exactly(counts, INDEX)
    _need(3 <= array.rank <= MAX_IM2COL_RANK, Code.OPERANDS, f"its array must have 3 to {MAX_IM2COL_RANK} axes")
    _need(len(counts) == array.rank - 2, Code.OPERANDS, f"{array} needs {array.rank - 2} counts")
    return [ArrayType(array.dtype, (None, None))]


def scratch(op: Op) -> list[Type]:
    _exactly(op.operands, INDEX)
    return [_array(op.attrs["dtype"], len(op.operands))]


def _access(target: Value, mask: Value, values: Sequence[Value]) -> TileType:
    ref = _is(target, RefType)
    _fits(mask, dtypes.bool_, ref.shape)
    for value in values:
        _fits(value, ref.dtype, ref.shape)
    return TileType(ref.dtype, ref.shape)


def load(op: Op) -> list[Type]:
    source, mask, fill = op.operands
    return [_access(source, mask, [fill])]


def store(op: Op) -> list[Type]:
    target, value, mask = op.operands
    _access(target, mask, [value])
    return []


def atomic(op: Op) -> list[Type]:
    target, *values, mask = op.operands
    result, kind = _access(target, mask, values), op.attrs.get("kind", "cas")
    dtype = result.dtype
    on_floats = dtype.is_float and dtype.bits >= 16 and kind in ("add", "minimum", "maximum")
    _need(on_floats or (dtype.is_integer and dtype.bits >= 32), Code.DTYPE, f"there is no atomic {kind} for {dtype}")
    return [result]


# Checks and output


def require(op: Op) -> list[Type]:
    _exactly(op.operands, BOOL)
    return []


def assert_(op: Op) -> list[Type]:
    _fits(op.operands[0], dtypes.bool_, _common_shape(op.operands))
    return []


def print_(op: Op) -> list[Type]:
    for value in op.operands:
        _is(value, TileType)
    try:
        holes = [hole for _, *hole in string.Formatter().parse(op.attrs["format"]) if hole[0] is not None]
    except ValueError as fault:
        raise IllTyped(Code.OPERANDS, f"the format is malformed: {fault}") from None
    matched = len(holes) == len(op.operands) and not any(map(any, holes))
    _need(matched, Code.OPERANDS, f"the format needs one empty {{}} for each of the {len(op.operands)} values")
    return []


# Control flow


def _region(region: Block, args: Sequence[Type], yields: Sequence[Type]) -> None:
    for verb, values, expected in ("receive", region.args, args), ("yield", region.yields, yields):
        found = [value.type for value in values]
        wanted, got = (", ".join(map(str, types)) for types in (expected, found))
        _need(found == list(expected), Code.CARRIED_TYPE, f"the region must {verb} ({wanted}), found ({got})")


def _carriable(values: Sequence[Value]) -> list[Type]:
    for value in values:
        _need(isinstance(value.type, CARRIABLE), Code.CARRIED_TYPE, f"{value.type} cannot be carried or yielded")
    return [value.type for value in values]


def _loop(op: Op, bounds: int, indices: int) -> list[Type]:
    _exactly(op.operands[:bounds], INDEX)
    types = _carriable(op.operands[bounds:])
    _region(op.regions[0], [INDEX] * indices + types, types)
    return types


def grid(op: Op) -> list[Type]:
    axes = len(op.operands) - len(op.regions[0].yields)
    _need(axes > 0, Code.OPERANDS, "it needs at least one axis")
    return _loop(op, axes, axes)


def for_(op: Op) -> list[Type]:
    return _loop(op, 3, 1)


def while_(op: Op) -> list[Type]:
    types = _carriable(op.operands)
    _region(op.regions[0], types, [BOOL])
    _region(op.regions[1], types, types)
    return types


def if_(op: Op) -> list[Type]:
    _exactly(op.operands, BOOL)
    types = _carriable(op.regions[0].yields)
    for region in op.regions:
        _region(region, [], types)
    return types


# Explicit schedules


def phase(op: Op) -> list[Type]:
    _region(op.regions[0], [], [])
    return []


def nothing(op: Op) -> list[Type]:
    return []


def role(op: Op) -> list[Type]:
    _need(op.attrs["warps"] > 0, Code.WARPS, "a role needs at least one warp")
    _need(op.attrs["replicas"] > 0, Code.WARPS, "a role needs at least one replica")
    _region(op.regions[0], [], [])
    return []


def replica(op: Op) -> list[Type]:
    return [INDEX]


def turn(op: Op) -> list[Type]:
    return []


def timestamp(op: Op) -> list[Type]:
    log = _is(op.operands[0], ArrayType)
    fixed = log.rank == 1 and isinstance(log.shape[0], int) and log.shape[0] < 2**31 and log.unit_axis == 0
    message = f"the log must be a dense parameter such as u64[4096], found {log}"
    _need(fixed and log.dtype == dtypes.uint64 and op.operands[0].op is None, Code.OPERANDS, message)
    _need(0 <= op.attrs["site"] < 2**31, Code.OPERANDS, "`site` must be at least 0, and below 2^31")
    _need(op.attrs["blocks"] > 0, Code.OPERANDS, "`blocks` must be at least 1")
    return []


def _buffer(dtype: dtypes.DType, shape: Shape, space: str = "shared") -> SharedType:
    _need(shape, Code.SHAPE, "a buffer needs at least one axis")
    _need(space in SPACES, Code.OPERANDS, f"a buffer's space is {' or '.join(SPACES)}, found {space!r}")
    if space == "tensor":
        _need(len(shape) == 2, Code.SHAPE, f"tensor memory holds matrices, found the shape {shape}")
        message = f"tensor memory holds float32 accumulators and 16-bit first operands, found {dtype}"
        _need(dtype.is_float and dtype.bits in (16, 32), Code.DTYPE, message)
        _need(dtype.bits == 32 or shape[0] > 64, Code.SHAPE, "an operand in tensor memory needs more than 64 rows")
    return SharedType(dtype, _positive(shape), space)


def _outside_tensor_memory(values: Sequence[Value], reason: str) -> None:
    for value in values:
        _need(not value.in_tensor_memory, Code.OPERANDS, f"{value.type} is in tensor memory, where {reason}")


def pipeline(op: Op) -> list[Type]:
    fields = tuple((f.name, _buffer(f.dtype, f.shape, f.space)) for f in op.attrs["fields"])
    laid_out = any(f.layout and f.space == "tensor" for f in op.attrs["fields"])
    _need(not laid_out, Code.LAYOUT, "a field in tensor memory takes no layout")
    _need(op.attrs["depth"] > 0, Code.OPERANDS, "a pipeline needs at least one slot")
    _need(len(dict(fields)) == len(fields) > 0, Code.OPERANDS, "a pipeline needs fields, each with its own name")
    return [PipelineType(op.attrs["name"], fields)]


def take_slot(op: Op) -> list[Type]:
    return [SlotType(_is(op.operands[0], PipelineType))]


def pass_slot(op: Op) -> list[Type]:
    take_slot(op)
    return []


def skip(op: Op) -> list[Type]:
    _exactly(op.operands[1:], INDEX)
    return pass_slot(op)


def field(op: Op) -> list[Type]:
    owner, name = _is(op.operands[0], SlotType).pipeline, op.attrs["name"]
    fields = dict(owner.fields)
    _need(name in fields, Code.UNKNOWN_NAME, f"{owner} has no field `{name}`; it has {', '.join(fields)}")
    return [fields[name]]


def shared(op: Op) -> list[Type]:
    return [_buffer(op.attrs["dtype"], op.attrs["shape"])]


def view(op: Op) -> list[Type]:
    source, steps = _is(op.operands[0], SharedType), op.attrs["steps"]
    _exactly(op.operands[1:], INDEX)
    stepped = len(steps) == source.rank * (len(op.operands) - 1) and all(step >= 0 for step in steps)
    _need(stepped, Code.OPERANDS, "a part needs a step for each axis, none negative, and steps need a part")
    shape = _box(source, op.attrs["starts"], (1,) * source.rank, op.attrs["shape"])
    if source.space == "tensor":
        is_aligned = not any(number % 16 for number in (op.attrs["starts"][1], shape[1], *steps[1:]))
        message = "a view of tensor memory has all of its rows, and starts and ends at multiples of 16 columns"
        _need(is_aligned and shape[0] == source.shape[0] and not any(steps[:1]), Code.INDEX, message)
    return [replace(source, shape=shape)]


def read(op: Op) -> list[Type]:
    buffer = _is(op.operands[0], SharedType)
    return [TileType(buffer.dtype, buffer.shape)]


def write(op: Op) -> list[Type]:
    buffer = _is(op.operands[0], SharedType)
    _fits(op.operands[1], buffer.dtype, buffer.shape)
    return []


def rescale(op: Op) -> list[Type]:
    buffer = _accumulator(op.operands[0])
    _fits(op.operands[1], buffer.dtype, (buffer.shape[0], 1))
    return []


def copy_async(op: Op) -> list[Type]:
    _outside_tensor_memory(op.operands, "no copy reaches; use `read` or `write`")
    source, target = (_either(value, RefType, SharedType) for value in op.operands)
    _need(type(source) is not type(target), Code.OPERANDS, "it copies between global and shared memory")
    _need(source.dtype == target.dtype, Code.DTYPE, f"cannot copy {source.dtype} to {target.dtype}")
    loads = isinstance(source, RefType)
    ref, buffer = (source, target) if loads else (target, source)
    fits = buffer.shape in (ref.shape, as_rows(ref.shape))
    _need(fits, Code.SHAPE, f"cannot copy shape {source.shape} to {target.shape}")
    _need(loads or not op.attrs["multicast"], Code.OPERANDS, "only a copy from global memory can be multicast")
    along = op.attrs["along"]
    _need(along == -1 or (along >= 0 and op.attrs["multicast"]), Code.OPERANDS, "`along` is a multicast's grid axis")
    if op.attrs["add"]:
        _is(op.operands[1], RefType)
        dtype = target.dtype
        _need(dtype.bits >= (16 if dtype.is_float else 32), Code.DTYPE, f"there is no atomic add for {dtype}")
    return [TokenType()]


def dot_async(op: Op) -> list[Type]:
    a, b = _either(op.operands[0], SharedType, TileType), _is(op.operands[1], SharedType)
    acc = _either(op.operands[2], TileType, FutureType) if len(op.operands) > 2 else None
    _outside_tensor_memory(op.operands, "only `dot_into` multiplies")
    return [FutureType(*_matmul(op, a, b, acc))]


def _accumulator(value: Value) -> SharedType:
    is_one = value.in_tensor_memory and value.dtype == dtypes.float32
    _need(is_one, Code.OPERANDS, f"expected a float32 buffer in tensor memory, found {value.type}")
    return _is(value, SharedType)


def dot_into(op: Op) -> list[Type]:
    a, b = (_is(value, SharedType) for value in op.operands[:2])
    _exactly(op.operands[3:4], BOOL)
    is_plain = a.dtype.is_fp8 or (a.dtype.is_float and a.dtype.bits == 16) or op.attrs["precision"] == "tf32"
    _need(is_plain or op.operands[4:], Code.DTYPE, f"it takes 16-bit floats, fp8 or tf32, found {a.dtype}")
    may_be_there = a.dtype.bits == 16
    _outside_tensor_memory([*op.operands[may_be_there:2], *op.operands[4:]], "only a 16-bit first operand may be")
    _matmul(op, a, b, _accumulator(op.operands[2]))
    return []


def await_(op: Op) -> list[Type]:
    if isinstance(op.operands[0].type, TokenType):
        return []
    future = _is(op.operands[0], FutureType)
    return [TileType(future.dtype, future.shape)]


def retire(op: Op) -> list[Type]:
    _is(op.operands[0], FutureType)
    return []


def ready(op: Op) -> list[Type]:
    if not op.operands:
        return [TokenType()]
    tile = _is(op.operands[0], TileType)
    _need(tile.rank == 2, Code.SHAPE, f"a future holds a matrix, found {tile}")
    return [FutureType(tile.dtype, tile.shape)]


def convert(op: Op) -> list[Type]:
    return [_is(op.operands[0], TileType)]
