"""Small calls that use each of Blackwell's structures. A program takes options, runs in the emulator and checks."""

import ml_dtypes
import numpy as np

import tiledsl as tile
from examples.attention import attention
from examples.matmul import matmul
from examples.scheduled import blackwell
from tests.examples.softmax import BF16, assert_matmul, normal, scores_of, softmax
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl import ops
from tiledsl.ops.gemm.block_scaled import FORMATS
from tiledsl.semantics.block_scales import dequantized, unblocked

TCGEN05 = {"arch": "sm_100", "tcgen05": True}
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def by_hand(pair, shape=(760, 250, 440)):
    def run(**options):
        m, n, k = shape
        a, b, c = (
            place(integers((m, k), BF16), "pitched"),
            place(integers((k, n), BF16), "pitched"),
            blank((m, n), "f4"),
        )
        blackwell.matmul.with_options(arch="sm_100", backend="emulator", **options)(a, b, c, pair)
        assert_holds(c, a.astype(float) @ b.astype(float))

    return run


@tile.kernel
def tf32_matmul(a, b, c, BM: tile.Const[int], BN: tile.Const[int], BK: tile.Const[int]):
    for m, n in tile.grid(tile.tiles(c.shape[0], BM), tile.tiles(c.shape[1], BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(a.shape[1], BK):
            acc = tile.dot(a[m, k], b[k, n], acc, "tf32")
        c[m, n] = acc


def gemm(dtypes=(BF16, BF16), sizes=(128, 128, 64), flips=(False, False), **constraints):
    def run(**options):
        m, n, k = 2 * sizes[0] + 16, sizes[1] + 16, 2 * sizes[2] + 16
        a, b = (
            place(integers(shape[::-1], dtype)).T if flip else place(integers(shape, dtype))
            for shape, dtype, flip in zip([(m, k), (k, n)], dtypes, flips, strict=True)
        )
        c, kernel = blank((m, n), "f4"), tf32_matmul if dtypes[0] == np.float32 else matmul
        kernel.with_options(**TCGEN05, backend="emulator", **constraints, **options)(a, b, c, *sizes)
        assert_holds(c, a.astype(float) @ b.astype(float))

    return run


def flash(**options):
    q, k, v = normal(*[(1, 1, 500, 128)] * 3)
    k[:, :, 300:] *= BF16(4)  # so that the row max moves
    out = blank(q.shape, BF16)
    attention.with_options(**TCGEN05, backend="emulator", **options)(q, k, v, out, True)
    assert_matmul(out, softmax(scores_of(q, k, np.tri(500, dtype=bool))), v)


def values_of(values, scales):
    """The numbers that `ops.block_quantize` stands for."""
    groups = values.shape[1] * (1 + (values.dtype == np.uint8)) // (16 if scales.dtype == E4M3 else 32)
    return dequantized(values, unblocked(scales.reshape(-(-len(values) // 128), -1, 256))[: len(values), :groups])


def block_scaled(format, **target):
    def run(**options):
        outer = np.ones((), np.float32) if format == "nvfp4" else None
        a, b = (ops.block_quantize(x, format, global_scale=outer) for x in normal((140, 544), (130, 544)))
        with ops.options(**target, backend="emulator", **options):
            found = ops.scaled_matmul(a[0], b[0].T, a[1], b[1], out_dtype="float32")
        np.testing.assert_allclose(found, values_of(*a) @ values_of(*b).T, atol=1e-3)

    return run


PROGRAMS = {
    "by hand": by_hand(False),
    "by hand, pair": by_hand(True),
    "gemm": gemm(cluster=1),
    "gemm, pair": gemm(sizes=(128, 256, 64), cluster=2),
    "gemm, transposed": gemm((np.float16,) * 2, flips=(True, True)),
    "gemm, 64 rows": gemm(sizes=(64, 64, 32)),
    "gemm, narrow": gemm(sizes=(128, 16, 16)),
    "gemm, fp8": gemm((E5M2, E4M3), (128, 128, 128), (False, True)),
    "gemm, tf32": gemm((np.float32,) * 2, (128, 128, 32), (False, True)),
    "attention": flash,
    **{name: block_scaled(name, **TCGEN05) for name in FORMATS},
    **{f"{name} on sm_120": block_scaled(name, arch="sm_120") for name in FORMATS},
}
