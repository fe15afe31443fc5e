"""The two things that a kernel can be made from: a Python function, and IR text."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tiledsl import frontend
from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.ir import nodes, verify
from tiledsl.ir.text import parse_kernel, parse_signature
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.jit.arguments import Binder, Declared


@dataclass(frozen=True)
class Source:
    binder: Binder
    build: Callable[[Mapping[str, object]], tuple[nodes.KernelIR, Callable[[], bool]]]
    """From what `frontend.trace` takes, to verified IR and a test of whether that IR is still up to date."""
    location: Location | None
    function: Any = None
    """The Python function, if it was made from one."""
    text: str | None = None
    """Or else the IR."""


def parse_description(text: str, name: str, location: Location | None = None) -> Declared:
    try:
        types = parse_signature(text)
    except Error as fault:
        about = (replace(d, message=f"`{name}`: {d.message}", location=location) for d in fault.diagnostics)
        raise Error(about) from None
    if len(types) != 1:
        raise error(Code.SIGNATURE, f"`{name}` takes one description, found {len(types)} in {text!r}", location)
    return types[0]


def python_source(function: Callable[..., Any]) -> Source:
    name, code = function.__name__, function.__code__
    location, signature = Location(code.co_filename, code.co_firstlineno), inspect.signature(function)
    declared = {}
    if inspect.isfunction(inner := inspect.unwrap(function)):
        frontend.remember_source(inner)
    for parameter in signature.parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            message = f"a kernel names each of its parameters, so `{parameter}` is not allowed"
            raise error(Code.SIGNATURE, message, location, "one parameter can take a tuple of arrays")
        if description := frontend.annotated_description(function, parameter.name):
            declared[parameter.name] = parse_description(description, parameter.name, location)

    def build(arguments: Mapping[str, object]) -> tuple[nodes.KernelIR, Callable[[], bool]]:
        traced = frontend.trace(function, arguments)
        verify.check(traced.kernel)
        return traced.kernel, traced.guards.hold

    binder = Binder(name, signature, frozenset(frontend.constant_parameters(function)), declared)
    return Source(binder, build, location, function)


def text_source(text: str, file: str) -> Source:
    original = parse_kernel(text, file)
    verify.check(original)
    declared = {p.name: p.type for p in original.params if p.name and isinstance(p.type, ArrayType | TileType)}

    def build(arguments: Mapping[str, object]) -> tuple[nodes.KernelIR, Callable[[], bool]]:
        kernel = parse_kernel(text, file)
        for name, param in zip(declared, kernel.params, strict=True):
            given = arguments[name]
            if not isinstance(given, frontend.ArrayArgument | frontend.ScalarArgument):
                raise error(Code.ARGUMENTS, f"`{name}` must be {param.type}, found {type(given).__name__}")
            if isinstance(given, frontend.ArrayArgument) and isinstance(param.type, ArrayType):
                param.type = replace(given.type, shape=param.type.shape)
        verify.check(kernel)
        return kernel, lambda: True

    binder = Binder(original.name, signature_of(list(declared)), frozenset(), declared)
    return Source(binder, build, original.location, text=text)


def signature_of(names: list[str]) -> inspect.Signature:
    return inspect.Signature([_Parameter(name) for name in names])


class _Parameter(inspect.Parameter):
    """The IR allows names that Python does not, such as `lambda` and `xs[0]`."""

    def __init__(self, name: str) -> None:
        super().__init__("parameter", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._ir_name = name

    @property
    def name(self) -> str:
        return self._ir_name
