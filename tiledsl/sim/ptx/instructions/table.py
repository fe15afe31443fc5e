"""The table of instructions.

Decoding has two stages. A *family* turns an opcode into a rule, once for each distinct opcode, and takes from it the
modifiers that it understands; any that are left make the instruction unsupported. The *rule* then binds the operands of
each statement, and gives its steps.

    @family("not")
    def invert(opcode: Opcode) -> Rule:
        dtype = dtype_of(opcode, BITS)
        return pure(np.invert, dtype, dtype)
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np

from ..errors import EmulationError
from ..lanes import Array
from ..operands import TYPES, DType, Operands
from ..program import Compute, Effect, Registers, Step

Rule = Callable[[Step, Operands], Sequence[Step]]

BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
FLOATS = ("f16", "bf16", "f32", "f64", "f16x2", "bf16x2")
SCOPES = ("cta", "cluster", "gpu", "sys")
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_SPACES = {"shared::cta": "shared", "shared::cluster": "cluster", "param::entry": "param", "param::func": "param"}
_SPACES |= {space: space for space in ("global", "shared", "local", "param", "const")}


class Opcode:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.rest = text[len(name) :].split(".")[1:]

    def unsupported(self) -> EmulationError:
        return EmulationError("unsupported", f"the emulator does not know the instruction `{self.text}`")

    def option(self, *choices: str) -> str | None:
        """Takes the first modifier that is one of the choices."""
        found = next((modifier for modifier in self.rest if modifier in choices), None)
        if found:
            self.rest.remove(found)
        return found

    def flag(self, modifier: str) -> bool:
        return self.option(modifier) is not None

    def choice(self, choices: Collection[str]) -> str:
        found = self.option(*choices)
        if found is None:
            raise self.unsupported()
        return found

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.choice([modifier])

    def space(self) -> str:
        """The state space; "cluster" for .shared::cluster, and "generic" where none is named."""
        return _SPACES.get(self.option(*_SPACES) or "", "generic")

    def cache_hints(self) -> int:
        """Drops the hints, which change no result. Returns the number of operands that they add."""
        policy = self.flag("L2::cache_hint")
        self.rest = [modifier for modifier in self.rest if not modifier.startswith(("L1::", "L2::"))]
        return int(policy)


Family = Callable[[Opcode], Rule]
_FAMILIES: dict[tuple[str, bool | None], Family] = {}


def family(*names: str, floating: bool | None = None) -> Callable[[Family], Family]:
    """`floating` restricts the family to opcodes with, or without, a floating-point type."""

    def enter(function: Family) -> Family:
        _FAMILIES.update({(name, floating): function for name in names})
        return function

    return enter


@cache
def rule_for(text: str) -> Rule:
    parts = text.split(".")
    floating = any(part in FLOATS for part in parts)
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        found = _FAMILIES.get((name, floating)) or _FAMILIES.get((name, None))
        if found:
            opcode = Opcode(text, name)
            rule = found(opcode)
            if opcode.rest:
                raise opcode.unsupported()
            return rule
    raise Opcode(text, text).unsupported()


def computed(bind: Callable[[Operands], Compute]) -> Rule:
    def rule(step: Step, operands: Operands) -> Sequence[Step]:
        step.compute = bind(operands)
        return (step,)

    return rule


def effect(bind: Callable[[Operands], Effect], *, synchronises: bool = False) -> Rule:
    def rule(step: Step, operands: Operands) -> Sequence[Step]:
        step.effect, step.synchronises = bind(operands), synchronises
        return (step,)

    return rule


def pure(function: Callable[..., Array], result: DType, *sources: DType) -> Rule:
    """The rule of `op d, a, b, ...`, where d is a function of the other operands, viewed as these types."""

    def bind(operands: Operands) -> Compute:
        texts = operands.expect(1 + len(sources))
        inputs = [operands.source(text, dtype) for text, dtype in zip(texts[1:], sources, strict=True)]
        return apply(function, operands.target(texts[0], result), inputs, sources)

    return computed(bind)


def apply(function: Callable[..., Array], target: int, inputs: Sequence[int], dtypes: Sequence[DType]) -> Compute:
    """Most steps are made here, so the usual case is spelled out."""
    if len(inputs) == 2:
        (a, b), (a_type, b_type) = inputs, dtypes

        def binary(registers: Registers) -> None:
            registers[target] = function(registers[a].view(a_type), registers[b].view(b_type))

        return binary
    typed = list(zip(inputs, dtypes, strict=True))

    def general(registers: Registers) -> None:
        registers[target] = function(*[registers[source].view(dtype) for source, dtype in typed])

    return general


def on_halves(function: Callable[..., Array], half: DType, result: DType) -> Callable[..., Array]:
    """The function on packed pairs, applied to each half."""
    return lambda *pairs: function(*(pair.view(half) for pair in pairs)).view(result)


def dtype_of(opcode: Opcode, *choices: Collection[str]) -> DType:
    return TYPES[opcode.choice([name for names in choices for name in names])]
