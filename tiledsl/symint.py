"""Symbolic integers, which turn ordinary Python on sizes into generated code and its guards.

A `SymInt` has a variable in the code, and a hint: its value in the call that is being traced. Arithmetic emits a line.
A comparison gives the hints' answer, and emits a guard that the answer is the same. Any other use specializes it, by a
guard that it equals its hint. So for m = 300, `m * 2 if m > 64 else 0` emits:

    if not 64 < m: return
    v1 = m * 2
"""

from __future__ import annotations

import math
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any, Protocol

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_ARITHMETIC |= {"and": "&", "or": "|", "lshift": "<<", "rshift": ">>"}
_IDENTITY = {"add": 0, "mul": 1, "or": 0}


class Writer(Protocol):
    def local(self) -> str: ...
    def assign(self, expression: str) -> str: ...
    def refuse(self, condition: str) -> None: ...


class Symbols:
    """The `SymInt`s of one generated function. Each expression and guard is emitted once."""

    def __init__(self, writer: Writer) -> None:
        self._writer: Writer = weakref.proxy(writer)  # A cycle would keep the tensors of the traced call alive.
        self._values: dict[str, SymInt] = {}
        self._guards: set[str] = set()
        self.specialized: set[str] = set()
        """The variables that are guarded to equal their hints."""

    def new(self, hint: int, variable: str | None = None) -> SymInt:
        """The caller assigns its variable."""
        return SymInt(self, variable or self._writer.local(), hint)

    def compute(self, expression: str, hint: int) -> SymInt:
        if expression not in self._values:
            self._values[expression] = self.new(hint, self._writer.assign(expression))
        return self._values[expression]

    def guard(self, condition: str, outcome: bool) -> bool:
        if condition not in self._guards:
            self._guards.add(condition)
            self._writer.refuse(f"not {condition}" if outcome else condition)
        return outcome


def hint_of(value: Any) -> Any:
    """Without a guard, so it must not decide what the generated code does."""
    return value.hint if isinstance(value, SymInt) else value


class SymInt:
    """Its `repr` is its variable, so that `repr` spells a tuple of sizes whether or not they are symbolic."""

    __slots__ = ("_high", "_low", "_symbols", "_variable", "hint")

    def __init__(self, symbols: Symbols, variable: str, hint: int) -> None:
        self._symbols, self._variable, self.hint = symbols, variable, hint
        self._low, self._high = -math.inf, math.inf
        """The bounds that its guards have set, which make some later ones needless."""

    def __repr__(self) -> str:
        return self._variable

    def __index__(self) -> int:
        self._symbols.specialized.add(self._variable)
        self._equals(self.hint)
        return self.hint

    def __hash__(self) -> int:
        return hash(int(self))

    def __str__(self) -> str:
        return str(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __pos__(self) -> SymInt:
        return self

    def __neg__(self) -> SymInt:
        return self._symbols.compute(f"-{self!r}", -self.hint)

    def bit_length(self) -> SymInt:
        return self._symbols.compute(f"{self!r}.bit_length()", self.hint.bit_length())

    def __eq__(self, other: object) -> bool:
        if not _is_integer(other):
            return isinstance(other, numbers.Number) and bool(operator.eq(int(self), other))
        if isinstance(other := _simplified(other), int):
            return self._equals(other)
        return other is self or self._symbols.guard(f"{self!r} == {other!r}", self.hint == other.hint)

    def _equals(self, number: int) -> bool:
        is_open = self._low < self._high and self._low <= number <= self._high
        if is_open and self._symbols.guard(f"{self!r} == {number}", self.hint == number):
            self._low = self._high = number
        return self.hint == number

    def __lt__(self, other: Any) -> bool:
        return self._less(self, other) if _is_integer(other) else bool(int(self) < other)

    def __gt__(self, other: Any) -> bool:
        return self._less(other, self) if _is_integer(other) else bool(int(self) > other)

    def __le__(self, other: Any) -> bool:
        return not self > other if _is_integer(other) else bool(int(self) <= other)

    def __ge__(self, other: Any) -> bool:
        return not self < other if _is_integer(other) else bool(int(self) >= other)

    def _less(self, x: Any, y: Any) -> bool:
        x, y = _simplified(x), _simplified(y)
        (x_low, x_high), (y_low, y_high) = ((n._low, n._high) if isinstance(n, SymInt) else (n, n) for n in (x, y))
        is_less: bool = hint_of(x) < hint_of(y)
        if x is y or x_high < y_low or x_low >= y_high:
            return is_less
        smaller, larger, gap = (x, y, 1) if is_less else (y, x, 0)
        if isinstance(smaller, SymInt):
            smaller._high = min(smaller._high, (y_high if is_less else x_high) - gap)
        if isinstance(larger, SymInt):
            larger._low = max(larger._low, (x_low if is_less else y_low) + gap)
        return self._symbols.guard(f"{x!r} < {y!r}", is_less)


def _simplified(value: Any) -> Any:
    return value.hint if isinstance(value, SymInt) and value._low == value._high else value


def _is_integer(value: object) -> bool:
    return type(value) in (int, bool, SymInt)


def _operator(name: str, is_reflected: bool) -> Callable[[SymInt, Any], Any]:
    apply = getattr(operator, f"__{name}__")

    def method(self: SymInt, other: Any) -> Any:
        if name not in _ARITHMETIC or not _is_integer(other):
            return apply(other, int(self)) if is_reflected else apply(int(self), other)
        x, y = map(_simplified, (other, self) if is_reflected else (self, other))
        for number, rest in (x, y), (y, x):
            if type(number) is int and number == _IDENTITY.get(name):
                return +rest
        if not (isinstance(x, SymInt) or isinstance(y, SymInt)):
            return apply(x, y)
        spelled = sorted(map(repr, (x, y))) if name in _IDENTITY else map(repr, (x, y))
        return self._symbols.compute(f" {_ARITHMETIC[name]} ".join(spelled), apply(hint_of(x), hint_of(y)))

    return method


for _name in (*_ARITHMETIC, "truediv", "pow"):
    setattr(SymInt, f"__{_name}__", _operator(_name, False))
    setattr(SymInt, f"__r{_name}__", _operator(_name, True))
