"""A snippet of inline PTX by itself, with a thread for each element."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .host_memory import Memory
from .lanes import Array
from .launch import run

_THREADS = 128
_KERNEL = """.version 8.4
.target sm_90a
.address_size 64
.visible .entry snippet(.param .u64 operands)
{{
.reg .b64 %place; .reg .b32 %element, %thread, %truth;
ld.param.u64 %place, [operands];
mov.u32 %element, %ctaid.x; mov.u32 %thread, %tid.x; mad.lo.u32 %element, %element, {threads}, %thread;
mad.wide.u32 %place, %element, {pitch}, %place;
{body}
ret;
}}
"""


def evaluate_inline(text: str, inputs: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """`$0` is the result, and `$1` onward the inputs, which broadcast. Bytes travel in 16-bit registers."""
    columns = np.broadcast_arrays(np.zeros((), dtype), *inputs)
    count = columns[0].size
    table = np.zeros((-(-count // _THREADS) * _THREADS, len(columns)), np.uint64)
    lines, stores = [], []
    for number, column in enumerate(columns):
        table[:count, number] = column.ravel().view(f"u{column.itemsize}")
        name, place, kind = f"%operand{number}", f"[%place+{8 * number}]", f".b{max(8 * column.itemsize, 16)}"
        if column.dtype == bool:
            lines.append(f".reg .pred {name}; ld.global.b32 %truth, {place}; setp.ne.b32 {name}, %truth, 0;")
            stores.append(f"selp.b32 %truth, 1, 0, {name}; st.global.b32 {place}, %truth;")
        else:
            lines.append(f".reg {kind} {name}; ld.global{kind} {name}, {place};")
            stores.append(f"st.global{kind} {place}, {name};")
    snippet = re.sub(r"\$(\$|\d+)", lambda match: "$" if match[1] == "$" else f"%operand{match[1]}", text)
    ptx = _KERNEL.format(threads=_THREADS, pitch=8 * len(columns), body="\n".join([*lines, snippet, stores[0]]))
    memory = Memory()
    address = memory.map(table).to_bytes(8, "little")
    run(ptx, [address], memory, blocks=len(table) // _THREADS, threads=_THREADS, shared_bytes=0)
    result: Array = table[:count, 0].astype(f"u{dtype.itemsize}").view(dtype)
    return result.reshape(columns[0].shape)
