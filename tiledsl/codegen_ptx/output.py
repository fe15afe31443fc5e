"""`print`, by the device's `vprintf`, and `assert`, which is checked only when debugging."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from functools import partial

from tiledsl.codegen_ptx import casts, elements, maths
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Emitter, Reg
from tiledsl.codegen_ptx.shared_scratch import Place, staged_in_scratch
from tiledsl.diagnostics import Location
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Op, Value

_MAX_ARGUMENTS = 32
"""The most that the device's `printf` takes."""


def _printf(code: Emitter, template: str, arguments: Sequence[Reg]) -> None:
    place = code.allocate(f"[{max(len(arguments), 1)} x i64]")
    for number, argument in enumerate(arguments):
        slot = code.instruction("ptr", f"getelementptr i64, ptr {place}, i32 {number}")
        code.statement(f"store {argument}, {slot}")
    code.call("i32", "vprintf", code.string(template), Reg(code, "ptr", place), pure=False)


def _argument(element: Reg, dtype: DType) -> tuple[str, Reg]:
    code = element.code
    if dtype.is_float:
        wide = casts.convert(element, dtype, dtypes.float64)
        # C prints the sign of a NaN, which means nothing.
        return "%g", code.select(maths.compare("uno", wide), elements.constant(code, math.nan, dtypes.float64), wide)
    if dtype == dtypes.bool_:
        return "%s", code.select(element, code.string("True"), code.string("False"))
    return ("%lld" if dtype.kind == "int" else "%llu"), element.resize("i64", signed=dtype.kind == "int")


def _print_tile(context: Context, tile: Value, prints: Reg) -> None:
    code, rank = context.code, len(tile.shape)
    for held, place in staged_in_scratch(context, tile):

        def print_round(held: range = held, place: Place = place) -> None:
            with code.loop(code.integer(held.start), held.stop) as position:
                opening, closing = code.string(", "), code.string("")
                for depth in range(1, rank + 1):
                    group = math.prod(tile.shape[-depth:])
                    separator = "" if depth == rank else ", "
                    opening = code.select((position % group).equals(0), code.string(separator + "[" * depth), opening)
                    closing = code.select(((position + 1) % group).equals(0), code.string("]" * depth), closing)
                hole, argument = _argument(elements.load("shared", place(position)[0], 1, tile.dtype)[0], tile.dtype)
                _printf(code, f"%s{hole}%s", [opening, argument, closing])

        code.branch(prints, print_round)


@lowers("print")
def _print(context: Context, op: Op) -> None:
    """Scalars and text go out in one call, so that lines from different blocks do not mix."""
    values, prints = iter(op.operands), context.role.leader & context.role.is_real
    if not any(outer.name == "grid" for outer in context.uses.ancestors(op)):
        prints &= context.code.special("ctaid.x").equals(0)
    template: list[str] = []
    arguments: list[Reg] = []

    def flush() -> None:
        if any(template):
            context.code.branch(prints, lambda: _printf(context.code, "".join(template), arguments))
        template.clear()
        arguments.clear()

    for text, hole, _, _ in string.Formatter().parse(op.attrs["format"] + "\n"):
        template.append(text.replace("%", "%%"))
        value = None if hole is None else next(values)
        if len(arguments) == _MAX_ARGUMENTS or (value and value.is_tile):
            flush()
        if value and value.is_tile:
            _print_tile(context, value, prints)
        elif value:
            conversion, argument = _argument(context.scalar(value), value.dtype)
            template.append(conversion)
            arguments.append(argument)
    flush()


def fail_assertion(context: Context, message: str, location: Location | None) -> None:
    code = context.code
    file, line = code.string(location.file if location else ""), code.integer(location.line if location else 0)
    kernel = code.string(context.kernel.name)
    code.call("void", "__assertfail", code.string(message), file, line, kernel, code.integer(1, "i64"))


@lowers("assert")
def _assert(context: Context, op: Op) -> None:
    if not context.debug:
        return
    (condition,), code = op.operands, context.code
    layout, failed = context.layout(condition), context.code.false
    for holds, inside in zip(context[condition], context.inside(layout, condition.shape), strict=True):
        failed |= inside & ~holds

    report = partial(fail_assertion, context, op.attrs["message"], op.location)
    code.branch(failed & context.owns(layout) & context.role.is_real, report)
