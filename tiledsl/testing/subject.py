"""A kernel together with its constants and the types of its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.frontend.arguments import element_names, map_elements
from tiledsl.ir import nodes
from tiledsl.ir.text import parse_signature
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.specialization import Request
from tiledsl.testing.survey import Survey

Signature = str | Sequence[Any] | None
Values = Mapping[str, Any]
"""An array or a number for each parameter of the IR, by name."""


class Subject:
    def __init__(self, kernel: Kernel, signature: Signature, constants: Mapping[str, Any] | None) -> None:
        if not isinstance(kernel, Kernel):
            raise error(Code.ARGUMENTS, f"expected a kernel, found {type(kernel).__name__}")
        self.kernel, binder = kernel, kernel._source.binder
        self.given_constants = dict(constants or {})
        names = [n for n in binder.signature.parameters if n not in binder.constants and n not in self.given_constants]
        items = parse_signature(signature) if isinstance(signature, str) else list(signature or ())
        if len(items) > len(names):
            message = f"`{kernel.name}` takes {len(names)} arguments ({', '.join(names)}), found {len(items)}"
            raise error(Code.SIGNATURE, message, kernel._source.location)
        bound = binder.bind(
            (), {}, {**binder.declared, **dict(zip(names, items, strict=False)), **self.given_constants}
        )
        self.described = {name: value for name, value in bound.items() if name not in binder.constants}
        """Each parameter that is not a constant: a description, a number, None, or a tuple of them."""
        self._bound = bound
        request = Request(kernel._source, bound)
        self.constants = request.constants
        self.numbers = dict(request.arguments)
        """The scalars that were given as numbers, by the signature or by a default."""
        for name, value in self.numbers.items():
            if not isinstance(value, int | float):
                advice = 'give a description such as "bf16[M,K]"; `inputs` can supply its values'
                raise error(Code.SIGNATURE, f"`{name}` is an array, but its sizes are to be varied", help=advice)
        self._traced = request.traced
        self.ir = self.fresh_ir()
        self.types = {p.name: p.type for p in self.ir.params if p.name and isinstance(p.type, ArrayType | TileType)}
        self.arrays = {name: type for name, type in self.types.items() if isinstance(type, ArrayType)}
        self.survey = Survey(self.ir)

    def fresh_ir(self) -> nodes.KernelIR:
        return self.kernel._source.build(self._traced)[0]

    def parts(self, parameter: str) -> list[str]:
        """The parameters of the IR that one of the kernel's became."""
        return element_names(self.described[parameter], parameter)

    def argument(self, parameter: str, values: Values) -> Any:
        return map_elements(self.described[parameter], parameter, lambda _, name: values[name])

    def arguments(self, values: Values | None = None) -> inspect.BoundArguments:
        """Those of a call, or without `values`, of `compile`."""
        real = {} if values is None else {name: self.argument(name, values) for name in self.described}
        return inspect.BoundArguments(self.kernel._source.binder.signature, self._bound | real)

    def launcher(self, **options: Any) -> Callable[[Values], None]:
        kernel = self.kernel.with_options(**options)

        def launch(values: Values) -> None:
            bound = self.arguments(values)
            kernel(*bound.args, **bound.kwargs)

        return launch
