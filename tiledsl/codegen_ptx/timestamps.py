"""`timestamp`: every thread reads the clock, and the role's leader stores it. `ir.timestamps` has the format.

The store is predicated and nothing branches, since ptxas serialises dots that run across a divergent branch.
"""

from __future__ import annotations

from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Emitter, Reg
from tiledsl.ir.launch import AddressParameter
from tiledsl.ir.nodes import Op
from tiledsl.ir.timestamps import FIRST_SITE, HEADER_WORDS, MARK_WORDS, Mark, track_words, tracks_in_block

_WORD = 8


def _counter(context: Context, op: Op) -> str:
    """The place that counts the role's records. It is cleared on entry, as the first timestamp may be in a loop."""
    code, key = context.code, (op.name, op.operands[0])
    if key not in context.role.state:
        place = context.role.state[key] = code.allocate("i32")
        code.allocations.append(f"store i32 0, ptr {place}")
    return str(context.role.state[key])


def _track(context: Context, op: Op, words: int) -> tuple[Reg, Reg]:
    """The address of this role's track, and whether this thread writes it."""
    code, role, roles, blocks = context.code, context.role, context.kernel.roles, op.attrs["blocks"]
    block, spacing = code.special("ctaid.x"), (code.special("nctaid.x") - 1) // blocks + 1
    earlier = sum(other.attrs["replicas"] for other in roles[: roles.index(role.op)])
    track = block // spacing * tracks_in_block(context.kernel) + earlier + role.replica
    log = context.parameter(AddressParameter(str(op.operands[0].name)))
    return log + track.resize("i64") * (words * _WORD), role.leader & (block % spacing).equals(0)


def _read(code: Emitter, clock: str, ty: str) -> Reg:
    return code.ptx(f"mov.u{ty[1:]} $0, %{clock};", out=[ty])[0]


@lowers("timestamp")
def _timestamp(context: Context, op: Op) -> None:
    code, site, words = context.code, op.attrs["site"], track_words(op, tracks_in_block(context.kernel))
    if not words:
        return
    (track, writes), counter = _track(context, op, words), _counter(context, op)
    count = code.instruction("i32", f"load i32, ptr {counter}")
    if site < FIRST_SITE:
        fields = {
            "cycles": _read(code, "clock64", "i64"),
            "nanoseconds": _read(code, "globaltimer", "i64"),
            "records": count,
            "block": code.special("ctaid.x"),
        }
        for word, name in enumerate(Mark._fields, site * MARK_WORDS):
            # In halves, since ptxas would hold a widened number from the first mark to the last, and may spill it.
            for half, value in enumerate([fields[name], code.integer(0)][: 64 // fields[name].bits]):
                code.ptx(f"st.global.u{value.bits} [$0+{word * _WORD + 4 * half}], $1;", track, value, when=writes)
        return
    cycles, fits = _read(code, "clock", "i32"), code.pure("i1", f"icmp ult {count}, {words - HEADER_WORDS}")
    text = f"st.global.v2.u32 [$0+{HEADER_WORDS * _WORD}], {{$1, $2}};"
    code.ptx(text, track + count.resize("i64") * _WORD, cycles, site, when=writes & fits)
    code.statement(f"store {count + 1}, ptr {counter}")
