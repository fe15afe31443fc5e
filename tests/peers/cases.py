"""Small kernels of Triton's, which is tested on real GPUs. An emulator that runs them rightly reads PTX as those do."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "i32": np.int32,
    "i8": np.int8,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "u8": np.uint8,
}
"""By Triton's names."""
TRIPS = 5
"""More than the stages, so that slots are reused."""


class Operand(NamedTuple):
    """A row-major array that TMA reads in boxes of `block`."""

    dtype: str
    shape: tuple[int, ...]
    block: tuple[int, ...]
    halved: int | None = None
    """The axis that a pair of blocks divides."""

    @property
    def itemsize(self):
        return np.dtype(DTYPES[self.dtype]).itemsize

    @property
    def strides(self):
        return [math.prod(self.shape[axis:]) for axis in range(1, len(self.shape) + 1)]

    def flipped(self, really):
        return self._replace(shape=self.shape[::-1], block=self.block[::-1]) if really else self


class Case(NamedTuple):
    arch: int
    kernel: str
    """Its name in `kernels.py`. The last operand is the result, and each program makes one block of it."""
    operands: tuple[Operand, ...]
    constants: dict
    options: dict

    @property
    def programs(self):
        return math.prod(-(-size // step) for size, step in zip(*self.operands[-1][1:3], strict=True))


def gemm(dtype="bf16", tile=(128, 128, 64), flips=(False, False), specializes=False, arch=100, b_dtype=None, warps=4):
    """Every axis ends in a partial tile."""
    bm, bn, bk = tile
    m, n, k = 2 * bm - 16, 2 * bn - 16, TRIPS * bk - 16
    a, b = Operand(dtype, (m, k), (bm, bk)), Operand(b_dtype or dtype, (k, n), (bk, bn))
    out = Operand("i32" if dtype == "i8" else "fp32", (m, n), (bm, bn))
    constants = {"FLIP_A": flips[0], "FLIP_B": flips[1], "SPECIALIZES": specializes}
    return Case(arch, "gemm", (a.flipped(flips[0]), b.flipped(flips[1]), out), constants, {"num_warps": warps})


def attention(specializes=False, arch=100):
    queries, keys = (Operand("bf16", (rows, 128), (128, 128)) for rows in (256, 384))
    return Case(arch, "attention", (queries, keys, keys, queries), {"SPECIALIZES": specializes}, {"num_stages": 2})


def scaled_gemm(element, group, arch, bn=128, other=None):
    """A tile's row is 128 bytes. Scales come in atoms of 512 bytes: four groups of each of 128 rows."""
    elements, atoms = (element, other or element), (64 if element == "e2m1" else 32) // group
    dtypes = [{"e2m1": "u8", "e4m3": "fp8e4nv", "e5m2": "fp8e5"}[each] for each in elements]
    values = [
        Operand(dtype, (2 * rows, TRIPS * 128), (rows, 128)) for dtype, rows in zip(dtypes, (128, bn), strict=True)
    ]
    scales = [
        Operand("u8" if group == 32 else "fp8e4nv", (2 * count, TRIPS * atoms, 2, 256), (count, atoms, 2, 256))
        for count in (1, bn // 128)
    ]
    operands = *values, *scales, Operand("fp32", (256, 2 * bn), (128, bn))
    return Case(
        arch,
        "scaled_gemm",
        operands,
        {"A": elements[0], "B": elements[1], "GROUP": group},
        {"num_stages": 3 - (arch == 120)},
    )


def by_hand(rows=128, blocks=1, read="32x32b", write="", steals=False, dtype="bf16", flips=False):
    a, b, out = gemm(dtype, (rows, 128, 128 // np.dtype(DTYPES[dtype]).itemsize), (False, flips)).operands
    halves = a._replace(halved=0), b._replace(halved=int(not flips)), out._replace(halved=0)
    constants = {"READ": read, "WRITE": write, "FLIP_B": flips, "STEALS": steals}
    return Case(100, "gemm_by_hand", halves if blocks > 1 else (a, b, out), constants, {"num_ctas": blocks})


_FORMATS = {"mxfp8": ("e4m3", 32), "mxfp4": ("e2m1", 32), "nvfp4": ("e2m1", 16)}
CASES = {
    "hopper_gemm": gemm(arch=90),
    "hopper_attention": attention(arch=90),
    "gemm": gemm(),
    "gemm_specialized": gemm(flips=(False, True), specializes=True),
    "gemm_transposed": gemm("fp16", flips=(True, True)),
    "gemm_wide": gemm(tile=(128, 256, 64), warps=8),
    "gemm_64_rows": gemm(tile=(64, 128, 64)),
    "gemm_swizzle_64": gemm(tile=(128, 32, 32)),
    "gemm_swizzle_32": gemm(tile=(128, 16, 16)),
    "gemm_tf32": gemm("fp32", (128, 128, 32), (False, True)),
    "gemm_fp8": gemm("fp8e4nv", (128, 128, 128)),
    "gemm_mixed_fp8": gemm("fp8e5", (128, 128, 128), (True, True), b_dtype="fp8e4nv"),
    "gemm_int8": gemm("i8", (128, 128, 128), (False, True)),
    "attention": attention(),
    "attention_specialized": attention(specializes=True),
    **{f"{name}_sm_{arch}": scaled_gemm(*each, arch) for name, each in _FORMATS.items() for arch in (100, 120)},
    "nvfp4_wide": scaled_gemm("e2m1", 16, 100, bn=256),
    **{f"read_{shape}": by_hand(read=shape) for shape in ("16x64b", "16x128b", "16x256b")},
    **{f"pair_{rows}_rows": by_hand(rows, blocks=2) for rows in (128, 256)},
    **{f"pair_{dtype}": by_hand(256, 2, dtype=dtype, flips=True) for dtype in ("fp32", "fp8e4nv")},
    **{f"write_{shape}": by_hand(write=shape) for shape in ("16x128b", "16x256b")},
    "pair_write_16x128b": by_hand(256, 2, write="16x128b"),
    **{f"mxfp8_mixed_sm_{arch}": scaled_gemm("e5m2", 32, arch, other="e4m3") for arch in (100, 120)},
    "work_stealing": by_hand(steals=True),
}
