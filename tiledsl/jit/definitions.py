"""A formula as the definition of a kernel's outputs. The backward pass runs it again, and takes its gradients."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tiledsl.diagnostics import Code, error


class Definition:
    """Its parameters are matched by name with the kernel's `inputs`."""

    def __init__(self, function: Callable[..., Any], inputs: Collection[str]) -> None:
        if not callable(function):
            raise error(Code.ARGUMENTS, f"a `definition` is a formula, found {function!r}")
        parameters = inspect.signature(function).parameters
        if unknown := [name for name, each in parameters.items() if name not in inputs and each.default is each.empty]:
            advice = f"its parameters are matched by name with {', '.join(sorted(inputs))}"
            raise error(Code.ARGUMENTS, f"the definition asks for `{unknown[0]}`", help=advice)
        self._function, self._names = function, [name for name in parameters if name in inputs]

    def __call__(self, values: Mapping[str, Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        """Its results, which must have the shapes and dtypes of `outputs`."""
        results = self._function(**{name: values[name] for name in self._names})
        results = results if isinstance(results, tuple) else (results,)
        found, expected = ([(x.dtype, tuple(x.shape)) for x in each] for each in (results, outputs))
        if found != expected:
            raise error(Code.ARGUMENTS, f"the definition gives {found}, but the kernel's outputs are {expected}")
        return tuple(results)
