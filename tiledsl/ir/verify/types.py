"""Checks that operations match their declarations, and that each value is defined once, before its uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real

from tiledsl.diagnostics import Code, Diagnostic, Error, Location, Related, error
from tiledsl.ir.builder import result_types
from tiledsl.ir.dtypes import DTYPES, SCALARS, DType
from tiledsl.ir.layouts import SharedLayout
from tiledsl.ir.limits import MAX_NESTING, MAX_OPERATIONS
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, REQUIRED
from tiledsl.ir.types import INDEX, ArrayType, Field

_KINDS: dict[str, Callable[[object], bool]] = {
    "int": lambda value: isinstance(value, Integral),
    "ints": lambda value: isinstance(value, tuple) and all(isinstance(item, Integral) for item in value),
    "bool": lambda value: isinstance(value, bool),
    "number": lambda value: isinstance(value, Real),
    "string": lambda value: isinstance(value, str),
    "word": lambda value: isinstance(value, str),
    "dtype": lambda value: isinstance(value, DType),
    "fields": lambda value: isinstance(value, tuple) and all(isinstance(item, Field) for item in value),
    "shared_layout": lambda value: isinstance(value, SharedLayout | None),
    "python": lambda value: True,
}
_COPIES = 8
"""How many constants, references and fields there may be for each other operation. Text repeats them at each use."""


def check_size(kernel: KernelIR) -> Diagnostic | None:
    """This does not recurse, so it can guard the checks that do."""
    pending, weight = [(kernel.body, 0)], 0
    while pending:
        block, depth = pending.pop()
        for op in block.ops:
            weight += 1 if op.name in ("constant", "at", "field") else _COPIES
            if weight > _COPIES * MAX_OPERATIONS:
                message = f"the kernel has more than {MAX_OPERATIONS} operations"
                return Diagnostic(Code.LIMIT, message, kernel.location, "use a loop in place of unrolling")
            if op.regions and depth == MAX_NESTING:
                return Diagnostic(Code.LIMIT, f"blocks are nested more than {MAX_NESTING} deep", op.location)
            pending += [(region, depth + 1) for region in op.regions]
    return None


def check_types(kernel: KernelIR) -> tuple[list[Diagnostic], set[Op]]:
    """The errors, and the operations whose operands and attributes later checks cannot rely on."""
    checker = _Checker()
    checker.found += [Diagnostic(Code.STRUCTURE, fault, kernel.location) for fault in _signature_faults(kernel)]
    checker.define([*kernel.params, *kernel.sizes.values()], None, kernel.location)
    checker.block(kernel.body, kernel.location)
    return checker.found, checker.malformed


def _signature_faults(kernel: KernelIR) -> Iterator[str]:
    if kernel.body.args or kernel.body.yields:
        yield "a kernel's body neither receives nor yields values"
    earlier: dict[str | None, Value] = {}
    named: set[str] = set()
    for param in kernel.params:
        if not param.name or param.name in earlier:
            yield f"each parameter needs a name of its own, found {param.name!r}"
        if isinstance(param.type, ArrayType):
            named.update(size for size in param.type.shape if isinstance(size, str))
            yield from (f"parameter `{param.name}`: {fault}" for fault in _array_faults(param.type, earlier))
        elif param.is_scalar and param.dtype not in SCALARS:
            yield f"parameter `{param.name}` cannot be a scalar of {param.dtype}; pass a float32, and convert it"
        elif not param.is_scalar:
            yield f"parameter `{param.name}` must be an array or a scalar, found {param.type}"
        earlier[param.name] = param
    for name in sorted(named):
        if name not in kernel.sizes or kernel.sizes[name].type != INDEX:
            yield f"the size `{name}` must be an {INDEX} among the kernel's sizes"


def _array_faults(array: ArrayType, earlier: dict[str | None, Value]) -> Iterator[str]:
    if any(size is None or (isinstance(size, int) and size < 0) for size in array.shape):
        yield f"each size must be a name or a number from 0 up, found {array}"
    if array.dtype not in DTYPES:
        yield f"an array holds {array.dtype} packed, as u8"
    if array.unit_axis is not None and not 0 <= array.unit_axis < array.rank:
        yield f"its unit axis is {array.unit_axis}, but its rank is {array.rank}"
    if array.unit_axis is None and (array.aligned or array.whole or array.even):
        yield "`aligned`, `whole` and `even` need a `unit_axis`"
    if array.mappable and not array.aligned:
        yield "`mappable` needs `aligned`"
    if array.same_as is not None:
        twin = earlier[array.same_as].type if array.same_as in earlier else None
        if not (isinstance(twin, ArrayType) and (twin.dtype, twin.rank) == (array.dtype, array.rank)):
            yield f"`same_as` must name an earlier array of the same dtype and rank, found `{array.same_as}`"


def _check_declaration(op: Op) -> None:
    if op.name not in OPERATIONS:
        raise error(Code.UNKNOWN_NAME, f"there is no operation `{op.name}`", op.location)
    for attribute in OPERATIONS[op.name].attributes:
        value = op.attrs.get(attribute.name, REQUIRED)
        if value is not REQUIRED and not _KINDS[attribute.kind](value):
            message = f"`{op.name}`: `{attribute.name}` must be of kind {attribute.kind}, found {value!r}"
            raise error(Code.OPERANDS, message, op.location)
    expected, found = result_types(op), [result.type for result in op.results]
    if expected != found:
        gives, has = (", ".join(map(str, types)) for types in (expected, found))
        raise error(Code.DTYPE, f"`{op.name}` gives ({gives}), but its results are ({has})", op.location)


def _describe(value: Value) -> str:
    return f"`{value.name}`" if value.name else f"the result of `{value.op.name}`" if value.op else "an argument"


class _Checker:
    def __init__(self) -> None:
        self.found: list[Diagnostic] = []
        self.malformed: set[Op] = set()
        self.defined: set[Value] = set()
        self.in_scope: set[Value] = set()

    def define(self, values: Sequence[Value], op: Op | None, location: Location | None) -> None:
        for value in values:
            if value in self.defined:
                self.found.append(Diagnostic(Code.STRUCTURE, f"{_describe(value)} is defined twice", location))
            elif value.op is not op:
                message = f"{_describe(value)} does not point back to what defines it"
                self.found.append(Diagnostic(Code.STRUCTURE, message, location))
            self.defined.add(value)
            self.in_scope.add(value)

    def use(self, values: Sequence[Value], location: Location | None) -> None:
        for value in dict.fromkeys(values):
            if value not in self.in_scope:
                how = "outside the block that defines it" if value in self.defined else "before it is defined"
                origin = value.op.location if value.op else None
                related = (Related(origin, "defined here"),) if origin else ()
                self.found.append(
                    Diagnostic(Code.UNKNOWN_NAME, f"{_describe(value)} is used {how}", location, related=related)
                )

    def block(self, block: Block, location: Location | None) -> None:
        self.define(block.args, None, location)
        for op in block.ops:
            self.use(op.operands, op.location)
            for region in op.regions:
                self.block(region, op.location)
            try:
                _check_declaration(op)
            except Error as fault:
                self.found += fault.diagnostics
                self.malformed.add(op)
            self.define(op.results, op, op.location)
        self.use(block.yields, location)
        self.in_scope.difference_update(block.args, (result for op in block.ops for result in op.results))
