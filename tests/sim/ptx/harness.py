"""Wraps a few lines of PTX in a kernel, and runs it."""

import struct
from contextlib import contextmanager

import numpy as np
import pytest

from tiledsl.sim.ptx import EmulationError, Memory, TensorMap, run

SEEDS = range(6)  # each timing of copies, twice


def module(body, arguments=(), prelude="", target="sm_90a"):
    """The body finds argument n in %a<n>, and %thread, %lane, %warp, %block and %smem ready."""
    parameters, loads = [], []
    for n, argument in enumerate(arguments):
        if isinstance(argument, TensorMap):
            parameters.append(f".param .align 64 .b8 p{n}[128]")
            loads.append(f"mov.b64 %a{n}, p{n}; cvta.param.u64 %a{n}, %a{n};")
        else:
            parameters.append(f".param .u64 p{n}")
            loads.append(f"ld.param.u64 %a{n}, [p{n}];")
    return f""".version 8.4
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{prelude}
.visible .entry test({", ".join(parameters)})
{{
    .reg .pred %p<8>, %first; .reg .b16 %h<8>; .reg .b32 %r<160>, %thread, %lane, %warp, %block, %smem;
    .reg .b64 %d<8>, %a<8>;
    mov.u32 %thread, %tid.x; and.b32 %lane, %thread, 31; shr.u32 %warp, %thread, 5; mov.u32 %block, %ctaid.x;
    mov.u32 %smem, smem; setp.eq.u32 %first, %thread, 0;
    {" ".join(loads)}
    {body}
    ret;
}}
"""


def launch(body, *arguments, threads=128, blocks=1, shared=4096, cluster=1, seed=0, memory=None, **header):
    """Arrays are mapped and passed by address."""
    memory = memory or Memory()
    values = [memory.map(x) if isinstance(x, np.ndarray) else x for x in arguments]
    packed = [x if isinstance(x, TensorMap) else struct.pack("<q", x) for x in values]
    ptx = module(body, arguments, **header)
    run(ptx, packed, memory, blocks=blocks, threads=threads, shared_bytes=shared, cluster=cluster, seed=seed)


def element(argument, size=4, index="%thread"):
    """Points %d<argument> at an element of an array argument."""
    return f"mad.wide.u32 %d{argument}, {index}, {size}, %a{argument};"


def wait(barrier, parity):
    return f"{{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity}; @!p bra again; }}"


def broken(text, old, new=""):
    assert old in text
    return text.replace(old, new)


@contextmanager
def reports(*kinds, match=None):
    with pytest.raises(EmulationError, match=match) as caught:
        yield caught
    assert caught.value.kind in kinds, caught.value


def evaluate(opcode, result, *operands):
    """`opcode d, operands...` for each element of the operands."""
    count = len(operands[0])
    out = np.zeros(count, result)

    def register(array, n):
        return f"%{ {1: 'h', 2: 'h', 4: 'r', 8: 'd'}[array.itemsize] }{n + 4}"

    body = "mad.lo.u32 %r0, %block, 128, %thread;" + f"setp.ge.u32 %p0, %r0, {count}; @%p0 ret;"
    for n, array in enumerate(operands):
        body += f"{element(n, array.itemsize, '%r0')} ld.global.b{8 * array.itemsize} {register(array, n)}, [%d{n}];"
    last, sources = len(operands), ", ".join(register(array, n) for n, array in enumerate(operands))
    if out.dtype == bool:
        body += f"{opcode} %p1, {sources}; selp.b16 {register(out, 3)}, 1, 0, %p1;"
    else:
        body += f"{opcode} {register(out, 3)}, {sources};"
    body += f"mad.wide.u32 %d0, %r0, {out.itemsize}, %a{last}; st.global.b{8 * out.itemsize} [%d0], {register(out, 3)};"
    launch(body, *(np.ascontiguousarray(x) for x in operands), out, blocks=-(-count // 128))
    return out


def samples(dtype, seed=0, count=256):
    """Random bit patterns, small numbers, and the edges of the type, shuffled."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    values[: count // 2] = (rng.standard_normal(count // 2) * 20).astype(np.int64 if dtype.kind in "iu" else float)
    top = 1 << 8 * dtype.itemsize - 1
    values[:12] = np.array([0, 1, top, top - 1, top + 1, 2 * top - 1] * 2, f"u{dtype.itemsize}").view(dtype)
    if dtype.kind not in "iu":
        values[12:22] = [np.inf, -np.inf, 1, -1, 0.5, 1.5, 2.5, -2.5, 0, -0.0]
    return rng.permutation(values)


def assert_same(actual, expected):
    """Equal bit for bit, except that any NaN matches any other."""
    expected = np.asarray(expected, actual.dtype)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(bits) != expected.view(bits)) & ((actual == actual) | (expected == expected))
    assert not wrong.any(), f"at {np.flatnonzero(wrong)[:5]}: {actual[wrong][:5]} != {expected[wrong][:5]}"
