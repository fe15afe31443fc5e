"""A call of a kernel while another is traced."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tiledsl.diagnostics import Code, Error
from tiledsl.frontend import Choice
from tiledsl.frontend.arrays import Array
from tiledsl.frontend.context import current, fail
from tiledsl.frontend.inlining import inline, symbolic
from tiledsl.frontend.pytrees import leaves, with_leaves
from tiledsl.frontend.tiles import Tile
from tiledsl.frontend.watching import watching
from tiledsl.ir.nodes import Value
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis.references import array_facts

if TYPE_CHECKING:
    from tiledsl.jit.kernel import Kernel

_FOR_ANY_GPU = {"arch": "sm_86", "warps": 8}
"""A trace serves every target, so a callee's tiles are chosen for the least shared memory, and the warps of a phase."""


def call_from_kernel(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    binder, function = kernel._binder, kernel._source.function
    if function is None:
        raise fail(Code.STRUCTURE, f"`{kernel.name}` is IR text, which a kernel cannot call", "launch it by itself")
    values = symbolic(binder.bind(args, kwargs), binder.constants, binder.declared)
    if open_names := [name for name, value in values.items() if isinstance(value, Choice)]:
        picks = _picks(kernel, values)
        values |= {name: picks[name] for name in open_names}
    inline(function, values)


def _picks(kernel: Kernel, values: dict[str, Any]) -> dict[str, Any]:
    """The callee's `tile.auto`s and `tile.choice`s are settled as for a launch of its own, and so each call's alone."""
    chooser = type(kernel)(kernel._specializations, type(kernel._options)().merged(_FOR_ANY_GPU))

    def resolve(is_exact: bool) -> dict[str, Any]:
        names: dict[Value, str] = {}
        described = {k: with_leaves(v, [_described(x, is_exact, names) for x in leaves(v)]) for k, v in values.items()}
        call = kernel.__signature__.bind_partial()
        call.arguments.update(described)
        with watching(None):
            return dict(chooser._resolve(call.args, call.kwargs)[1].specialization.constants)

    try:
        return resolve(False)
    except Error as fault:
        if fault.diagnostics[0].code != Code.NOT_CONSTANT:
            raise
    return resolve(True)


def _described(value: Any, is_exact: bool, names: dict[Value, str]) -> Any:
    if not isinstance(value, Array):
        return value.ir.type if isinstance(value, Tile) else value
    trace, facts, dropped = current(), array_facts(value.ir), len(value.fixed)
    sizes = [size.ir for size in value.shape]
    known = (trace.specialize(x) if is_exact and trace.in_this_call(x) is not None else trace.known(x) for x in sizes)
    pairs = zip(sizes, known, strict=True)
    shape = tuple(names.setdefault(x, f"size.{len(names)}") if number is None else int(number) for x, number in pairs)
    if facts.unit_axis is None or facts.unit_axis < dropped:
        return ArrayType(facts.dtype, shape)
    return replace(facts, shape=shape, unit_axis=facts.unit_axis - dropped, same_as=None)
