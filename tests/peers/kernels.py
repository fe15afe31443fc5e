"""The peers' source. `python -m tests.peers.kernels FILE` compiles every case with Triton 3.9, and needs no GPU."""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import clc, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import cluster

from tests.peers.cases import CASES


@triton.jit
def corner(out, number):
    across = tl.cdiv(out.shape[1], out.block_shape[1])
    return number // across * out.block_shape[0], number % across * out.block_shape[1]


@triton.jit
def gemm(a, b, out, FLIP_A: tl.constexpr, FLIP_B: tl.constexpr, SPECIALIZES: tl.constexpr):
    K_AXIS: tl.constexpr = 0 if FLIP_A else 1
    m, n = corner(out, tl.program_id(0))
    acc = tl.zeros(out.block_shape, out.dtype)
    for k in tl.range(0, a.shape[K_AXIS], a.block_shape[K_AXIS], warp_specialize=SPECIALIZES):
        x = a.load([k, m]).T if FLIP_A else a.load([m, k])
        y = b.load([n, k]).T if FLIP_B else b.load([k, n])
        acc = tl.dot(x, y, acc, out_dtype=out.dtype)
    out.store([m, n], acc)


@triton.jit
def attention(q, k, v, out, SPECIALIZES: tl.constexpr):
    """The softmax is in base 2, of an eighth of the scores."""
    m, _ = corner(out, tl.program_id(0))
    rows, acc = q.load([m, 0]), tl.zeros(out.block_shape, tl.float32)
    total = tl.zeros([out.block_shape[0]], tl.float32)
    best = total - float("inf")
    for n in tl.range(0, k.shape[0], k.block_shape[0], warp_specialize=SPECIALIZES):
        scores = tl.dot(rows, k.load([n, 0]).T) * 0.125
        old, best = best, tl.maximum(best, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - best[:, None]), tl.exp2(old - best)
        total = total * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v.load([n, 0]), acc * rescale[:, None])
    out.store([m, 0], (acc / total[:, None]).to(out.dtype))


@triton.jit
def scales_by_row(scales, row, trip):
    TILES: tl.constexpr = scales.block_shape[0]
    ATOMS: tl.constexpr = scales.block_shape[1]
    atoms = scales.load([row // 128, trip * ATOMS, 0, 0]).reshape(TILES, ATOMS, 32, 4, 4)
    return atoms.trans(0, 3, 2, 1, 4).reshape(128 * TILES, 4 * ATOMS)


@triton.jit
def scaled_gemm(a, b, a_scales, b_scales, out, A: tl.constexpr, B: tl.constexpr, GROUP: tl.constexpr):
    m, n = corner(out, tl.program_id(0))
    acc = tl.zeros(out.block_shape, tl.float32)
    for trip in range(a.shape[1] // 128):
        x, x_scales = a.load([m, trip * 128]), scales_by_row(a_scales, m, trip)
        y, y_scales = b.load([n, trip * 128]), scales_by_row(b_scales, n, trip)
        acc = tl.dot_scaled(x, x_scales, A, y.T, y_scales, B, acc)
    out.store([m, n], acc)


@gluon.jit
def buffer_for(operand):
    return gl.allocate_shared_memory(operand.dtype, operand.block_shape, operand.layout)


@gluon.jit
def barrier(IN_PAIR: gl.constexpr):
    made = mbarrier.allocate_mbarrier(two_ctas=IN_PAIR)
    mbarrier.init(made, count=1)
    return made


@gluon.jit
def one_tile(a, b, out, number, READ: gl.constexpr, WRITE: gl.constexpr, FLIP_B: gl.constexpr):
    IS_PAIR: gl.constexpr = gl.num_ctas() > 1
    BM: gl.constexpr = out.block_shape[0]
    BN: gl.constexpr = out.block_shape[1]
    BK: gl.constexpr = a.block_shape[1]
    LAYOUT: gl.constexpr = blackwell.TensorMemoryLayout(
        (BM // gl.num_ctas(), BN), 1, cga_layout=a.layout.cga_layout, two_ctas=IS_PAIR
    )
    across = gl.cdiv(out.shape[1], BN)
    m, n = number // across * BM, number % across * BN
    x, y, acc = buffer_for(a), buffer_for(b), blackwell.allocate_tensor_memory(gl.float32, (BM, BN), LAYOUT)
    full, empty = barrier(IS_PAIR), barrier(False)
    if WRITE == "16x128b":
        OWN: gl.constexpr = blackwell.TensorMemoryLayout(
            (BM // gl.num_ctas(), BK), 1, cga_layout=a.layout.cga_layout, two_ctas=IS_PAIR
        )
        first, landed = blackwell.allocate_tensor_memory(a.dtype, (BM, BK), OWN), barrier(False)
    else:
        first = x
    for trip in range(gl.cdiv(a.shape[1], BK)):
        if WRITE == "16x128b":
            mbarrier.expect(landed, a.nbytes_per_cta)
            tma.async_load(a, [m, trip * BK], landed, x)
            mbarrier.wait(landed, trip % 2)
            first.store(x.load(first.get_reg_layout(instr_variant=WRITE)))
            if IS_PAIR:
                cluster.barrier()
            mbarrier.expect(full, b.nbytes_per_cta)
        else:
            mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
            tma.async_load(a, [m, trip * BK], full, x)
        tma.async_load(b, [n, trip * BK] if FLIP_B else [trip * BK, n], full, y)
        mbarrier.wait(full, trip % 2)
        blackwell.tcgen05_mma(first, y.permute((1, 0)) if FLIP_B else y, acc, use_acc=trip != 0, mbarriers=[empty])
        mbarrier.wait(empty, trip % 2)
    mbarrier.invalidate(full)
    mbarrier.invalidate(empty)
    if WRITE == "16x256b":
        acc.store(gl.convert_layout(acc.load(acc.get_reg_layout()), acc.get_reg_layout(instr_variant=WRITE)))
    result = buffer_for(out)
    result.store(acc.load(acc.get_reg_layout(instr_variant=READ)))
    blackwell.fence_async_shared()
    tma.async_store(out, [m, n], result)
    tma.store_wait(0)


@gluon.jit
def gemm_by_hand(a, b, out, READ: gl.constexpr, WRITE: gl.constexpr, FLIP_B: gl.constexpr, STEALS: gl.constexpr):
    """With `STEALS`, a block goes on to the tiles of blocks that it cancels.

    `WRITE` is the shape in which `a` goes to tensor memory, if "16x128b", or else in which the sums are written back.
    """
    number = gl.program_id(0)
    if STEALS:
        response = gl.allocate_shared_memory(gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        responded, count = barrier(False), 0
        while number >= 0:
            mbarrier.expect(responded, 16)
            clc.try_cancel(response, responded)
            one_tile(a, b, out, number, READ, WRITE, FLIP_B)
            mbarrier.wait(responded, count % 2)
            answer, count = clc.load_result(response), count + 1
            number = answer.program_id(0) if answer.is_canceled() else -1
    else:
        one_tile(a, b, out, number, READ, WRITE, FLIP_B)


def spelled(operand, is_gluon):
    halves = [[int(axis == operand.halved) for axis in (0, 1)]] * (operand.halved is not None)
    layout = f",{gl.NVMMASharedLayout(128, 8 * operand.itemsize, cga_layout=halves)!r}" if is_gluon else ""
    return f"tensordesc<{operand.dtype}{list(operand.block)}{layout}>"


def compiled(case):
    """The PTX, in the version that tiledsl's ptxas reads, and what its launch needs."""
    function = globals()[case.kernel]
    types = [spelled(each, function.is_gluon()) for each in case.operands] + ["constexpr"] * len(case.constants)
    signature = dict(zip(function.arg_names, types, strict=True))
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, case.constants)
    kernel = triton.compile(source, GPUTarget("cuda", case.arch, 32), case.options | {"ptx_version": 88})
    facts = kernel.metadata
    boxes = [(each["block_size"], (0, 32, 64, 128)[each["swizzle"]]) for each in facts.tensordesc_meta]
    shape = {"threads": 32 * facts.num_warps, "cluster": facts.num_ctas, "shared_bytes": facts.shared}
    return {"ptx": kernel.asm["ptx"], "boxes": boxes, "shape": shape}


if __name__ == "__main__":
    triton.knobs.compilation.disable_line_info = True
    Path(sys.argv[1]).write_text(json.dumps({name: compiled(case) for name, case in CASES.items()}), encoding="utf-8")
