"""A kernel as a `torch.library` custom operation."""

from __future__ import annotations

import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.frontend.arguments import element_names
from tiledsl.ir import dtypes
from tiledsl.ir.launch import Interface
from tiledsl.ir.types import ArrayType
from tiledsl.jit.arguments import first_option
from tiledsl.jit.sources import Source
from tiledsl.jit.torch_op.aliasing import SAME_AS, record_aliases, restore_aliases
from tiledsl.jit.torch_op.cache_key import add_version_to_cache_key
from tiledsl.jit.torch_op.gradients import checked_backward, guard_autograd
from tiledsl.jit.torch_op.inductor import order_reads_before
from tiledsl.jit.torch_op.shared_inputs import guard_shared_inputs
from tiledsl.jit.torch_op.usage import Usage, parameter_usage
from tiledsl.jit.torch_op.views import VIEWS, opaque_clone, record_views, restore_views
from tiledsl.runtime.torch_state import tensors_in

Launch = Callable[..., None]
Allocator = Callable[..., Any]
EMPTY = inspect.Parameter.empty
_CONSTANT_TYPES = {bool: "bool", int: "int", float: "float", str: "str", dtypes.DType: "ScalarType", tuple: "int[]"}
_SCALAR_TYPES = {bool: "bool", int: "SymInt", float: "float"}
_GIVE_EXAMPLE = "give `torch_op` an `example=` of the kernel's arguments"


@dataclass(frozen=True)
class Parameter:
    """A parameter of the operation, with its type in torch's schema language."""

    name: str
    type: str
    default: Any
    keyword_only: bool = False
    written: bool = False
    optional: bool = False

    @property
    def defaults_to_none(self) -> bool:
        """A default that a schema cannot spell, such as a `tile.choice`, is asked for with None."""
        return self.default is not EMPTY and type(self.default) not in (bool, int)

    def spelled(self, number: int) -> str:
        kind = self.type.replace("Tensor", f"Tensor(a{number}!)") if self.written else self.type
        if self.defaults_to_none:
            return f"{kind}? {self.name}=None"
        return f"{kind}{'?' * self.optional} {self.name}" + ("" if self.default is EMPTY else f"={self.default}")


def _annotated_type(parameter: inspect.Parameter) -> type | None:
    """Annotations may be kept as text, so all are read as text."""
    annotation = parameter.annotation
    while typing.get_origin(annotation) is typing.Annotated:
        annotation = typing.get_args(annotation)[0]
    words = re.findall(r"\w+", annotation if isinstance(annotation, str) else inspect.formatannotation(annotation))
    return next((kind for word in words for kind in _CONSTANT_TYPES if word == kind.__name__), None)


def _constant(parameter: inspect.Parameter, example: Any) -> Parameter | None:
    """None for a constant that torch has no type for, such as a function."""
    value = first_option(parameter.default if example is EMPTY else example)
    kind = _annotated_type(parameter) if value is None or value is EMPTY else type(value)
    if kind is int and _annotated_type(parameter) is float:
        kind = float
    if kind not in _CONSTANT_TYPES or (isinstance(value, tuple) and not all(type(item) is int for item in value)):
        if parameter.default is EMPTY:
            message = f"torch has no type for the constant `{parameter.name}`"
            raise error(Code.SIGNATURE, message, help="give its value in `constants=`")
        return None
    return Parameter(parameter.name, _CONSTANT_TYPES[kind], parameter.default, parameter.kind is parameter.KEYWORD_ONLY)


def _variable(parameter: inspect.Parameter, usage: Usage) -> Parameter:
    is_array, annotated = Usage.ARRAY in usage, _annotated_type(parameter)
    kind = "Tensor" if is_array else _SCALAR_TYPES.get(annotated or object, "Scalar")
    kind += "[]" * (Usage.TUPLE in usage or annotated is tuple)
    keyword_only = parameter.kind is parameter.KEYWORD_ONLY
    if is_array and keyword_only:
        raise error(Code.SIGNATURE, f"torch does not allow the array `{parameter.name}` to be keyword-only")
    return Parameter(
        parameter.name, kind, parameter.default, keyword_only, Usage.WRITTEN in usage, Usage.OPTIONAL in usage
    )


def _usage(source: Source, traced: tuple[Interface, Mapping[str, Any]] | None) -> dict[str, Usage]:
    """The IR decides for each argument that it has; the source, for those that were not given or were None."""
    usage = parameter_usage(source.function) if source.function else dict.fromkeys(source.binder.declared, Usage(0))
    if traced:
        arguments = {argument.name: argument for argument in traced[0].arguments}
        for name, value in traced[1].items():
            if name in source.binder.constants:
                continue
            usage[name] &= ~Usage(0) if value is None else Usage.OPTIONAL
            usage[name] |= Usage.OPTIONAL if value is None else Usage.TUPLE if isinstance(value, tuple) else Usage(0)
            for argument in map(arguments.__getitem__, element_names(value, name)):
                usage[name] |= Usage.ARRAY if isinstance(argument.type, ArrayType) else Usage(0)
                usage[name] |= Usage.WRITTEN if argument.written else Usage(0)
    return usage


def _as_argument(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    if type(value).__name__ == "dtype":
        return dtypes.BY_NAME.get(str(value).removeprefix("torch."), value)
    return value


def _allocator(output: str, allocate: Allocator, available: Set[str]) -> Callable[[Mapping[str, Any]], Any]:
    if not callable(allocate):
        raise error(Code.ARGUMENTS, f"the output `{output}` needs a function that allocates it, found {allocate!r}")
    parameters = inspect.signature(allocate).parameters
    if unknown := [name for name, p in parameters.items() if name not in available and p.default is p.empty]:
        advice = f"its parameters are matched by name with {', '.join(sorted(available))}"
        raise error(Code.ARGUMENTS, f"the function that allocates `{output}` asks for `{unknown[0]}`", help=advice)
    names = [name for name in parameters if name in available]
    return lambda values: allocate(**{name: values[name] for name in names})


class Operation:
    """The schema of a kernel, and the functions that torch calls."""

    def __init__(
        self,
        source: Source,
        traced: tuple[Interface, Mapping[str, Any]] | None,
        outputs: Mapping[str, Allocator],
        constants: Mapping[str, Any],
    ) -> None:
        """`traced` is the kernel's interface for an example, and that example's value for each parameter."""
        binder, usage = source.binder, _usage(source, traced)
        self.kernel_name, self._all = binder.name, binder.parameters
        for name in [*outputs, *constants]:
            if name not in self._all or (name in binder.constants) == (name in outputs):
                role = "array parameter" if name in outputs else "constant"
                raise error(Code.ARGUMENTS, f"`{binder.name}` has no {role} `{name}`")
        found = (
            _constant(p, traced[1][name] if traced else EMPTY)
            if name in binder.constants
            else _variable(p, usage[name])
            for name, p in self._all.items()
            if name not in outputs and name not in constants
        )
        self.parameters = [parameter for parameter in found if parameter]
        self._defaults_to_none = {parameter.name: parameter.defaults_to_none for parameter in self.parameters}
        self._positional = [name for name, p in self._all.items() if p.kind is not p.KEYWORD_ONLY]
        self._fixed = binder.defaults | dict(constants)
        self.inputs = self._all.keys() - outputs.keys()
        self.outputs = {name: _allocator(name, f, self.inputs) for name, f in outputs.items()}
        self.writes = {*self.mutated, *outputs}
        """The kernel's parameters that it may write."""

    @property
    def mutated(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.written]

    def schema(self, *more: Parameter) -> str:
        parameters = [*self.parameters, *more]
        parts = [parameter.spelled(number) for number, parameter in enumerate(parameters)]
        if keywords := [number for number, parameter in enumerate(parameters) if parameter.keyword_only]:
            parts.insert(keywords[0], "*")
        return f"({', '.join(parts)}) -> ({', '.join(['Tensor'] * len(self.outputs))})"

    def twin_schema(self) -> str:
        return self.schema(Parameter(SAME_AS, "int[]", EMPTY, True), Parameter(VIEWS, "SymInt[]", EMPTY, True))

    def check_writes(self, interface: Interface, values: Mapping[str, Any]) -> None:
        """torch's compiler trusts a schema, so a write that it does not declare would give wrong results."""
        written = {argument.name for argument in interface.arguments if argument.written}
        for name, value in values.items():
            if name not in self.writes and written.intersection(element_names(value, name)):
                message = (
                    f"this call of `{self.kernel_name}` writes `{name}`, which its torch operation does not declare"
                )
                raise error(Code.SIGNATURE, message, help=f"{_GIVE_EXAMPLE} with which it writes `{name}`")

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Of the kernel's parameters, but for the outputs."""
        values = dict(self._fixed)
        for name, value in (*zip(self._defaults_to_none, args, strict=False), *kwargs.items()):
            if value is not None or not self._defaults_to_none[name]:
                values[name] = _as_argument(value)
        return values

    def run(self, launch: Launch | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Without `launch` it only allocates, which is all that a fake implementation does."""
        values = self.values(args, kwargs)
        results = {name: allocate(values) for name, allocate in self.outputs.items()}
        if launch:
            values |= results
            positional = [values.pop(name) for name in self._positional]
            launch(*positional, **values)
        return tuple(results.values()) if len(results) > 1 else next(iter(results.values()), None)

    def register(
        self, name: str, launch: Launch, backward: Callable[..., Any] | None, setup_context: Callable[..., Any] | None
    ) -> Any:
        try:
            from torch._subclasses.functional_tensor import FunctionalTensorMode
        except ImportError:
            raise error(Code.ARGUMENTS, "`torch_op` needs torch", help="install `tiledsl[torch]`") from None
        if not isinstance(name, str) or not re.fullmatch(r"([^\W\d]\w*::)?[^\W\d]\w*", name, re.ASCII):
            raise error(Code.ARGUMENTS, f'an operation has a name such as "mylib::{self.kernel_name}", found {name!r}')
        if setup_context and not backward:
            raise error(Code.ARGUMENTS, "`setup_context` serves a `backward`, and none was given")
        if backward and (self.mutated or not self.outputs):
            advice = f"name {' and '.join(f'`{each}`' for each in self.mutated) or 'the results'} in `outputs=`"
            raise error(
                Code.ARGUMENTS, "torch differentiates only an operation that returns all it writes", help=advice
            )
        name = name if "::" in name else f"tiledsl::{name}"
        mutated = {place: parameter.name for place, parameter in enumerate(self.parameters) if parameter.written}

        def run(launch: Launch | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not launch:
                guard_shared_inputs(tensors_in(value for place, value in enumerate(args) if place in mutated))
            return self.run(launch, args, kwargs)

        operation = self._define(name, self.schema(), run, launch)
        if backward:
            operation.register_autograd(checked_backward(name, backward), setup_context=setup_context)
        guard_autograd(operation, [parameter.name for parameter in self.parameters], mutated)
        if mutated:
            operation.register_torch_dispatch(FunctionalTensorMode, self._define_twin(name, launch, list(mutated)))
        return operation

    def _define(self, name: str, schema: str, run: Callable[..., Any], launch: Launch) -> Any:
        add_version_to_cache_key()
        try:
            operation = (torch := sys.modules["torch"]).library.custom_op(
                name,
                lambda *args, **kwargs: run(launch, args, kwargs),
                mutates_args=self.mutated,
                schema=schema,
                tags=[torch.Tag.needs_exact_strides],
            )
        except (RuntimeError, ValueError) as fault:
            raise error(Code.SIGNATURE, f"torch refuses the operation `{name}{schema}`: {fault}") from None
        operation.register_fake(lambda *args, **kwargs: run(None, args, kwargs))
        return operation

    def _define_twin(self, name: str, launch: Launch, mutated: list[int]) -> Callable[..., Any]:
        """Gives the rule that puts the twin in the operation's place. `aliasing.py` and `views.py` say why."""

        def run(launch: Launch | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            args = restore_views(args, kwargs.pop(VIEWS))
            return self.run(launch, restore_aliases(args, mutated, kwargs.pop(SAME_AS), bool(launch)), kwargs)

        def functionalize(mode: Any, _: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            with mode:
                args, same_as = record_aliases(args, mutated)
                with record_views(args, mutated) as (args, views):
                    return twin(*args, **kwargs, **{SAME_AS: same_as, VIEWS: views})

        opaque_clone()
        twin = self._define(f"{name}_functionalized", self.twin_schema(), run, launch)
        order_reads_before(twin._opoverload, mutated)
        return functionalize
