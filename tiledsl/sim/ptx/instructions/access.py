"""Loads and stores: ld, st, ldmatrix, stmatrix, cp.async, and the commit groups of all asynchronous copies."""

from functools import partial

import numpy as np

from ..errors import EmulationError
from ..lanes import WIDTH, Array, Lanes, deinterleaved, interleaved, lanes_of
from ..machine import Warpgroup
from ..operands import PRED, U32, U64, Address, DType, Operands
from ..program import Effect, assign
from ..spaces import GlobalMemory, Space, check_alignment
from ..vector_clocks import Entry
from .convert import narrowed, widened
from .ordering import observe, publish
from .synchronise import by_whole_warps
from .table import BITS, INTEGERS, SCOPES, Opcode, Rule, dtype_of, effect, family, pure

_TYPES = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")


def vector_length(opcode: Opcode) -> int:
    return int((opcode.option("v2", "v4", "v8") or "v1")[1:])


def gathered(group: Warpgroup, sources: list[int], dtype: DType) -> Array:
    """Registers as one opaque element for each thread."""
    values = interleaved([narrowed(group.registers[source], dtype) for source in sources])
    return values.view(f"V{dtype.itemsize * len(sources)}")


def _space(space: str, address: Address) -> str:
    """A variable brings its own space: call parameters are local, and a generic access may name any variable."""
    if address.space and space in ("param", "generic"):
        return "shared" if address.space == "dynamic" else address.space
    return space


def _is_atomic(order: str | None, memory: Space) -> bool:
    """Volatile accesses to shared memory are held to the rules for plain ones."""
    return order is not None and (order != "volatile" or isinstance(memory, GlobalMemory))


def _modifiers(opcode: Opcode, *orders: str) -> tuple[str, str | None, str, DType, int, int]:
    opcode.flag("weak")
    scope = opcode.option(*SCOPES) or "sys"
    opcode.option("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    dtype, length = dtype_of(opcode, _TYPES), vector_length(opcode)
    if dtype.itemsize * length > 16:
        raise opcode.unsupported()
    return opcode.space(), opcode.option("volatile", "relaxed", *orders), scope, dtype, length, opcode.cache_hints()


@family("ld", "ldu")
def load(opcode: Opcode) -> Rule:
    named_space, order, scope, dtype, length, hints = _modifiers(opcode, "acquire")
    non_coherent, size = opcode.flag("nc"), dtype.itemsize * length

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2 + hints)
        targets = operands.targets(texts[0], length, dtype, wider=True)
        widths, address = [operands.width(target) for target in targets], operands.address(texts[1])
        space = _space(named_space, address)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            values = np.zeros(WIDTH, f"V{size}")
            for memory, addresses, threads in group.resolve(space, address.of(group.registers, lanes), lanes.index):
                who = group.accessor(threads)
                if _is_atomic(order, memory):
                    data, index = memory.atomic(addresses, size, who, False, scope)
                    values[threads] = data[index]
                    observe(group, memory, addresses, threads, order, scope)
                else:
                    values[threads] = memory.load(addresses, size, who)
                if non_coherent and isinstance(memory, GlobalMemory):
                    memory.check_unchanged(addresses, size)
            assign(group.registers, targets, map(widened, deinterleaved(values.view(dtype)), widths))

        return run

    return effect(bind)


@family("st")
def store(opcode: Opcode) -> Rule:
    named_space, order, scope, dtype, length, hints = _modifiers(opcode, "release")
    if named_space == "const":
        raise opcode.unsupported()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2 + hints)
        address = operands.address(texts[0])
        sources, space = operands.sources(texts[1], length, dtype, wider=True), _space(named_space, address)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            values = gathered(group, sources, dtype)
            group.launch.changes += 1
            for memory, addresses, threads in group.resolve(space, address.of(group.registers, lanes), lanes.index):
                who = group.accessor(threads)
                if _is_atomic(order, memory):
                    data, index = memory.atomic(addresses, values.itemsize, who, True, scope)
                    data[index] = values[threads]
                    publish(group, memory, addresses, threads, order, scope)
                else:
                    memory.store(addresses, values[threads], who)

        return run

    return effect(bind)


@family("ldmatrix", "stmatrix")
def move_matrices(opcode: Opcode) -> Rule:
    """Lane 8m + r gives the address of row r of matrix m. Lane 4r + c holds columns 2c and 2c + 1 of row r."""
    opcode.require("sync", "aligned", "m8n8", "b16")
    count, transposed = int(opcode.choice(("x1", "x2", "x4"))[1:]), opcode.flag("trans")
    space, loading = opcode.space(), opcode.name == "ldmatrix"
    addressing = sum((1 << 8 * count) - 1 << 32 * warp for warp in range(4))

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2)
        address = operands.address(texts[loading])
        fragments = operands.targets(texts[0], count, U32) if loading else operands.sources(texts[1], count, U32)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            givers = lanes_of(lanes.bits & addressing)
            parts = group.resolve(space, address.of(group.registers, givers), givers.index)
            matrices = np.zeros((4, 4, 8, 8), np.uint16)  # warp, matrix, row, column
            rows, held = (
                matrices.reshape(WIDTH, 8).view("V16").ravel(),
                matrices.swapaxes(2, 3) if transposed else matrices,
            )
            if loading:
                for memory, addresses, threads in parts:
                    rows[threads] = memory.load(addresses, 16, group.accessor(threads))
                for number, target in enumerate(fragments):
                    group.registers[target] = held[:, number].flatten().view(U32)
            else:
                group.launch.changes += 1
                for number, source in enumerate(fragments):
                    held[:, number] = group.registers[source].view(np.uint16).reshape(4, 8, 8)
                for memory, addresses, threads in parts:
                    memory.store(addresses, rows[threads], group.accessor(threads))

        return by_whole_warps(opcode.name, run)

    return effect(bind)


@family("cp.async")
def copy_async(opcode: Opcode) -> Rule:
    """The bytes move at once, and count as being written until the copy is waited for."""
    sizes = (16,) if opcode.choice(("ca", "cg")) == "cg" else (4, 8, 16)
    hints = opcode.cache_hints()
    if (opcode.space(), opcode.space()) != ("shared", "global"):
        raise opcode.unsupported()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(3 + hints, 4 + hints)
        to, source, size = operands.address(texts[0]), operands.address(texts[1]), operands.integer(texts[2])
        if size not in sizes:
            raise EmulationError("invalid", f"`{opcode.text}` cannot copy {size} bytes")
        text = texts[3] if len(texts) == 4 + hints else texts[2]
        is_flag = operands.is_predicate(text)
        limit = operands.source(text, PRED if is_flag else U32)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            registers, memory = group.registers, group.block.global_memory
            counts = np.where(registers[limit], 0, size) if is_flag else registers[limit].view(U32)
            counts, addresses = counts[lanes.index], source.of(registers, lanes)
            if counts.max() > size:
                raise EmulationError("invalid", f"a source size of {counts.max()} in a copy of {size} bytes")
            check_alignment(addresses[counts > 0], size, "global")
            time, warps = group.copies[Entry.COPY].issue(lanes.bits), lanes.warp_column
            who = partial(group.async_accessor, entry=Entry.COPY, time=time)
            values = memory.load_padded(addresses, counts, size, lambda rows: who(warps[rows]))
            group.launch.changes += 1
            shared, places, _ = next(group.resolve("shared", to.of(registers, lanes), lanes.index))
            shared.store(places, values, who(warps))

        return run

    return effect(bind)


@family("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
@family("cp.async.bulk.commit_group", "cp.async.bulk.wait_group")
def copy_groups(opcode: Opcode) -> Rule:
    commits, waits = not opcode.name.endswith("wait_group"), "wait" in opcode.name
    entries = [Entry.COPY]
    if "bulk" in opcode.name:
        entries = [Entry.BULK_READ] if waits and opcode.flag("read") else [Entry.BULK_READ, Entry.BULK_WRITE]

    def bind(operands: Operands) -> Effect:
        pending = sum(map(operands.integer, operands.expect(0 if commits else 1)))

        def run(group: Warpgroup, lanes: Lanes) -> None:
            for entry in entries:
                copies = group.copies[entry]
                if commits:
                    copies.commit(lanes)
                if waits:
                    copies.wait(lanes, pending)
                    for warp in lanes.warps:
                        group.clocks.advance(group.first_warp + warp, entry, copies.complete_until(warp))

        return run

    return effect(bind)


@family("createpolicy")
def create_policy(opcode: Opcode) -> Rule:
    opcode.require("fractional", "b64")
    opcode.cache_hints()
    zero = pure(lambda: np.zeros(WIDTH, U64), U64)
    return lambda step, operands: zero(
        step, Operands(operands.file, operands.expect(1, 2)[:1], step.reads, step.writes)
    )
