"""What must hold between the parts of a launch description, so that a launcher can follow one that it has read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from tiledsl.diagnostics import Error
from tiledsl.ir import dtypes
from tiledsl.ir.builder import Builder
from tiledsl.ir.launch import (
    AddressParameter,
    Expression,
    Launch,
    LaunchDescription,
    Repeat,
    ScalarParameter,
    TensorMapParameter,
)
from tiledsl.ir.limits import MAX_STEP
from tiledsl.ir.nodes import Block, Value
from tiledsl.ir.table import OPERATIONS, is_elementwise
from tiledsl.ir.types import ArrayType, TileType

Types = Mapping[str, ArrayType | TileType]


class Malformed(Exception):
    pass


def need(condition: object, complaint: str) -> None:
    if not condition:
        raise Malformed(complaint)


def check_description(description: LaunchDescription) -> None:
    interface = description.interface
    names = [*(argument.name for argument in interface.arguments), *(each.name for each in interface.workspaces)]
    need(len(set(names)) == len(names), "two arguments or workspaces have one name")
    types: dict[str, ArrayType | TileType] = {}
    for argument in interface.arguments:
        name, found = argument.name, argument.type
        need(argument.alignment in (1, 2, 4, 8, 16), f"`{name}` has a bad alignment")
        if isinstance(found, TileType):
            need(not found.shape and not argument.written, f"`{name}` is neither an array nor a scalar")
        else:
            need(all(isinstance(n, str) or 0 <= (-1 if n is None else n) < 1 << 63 for n in found.shape), "a bad size")
            need(found.unit_axis in (None, *range(found.rank)), f"`{name}` has no axis {found.unit_axis}")
            need(found.same_as is None or _rank(types, found.same_as) == found.rank, f"`{name}` has a bad `same_as`")
        types[name] = found
    for check in interface.checks:
        need(_dtype_of(check.condition, types) is dtypes.bool_, "a check is not a bool")
    for workspace in interface.workspaces:
        _check_counts(workspace.sizes, types)
    arrays = {name for name in names if not isinstance(types.get(name), TileType)}
    numbers = list(_check_program(description.program or range(len(description.launches)), description, types, arrays))
    need(numbers == list(range(len(description.launches))), "the program must name each launch once, in order")
    need(
        len(numbers) == 1 or not any(each.cooperative for each in description.launches),
        "a cooperative launch is not alone",
    )


def _check_program(
    steps: Sequence[int | Repeat], description: LaunchDescription, types: Types, arrays: set[str]
) -> Iterator[int]:
    for each in steps:
        if isinstance(each, int):
            need(0 <= each < len(description.launches), f"there is no launch {each}")
            _check_launch(description.launches[each], types, arrays)
            yield each
            continue
        bounds = each.start, each.stop, each.step
        need(all(_dtype_of(bound, types) is dtypes.int64 for bound in bounds), "a loop's bound is not an int64")
        need(each.index not in (*types, *arrays), "a loop's index has the name of an argument")
        inner = {**types, each.index: TileType(dtypes.int64)} if each.index else types
        yield from _check_program(each.body, description, inner, arrays)


def _rank(types: Types, name: object) -> int:
    found = types.get(name) if isinstance(name, str) else None
    if not isinstance(found, ArrayType):
        raise Malformed(f"there is no array {name!r}")
    return found.rank


def _check_counts(expressions: tuple[Expression, ...], types: Types) -> None:
    need(all(_dtype_of(expression, types).is_integer for expression in expressions), "a count is not an integer")


def _check_launch(launch: Launch, types: Types, arrays: set[str]) -> None:
    need(re.fullmatch(r"[\w$]+", launch.symbol, re.ASCII), "a kernel's symbol is not a name")
    numbers = {"threads": (1, 1024), "shared_bytes": (0, 1 << 24), "resident": (0, 1024), "cluster": (1, 1024)}
    for field, (least, most) in numbers.items():
        need(least <= getattr(launch, field) <= most, f"`{field}` is not from {least} to {most}")
    _check_counts(launch.grid, types)
    for parameter in launch.parameters:
        if isinstance(parameter, ScalarParameter):
            _dtype_of(parameter.value, types)
        elif isinstance(parameter, AddressParameter):
            need(parameter.array in arrays, f"there is no array {parameter.array!r}")
        else:
            _check_map(parameter, types)


def _check_map(parameter: TensorMapParameter, types: Types) -> None:
    axes, rank = parameter.axes, _rank(types, parameter.array)
    most = 5 - 2 * parameter.offset
    need(1 <= len(axes) == len(parameter.extents) <= most, "a tensor map has a bad rank")
    need(len(parameter.box) == (2 if parameter.corners else len(axes)), "a tensor map has a bad rank")
    need(len(parameter.corners) in (0, 2 * len(axes) - 4), "a tensor map has bad corners")
    is_stepped = len(parameter.steps) == len(axes) and not parameter.offset
    need(is_stepped or not (parameter.steps or parameter.corners), "a tensor map has bad steps")
    need(all(1 <= step <= MAX_STEP for step in parameter.steps), "a tensor map has bad steps")
    need(len(parameter.strides) == (len(axes) - 1) * bool(parameter.view), "a tensor map has bad strides")
    lacks = f"a tensor map has an axis that `{parameter.array}` lacks"
    need(len(set(axes)) == len(axes) and (parameter.view or all(0 <= axis < rank for axis in axes)), lacks)
    need(all(1 <= side <= 256 for side in parameter.box), "a tensor map has a bad box")
    need(parameter.swizzle in (0, 32, 64, 128), "a tensor map has a bad swizzle")
    _check_counts(parameter.expressions, types)


def _dtype_of(expression: Expression, types: Types) -> dtypes.DType:
    """Each operation is checked by its own rule in the IR's table."""
    need(expression, "an expression has no steps")
    builder, values = Builder(Block()), list[Value]()
    for name, dtype, inputs in expression:
        kinds = tuple(map(type, inputs))
        if name == "argument":
            right = kinds == (str,) and types.get(inputs[0]) == TileType(dtype)
        elif name in ("size", "stride"):
            right = kinds == (str, int) and 0 <= inputs[1] < _rank(types, inputs[0]) and dtype is dtypes.int64
        elif name == "constant" and dtype.is_float:
            right = kinds == (float,) or (kinds == (int,) and abs(inputs[0]) < 1 << 64)
        elif name == "constant":
            right = kinds in ((int,), (bool,)) and dtype.limits[0] <= inputs[0] <= dtype.limits[1]
        else:
            need(name in OPERATIONS and name in is_elementwise, f"an expression has the unknown step {name[:40]!r}")
            need(all(type(n) is int and 0 <= n < len(values) for n in inputs), f"`{name}` must use earlier steps")
            attrs = {a.name: dtype for a in OPERATIONS[name].attributes if a.name == "dtype"}
            try:
                right = builder.emit(name, *(values[n] for n in inputs), **attrs).dtype is dtype
            except Error as fault:
                raise Malformed(fault.diagnostics[0].message) from None
        need(right, f"an expression has a wrong `{name}`")
        values.append(Value(TileType(dtype)))
    return expression[-1].dtype
