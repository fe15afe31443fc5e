"""Writes one thread's code as LLVM IR text.

A kernel is tens of thousands of scalar instructions, which `llvmlite.ir` takes several times longer to build than LLVM
takes to compile. Integer arithmetic on `Reg`s folds constants, and repeated pure instructions are written once.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tiledsl.diagnostics import Location
from tiledsl.targets import Target

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d", "ptr": "l"}
_FOLD: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "lshr": operator.rshift,
}
_PREDICATES = {"eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le}


def quoted(text: str) -> str:
    """A string as LLVM spells it, whatever it holds."""
    data = text.encode(errors="replace")
    return '"' + re.sub(rb"[^ !#-\[\]-~]", lambda match: b"\\%02X" % match[0][0], data).decode() + '"'


class Reg:
    """An SSA value or constant. Division and right shifts are unsigned; comparisons are signed."""

    __slots__ = ("code", "made", "number", "origin", "ref", "ty")

    def __init__(self, code: Emitter, ty: str, ref: str, number: int | None = None) -> None:
        self.code, self.ty, self.ref, self.number = code, ty, ref, number
        self.origin: tuple[Reg, int | None] | None = None
        """For a 16-bit value: the word and half that it was unpacked from, or the float32 it was rounded from.
        For a comparison of a pair: the mask of both results, and its half."""
        self.made: tuple[str, tuple[Reg, ...]] | None = None
        """For an integer: the instruction that gave it, and that one's operands."""

    def __str__(self) -> str:
        return f"{self.ty} {self.ref}"

    @property
    def bits(self) -> int:
        return {"half": 16, "bfloat": 16, "float": 32, "double": 64}.get(self.ty) or int(self.ty[1:])

    def binary(self, name: str, operand: Reg | int) -> Reg:
        other = self.code.integer(operand, self.ty)
        x, y, mask = self.number, other.number, (1 << self.bits) - 1
        if x is not None and y is not None and name in _FOLD and (y or name not in ("udiv", "urem")):
            return self.code.integer(_FOLD[name](x & mask, y & mask), self.ty)
        if x is not None and name in ("add", "mul", "and", "or", "xor"):
            return other.binary(name, x)
        if y is not None:
            identity = {"mul": 1, "udiv": 1, "and": mask, "urem": None}.get(name, 0)
            if y & mask == identity:
                return self
            if (name, y & mask) in (("mul", 0), ("and", 0), ("urem", 1)):
                return self.code.integer(0, self.ty)
        result = self.code.pure(self.ty, f"{name} {self}, {other.ref}")
        result.made = name, (self, other)
        return result

    def _compare(self, predicate: str, x: Reg | int, y: Reg | int) -> Reg:
        left, right = self.code.integer(x, self.ty), self.code.integer(y, self.ty)
        if left.number is not None and right.number is not None:
            return self.code.integer(_PREDICATES[predicate](left.number, right.number), "i1")
        return self.code.pure("i1", f"icmp {predicate} {left}, {right.ref}")

    # fmt: off
    def __add__(self, other: Reg | int) -> Reg: return self.binary("add", other)
    def __radd__(self, other: int) -> Reg: return self.binary("add", other)
    def __sub__(self, other: Reg | int) -> Reg: return self.binary("sub", other)
    def __rsub__(self, other: int) -> Reg: return self.code.integer(other, self.ty).binary("sub", self)
    def __mul__(self, other: Reg | int) -> Reg: return self.binary("mul", other)
    def __rmul__(self, other: int) -> Reg: return self.binary("mul", other)
    def __floordiv__(self, other: Reg | int) -> Reg: return self.binary("udiv", other)
    def __mod__(self, other: Reg | int) -> Reg: return self.binary("urem", other)
    def __and__(self, other: Reg | int) -> Reg: return self.binary("and", other)
    def __or__(self, other: Reg | int) -> Reg: return self.binary("or", other)
    def __xor__(self, other: Reg | int) -> Reg: return self.binary("xor", other)
    def __lshift__(self, other: Reg | int) -> Reg: return self.binary("shl", other)
    def __rshift__(self, other: Reg | int) -> Reg: return self.binary("lshr", other)
    def __invert__(self) -> Reg: return self.binary("xor", -1)
    def __lt__(self, other: Reg | int) -> Reg: return self._compare("slt", self, other)
    def __le__(self, other: Reg | int) -> Reg: return self._compare("sle", self, other)
    def __gt__(self, other: Reg | int) -> Reg: return self._compare("slt", other, self)
    def __ge__(self, other: Reg | int) -> Reg: return self._compare("sle", other, self)
    def equals(self, other: Reg | int) -> Reg: return self._compare("eq", self, other)
    def differs(self, other: Reg | int) -> Reg: return self._compare("ne", self, other)
    def at_most(self, other: Reg | int) -> Reg: return self.code.select(self < other, self, other)
    def at_least(self, other: Reg | int) -> Reg: return self.code.select(self > other, self, other)
    # fmt: on

    def resize(self, ty: str, signed: bool = False) -> Reg:
        if ty == self.ty:
            return self
        if self.number is not None:
            return self.code.integer(self.number if signed else self.number % (1 << self.bits), ty)
        name = "trunc" if int(ty[1:]) < self.bits else "sext" if signed else "zext"
        result = self.code.pure(ty, f"{name} {self} to {ty}")
        result.made = name, (self,)
        return result

    def bitcast(self, ty: str) -> Reg:
        return self if ty == self.ty else self.code.pure(ty, f"bitcast {self} to {ty}")


class Variable:
    """A mutable place, which LLVM turns into SSA form."""

    def __init__(self, initial: Reg) -> None:
        self.code, self.ty, self.place = initial.code, initial.ty, initial.code.allocate(initial.ty)
        self.set(initial)

    def get(self) -> Reg:
        return self.code.instruction(self.ty, f"load {self.ty}, ptr {self.place}")

    def set(self, value: Reg) -> None:
        self.code.statement(f"store {value}, ptr {self.place}")


class Emitter:
    def __init__(self, target: Target) -> None:
        self.target, self.features = target, target.features
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}
        self.positions: dict[tuple[str, int, int], str] = {}
        self._suffix = ""
        self._count = 0
        self._known: dict[str, Reg] = {}
        self.true, self.false = self.integer(1, "i1"), self.integer(0, "i1")

    def locate(self, location: Location | None) -> None:
        """Mark the instructions that follow with their source."""
        if location:
            key = (location.file, location.line, location.column)
            self._suffix = ", !dbg " + self.positions.setdefault(key, f"!{100 + len(self.positions)}")

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def allocate(self, ty: str) -> str:
        place = self._fresh("%m")
        self.allocations.append(f"{place} = alloca {ty}, align 8")
        return place

    def statement(self, text: str) -> None:
        self.lines.append(text + self._suffix)

    def instruction(self, ty: str, text: str) -> Reg:
        self._count += 1
        self.lines.append(f"%v{self._count} = {text}{self._suffix}")
        return Reg(self, ty, f"%v{self._count}")

    def pure(self, ty: str, text: str) -> Reg:
        if text not in self._known:
            self._known[text] = self.instruction(ty, text)
        return self._known[text]

    def integer(self, value: Reg | int, ty: str = "i32") -> Reg:
        if isinstance(value, Reg):
            return value
        if ty == "i1":
            return Reg(self, ty, "true" if value & 1 else "false", value & 1)
        half = 1 << (int(ty[1:]) - 1)
        number = (value + half) % (2 * half) - half
        return Reg(self, ty, str(number), number)

    def string(self, text: str) -> Reg:
        """The generic address of a constant C string."""
        name, size = self._fresh("@text"), len(text.encode(errors="replace")) + 1
        self.globals[f"{name} = private addrspace(1) constant [{size} x i8] c{quoted(text + chr(0))}"] = None
        return self.pure("ptr", f"addrspacecast ptr addrspace(1) {name} to ptr")

    def select(self, condition: Reg, x: Reg | int, y: Reg | int) -> Reg:
        ty = x.ty if isinstance(x, Reg) else y.ty if isinstance(y, Reg) else "i32"
        x, y = self.integer(x, ty), self.integer(y, ty)
        if condition.number is not None:
            return x if condition.number else y
        return self.pure(ty, f"select {condition}, {x}, {y}")

    def call(self, ty: str, function: str, *arguments: Reg, pure: bool = True) -> Reg:
        self.globals[f"declare {ty} @{function}({', '.join(argument.ty for argument in arguments)})"] = None
        text = f"call {ty} @{function}({', '.join(map(str, arguments))})"
        if ty == "void":
            self.statement(text)
            return self.false
        return self.pure(ty, text) if pure else self.instruction(ty, text)

    def special(self, register: str) -> Reg:
        return self.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}")

    def ptx(
        self,
        text: str,
        *inputs: Reg | int,
        out: Sequence[str] = (),
        tied: Sequence[Reg] = (),
        when: Reg | None = None,
        pure: bool = False,
    ) -> list[Reg]:
        """Inline PTX. `$n` numbers the results (new ones, or `tied` ones updated in place), and then the inputs."""
        if when is not None and when.number == 0:
            return list(tied)
        types, operands = [value.ty for value in tied] or list(out), [self.integer(value) for value in inputs]
        if when is not None and when.number is None:
            text = f"@${len(types) + len(operands)} {text}"
            operands.append(when)
        constraints = [f"={_CONSTRAINTS[ty]}" for ty in types] + [_CONSTRAINTS[value.ty] for value in operands]
        constraints += [*map(str, range(len(tied))), *([] if pure else ["~{memory}"])]
        result = "{" + ", ".join(types) + "}" if len(types) > 1 else "".join(types) or "void"
        effect, attributes = ("", "nounwind memory(none)") if pure else ("sideeffect", "nounwind convergent")
        arguments = ", ".join(map(str, (*operands, *tied)))
        call = f'call {result} asm {effect} {quoted(text)}, "{",".join(constraints)}"({arguments}) {attributes}'
        if not types:
            self.statement(call)
            return []
        packed = self.pure(result, call) if pure else self.instruction(result, call)
        if len(types) == 1:
            return [packed]
        return [self.instruction(ty, f"extractvalue {packed}, {number}") for number, ty in enumerate(types)]

    def compute(self, instruction: str, *inputs: Reg, ty: str = "float") -> Reg:
        """One pure PTX instruction."""
        operands = ", ".join(f"${number}" for number in range(len(inputs) + 1))
        return self.ptx(f"{instruction} {operands};", *inputs, out=[ty], pure=True)[0]

    # Control flow

    def _jump(self, label: str, suffix: str = "") -> None:
        self.statement(f"br label %{label}{suffix}")

    @contextmanager
    def _block(self, label: str) -> Iterator[None]:
        """Instructions written inside do not dominate what follows, so they are not reused there."""
        self.lines.append(f"{label}:")
        known = len(self._known)
        yield
        while len(self._known) > known:
            self._known.popitem()

    def branch(self, condition: Reg, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> None:
        if condition.number is not None:
            (then if condition.number else otherwise)()
            return
        labels, end = (self._fresh("then"), self._fresh("else")), self._fresh("end")
        self.statement(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, write in zip(labels, (then, otherwise), strict=True):
            with self._block(label):
                write()
                self._jump(end)
        self.lines.append(f"{end}:")

    def choose(self, condition: Reg, then: Callable[[], list[Reg]], otherwise: Callable[[], list[Reg]]) -> list[Reg]:
        """A branch whose arms give values."""
        if condition.number is not None:
            return then() if condition.number else otherwise()
        results: list[Variable] = []
        self.branch(condition, lambda: results.extend(map(Variable, then())), lambda: assign(results, otherwise()))
        return [result.get() for result in results]

    def leave(self) -> None:
        """End the thread."""
        self.statement("ret void")
        self.lines.append(f"{self._fresh('unreachable')}:")

    @contextmanager
    def repeat(self, condition: Callable[[], Reg]) -> Iterator[None]:
        head, body, end = self._fresh("head"), self._fresh("body"), self._fresh("end")
        self._jump(head)
        self.lines.append(f"{head}:")
        self.statement(f"br {condition()}, label %{body}, label %{end}")
        with self._block(body):
            yield
            self._jump(head, ", !llvm.loop !0")
        self.lines.append(f"{end}:")

    @contextmanager
    def loop(self, start: Reg, stop: Reg | int, step: Reg | int = 1) -> Iterator[Reg]:
        """A counting loop, whose index is compared with `stop` as unsigned."""
        index, limit = Variable(start), self.integer(stop, start.ty)
        with self.repeat(lambda: self.instruction("i1", f"icmp ult {index.get()}, {limit.ref}")):
            current = index.get()
            yield current
            index.set(current + step)


def assign(variables: Sequence[Variable], values: Sequence[Reg]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
