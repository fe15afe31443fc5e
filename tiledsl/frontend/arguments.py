"""What a kernel's parameters can be annotated with, and what tracing is told about its arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from tiledsl.diagnostics import Code, error
from tiledsl.frontend.locations import here
from tiledsl.ir.dtypes import DType
from tiledsl.ir.types import ArrayType

T = TypeVar("T")
_CONSTANT = "tiledsl.Const"

Const: TypeAlias = Annotated[T, _CONSTANT]
"""Marks a parameter whose value is known while compiling, as in `BM: tile.Const[int] = 128`."""


@dataclass(frozen=True)
class Description:
    """The annotation `tile.Array["bf16[M,K]"]`."""

    text: str


@dataclass(frozen=True)
class ArrayArgument:
    type: ArrayType
    sizes: tuple[int, ...] | None
    """The sizes of a real array, or None if only its type was given."""


@dataclass(frozen=True)
class ScalarArgument:
    dtype: DType
    double: bool = False
    """Whether it is a Python float, which is passed as float64 if the kernel uses the extra precision."""


@dataclass(frozen=True)
class Choice:
    options: tuple[Any, ...]


@dataclass(frozen=True, repr=False)
class Auto(Choice):
    """As the default of a constant that sizes a tile, leaves that size to the compiler.

    Its options are only where tracing starts, and what the interpreter uses.
    """

    def __repr__(self) -> str:
        return "tile.auto"


auto: Any = Auto((128, 64, 32, 16, 8, 256))


def choice(*options: Any) -> Any:
    """As a constant's default, lets the compiler pick one of `options`."""
    if not options:
        raise error(Code.OPERANDS, "`tile.choice` needs at least one option", here())
    return Choice(options)


def element_name(parent: str, index: int) -> str:
    """The name of the IR parameter for one element of a tuple."""
    return f"{parent}_{index}"


def element_names(argument: object, name: str) -> list[str]:
    """The names that an argument's arrays and scalars have in the IR."""
    if isinstance(argument, tuple):
        return [leaf for index, item in enumerate(argument) for leaf in element_names(item, element_name(name, index))]
    return [] if argument is None else [name]


def map_elements(argument: object, name: str, change: Callable[[Any, str], object]) -> Any:
    """An argument with `change(element, its name in the IR)` in place of each array and scalar."""
    if isinstance(argument, tuple):
        items = (map_elements(item, element_name(name, index), change) for index, item in enumerate(argument))
        return getattr(argument, "_make", tuple)(items)
    return None if argument is None else change(argument, name)


def constant_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if _is_constant(_evaluated(function, p.annotation))}


def annotated_description(function: Callable[..., Any], name: str) -> str | None:
    annotation = _evaluated(function, inspect.signature(function).parameters[name].annotation)
    return annotation.text if isinstance(annotation, Description) else None


def _is_constant(annotation: object) -> bool:
    if isinstance(annotation, str):
        return bool(re.match(r"(\w+\.)*Const\b", annotation))
    return _CONSTANT in getattr(annotation, "__metadata__", ()) or any(map(_is_constant, get_args(annotation)))


def _evaluated(function: Callable[..., Any], annotation: object) -> object:
    """Evaluate a string annotation. It stays a string if that fails, as when it names locals that are gone."""
    if not isinstance(annotation, str):
        return annotation
    if described := re.fullmatch(r"""(?:\w+\.)*Array\[(['"])(.*)\1\]""", annotation):
        return Description(described[2])
    try:
        return eval(annotation, getattr(function, "__globals__", {}))
    except Exception:
        return annotation
