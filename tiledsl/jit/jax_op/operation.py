"""A kernel as a pure function of JAX arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.frontend.arguments import map_elements
from tiledsl.jit.arguments import SCALARS, Binder, constant_key, not_an_argument
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.definitions import Definition
from tiledsl.jit.jax_op.checking import Abstract, check_call
from tiledsl.jit.jax_op.primitive import element_type, ffi_call, result_type, static_shape
from tiledsl.runtime.interop import is_jax_ref, is_jax_tracer, reader_for

if TYPE_CHECKING:
    from tiledsl.jit.kernel import Kernel


class _Launch:
    """One call of a kernel, without its arrays. Equal ones share what XLA has compiled."""

    def __init__(self, kernel: Kernel, values: Mapping[str, Any], arrays: Mapping[str, Abstract]) -> None:
        """`arrays` has each `Abstract` among `values`, by its name in the IR."""
        self.__name__, self._kernel, self._values = kernel.name, kernel, values
        spelled = tuple(constant_key(value, name) for name, value in values.items())
        self._specialization = check_call(kernel._specializations, values)
        self._key: Hashable = kernel, self._specialization, spelled
        written = {argument.name for argument in self._specialization.interface.arguments if argument.written}
        if unwritten := [name for name, array in arrays.items() if not (array.is_input or name in written)]:
            message = f"this call of `{kernel.name}` never writes the output `{unwritten[0]}`"
            raise error(Code.ARGUMENTS, message, help="leave it out of `outputs`, or let its function return None")
        self.inputs = [name for name, array in arrays.items() if array.is_input]
        self.outputs = [name for name in arrays if name in written]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Launch) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        # The kernel would be traced again, with a value that may have changed only after this call was dispatched.
        if not self._specialization.is_current():
            message = f"a Python value that `{self.__name__}` reads has changed since JAX traced its call"
            raise error(Code.ARGUMENTS, message, help="pass it as an argument, or call `jax.clear_caches()`")
        arrays = dict(zip([*self.inputs, *self.outputs], [*inputs, *outputs], strict=True))
        args, kwargs, parameters = [], {}, self._kernel._binder.parameters
        for name, value in self._values.items():
            value = _replaced(self._kernel, name, value, lambda x, leaf: arrays[leaf] if type(x) is Abstract else x)
            if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
        self._kernel(*args, **kwargs)


def _replaced(kernel: Kernel, name: str, value: Any, change: Callable[[Any, str], object]) -> Any:
    return value if name in kernel._binder.constants else map_elements(value, name, change)


def _emit(kernel: Kernel, given: Mapping[str, Any], results: Mapping[str, Any]) -> dict[str, Any]:
    """The new value of each array that the kernel writes, by its name in the IR."""
    arrays: dict[str, Abstract] = {}
    sources: dict[str, Any] = {}

    def as_input(value: Any, name: str) -> object:
        if isinstance(value, SCALARS):
            return value
        if not isinstance(value, jax.Array | np.ndarray):
            if reader_for(value) or is_jax_ref(value):
                raise error(Code.ARGUMENTS, f"`{name}` must be a JAX or NumPy array, found {type(value).__name__}")
            raise not_an_argument(value, name)
        element_type(value.dtype, f"`{name}`")
        array = sources[name] = jax.numpy.asarray(value)
        arrays[name] = Abstract(static_shape(array.shape, f"`{name}`"), element_type(array.dtype, f"`{name}`"), True)
        return arrays[name]

    def as_output(value: Any, name: str) -> object:
        shape, dtype = result_type(value, f"the output `{name}`")
        sources[name] = jax.ShapeDtypeStruct(shape, dtype)
        arrays[name] = Abstract(shape, element_type(dtype, f"`{name}`"), False)
        return arrays[name]

    for name in kernel._binder.constants:
        if is_jax_tracer(given[name]):
            advice = "name it in the `static_argnums` or `static_argnames` of `jax.jit`"
            raise error(Code.ARGUMENTS, f"`{name}` is a constant, but was given a JAX tracer", help=advice)
    values = {
        name: _replaced(kernel, name, *((results[name], as_output) if name in results else (given[name], as_input)))
        for name in kernel._binder.parameters
    }
    launch = _Launch(kernel, values, arrays)
    aliases = {
        number: launch.outputs.index(name) for number, name in enumerate(launch.inputs) if name in launch.outputs
    }
    wanted, operands = ([sources[name] for name in names] for names in (launch.outputs, launch.inputs))
    return dict(zip(launch.outputs, ffi_call(launch, wanted, *operands, aliases=aliases), strict=True))


def _parameters_of(output: str, describe: object, available: Set[str]) -> list[str]:
    if not callable(describe):
        message = f"the output `{output}` needs a function that gives its shape and dtype, found {describe!r}"
        raise error(Code.ARGUMENTS, message)
    parameters = inspect.signature(describe).parameters
    if unknown := [name for name, p in parameters.items() if name not in available and p.default is p.empty]:
        advice = f"its parameters are matched by name with {', '.join(sorted(available))}"
        raise error(Code.ARGUMENTS, f"the function for the output `{output}` asks for `{unknown[0]}`", help=advice)
    return [name for name in parameters if name in available]


def _differentiable(run: Callable[[Mapping[str, Any]], Any], definition: Definition, given: Mapping[str, Any]) -> Any:
    leaves, structure = jax.tree.flatten(dict(given))
    places = [at for at, each in enumerate(leaves) if isinstance(each, jax.Array | np.ndarray)]

    def filled(arrays: Sequence[Any]) -> dict[str, Any]:
        new = dict(zip(places, arrays, strict=True))
        values = jax.tree.unflatten(structure, [new.get(at, each) for at, each in enumerate(leaves)])
        return {name: values[name] for name in given}

    def backward(arrays: Sequence[Any], gradients: Any) -> Any:
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return jax.vjp(lambda *each: definition(filled(each), outputs), *arrays)[1](gradients)

    def forward(*arrays: Any) -> tuple[Any, Any]:
        results = function(*arrays)
        outputs[:] = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in jax.tree.leaves(results)]
        return results, arrays

    outputs: list[Any] = []
    function = jax.custom_vjp(lambda *arrays: run(filled(arrays)))
    function.defvjp(forward, backward)
    return function(*(leaves[at] for at in places))


def jax_op(
    kernel: Kernel, outputs: Mapping[str, Callable[..., Any]] | None, definition: Callable[..., Any] | None
) -> Callable[..., Any]:
    """As `Kernel.jax_op`."""
    whole = kernel._binder
    if not isinstance(outputs, Mapping | None):
        raise error(Code.ARGUMENTS, f"`outputs` maps names of parameters to functions, found {type(outputs).__name__}")
    functions = dict(outputs or {})
    for name in functions:
        if name not in whole.parameters or name in whole.constants:
            raise error(Code.ARGUMENTS, f"`{whole.name}` has no array parameter `{name}`")
    signature = inspect.Signature([p for name, p in whole.parameters.items() if name not in functions])
    binder = Binder(whole.name, signature, whole.constants, whole.declared)
    asked = {name: _parameters_of(name, function, binder.parameters.keys()) for name, function in functions.items()}

    def run(given: Mapping[str, Any]) -> Any:
        results = {
            name: function(**{each: given[each] for each in asked[name]}) for name, function in functions.items()
        }
        written = _emit(kernel, given, results)
        if not written:
            raise error(Code.ARGUMENTS, f"this call of `{whole.name}` writes no array, so it has no result")
        returned = []
        for name, value in (*results.items(), *given.items()):
            count = len(written)
            value = _replaced(kernel, name, value, lambda old, leaf: written.pop(leaf, old))
            if name in results or len(written) < count:
                returned.append(value)
        return tuple(returned) if len(returned) > 1 else returned[0]

    defined = None if definition is None else Definition(definition, binder.parameters)

    @errors_at_call_site
    def operation(*args: Any, **kwargs: Any) -> Any:
        given = binder.bind(args, kwargs)
        return _differentiable(run, defined, given) if defined else run(given)

    operation.__name__ = operation.__qualname__ = whole.name
    operation.__signature__ = signature  # type: ignore[attr-defined]
    return operation


def call_on_refs(kernel: Kernel, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """A direct call, some of whose arrays are JAX's mutable ones."""
    refs: dict[str, Any] = {}

    def read(value: Any, name: str) -> object:
        return refs.setdefault(name, value)[...] if is_jax_ref(value) else value

    given = {name: _replaced(kernel, name, value, read) for name, value in kernel._binder.bind(args, kwargs).items()}
    written = _emit(kernel, given, {})
    for name in written:
        if name not in refs:
            advice = "pass `jax.new_ref(...)`, or call a function made by `kernel.jax_op`"
            raise error(Code.ARGUMENTS, f"`{name}` is written, but is not a mutable array of JAX's", help=advice)
        if same := [other for other, ref in refs.items() if ref is refs[name] and other != name]:
            advice = f"to read its old value, pass `{same[0]}[...]`"
            raise error(Code.OVERLAP, f"`{name}` is written, but is the same ref as `{same[0]}`", help=advice)
    for name, array in written.items():
        refs[name][...] = array
