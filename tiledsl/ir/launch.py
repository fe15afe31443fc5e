"""The launch description: all that a launcher needs to run a cubin, as data.

Whatever depends on the arguments is an `Expression`: a list of steps, each of which may use earlier ones, and of which
the last is the result. `cdiv(a.shape[0], 128)` is

    (Step("size", int64, ("a", 0)), Step("constant", int64, (128,)), Step("cdiv", int64, (0, 1)))
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiledsl.diagnostics import Location
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import KernelIR, Op, Value, owns_members, root_array
from tiledsl.ir.phases import is_one_launch, placed_phases
from tiledsl.ir.ranks import peer_arrays
from tiledsl.ir.table import COMPARISONS, OPERATIONS, is_elementwise, is_global_write, is_reference
from tiledsl.ir.types import ArrayType, TileType


class Step(NamedTuple):
    """One of `argument (name)`, `size (array, axis)`, `stride (array, axis)` in elements, `constant (value)`, or an
    elementwise operation of the table with its default attributes, whose inputs are the numbers of earlier steps."""

    name: str
    dtype: dtypes.DType
    inputs: tuple[Any, ...]


Expression = tuple[Step, ...]
TILE_COUNTER = "grid.tickets"
"""The workspace that holds the dynamic tile scheduler's counter. A launch leaves it at zero."""
PHASE_COUNTERS = "phase.counters"
"""Likewise, the counters that the phases of one launch signal."""


@dataclass(frozen=True)
class Argument:
    name: str
    type: ArrayType | TileType
    written: bool = False
    alignment: int = 1
    """In bytes, of the address of an array with elements: the widest dtype that the kernel views it as."""


@dataclass(frozen=True)
class Check:
    condition: Expression
    message: str
    location: Location | None = None


@dataclass(frozen=True)
class Workspace:
    """A row-major array that the launcher allocates for one call. Sizes below zero count as zero."""

    name: str
    dtype: dtypes.DType
    sizes: tuple[Expression, ...]
    zero: bool


@dataclass(frozen=True)
class ScalarParameter:
    """Passed as the bytes of its expression's dtype; a bool takes one byte."""

    value: Expression


@dataclass(frozen=True)
class AddressParameter:
    array: str
    """An argument or a workspace."""


@dataclass(frozen=True)
class TensorMapParameter:
    """A TMA descriptor of an argument. `axes`, `extents` and `box` go innermost first.

    TMA cannot encode an empty array, so an extent below 1 is encoded as 1, and a null address as any aligned one. The
    kernel then keeps its boxes outside the map.
    """

    array: str
    axes: tuple[int, ...]
    extents: tuple[Expression, ...]
    box: tuple[int, ...]
    swizzle: int
    adds: bool = False
    """The map must name the array's own dtype. Otherwise any dtype of that width serves."""
    offset: bool = False
    """Two more dimensions follow, with the strides `OFFSET_STRIDES`, through which the kernel adds any multiple of 16
    bytes to the address. An axis of at most one element then has the first of those strides."""
    view: dtypes.DType | None = None
    strides: tuple[Expression, ...] = ()
    """For a `restride` of the argument: its dtype, and its strides in bytes along all of `axes` but the first."""
    steps: tuple[int, ...] = ()
    """The traversal strides, unless all are 1: a box then takes every so many positions of each axis."""
    corners: tuple[Expression, ...] = ()
    """For im2col mode: the lower corner of the bounding box, and then the upper. `box` is its channels and pixels."""

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.extents + self.strides + self.corners


MAX_MAP_STRIDE_BYTES = 1 << 40
MAX_MAP_SIZE = (1 << 31) - 1024
"""A kernel clamps a coordinate that is too large to just below 2^31, which must lie outside every map."""
OFFSET_EXTENT = 1 << 30
OFFSET_STRIDES = (16, 16 * OFFSET_EXTENT)
"""Together they span 64 bits. Addresses wrap, so an offset may be negative."""


Parameter = ScalarParameter | AddressParameter | TensorMapParameter


@dataclass(frozen=True)
class Launch:
    symbol: str
    parameters: tuple[Parameter, ...]
    grid: tuple[Expression, ...]
    """The count of each axis. If any is below 1, nothing is launched."""
    resident: int
    """At most this many blocks for each SM; 0 for no limit. Any number of blocks covers the whole grid."""
    threads: int
    shared_bytes: int
    cluster: int = 1
    """The number of blocks must be a multiple of this, and the product of `grid` is. The cubin declares the size."""
    dependent: bool = False
    """PDL: it waits by itself for the previous kernel in the stream, so it may be launched while that one runs."""
    cooperative: bool = False
    """Its blocks wait for each other, so all must be resident. If the driver refuses so many, fewer will do."""


@dataclass(frozen=True)
class Repeat:
    """A loop over `range`, whose `body` has the numbers of launches. Expressions there take `index` as an argument."""

    index: str
    start: Expression
    stop: Expression
    step: Expression
    body: tuple[int | Repeat, ...]


@dataclass(frozen=True)
class Interface:
    """What a call must satisfy, on every back end."""

    name: str
    arguments: tuple[Argument, ...]
    checks: tuple[Check, ...]
    workspaces: tuple[Workspace, ...]
    location: Location | None = None


@dataclass(frozen=True)
class LaunchDescription:
    interface: Interface
    arch: str
    launches: tuple[Launch, ...]
    program: tuple[int | Repeat, ...] = ()
    """The order of the launches, if there are several. The first that runs is never `dependent`."""


class Expressions:
    """Turns the scalars of a kernel that depend only on its arguments into expressions."""

    def __init__(self, kernel: KernelIR, indices: Mapping[Value, str] | Iterable[Value] = ()) -> None:
        """The `indices` of loops around phases count as arguments too, under their own names or those given."""
        scalars = {p: p.name for p in kernel.params if p.is_scalar and p not in kernel.indices}
        scalars |= indices if isinstance(indices, Mapping) else {index: index.name for index in indices}
        self._leaves = {value: Step("argument", value.dtype, (name,)) for value, name in scalars.items()}
        for param in reversed(kernel.params):
            if isinstance(param.type, ArrayType):
                for axis, size in enumerate(param.type.shape):
                    if isinstance(size, str):
                        self._leaves[kernel.sizes[size]] = Step("size", dtypes.int64, (param.name, axis))
        self._known = set(self._leaves)
        for op in kernel.body.walk():
            declaration = OPERATIONS[op.name]
            if (dtype := op.attrs.get("dtype")) and dtype.is_narrow and not dtype.is_fp8:
                continue  # No launcher computes with the formats of block scaling.
            if op.name == "constant":
                self._leaves[op.result] = Step("constant", op.result.dtype, (op.attrs["value"],))
            elif op.name == "stride" and op.operands[0].op is None:
                self._leaves[op.result] = Step("stride", dtypes.int64, (op.operands[0].name, op.attrs["axis"]))
            elif not (
                declaration.name in is_elementwise
                and all(a.name == "dtype" or op.attrs[a.name] == a.default for a in declaration.attributes)
                and self._known.issuperset(op.operands)
            ):
                continue
            self._known.add(op.result)

    def knows(self, value: Value) -> bool:
        return value in self._known

    def of(self, value: Value) -> Expression:
        steps: dict[str, tuple[int, Step]] = {}
        numbers: dict[Value, int] = {}
        pending = [value]
        while pending:
            top = pending[-1]
            operands = [] if top in self._leaves or top.op is None else top.op.operands
            if missing := [operand for operand in operands if operand not in numbers]:
                pending += reversed(missing)
                continue
            step = self._leaves.get(top)
            if step is None:
                assert top.op, f"{top} is not known at launch"
                step = Step(top.op.name, top.dtype, tuple(numbers[operand] for operand in operands))
            # Keyed by spelling, since 0.0 and -0.0 compare equal.
            numbers[pending.pop()] = steps.setdefault(repr(step), (len(steps), step))[0]
        return tuple(step for _, step in steps.values())


def constant_expression(number: int) -> Expression:
    return (Step("constant", dtypes.int64, (number,)),)


def combine(name: str, left: Expression, right: Expression) -> Expression:
    """The expression that applies a binary operation to two others."""
    leaves = ("argument", "size", "stride", "constant")
    moved = [s if s.name in leaves else s._replace(inputs=tuple(i + len(left) for i in s.inputs)) for s in right]
    return (
        *left,
        *moved,
        Step(
            name, dtypes.bool_ if name in COMPARISONS else left[-1].dtype, (len(left) - 1, len(left) + len(right) - 1)
        ),
    )


def workspace_names(kernel: KernelIR) -> dict[Value, str]:
    """A name, unlike any parameter's, for each scratch array. In a phase, it is the one in the whole kernel."""
    ops = [op for op in kernel.body.ops if op.name == "scratch"]
    return {op.result: op.attrs["name"] or f"scratch.{number}" for number, op in enumerate(ops)}


def memory_name(kernel: KernelIR, array: Value) -> str:
    """Of a scratch array, or of the first parameter that is the same array as this one."""
    if (stack := array.made_by("stack")) and owns_members(stack):
        return memory_name(kernel, stack.operands[0])
    if array.op:
        return workspace_names(kernel).get(array, array.op.name)
    twin = next((each for each in kernel.params if each.name == getattr(array.type, "same_as", None)), None)
    return memory_name(kernel, twin) if twin else str(array.name)


def written_arrays(kernel: KernelIR) -> set[Value]:
    """The parameters, scratch arrays and peer arrays that a kernel may write, on any rank."""
    targets = dict.fromkeys(is_global_write, 0) | {"copy_async": 1}
    operands = (op.operands[targets[op.name]] for op in kernel.body.walk() if op.name in targets)
    logs = {op.operands[0] for op in kernel.body.walk() if op.name == "timestamp"}
    shared = {array for op in peer_arrays(kernel) for array in (op.result, *op.operands)}
    roots = {root_array(operand) for operand in operands if operand.made_by(*is_reference)}
    chunked = (stack for root in roots if (stack := root.made_by("stack")) and stack.attrs["chunk"])
    return logs | shared | roots | {member for stack in chunked for member in stack.operands}


def _likeness(stack: Op) -> Iterator[Check]:
    first, *others = stack.operands
    assert isinstance(first.type, ArrayType)
    if stack.attrs["chunk"]:
        for each in stack.operands:
            size, stride = ((Step(x, dtypes.int64, (each.name, 0)),) for x in ("size", "stride"))
            is_dense = combine("or", combine("eq", stride, one := constant_expression(1)), combine("le", size, one))
            yield Check(is_dense, f"`{each.name}`, which is cut into chunks, is contiguous", stack.location)
        return
    for other, axis in itertools.product(others, range(first.type.rank)):
        (size, theirs), strides = (
            [(Step(x, dtypes.int64, (y.name, axis)),) for y in (first, other)] for x in ("size", "stride")
        )
        steps_alike = combine("or", combine("eq", *strides), combine("le", size, constant_expression(1)))
        message = f"`{first.name}` and `{other.name}`, which an index picks among, have the same shape and strides"
        yield Check(combine("and", combine("eq", size, theirs), steps_alike), message, stack.location)


def interface_of(kernel: KernelIR) -> Interface:
    expressions, written = Expressions(kernel, kernel.indices), written_arrays(kernel)
    views = [op.result for op in kernel.body.walk() if op.name == "restride"]
    arguments = []
    for param in kernel.params:
        assert param.name and isinstance(param.type, ArrayType | TileType)
        widest = max(array.dtype.itemsize for array in (param, *views) if root_array(array) is param)
        arguments.append(Argument(param.name, param.type, param in written, widest))
    checks = tuple(
        Check(expressions.of(op.operands[0]), op.attrs["message"], op.location)
        for op in kernel.body.ops
        if op.name == "require"
    )
    stacks = {tuple(op.operands): op for op in kernel.body.walk() if op.name == "stack"}
    checks += tuple(check for op in stacks.values() for check in _likeness(op))
    workspaces = tuple(
        Workspace(name, array.dtype, tuple(map(expressions.of, array.op.operands)), array.op.attrs["zero"])
        for array, name in workspace_names(kernel).items()
        if array.op
    )
    phases = [op for op, _ in placed_phases(kernel.body) if op.name == "phase"]
    if (kernel.traversal and kernel.traversal.dynamic) or any(op.attrs["dynamic"] for op in phases):
        workspaces += (Workspace(TILE_COUNTER, dtypes.uint64, (), zero=True),)
    if is_one_launch(kernel):
        workspaces += (Workspace(PHASE_COUNTERS, dtypes.uint64, (constant_expression(len(phases) + 1),), zero=True),)
    return Interface(kernel.name, tuple(arguments), checks, workspaces, kernel.location)
