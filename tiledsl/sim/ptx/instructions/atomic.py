"""`atom` and `red`."""

from collections.abc import Callable

import numpy as np

from ..lanes import WIDTH, Array, Lanes, deinterleaved
from ..machine import Warpgroup
from ..operands import TYPES, Operands
from ..program import Effect, assign
from ..rounding import F32, FORMATS, flushed
from ..spaces import GlobalMemory
from .access import gathered, vector_length
from .floating import extreme
from .ordering import observe, publish
from .table import BITS, FLOATS, REDUCTIONS, SCOPES, Opcode, Rule, effect, family

Update = Callable[..., Array]


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


OPERATIONS: dict[str, Update] = {
    **REDUCTIONS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": _compare_and_swap,
}
_TYPES = {
    "add": ("u32", "s32", "u64", *FLOATS),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16", "f16x2", "bf16x2")),
    **dict.fromkeys(("and", "or", "xor", "exch"), ("b32", "b64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    "cas": BITS,
}


def update_for(operation: str, type_name: str, in_global: bool) -> Update:
    """The new value from the old one and the operands. In global memory, a float32 sum flushes subnormals."""
    if operation == "add" and type_name == "f32" and in_global:
        return lambda old, x: flushed(flushed(old, F32) + flushed(x, F32), F32)
    if operation in ("min", "max") and type_name in FLOATS:
        return lambda old, x: extreme(old, x, operation == "max")
    return OPERATIONS[operation]


def _rounds(index: Array, rotation: int) -> list[Array]:
    """Divides the accesses so that no round names a place twice. Which thread goes first depends on `rotation`."""
    rotated = np.roll(np.arange(len(index)), rotation)
    order = rotated[index[rotated].argsort(kind="stable")]
    turn = np.arange(len(index)) - index[order].searchsorted(index[order])
    return [order[turn == number] for number in range(turn.max() + 1)]


@family("atom", "red")
def atomic(opcode: Opcode) -> Rule:
    returns, space, operation = opcode.name == "atom", opcode.space(), opcode.choice(OPERATIONS)
    order, name = opcode.option("relaxed", "acquire", "release", "acq_rel"), opcode.choice(_TYPES[operation])
    scope = opcode.option(*SCOPES) or "gpu"
    opcode.flag("noftz")
    dtype, length, hints = TYPES[name], vector_length(opcode), opcode.cache_hints()
    element = FORMATS[name.removesuffix("x2")].dtype if name in FLOATS else dtype
    size, inputs = dtype.itemsize * length, 2 if operation == "cas" else 1
    if size > 16 or space in ("local", "param", "const") or (not returns and operation in ("cas", "exch")):
        raise opcode.unsupported()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(returns + 1 + inputs + hints)
        targets = operands.targets(texts[0], length, dtype) if returns else []
        address = operands.address(texts[returns])
        sources = [operands.sources(text, length, dtype) for text in texts[returns + 1 :][:inputs]]

        def run(group: Warpgroup, lanes: Lanes) -> None:
            values, seen = [gathered(group, source, dtype) for source in sources], np.zeros(WIDTH, f"V{size}")
            for memory, addresses, threads in group.resolve(space, address.of(group.registers, lanes), lanes.index):
                update = update_for(operation, name, isinstance(memory, GlobalMemory))
                data, index = memory.atomic(addresses, size, group.accessor(threads), True, scope)
                before = data[index].tobytes()
                for chosen in _rounds(index, group.launch.random.randrange(len(index))):
                    old = seen[threads[chosen]] = data[index[chosen]]
                    new = update(old.view(element), *(value[threads[chosen]].view(element) for value in values))
                    data[index[chosen]] = new.view(old.dtype)
                group.launch.changes += data[index].tobytes() != before
                publish(group, memory, addresses, threads, order, scope)
                observe(group, memory, addresses, threads, order, scope)
            assign(group.registers, targets, deinterleaved(seen.view(dtype)))

        return run

    return effect(bind)
