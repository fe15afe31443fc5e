"""A masked operand is pipelined like any other, and masks what it did."""

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place

M, N, K = 70, 40, 100


@tile.kernel
def masked_product(a, b, ids, out, rule: tile.Const[str], gathered: tile.Const[bool], fill: tile.Const[int] = 0):
    for m, n in tile.grid(tile.tiles(out.shape[0], 64), tile.tiles(out.shape[1], 64)):
        acc, rows = tile.zeros((64, 64), tile.float32), ids[m] if gathered else m.index
        for k in tile.tiles(a.shape[1], 32):
            keep = MASKS[rule](rows[:, None], k.index[None, :], a.shape)
            left = tile.load(a.at[rows if gathered else m, k], mask=keep, fill=fill)
            acc += left @ tile.load(b.at[n, k], mask=n.valid[:, None] & k.valid[None, :]).T
        out[m, n] = acc


MASKS = {
    "bounds": lambda i, k, shape: (i >= 0) & (i < shape[0]) & (k < shape[1]),
    "tighter": lambda i, k, shape: (i >= 1) & (k < shape[1] - 3),
    "crossed": lambda i, k, shape: k < shape[0],
    "shifted": lambda i, k, shape: k + 5 < shape[1],
    "rows": lambda i, k, shape: (i % 3 != 1) & (k < shape[1]) & (shape[0] > 5),
    "both": lambda i, k, shape: (i % 3 != 1) & (k <= i),
}


def arguments(dtype=np.float16):
    ids = np.random.default_rng(0).integers(-4, M + 9, M).astype(np.int32)
    return place(integers((M, K), dtype)), place(integers((N, K), dtype)), ids, blank((M, N), np.float32)


def check(run, rule, gathered, fill=0, dtype=np.float16):
    a, b, ids, out = arguments(dtype)
    run(masked_product, a, b, ids, out, rule, gathered, fill)
    rows = (ids.astype(int) if gathered else np.arange(M))[:, None]
    keep = MASKS[rule](rows, np.arange(K), a.shape) & (rows >= 0) & (rows < M)
    assert_holds(out, np.where(keep, a.astype(float)[rows[:, 0] % M], fill) @ b.astype(float).T)


def scheduled(kernel, *args):
    kernel.with_options(backend="scheduled")(*args)


@pytest.mark.parametrize("fill", [0, 2])
@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("rule", MASKS)
def test_every_mask_keeps_its_meaning(rule, gathered, fill):
    check(scheduled, rule, gathered, fill)


@pytest.mark.parametrize(
    ("gathered", "dtype"),
    [(False, np.float16), (True, np.float16), (False, ml_dtypes.float8_e4m3fn), (True, np.float32)],
)
def test_a_mask_of_rows_and_elements(backend, gathered, dtype):
    check(backend.run, "both", gathered, dtype=dtype)


@pytest.mark.parametrize(
    ("rule", "gathered", "through_registers"),
    [("bounds", False, False), ("bounds", True, False), ("rows", True, False), ("both", False, True)],
)
def test_the_loader_brings_both_operands(rule, gathered, through_registers):
    compiled = masked_product.compile("f16[M,K]", "f16[N,K]", "i32[M]", "f32[M,N]", rule, gathered)
    loader, compute = ([op.name for op in role.walk()] for role in compiled._scheduled.roles)
    assert "copy_async" in loader and "load" not in compute and ("read" in compute) == through_registers
