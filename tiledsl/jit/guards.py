"""Launch guards: the tests by which a warm launcher makes sure that a call is like the one it was generated for."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.frontend.guards import MISSING, Guards
from tiledsl.jit.arguments import constant_key
from tiledsl.runtime.arrays import reach
from tiledsl.runtime.generated_python import FunctionWriter, tuple_of
from tiledsl.runtime.interop import Layout, layout_guard, read_array
from tiledsl.symint import Symbols, SymInt
from tiledsl.targets import VECTOR_BYTES

_MOST_REMEMBERED = 256


def _has_key(value: Any, key: tuple[Any, ...]) -> bool:
    try:
        return constant_key(value, "") == key
    except Error:
        return False


class LaunchGuards(FunctionWriter):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = Symbols(self)
        self.bound: set[str] = set()
        """The variables of the symbolic integers that have been read from the arguments."""

    def spell(self, value: object) -> str:
        return repr(value) if isinstance(value, SymInt) else self.constant(value)

    def bind(self, symbol: SymInt, expression: str) -> None:
        """Read a symbol's value, or compare it with what was read before."""
        if repr(symbol) in self.bound:
            self.refuse(f"{expression} != {symbol!r}")
        else:
            self.lines.append(f"{symbol!r} = {expression}")
            self.bound.add(repr(symbol))

    def expect_constant(self, variable: str, value: Any, name: str) -> None:
        k, key = self.constant, constant_key(value, name)
        if value is None or type(value) is bool:
            self.refuse(f"{variable} is not {value}")
        elif dataclasses.is_dataclass(type(value)):  # Callers often build a new one, and `constant_key` is slow.
            self.refuse(f"type({variable}) is not {k(type(value))}")
            for field in dataclasses.fields(value):
                self.expect_constant(self.assign(f"{variable}.{field.name}"), getattr(value, field.name), name)
        elif type(value) is int or (type(value) is float and value and value == value):
            self.refuse(f"type({variable}) is not {type(value).__name__} or {variable} != {k(value)}")
        else:
            self.refuse(f"{variable} is not {k(value)} and not {k(_has_key)}({variable}, {k(key)})")

    def condition_of(self, is_current: Callable[[], bool]) -> str:
        """An expression for `is_current()`. Most kernels read only globals, which are quicker to compare in line."""
        k, guards = self.constant, getattr(is_current, "__self__", None)
        if not isinstance(guards, Guards) or guards.cells or guards.tests:
            return f"{k(is_current)}()"
        same = (f"{k(space)}.get({k(name)}, {k(MISSING)}) is {k(value)}" for space, name, value in guards.bindings)
        return f"({' and '.join(same) or True})"

    def expect_layouts(self, tensors: Mapping[str, Any], layouts: Mapping[str, Layout]) -> bool:
        """Guard torch tensors, given by variable. If torch has no quick guard, write nothing and return False.

        The guard also fails under a tracer or a dispatch mode, and for a tensor whose storage was freed or shrunk.
        A size or stride that is symbolic in `layouts` is read, and not compared.
        """
        layouts = {variable: layouts.get(variable) or (x.shape, x.stride()) for variable, x in tensors.items()}
        if not (guard := layout_guard(list(tensors.values()), list(layouts.values()))):
            return False
        nested = " or ".join(f"{variable}.is_nested is not False" for variable in tensors)
        self.lines += ["try:", f"  if {nested}: return", "except AttributeError: return"]
        # The guard compares the thread's dispatch keys too, but overlooks the modes of torch's own tracers.
        modes = self.constant(sys.modules["torch"]._C._len_torch_dispatch_stack)
        self.refuse(f"not {self.call(guard, tensors)} or {modes}()")
        for variable, (shape, strides) in layouts.items():
            for source, numbers in (f"{variable}.shape", shape), (f"{variable}.stride()", strides):
                for axis, number in enumerate(numbers):
                    if isinstance(number, SymInt):
                        self.bind(number, f"{source}[{axis}]")
            if 0 not in shape:
                size = tensors[variable].element_size()
                span = self.spell(reach(shape, strides) * size)
                end = f"({span} + offset * {size} if (offset := {variable}.storage_offset()) else {span})"
                self.refuse(f"len({variable}.untyped_storage()) < {end}")
        return True

    def expect_array(self, variable: str, value: Any, name: str) -> str:
        """The slower guard on a layout, which serves any library's array. It gives the variable of the address."""
        k, known, array = self.constant, read_array(value, name), self.local()
        assert known
        self.refuse(f"type({variable}) is not {k(type(value))}")
        self.lines += [f"try: {array} = {k(read_array)}({variable}, {name!r})", f"except {k(Error)}: return"]
        self.refuse(f"not {array} or {array}.layout != {k(known.layout)}")
        address = self.assign(f"{array}.address")
        if not known.is_empty:
            self.refuse(f"not {address}")
        return address

    @contextlib.contextmanager
    def once_for(self, addresses: Iterable[str]) -> Iterator[None]:
        """Skip the guards written within for addresses that have passed them before. They may read nothing else."""
        passed, key, first = self.constant(set()), self.assign(tuple_of(addresses)), len(self.lines)
        yield
        self.lines += [f"if len({passed}) >= {_MOST_REMEMBERED}: {passed}.clear()", f"{passed}.add({key})"]
        self.lines[first:] = [f"if {key} not in {passed}:", *(f"  {line}" for line in self.lines[first:])]

    def expect_alignments(self, addresses: Mapping[str, int]) -> None:
        residues = {word: address % VECTOR_BYTES for word, address in addresses.items()}
        if aligned := [word for word, residue in residues.items() if not residue]:
            self.refuse(f"({' | '.join(aligned)}) & {VECTOR_BYTES - 1}")
        for word in residues.keys() - aligned:
            self.refuse(f"{word} & {VECTOR_BYTES - 1} != {residues[word]}")
