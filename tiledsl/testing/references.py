"""What a kernel is compared with: a Python function on NumPy arrays, or another kernel."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.ir import nodes
from tiledsl.ir.dtypes import DType
from tiledsl.jit.kernel import Kernel
from tiledsl.semantics import Array, numpy_dtype
from tiledsl.sim import interpreter
from tiledsl.testing import precision
from tiledsl.testing.sizes import Sizes, shape_of
from tiledsl.testing.subject import Subject, Values

Start = Literal["values", "zeros", "poison"]
"""What an array holds before the call."""


def _converted(subject: Subject, values: Values, wide: DType | None) -> dict[str, Any]:
    """Copies of the arrays, with floats in the type `wide`, and scalars as Python numbers."""
    dtypes = {name: wide if wide and t.dtype.is_float else t.dtype for name, t in subject.arrays.items()}
    return {
        name: np.array(value, numpy_dtype(dtypes[name]), order="C") if name in dtypes else value.item()
        for name, value in values.items()
    }


class KernelReference:
    """Interpreted as it is written, and again with all of its floats widened. Arguments are matched by position."""

    def __init__(self, kernel: Kernel, subject: Subject) -> None:
        self._tested, known = subject, kernel._source.binder.constants
        self.name = None if kernel is subject.kernel else kernel.name
        """None if the kernel stands in as its own reference."""
        # Only constants given explicitly are shared, so each kernel keeps its default tile sizes.
        constants = {n: value for n, value in subject.given_constants.items() if n in known and n in subject.constants}
        try:
            self.subject = Subject(kernel, list(subject.described.values()), constants)
        except Error as fault:
            first = fault.diagnostics[0]
            message = f"the reference `{kernel.name}` does not take the kernel's arguments: {first.message}"
            raise error(first.code, message, first.location or kernel._source.location, first.help) from None
        if len(self.subject.types) != len(subject.types):
            message = f"the reference takes {len(self.subject.types)} arguments, and the kernel {len(subject.types)}"
            raise error(Code.SIGNATURE, message, kernel._source.location)
        self.names = dict(zip(subject.types, self.subject.types, strict=True))
        self.roundings = precision.roundings(self.subject.ir)
        self.can_widen = precision.can_widen(self.subject.ir)
        self._forms: dict[DType | None, nodes.KernelIR] = {None: self.subject.ir}

    def start(self, name: str) -> Start:
        return "values" if self.names[name] in self.subject.survey.read else "poison"

    def own_sizes(self, sizes: Sizes) -> dict[str, int]:
        """The kernel's sizes, by the reference's names for them."""
        own = {self.names[name]: size for name, size in sizes.items() if name in self.names}
        for name, type in self._tested.arrays.items():
            pairs = zip(self.subject.arrays[self.names[name]].shape, shape_of(type, sizes), strict=True)
            own |= {size: number for size, number in pairs if isinstance(size, str)}
        return own

    def run(self, values: Values, wide: DType | None) -> dict[str, Array]:
        """Every array after the call."""
        wide = wide if self.can_widen else None
        if wide and wide not in self._forms:
            self._forms[wide] = precision.widen(self.subject.fresh_ir(), wide)
        copies = _converted(self._tested, values, wide)
        interpreter.run(self._forms[wide], {self.names[name]: value for name, value in copies.items()})
        return {name: copies[name] for name in self._tested.arrays}


class FunctionReference:
    """It takes the kernel's parameters by name, or else by position. It returns the outputs, or writes them."""

    can_widen = True
    roundings: frozenset[DType] = frozenset()

    def __init__(self, function: Callable[..., Any], subject: Subject) -> None:
        self.name, self._function, self._subject = getattr(function, "__name__", "reference"), function, subject
        code = getattr(function, "__code__", None)
        self._location = Location(code.co_filename, code.co_firstlineno) if code else None
        self._positional, self._keywords = self._match()
        parameters = (name for name in [*self._positional, *self._keywords] if name in subject.described)
        self._taken = {part for name in parameters for part in subject.parts(name)}

    def _match(self) -> tuple[list[str], list[str]]:
        """The kernel's parameters to pass by position, and those to pass by name."""
        subject = self._subject
        present = [name for name in subject.described if subject.parts(name)]
        inputs = [name for name in present if not set(subject.parts(name)) & set(subject.survey.written)]
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except ValueError:
            return inputs, []
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known = subject.described.keys() | subject.constants.keys()
        if required and all(p in named and p.name in known for p in required):
            return [], [p.name for p in named if p.name in known]
        constants = [p.name for p in named if p.name in subject.constants]
        count = sum(p.name not in constants for p in required)
        read = [name for name in present if name in inputs or set(subject.parts(name)) & subject.survey.read]
        for names in (inputs, read, present):
            if count == len(names) or (count < len(names) and any(p.kind is p.VAR_POSITIONAL for p in parameters)):
                return names, constants
        message = f"the reference `{self.name}` takes {count} arguments, which do not match the kernel's"
        advice = f"name its parameters as the kernel does, or take ({', '.join(inputs)}) and return the outputs"
        raise error(Code.SIGNATURE, message, self._location, advice)

    def start(self, name: str) -> Start:
        survey = self._subject.survey
        if name in self._taken:
            return "poison" if name in survey.written and name not in survey.read else "values"
        if name in survey.accumulated:
            return "zeros"
        return "values" if name in survey.read and name not in survey.written else "poison"

    def call(self, values: Values) -> Any:
        subject = self._subject
        arguments = subject.constants | {name: subject.argument(name, values) for name in subject.described}
        return self._function(
            *map(arguments.get, self._positional), **{name: arguments[name] for name in self._keywords}
        )

    def run(self, values: Values, wide: DType | None) -> dict[str, Array]:
        copies = _converted(self._subject, values, wide)
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                returned = self.call(copies)
        except Exception as fault:
            frames = traceback.extract_tb(fault.__traceback__)
            own = [
                Location(f.filename, f.lineno or 1) for f in frames if f.filename == getattr(self._location, "file", 0)
            ]
            message = f"the reference `{self.name}` raised {type(fault).__name__}: {fault}"
            advice = (
                "it gets every size that the kernel's assertions allow, and random values unless `inputs` gives them"
            )
            raise error(Code.PYTHON_EXCEPTION, message, own[-1] if own else self._location, advice) from fault
        arrays = {name: copies[name] for name in self._subject.arrays}
        if returned is not None:
            self._store(returned if isinstance(returned, tuple | list) else [returned], arrays)
        elif not self._taken.intersection(self._subject.survey.written):
            message = f"the reference `{self.name}` returns nothing, and takes no array that the kernel writes"
            raise error(Code.SIGNATURE, message, self._location)
        return arrays

    def _store(self, results: Iterable[Any], arrays: dict[str, Array]) -> None:
        results, written = [np.array(result) for result in results], self._subject.survey.written
        left = [name for name in arrays if name not in self._taken]
        names = written if len(written) == len(results) else left
        if len(names) != len(results):
            message = f"the reference returns {len(results)} arrays, and the kernel writes {len(written)}"
            raise error(Code.SIGNATURE, message, self._location, "return a tuple, in the order of the parameters")
        for name, result in zip(names, results, strict=True):
            if result.dtype.kind in "OUSc" or result.squeeze().shape != arrays[name].squeeze().shape:
                found = f"{result.dtype} of shape {result.shape}"
                message = f"the reference returns {found} for `{name}`, whose shape is {arrays[name].shape}"
                raise error(Code.SHAPE, message, self._location)
            with np.errstate(all="ignore"):
                arrays[name][...] = result.reshape(arrays[name].shape).astype(arrays[name].dtype)


Reference = KernelReference | FunctionReference


def reference_for(reference: object, subject: Subject) -> Reference:
    if reference is None or isinstance(reference, Kernel):
        return KernelReference(reference or subject.kernel, subject)
    if not callable(reference):
        raise error(Code.ARGUMENTS, f"a reference is a function or a kernel, found {type(reference).__name__}")
    return FunctionReference(reference, subject)
