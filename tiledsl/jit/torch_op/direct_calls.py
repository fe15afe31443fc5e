"""A direct call of a kernel as a custom operation, which is how every tracer of torch records it.

Each layout of arguments gets an operation of its own, whose parameters are the call's tensors and numbers:

    scale(x, 2.0, out, DTYPE=tile.float16)   ->   tiledsl::scale_0_1f9c(Tensor x0, Tensor(a!) out1, Scalar number2)
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from tiledsl.jit.specialization import Request
from tiledsl.jit.torch_op.operation import EMPTY, Launch, Operation, Parameter
from tiledsl.jit.torch_op.packing import unpack
from tiledsl.jit.torch_op.usage import Usage, parameter_usage

_operations: dict[Hashable, tuple[str, tuple[int, ...]]] = {}


class _Slot(int):
    """The number of a tensor."""


def _slots(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _slots(item)
    elif isinstance(value, _Slot):
        yield value


def _written(kernel: Any) -> set[str]:
    source, binder = kernel._source, kernel._binder
    if source.function:
        return {name for name, usage in parameter_usage(source.function).items() if Usage.WRITTEN in usage}
    interface = kernel._specializations.get(Request(source, binder.bind((), {}, binder.declared))).interface
    return {argument.name for argument in interface.arguments if argument.written}


class _DirectCall(Operation):
    def __init__(self, kernel: Any, layout: tuple[str, ...]) -> None:
        self.kernel_name, self.outputs, self.writes, self._layout = kernel.name, {}, _written(kernel), layout
        self._counts = tensors, integers, floats = [layout.count(kind) for kind in ("tensor", "int", "float")]
        args, keywords = unpack([*map(_Slot, range(tensors))], [0] * integers, [0.0] * floats, layout)
        values = kernel._binder.bind(args, dict(keywords))
        owners = {slot: name for name, value in values.items() for slot in _slots(value)}
        kinds = [*["Tensor"] * tensors, *["SymInt"] * integers, *["Scalar"] * floats]
        self.parameters = [
            Parameter(
                f"{_identifier(owners.get(at, 'number'))}{at}", kind, EMPTY, written=owners.get(at) in self.writes
            )
            for at, kind in enumerate(kinds)
        ]

    def run(self, launch: Launch | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if launch:
            tensors, integers, _ = self._counts
            given, keywords = unpack(args, args[tensors:], args[tensors + integers :], self._layout)
            launch(*given, **dict(keywords))


def _identifier(name: str) -> str:
    return re.sub("[^A-Za-z]", "_", name)


def operation_for(kernel: Any, layout: tuple[str, ...]) -> tuple[str, tuple[int, ...]]:
    """Its name in `torch.ops.tiledsl`, and the tensors that it writes. `layout` packs `(args, kwargs.items())`."""
    if (key := (kernel._specializations, kernel._options, layout)) not in _operations:
        operation = _DirectCall(kernel, layout)
        # torch's caches on disk and its saved programs know an operation by its name alone.
        about = operation.twin_schema(), kernel._source.location, kernel._options, layout
        name = f"{_identifier(kernel.name)}_{len(_operations)}_{hashlib.sha256(repr(about).encode()).hexdigest()[:8]}"
        operation.register(name, kernel._vetted(operation.check_writes), None, None)
        _operations[key] = name, tuple(at for at, each in enumerate(operation.parameters) if each.written)
    return _operations[key]
