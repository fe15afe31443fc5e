"""Building well-typed IR. The builder checks each operation as it appends it.

For example:

    builder = Builder(block)
    total = builder.emit("add", x, builder.constant(1.0, float32))
    body = Block([Value(INDEX), Value(total.type)])
    with builder.inside(body):
        body.yields = [builder.emit("mul", body.args[1], total)]
    (power,) = builder.op("for", [start, stop, step, total], regions=[body]).results
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tiledsl.diagnostics import Code, Location, error
from tiledsl.ir import dtypes
from tiledsl.ir.limits import check_tile_size
from tiledsl.ir.nodes import Block, Number, Op, Value
from tiledsl.ir.rules import IllTyped
from tiledsl.ir.table import OPERATIONS, REQUIRED, Declaration
from tiledsl.ir.types import Shaped, Type


def result_types(op: Op) -> list[Type]:
    """Check one operation against its declaration, and raise an `Error` at its location if it is ill-typed."""
    declaration = OPERATIONS[op.name]
    try:
        _check_form(op, declaration)
        types = declaration.rule(op)
    except IllTyped as fault:
        raise error(fault.code, f"`{op.name}`: {fault}", op.location) from None
    for result in types:
        if isinstance(result, Shaped):
            check_tile_size(result.shape, op.location)
    return types


def _check_form(op: Op, declaration: Declaration) -> None:
    counts = [operand.count for operand in declaration.operands]
    if len(op.operands) < counts.count("one") or ("many" not in counts and len(op.operands) > len(counts)):
        names = ", ".join(operand.name for operand in declaration.operands)
        raise IllTyped(Code.OPERANDS, f"it takes ({names}), found {len(op.operands)} operands")
    if len(op.regions) != declaration.regions:
        raise IllTyped(Code.STRUCTURE, f"it takes {declaration.regions} regions, found {len(op.regions)}")
    for name in op.attrs.keys() - {attribute.name for attribute in declaration.attributes}:
        raise IllTyped(Code.OPERANDS, f"it has no attribute `{name}`")
    for attribute in declaration.attributes:
        value = op.attrs.get(attribute.name, REQUIRED)
        if value is REQUIRED:
            raise IllTyped(Code.OPERANDS, f"it needs the attribute `{attribute.name}`")
        if attribute.choices and value not in attribute.choices:
            choices = ", ".join(attribute.choices)
            raise IllTyped(Code.OPERANDS, f"`{attribute.name}` must be one of {choices}, found {value!r}")


class Builder:
    """Appends operations to `block`, each marked with `location`."""

    def __init__(self, block: Block, location: Location | None = None) -> None:
        self.block = block
        self.location = location

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, location = self.block, self.location
        self.block = block
        try:
            yield block
        finally:
            self.block, self.location = outer, location

    def op(
        self,
        name: str,
        operands: Sequence[Value] = (),
        attrs: Mapping[str, Any] | None = None,
        regions: Sequence[Block] = (),
    ) -> Op:
        """Append an operation. Attributes and trailing operands that have defaults may be left out."""
        declaration = OPERATIONS[name]
        operands = list(operands)
        for position, operand in enumerate(declaration.operands):
            if position == len(operands) and operand.default is not None and isinstance(operands[0].type, Shaped):
                dtype = dtypes.bool_ if isinstance(operand.default, bool) else operands[0].dtype
                operands.append(self.constant(operand.default, dtype))
        defaults = {attribute.name: attribute.default for attribute in declaration.attributes}
        op = Op(name, operands, defaults | dict(attrs or {}), list(regions), location=self.location)
        op.results = [Value(result, op=op) for result in result_types(op)]
        self.block.ops.append(op)
        return op

    def append(self, name: str, operands: Sequence[Value], attrs: dict[str, Any], types: Sequence[Type]) -> Op:
        """Append an operation without regions that is known to have results of these types."""
        op = Op(name, list(operands), attrs, location=self.location)
        op.results = [Value(result, op=op) for result in types]
        self.block.ops.append(op)
        return op

    def emit(self, name: str, /, *operands: Value, **attrs: Any) -> Value:
        """Append an operation that has one result, and give that."""
        return self.op(name, operands, attrs).result

    def constant(self, value: Number, dtype: dtypes.DType = dtypes.int64) -> Value:
        if dtype.is_float:
            value = float(value)
        elif isinstance(value, int) and value in (0, 1):
            value = bool(value) if dtype.kind == "bool" else int(value)
        return self.emit("constant", value=value, dtype=dtype)
