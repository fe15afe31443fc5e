"""The specializations of one kernel: its IR for each set of facts and constants, and the compilations of each.

Calls with different sizes share a specialization, unless tracing needed one of those sizes as a number.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tiledsl import cache
from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend import ArrayArgument, ScalarArgument, element_name
from tiledsl.ir import nodes
from tiledsl.ir.dtypes import float32
from tiledsl.ir.launch import Interface, interface_of
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.jit.arguments import Declared, constant_key, first_option, not_an_argument, read_scalar
from tiledsl.jit.options import Options
from tiledsl.jit.recompiles import Watch
from tiledsl.jit.sources import Source, parse_description
from tiledsl.jit.stored import COMPILER_LOCK, Job, kernel_digest
from tiledsl.runtime.arrays import Arguments, facts_of, first_identical
from tiledsl.runtime.checks import Checker, check_types
from tiledsl.runtime.interop import read_array
from tiledsl.semantics import as_array
from tiledsl.targets import Target
from tiledsl.verifier.calls import Ownership
from tiledsl.verifier.smt import Input

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from tiledsl.compiler import Compilation


@dataclass(frozen=True, eq=False)
class Specialization:
    kernel: nodes.KernelIR
    interface: Interface
    constants: Mapping[str, object]
    is_current: Callable[[], bool]
    """False once something that tracing read, such as a global, has changed."""
    _compilations: dict[Hashable, Compilation] = field(default_factory=dict)
    _submitted: set[Hashable] = field(default_factory=set)

    def fits(self, arrays: Arguments) -> bool:
        """Whether the arrays have the sizes that tracing made constant."""
        sizes = (
            (wanted, found)
            for argument in self.interface.arguments
            if argument.type.shape and argument.name in arrays
            for wanted, found in zip(argument.type.shape, arrays[argument.name].shape, strict=True)
        )
        return all(wanted == found for wanted, found in sizes if isinstance(wanted, int))

    @cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.kernel)

    def checker(self, arguments: Arguments, has_facts: bool = False) -> Checker:
        return Checker(self.interface, arguments, has_facts, self._check_ownership if self.ownership else None)

    def _check_ownership(self, arguments: Arguments) -> tuple[str, ...]:
        given: dict[Input, nodes.Number] = {}
        for param in self.kernel.params:
            value = arguments[param.name or ""]
            if not isinstance(param.type, ArrayType):
                given[param] = as_array(value, param.dtype).item()
                continue
            for axis, size in enumerate(param.type.shape):
                given[param, axis] = value.strides[axis]
                if isinstance(size, str):
                    given[self.kernel.sizes[size]] = value.shape[axis]
        with COMPILER_LOCK:
            deciding = self.ownership.check(given)
        return tuple(param.name for param in self.kernel.params if param.name and param in deciding)

    def accepts(self, arguments: Arguments) -> bool:
        """Whether a call passes every check, the kernel's own asserts included."""
        try:
            self.checker(arguments)(arguments)
        except Error:
            return False
        return True

    @cached_property
    def digest(self) -> str | None:
        """Names this IR in the keys of the disk cache. None if it cannot be stored."""
        return kernel_digest(self.kernel)

    def _job(self, target: Target, options: Options) -> Job:
        digest = self.digest if cache.is_enabled() else None
        return Job(self.kernel, digest, target, options.constraints, options.debug)

    def compiled(self, target: Target, options: Options) -> Compilation:
        key = (target.name, options.constraints, options.debug)
        if key not in self._compilations:
            with COMPILER_LOCK:
                if key not in self._compilations:
                    self._compilations[key] = self._job(target, options).find_or_compile()
        return self._compilations[key]

    def compile_in(self, pool: Executor, target: Target, options: Options) -> None:
        key = (target.name, options.constraints, options.debug)
        if key in self._compilations or key in self._submitted:
            return
        job = self._job(target, options)
        if found := job.find():
            self._compilations.setdefault(key, found)
            return
        self._submitted.add(key)

        def keep(future: Future[Compilation]) -> None:
            if not future.cancelled() and future.exception() is None:
                self._compilations.setdefault(key, future.result())

        pool.submit(_compile_fully, job).add_done_callback(keep)


def _compile_fully(job: Job) -> Compilation:
    compilation = job.find_or_compile()
    assert compilation.cubin, "asking for the cubin runs the stages that are lazy"
    return compilation


class Request:
    """What a call asks of the front end, from a value, a description or a declared type for each parameter."""

    def __init__(self, source: Source, values: Mapping[str, Any], arguments: Arguments | None = None) -> None:
        """`arguments` holds the arrays and scalars if they have been read already."""
        self._parameters, self._declared = values.keys(), source.binder.declared
        self._types: list[tuple[str, Declared, Declared]] = []
        self._names = {*values, *(size for declared in self._declared.values() for size in declared.shape)}
        self.arguments = dict(arguments or {})
        self.described = False
        """Whether any argument is only described, so that the call cannot be checked."""
        self.constants = {
            name: first_option(value) for name, value in values.items() if name in source.binder.constants
        }
        self.chosen: Collection[str] = ()
        """The constants that are picked for a `tile.choice` or `tile.auto`."""
        self.traced: dict[str, object] = {}
        keys: list[Hashable] = []
        key: Hashable
        for name, value in values.items():
            if name in self.constants:
                self.traced[name], key = self.constants[name], constant_key(self.constants[name], name)
            else:
                self.traced[name], key = self._argument(value, name)
            keys.append(key)
        self.key = tuple(keys)
        check_types(self._types)

    def _argument(self, value: Any, name: str) -> tuple[object, Hashable]:
        if value is None:
            return None, None
        if isinstance(value, tuple):
            pairs = [self._argument(item, self._element(name, number)) for number, item in enumerate(value)]
            rebuild = getattr(value, "_make", tuple)
            return rebuild(item for item, _ in pairs), (type(value), *(key for _, key in pairs))
        declared = self._declared.get(name)
        found, is_real = self._type_of(value, name)
        if declared:
            self._types.append((name, declared, found))
        if isinstance(found, TileType):
            scalar = ScalarArgument(found.dtype, isinstance(value, float) and found.dtype == float32 and not declared)
            return scalar, scalar
        if not is_real:
            return ArrayArgument(found, None), found
        shape = declared.shape if declared else tuple(self._fresh(f"{name}_{axis}") for axis in range(found.rank))
        typed = replace(found, shape=shape, same_as=first_identical(name, self.arguments))
        return ArrayArgument(typed, tuple(self.arguments[name].shape)), (typed, is_real)

    def _type_of(self, value: Any, name: str) -> tuple[Declared, bool]:
        """Its type, and whether it is a real value rather than a description."""
        if isinstance(value, str | ArrayType | TileType):
            self.described = True
            return (parse_description(value, name) if isinstance(value, str) else value), False
        if scalar := read_scalar(value, name, self._declared.get(name)):
            self.arguments[name] = scalar[0]
            return TileType(scalar[1]), True
        if name not in self.arguments:
            self.arguments[name] = read_array(value, name)
        if self.arguments[name] is None:
            raise not_an_argument(value, name)
        return facts_of(self.arguments[name]), True

    def _element(self, parent: str, number: int) -> str:
        name = element_name(parent, number)
        if name in self._parameters:
            message = f"`{name}` names both a parameter and element {number} of `{parent}`"
            raise error(Code.ARGUMENTS, message, help=f"rename the parameter `{name}`")
        return name

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


class Specializations:
    """Shared by a kernel and all of its `with_options` copies."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._by_key: dict[Hashable, list[Specialization]] = {}
        self._watch = Watch()
        self.selected: dict[Hashable, tuple[dict[str, int], dict[str, Any]]] = {}
        """For each class of sizes, the picks and the changes of the candidate that the cost model prefers."""
        self.menus: dict[Hashable, Any] = {}

    def _find(self, request: Request) -> Specialization | None:
        latest_first = reversed(self._by_key.get(request.key, ()))
        return next((each for each in latest_first if each.fits(request.arguments) and each.is_current()), None)

    def get(self, request: Request) -> Specialization:
        if found := self._find(request):
            return found
        with COMPILER_LOCK:
            if found := self._find(request):
                return found
            kernel, is_current = self.source.build(request.traced)
            specialization = Specialization(kernel, interface_of(kernel), request.constants, is_current)
            siblings = self._by_key.setdefault(request.key, [])
            siblings.append(specialization)
            self._watch.note(request, specialization, siblings[:-1])
            return specialization
