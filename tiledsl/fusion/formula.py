"""The `@tile.formula` object: sorting a call's arguments, and finding the trace that serves them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.frontend import constant_parameters, element_name
from tiledsl.fusion import torch_op
from tiledsl.fusion.inspection import Bound, Inspection
from tiledsl.fusion.specialization import MOST_ARGUMENTS, Naming, Specialization, too_large
from tiledsl.fusion.stand_ins import is_description, stand_in_for
from tiledsl.fusion.tracing.trace import Described, scalar_symbols, trace, values_of
from tiledsl.fusion.tracing.values import STATE, Value
from tiledsl.integrations.arrays import dtype_of
from tiledsl.integrations.autograd import needs_gradient
from tiledsl.integrations.checks import argument_error, check_array
from tiledsl.integrations.operation import with_any_arrays
from tiledsl.jit import dynamo, pickling
from tiledsl.jit.arguments import constant_key, read_scalar
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.handles import imported
from tiledsl.jit.options import Options
from tiledsl.jit.stored import COMPILER_LOCK
from tiledsl.runtime.interop import is_jax_tracer
from tiledsl.symint import SymInt, hint_of

_MOST_REMEMBERED = 4096
_ARRAY, _NUMBER = object(), object()


class Call(NamedTuple):
    form: tuple[Any, ...]
    """Each parameter's value, with a marker in place of each array and scalar."""
    arrays: list[Any]
    numbers: list[Any]
    key: Hashable


def _is_number(value: object) -> bool:
    if isinstance(value, int | float | np.number):
        return not isinstance(value, bool)
    return type(value).__name__ in ("SymInt", "SymFloat")


def _hint(number: Any) -> Any:
    """Of one of torch's symbolic numbers or a warm launcher's, without a guard."""
    return hint_of(number) if isinstance(number, int | float | SymInt) else number.node.hint


class Formula(Inspection):
    """A function of whole arrays that runs as fused kernels, on whichever device holds its arguments."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        Options().merged(options)
        super().__init__(self._bind, has_gradients=False)
        self.name, self._label = function.__name__, dynamo.enrol(self)
        self._function, self._options, self._signature = function, dict(options), inspect.signature(function)
        self._constants = frozenset(constant_parameters(function))
        kinds = {each.kind for each in self._signature.parameters.values()}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            raise error(Code.SIGNATURE, "a formula names each of its parameters, so it cannot take `**`")
        self._is_positional = kinds <= {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD}
        self._traces: dict[Hashable, list[Specialization]] = {}
        self._by_sizes: dict[Hashable, Specialization] = {}
        functools.update_wrapper(self, function, updated=())

    @property
    def _identity(self) -> Hashable:
        return self._function, Options().merged(self._options)

    def __repr__(self) -> str:
        return f"<formula {self._function.__name__}({', '.join(self._signature.parameters)})>"

    @errors_at_call_site
    def with_options(self, /, **options: Any) -> Formula:
        """This formula with some options for all of its kernels."""
        Options().merged(options)
        merged = {name: value for name, value in (self._options | options).items() if value is not None}
        return Formula(self._function, merged)

    with_options._torchdynamo_inline = dynamo.traced_with_options  # type: ignore[attr-defined]

    def __copy__(self) -> Formula:
        return self

    def __deepcopy__(self, memo: object) -> Formula:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        named = imported(f"{self._function.__module__}:{self._function.__qualname__}")
        if named is self:
            return str(self._function.__qualname__)
        origin = ("", named) if getattr(named, "_function", None) is self._function else ("formula", self._function)
        return pickling.restore, (*origin, pickling.given(Options().merged(self._options), self.name))

    @property
    def backward(self) -> Inspection:
        """Its `source`, `explain` and `compile` are those of a call that needs gradients, in both directions."""
        return Inspection(self._bind, has_gradients=True)

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Bound:
        """For arrays, or for descriptions of them."""
        call = self._sort(args, kwargs, lambda value: is_array(value) or is_description(value))
        arrays = [stand_in_for(x, name) for name, x in zip(self._naming(call).arrays, call.arrays, strict=True)]
        tracked = [needs_gradient(x) for x in call.arrays]
        return Bound(self._for_arrays(call, arrays), arrays, call.numbers, tracked)

    def _sort(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], is_array: Callable[[Any], bool]) -> Call:
        parameters = self._signature.parameters
        if kwargs or len(args) != len(parameters) or not self._is_positional:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as fault:
                raise argument_error(f"`{self._function.__name__}`: {fault}") from None
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        arrays, numbers, key = list[Any](), list[Any](), list[Any]()

        def sort(value: Any, name: str) -> Any:
            if isinstance(value, tuple):
                key.append((type(value), len(value)))
                return getattr(value, "_make", tuple)([sort(each, name) for each in value])
            if _is_number(value):
                numbers.append(found[0] if (found := read_scalar(value, name, None)) else value)
                key.append(isinstance(_hint(numbers[-1]), float))
                return _NUMBER
            if is_array(value):
                arrays.append(value)
                key.append(None)
                return _ARRAY
            if isinstance(value, list):
                raise argument_error(f"`{name}` is a list", help="pass a tuple")
            return fixed(value, name)

        def fixed(value: Any, name: str) -> Any:
            value = {"SymInt": int, "SymFloat": float}.get(type(value).__name__, lambda x: x)(value)
            key.append(constant_key(value, name))
            return value

        form = [(fixed if name in self._constants else sort)(x, name) for name, x in zip(parameters, args, strict=True)]
        if not arrays or len(arrays) + len(numbers) > MOST_ARGUMENTS:
            message = f"a formula takes at least one array, and at most {MOST_ARGUMENTS} arrays and scalars in all"
            raise argument_error(message)
        return Call(tuple(form), arrays, numbers, tuple(key))

    def _leaves(self, form: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
            for at, each in enumerate(value) if isinstance(value, tuple) else ():
                yield from flattened(element_name(name, at), each)
            yield name, value

        return (leaf for pair in zip(self._signature.parameters, form, strict=True) for leaf in flattened(*pair))

    def _naming(self, call: Call) -> Naming:
        arrays, scalars = ([name for name, x in self._leaves(call.form) if x is kind] for kind in (_ARRAY, _NUMBER))
        return Naming(self._function.__name__, arrays, scalars)

    def _specialize(self, call: Call, arrays: Sequence[Described]) -> Specialization:
        """The sizes and the numbers may be torch's symbolic ones, which the guards then guard."""
        key = call.key, *[(len(each.shape), each.dtype) for each in arrays]
        hints = list(map(_hint, call.numbers))
        values = values_of(arrays, scalar_symbols(hints), call.numbers)
        known = self._traces[key] = [x for x in self._traces.get(key, ()) if x.graph.python_guards.hold()]
        if found := next((each for each in known if each.graph.guards.hold(values)), None):
            return found

        def arrange(symbolic: list[Value], scalars: list[Value]) -> inspect.BoundArguments:
            def filled(value: Any) -> Any:
                if isinstance(value, tuple):
                    return getattr(value, "_make", tuple)(list(map(filled, value)))
                return symbolic.pop(0) if value is _ARRAY else scalars.pop(0) if value is _NUMBER else value

            given = zip(self._signature.parameters, map(filled, call.form), strict=True)
            return inspect.BoundArguments(self._signature, dict(given))

        described = [each._replace(shape=tuple(map(_hint, each.shape))) for each in arrays]
        constants = [x for _, x in self._leaves(call.form) if not (x is _ARRAY or x is _NUMBER or isinstance(x, tuple))]
        with COMPILER_LOCK:
            graph = trace(self._function, arrange, described, hints, constants)
        graph.guards.hold(values)
        known.append(made := Specialization(graph, self._naming(call), self._options))
        return made

    def _for_arrays(self, call: Call, arrays: Sequence[Any]) -> Specialization:
        """A call's sizes and integers find the trace. Only a float then needs its guards."""
        integers = [each for each in call.numbers if not isinstance(each, float)]
        try:
            key: Any = call.key, *integers, *[(x.shape, x.dtype, type(x), x.device) for x in arrays]
            found = self._by_sizes.get(key)
        except (TypeError, AttributeError):  # They are symbolic.
            key = found = None
        if found and found.graph.python_guards.hold() and found.takes_floats(call.numbers, arrays):
            return found
        for name, x in zip(self._naming(call).arrays, arrays, strict=True):
            check_array(name, x, beside=arrays[0])
        found = self._specialize(call, [Described(tuple(x.shape), dtype_of(x)) for x in arrays])
        if len(self._by_sizes) >= _MOST_REMEMBERED:
            self._by_sizes.clear()
        self._by_sizes[key] = found
        return found

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        call = self._sort(args, kwargs, is_array)

        def run(*arrays: Any) -> Any:
            found = self._for_arrays(call, arrays)
            torch_op.RECENT.graph = found.graph
            results = found.pair(*arrays, *call.numbers)
            return (results,) if found.graph.is_tuple and len(found.graph.results) == 1 else results

        return with_any_arrays(run, call.arrays)

    def _fill(self, results: Sequence[Any], *args: Any) -> None:
        """For an operation's primitive, which has checked its arguments and allocated its results."""
        call = self._sort(args, {}, is_array)
        found = self._specialize(call, [Described(tuple(x.shape), dtype_of(x)) for x in call.arrays])
        found.fill(results, call.arrays, call.numbers)

    @errors_at_call_site
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if STATE.get():  # Within another formula it is a plain helper.
            return self._function(*args, **kwargs)
        return self._run(args, kwargs)

    __call__._torchdynamo_inline = torch_op.traced_call  # type: ignore[attr-defined]


@errors_at_call_site
def vjp(function: Formula, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """A formula's results, and a function from their gradients to those of its float arrays, in order."""
    if not isinstance(function, Formula):
        raise argument_error(f"`tile.vjp` takes a formula, found {function!r}")
    call = function._sort(args, kwargs, is_array)
    if any(map(is_jax_tracer, call.arrays)):
        raise argument_error("`tile.vjp` does not work under JAX's transforms", help="use `jax.vjp`")
    found = function._for_arrays(call, call.arrays)
    pair, wanted = found.pair, (True,) * len(found.pair.varying)
    if not pair.backward:
        raise too_large("") if found.backward.varying else argument_error("this formula has no array of floats")
    results = with_any_arrays(lambda *arrays: pair.forward.run(wanted, *arrays, *call.numbers), call.arrays)
    saved = list(pair.to_save((*call.arrays, *call.numbers), results))

    @errors_at_call_site
    def pullback(*gradients: Any) -> tuple[Any, ...]:
        assert pair.backward
        gradients = gradients[0] if len(gradients) == 1 and isinstance(gradients[0], tuple) else gradients
        if len(gradients) != pair.count:
            raise argument_error(f"this takes a gradient for each of the formula's {pair.count} results")
        for at, (x, result) in enumerate(zip(gradients, results, strict=False)):
            if dtype_of(result).is_float:
                check_array(f"gradient {at}", x, dtype_of(result), tuple(result.shape), beside=result)
        given = [*gradients, *saved]
        saved[:] = [None if name in pair.consumed else x for name, x in zip(pair.saved, saved, strict=True)]
        return with_any_arrays(functools.partial(pair.backward.run, wanted), given)  # type: ignore[no-any-return]

    return results[: pair.count] if found.graph.is_tuple else results[0], pullback


def is_array(value: object) -> bool:
    protocols = "shape", "__dlpack__", "__cuda_array_interface__"
    return not isinstance(value, np.generic | type) and any(hasattr(value, each) for each in protocols)


@overload
def formula(function: Callable[..., Any], /, **options: Any) -> Formula: ...
@overload
def formula(**options: Any) -> Callable[[Callable[..., Any]], Formula]: ...
@errors_at_call_site
def formula(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function of whole arrays a formula: `@tile.formula`, or with options for its kernels."""
    if function is None:
        return functools.partial(formula, **options)
    if not inspect.isfunction(function):
        raise argument_error(f"`tile.formula` takes a Python function, found {function!r}")
    return Formula(function, options)
