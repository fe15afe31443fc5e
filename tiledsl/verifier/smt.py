"""The IR's integer arithmetic in SMT-LIB, with a range for each expression that says whether it may wrap."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import Number, Op, Value
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis.ranges import Range, exactly, transfer
from tiledsl.verifier.symbolic_values import SymbolicValues

Input = Value | tuple[Value, int]
"""A size or scalar parameter, or an array parameter and the axis whose stride is meant."""
LARGEST_FREE = 2**31 - 1
"""An input that is not given is no larger, so the product of two cannot wrap."""
ANY = Range(-(2**64), 2**64)

_PRELUDE = """
(define-fun flag ((c Bool)) Int (ite c 1 0))
(define-fun floordiv ((x Int) (y Int)) Int (ite (> y 0) (div x y) (ite (< y 0) (div (- x) (- y)) 0)))
(define-fun modulo ((x Int) (y Int)) Int (ite (> y 0) (mod x y) (ite (< y 0) (- (mod (- x) (- y))) 0)))
(define-fun wrap ((x Int) (low Int) (n Int)) Int (ite (and (<= low x) (< x (+ low n))) x (+ low (mod (- x low) n))))
"""
ARITHMETIC = {
    "add": "(+ {} {})",
    "sub": "(- {} {})",
    "mul": "(* {} {})",
    "neg": "(- {})",
    "abs": "(abs {})",
    "floordiv": "(floordiv {} {})",
    "cdiv": "(- (floordiv (- {}) {}))",
    "mod": "(modulo {} {})",
    "minimum": "(ite (< {0} {1}) {0} {1})",
    "maximum": "(ite (> {0} {1}) {0} {1})",
    "not": "(- (- {}) 1)",
    "cast": "{}",
    "bitcast": "{}",
    "eq": "(flag (= {} {}))",
    "ne": "(flag (distinct {} {}))",
    "lt": "(flag (< {} {}))",
    "le": "(flag (<= {} {}))",
    "gt": "(flag (> {} {}))",
    "ge": "(flag (>= {} {}))",
}
_CLAMP = "(ite (< {0} {1}) {1} (ite (> {0} {2}) {2} {0}))"
_LOGIC = {
    "and": ARITHMETIC["minimum"],
    "or": ARITHMETIC["maximum"],
    "xor": ARITHMETIC["ne"],
    "not": "(- 1 {})",
    "cast": "(flag (distinct {} 0))",
}


class Expression(NamedTuple):
    """A bool is 0 or 1, and a float constant is its bits."""

    text: str
    known: Range = ANY
    exact: bool = True
    """It has no uninterpreted function, so its value in z3's model is its real one."""
    number: Number | None = None

    def __str__(self) -> str:
        return self.text


def literal(number: Number) -> Expression:
    whole = int(semantics.as_array(number, dtypes.float64).view("i8")) if isinstance(number, float) else int(number)
    return Expression(str(whole) if whole >= 0 else f"(- {-whole})", exactly(whole), number=number)


ZERO, ONE = literal(0), literal(1)


class Problem:
    """The declarations that the iterations of one query share."""

    def __init__(self, symbolic: SymbolicValues, given: Mapping[Input, Number]) -> None:
        self.kernel, self.symbolic, self._given = symbolic.kernel, symbolic, given
        self.lines, self.written = [_PRELUDE], written_arrays(self.kernel)
        self.inputs: dict[Input, Expression] = {}
        self.is_sound = True
        """Whether an unsatisfiable query is a proof. If not, it only means that nothing was found."""
        self._names: dict[Hashable, str] = {}

    def _name(self, key: Hashable, declaration: str) -> str:
        if key not in self._names:
            self._names[key] = f"t{len(self._names)}"
            self.lines.append(declaration.format(self._names[key]))
        return self._names[key]

    def variable(self, key: Hashable, known: Range = ANY, exact: bool = True) -> Expression:
        bounded = f"(declare-const {{0}} Int) (assert (<= {literal(known.low)} {{0}} {literal(known.high)}))"
        return Expression(self._name(("variable", key), bounded), known, exact)

    def apply(self, pattern: str, *parts: Expression, known: Range = ANY) -> Expression:
        text = pattern.format(*parts)
        return Expression(self._name(text, f"(define-fun {{}} () Int {text})"), known, all(x.exact for x in parts))

    def uninterpreted(self, label: Hashable, parts: Sequence[Expression]) -> Expression:
        name = self._name(("function", label, len(parts)), f"(declare-fun {{}} ({'Int ' * len(parts)}) Int)")
        return self.apply(f"({name}{' {}' * len(parts)})" if parts else name, *parts)._replace(exact=False)

    def choose(self, condition: Expression, x: Expression, y: Expression) -> Expression:
        if condition.number is not None:
            return x if condition.number else y
        return self.apply("(ite (= {} 1) {} {})", condition, x, y, known=x.known | y.known)

    def all(self, conditions: Sequence[Expression]) -> Expression:
        return self.apply(f"(flag (and true{' (= {} 1)' * len(conditions)}))", *conditions, known=Range(0, 1))

    def within(self, x: Expression, stop: Expression) -> Expression:
        return self.apply("(flag (and (<= 0 {0}) (< {0} {1})))", x, stop, known=Range(0, 1))

    def total(self, terms: Iterable[tuple[Expression, Expression]]) -> Expression:
        """A sum of products."""
        pairs = list(terms)
        known = sum((x.known * y.known for x, y in pairs), exactly(0))
        return self.apply(f"(+ 0 0{' (* {} {})' * len(pairs)})", *(x for pair in pairs for x in pair), known=known)

    def input(self, source: Input) -> Expression:
        if source not in self.inputs:
            self.inputs[source] = self._input(source)
        return self.inputs[source]

    def _input(self, source: Input) -> Expression:
        if source in self._given:
            return literal(self._given[source])
        if isinstance(source, tuple):
            self.is_sound = False
            return self.row_major(self.sizes(source[0]))[source[1]]
        if source.dtype.is_float:
            return self.variable(source, exact=False)
        known = self.symbolic.ranges.of(source) & Range(-LARGEST_FREE, LARGEST_FREE)
        free = self.variable(source, known)
        self.lines.append(f"(assert (= 0 (modulo {free} {known.divisor})))")
        return free

    def sizes(self, param: Value) -> list[Expression]:
        assert isinstance(param.type, ArrayType)
        return [self.input(self.kernel.sizes[n]) if isinstance(n, str) else literal(n or 0) for n in param.type.shape]

    def row_major(self, sizes: Sequence[Expression]) -> list[Expression]:
        strides = [ONE]
        for size in sizes[:0:-1]:
            strides.insert(0, self.total([(strides[0], size)]))
        return strides[: len(sizes)]

    def elementwise(self, op: Op, args: list[Expression]) -> Expression:
        dtype, numbers = op.result.dtype, [x.number for x in args if x.number is not None]
        if op.name == "where":
            return self.choose(*args)
        if len(numbers) == len(args) and op.name != "inline_ptx":
            arrays = [semantics.as_array(n, value.dtype) for n, value in zip(numbers, op.operands, strict=True)]
            folded = semantics.evaluate(op.name, arrays, op.attrs, dtype)
            return literal(float(folded) if dtype.is_float else folded.item())
        if any(value.dtype.is_float for value in (*op.operands, op.result)) or not (pattern := _pattern(op, args)):
            return self.uninterpreted(_label(op), args)
        if dtype is dtypes.bool_:
            return self.apply(pattern, *args, known=Range(0, 1))
        result = self.apply(pattern, *args, known=transfer(op, [x.known for x in args]) or ANY)
        low, high = dtype.limits
        if op.attrs.get("saturate"):
            return self.apply(_CLAMP, result, literal(low), literal(high), known=result.known)
        if result.known.inside(low, high):
            return result
        return self.apply("(wrap {} {} {})", result, literal(low), literal(high - low + 1), known=Range(low, high))


def _pattern(op: Op, args: list[Expression]) -> str | None:
    if op.result.dtype is dtypes.bool_ and op.name in _LOGIC:
        return _LOGIC[op.name]
    if op.name in ("shl", "shr"):
        bits, count = op.result.dtype.bits, args[1].known
        step, beyond = ("*", "0") if op.name == "shl" else ("div", "(- (flag (< {0} 0)))")
        counts = range(max(count.low, 0), min(count.high + 1, bits))
        return functools.reduce(lambda rest, n: f"(ite (= {{1}} {n}) ({step} {{0}} {2**n}) {rest})", counts, beyond)
    if op.name in ("and", "or", "xor"):
        both = _conjunction(*args)
        return both if op.name == "and" else f"(- (+ {{0}} {{1}}) (* {1 + (op.name == 'xor')} {both}))"
    return ARITHMETIC.get(op.name)


def _conjunction(x: Expression, y: Expression) -> str:
    """`{0} & {1}`, bit by bit. The top bit has a negative weight, and stands for all above it."""
    for other, mask in ("{0}", y.number), ("{1}", x.number):
        if mask is not None:
            runs = _runs(int(mask) if mask >= 0 else ~int(mask))
            kept = "(+ 0 0" + "".join(f" (- (mod {other} {2**stop}) (mod {other} {2**start}))" for start, stop in runs)
            return f"{kept})" if mask >= 0 else f"(- {other} {kept}))"
    top = max(abs(bound) for each in (x, y) for bound in (each.known.low, each.known.high)).bit_length()
    bit = "(ite (= 1 (mod (div {{0}} {0}) 2) (mod (div {{1}} {0}) 2)) {1} 0)"
    return f"(+ 0 {' '.join(bit.format(2**n, literal(2**n if n < top else -(2**n))) for n in range(top + 1))})"


def _runs(mask: int) -> Iterator[tuple[int, int]]:
    edges = [n for n in range(mask.bit_length() + 1) if (mask ^ mask << 1) >> n & 1]
    return zip(edges[::2], edges[1::2], strict=True)


def _label(op: Op) -> Hashable:
    return op.name, repr(op.attrs), *(value.dtype for value in (*op.operands, op.result))
