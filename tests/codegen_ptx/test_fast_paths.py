"""Spellings that must keep TMA and software pipelining, and their results."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


def is_all_by_tma(compiled):
    return compiled.plan.roles[0].warps == 1 and not compiled.advice


@tile.kernel
def viewed_gemm(a, b, c, K):
    left, right, result = a.reshape(-1, K), b.view(tile.bfloat16).T, c.reshape(-1, b.shape[0])
    for m, n in tile.grid(tile.tiles(left.shape[0], 64), tile.tiles(right.shape[1], 64)):
        acc = tile.zeros((64, 64))
        for k in tile.tiles(K, 32):
            acc += left[m, k] @ right[k, n]
        result[m, n] = acc


@pytest.mark.parametrize(("K", "N"), [(48, 72), (20, 72), (48, 6), (24, 8)], ids=str)
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_gemm_through_views_whose_strides_tma_may_not_take(backend, K, N, cluster):
    a, b = place(integers((4, 20 * K), bfloat16)), place(integers((N, 48), bfloat16))
    c = place(np.zeros((4, 20 * N), np.float32))
    backend.run(viewed_gemm.with_options(cluster=cluster), a, b.view(np.uint32), c, K)
    assert_holds(c, (a.reshape(-1, K).astype(float) @ b[:, :K].T.astype(float)).reshape(c.shape))


def test_views_are_copied_by_tma():
    compiled = viewed_gemm.compile("bf16[A,B]", "u32[N,W]", "f32[C,D]", 64)
    assert is_all_by_tma(compiled) and "global.shared::cta" in compiled.ptx


@tile.kernel
def convolution(x, w, out, BH: tile.Const = 8, BW: tile.Const = 16, BN: tile.Const = 64):
    B, H, W, C = x.shape
    for b, i, j, n in tile.grid(B, tile.tiles(H, BH), tile.tiles(W, BW), tile.tiles(w.shape[0], BN)):
        acc = tile.zeros((BH * BW, BN))
        for r in range(w.shape[1]):
            for s in range(w.shape[2]):
                for c in tile.tiles(C, 32):
                    patch = x[b, tile.span(i.start + r - 1, BH), tile.span(j.start + s - 1, BW), c]
                    acc += patch.reshape(-1, 32) @ w[n, r, s, c].T
        out[b, i, j, n] = acc.reshape(BH, BW, BN)


@pytest.mark.parametrize("tiles", [(8, 16, 64), (7, 8, 24), (3, 5, 16), (16, 8, 256)], ids=str)
@pytest.mark.parametrize("channels", [40, 5])
def test_a_convolution_by_patches(backend, tiles, channels):
    x, w = place(integers((1, 9, 18, channels), bfloat16)), place(integers((24, 3, 2, channels), bfloat16))
    backend.run(convolution, x, w, out := blank((1, 9, 18, 24), np.float32), *tiles)
    padded = np.pad(x.astype(float), [(0, 0), (1, 1), (1, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(1, 2))
    assert_holds(out, np.einsum("bhwcrs,nrsc->bhwn", windows, w.astype(float)))


def test_a_convolution_is_one_pipelined_loop_of_tma_boxes():
    compiled = convolution.compile("bf16[B,H,W,C]", "bf16[K,R,S,C]", "bf16[B,H,W,K]")
    assert is_all_by_tma(compiled) and "4d.global.shared::cta" in compiled.ptx and "ldmatrix" not in compiled.ptx


@tile.kernel
def quotients(x, y, out):
    for i in tile.grid(tile.tiles(x.shape[0], 512)):
        out[0, i], out[1, i] = x[i] // y[i], x[i] % y[i]


def test_wide_division_where_only_some_threads_have_small_operands(backend):
    x, y = np.arange(1024) * 4_000_003, np.arange(1024) % 37 + 1
    x[::97], y[::101], x[5], y[9] = -7, 2**32 + 1, 2**32, -3
    backend.run(quotients, place(x), place(y), out := blank((2, 1024), np.int64))
    assert_holds(out, np.stack([x // y, x % y]))


@tile.kernel
def scalar_quotients(x, y, out):
    for i in tile.grid(x.shape[0]):
        out[0, i], out[1, i] = divmod(max(x[i], 0), max(y[i], 0))


def test_wide_division_of_scalars(backend):
    pairs = [(2**63 - 1, 1), (2**63 - 1, 3), (2**40 + 5, 2**33), (5, 2**62), (2**63 - 1, 2**63 - 1), (2**40, 0), (9, 2)]
    backend.run(
        scalar_quotients, *(place(np.array(side)) for side in zip(*pairs, strict=True)), out := blank((2, 7), np.int64)
    )
    assert_holds(out, np.array([divmod(x, y) if y else (0, 0) for x, y in pairs]).T)


@tile.kernel
def schur(a):
    """The trailing block of a matrix, less the product of its two borders, in place."""
    for m, n in tile.grid(tile.tiles(64, a.shape[0], 64), tile.tiles(64, a.shape[1], 64)):
        acc = tile.zeros((64, 64))
        for k in tile.tiles(64, 16):
            acc += a[m, k] @ a[k, n]
        a[m, n] -= acc


def test_an_update_in_place(backend):
    a = place(integers((200, 136), np.float16))
    expected = a.astype(float)
    expected[64:, 64:] -= expected[64:, :64] @ expected[:64, 64:]
    backend.run(schur, a)
    assert_holds(a, expected)


def test_an_update_in_place_loads_by_tma():
    compiled = schur.compile("f16[M,N]")
    assert is_all_by_tma(compiled) and compiled.plan.pipelines[0].depth > 2


@tile.kernel
def overwritten(a, b, out):
    for _ in tile.grid(1):
        old = a[:64, :64]
        a[:64, :64] = b[:64, :64]
        acc = old @ b[:64, :64]
        for k in tile.tiles(64, 16):
            acc += a[:64, k] @ b[k, :64]
            a[:64, tile.span(k.start + 16, 16)] += 1
        out[:64, :64] = acc


def test_operands_keep_their_order_with_the_writes_that_meet_them(backend):
    a, b = (place(integers((64, 64), np.float16, seed=seed)) for seed in (0, 1))
    expected = (a + b + (np.arange(64) >= 16)).astype(float) @ b.astype(float)
    backend.run(overwritten, a, b, out := blank((64, 64), np.float32))
    assert_holds(out, expected)


@tile.kernel
def in_place(x, SHIFT: tile.Const):
    for m in tile.grid(x.shape[0]):
        for n in tile.tiles(x.shape[1], 128):
            x[m, tile.span(n.start + SHIFT, 128)] = x[m, n] + 1


@pytest.mark.parametrize("shift", [0, 4, 128, -128, 256])
def test_a_loop_prefetches_only_what_it_has_not_yet_to_write(backend, shift):
    x = place(integers((2, 512), np.float32))
    expected = np.pad(x, [(0, 0), (256, 256)])
    for start in range(256, 768, 128):
        expected[:, start + shift : start + shift + 128] = expected[:, start : start + 128] + 1
    backend.run(in_place, x, shift)
    assert_holds(x, expected[:, 256:768])


@tile.kernel
def conditional(a, b, c, flag, FORM: tile.Const):
    for m in tile.grid(tile.tiles(a.shape[0], 64)):
        acc, start = tile.zeros((64, 64)), 0
        if FORM == "while":
            while start < a.shape[1]:
                acc += a[m, tile.span(start, 16)] @ b[tile.span(start, 16), :64]
                start += 16
        else:
            for k in tile.tiles(a.shape[1], 16):
                conditions = {
                    "flag": flag,
                    "below": k.start <= m.start,
                    "band": (k.start > m.start - 20) & (k.start < 90),
                }
                if FORM == "skip" and k.start >= m.start + 64:
                    continue
                if conditions.get(FORM, True):
                    acc += a[m, k] @ b[k, :64]
        c[m, :64] = acc + start


FORMS = {
    "while": lambda m, k: True,
    "flag": lambda m, k: True,
    "below": lambda m, k: k <= m,
    "band": lambda m, k: (k > m - 20) & (k < 90),
    "skip": lambda m, k: k < m + 64,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_conditional_main_loop(backend, form):
    a, b = place(integers((130, 136), bfloat16)), place(integers((136, 64), bfloat16))
    backend.run(conditional, a, b, c := blank((130, 64), np.float32), True, form)
    kept = FORMS[form](np.arange(130)[:, None] // 64 * 64, np.arange(136) // 16 * 16)
    assert_holds(c, (a.astype(float) * kept) @ b.astype(float) + 144 * (form == "while"))


@pytest.mark.parametrize("form", FORMS)
def test_a_conditional_main_loop_is_pipelined(form):
    compiled = conditional.compile("bf16[M,K]", "bf16[K,N]", "f32[M,N]", True, form)
    assert len(compiled.plan.loops) == 1 and "retire(" in compiled.scheduled_ir


@tile.kernel
def epilogue(a, b, bias, residual, c):
    for m, n in tile.grid(tile.tiles(c.shape[0], 128), tile.tiles(c.shape[1], 128)):
        acc = tile.zeros((128, 128))
        for k in tile.tiles(a.shape[1], 32):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc + bias[n] + residual[m, n]


@pytest.mark.parametrize("N", [136, 70])
def test_an_epilogue_with_a_bias_and_a_residual(backend, N):
    a, b, bias, residual = (integers(shape, bfloat16) for shape in [(70, 40), (40, N), (N,), (70, N)])
    backend.run(epilogue, *map(place, (a, b, bias)), place(residual, "pitched"), c := blank((70, N), np.float32))
    assert_holds(c, a.astype(float) @ b.astype(float) + bias + residual)


def test_an_epilogue_is_loaded_before_the_main_loop():
    compiled = epilogue.compile("bf16[M,K]", "bf16[K,N]", "bf16[N]", "bf16[M,N]", "bf16[M,N]")
    ir = compiled.scheduled_ir
    assert "ld.global.v4.b32" in compiled.ptx and ir.rindex("load(") < ir.index("dot_async(")


@tile.kernel
def latent_attention(q, keys, values, out):
    for h in tile.grid(tile.tiles(q.shape[0], 64)):
        acc = tile.zeros((64, 512))
        for n in tile.tiles(keys.shape[0], 64):
            scores = q[h, :32] @ keys[n, :32].T
            acc += (scores - scores.max(axis=1, keepdims=True)).astype(q.dtype) @ values[n, :512]
        out[h, :512] = acc


@pytest.mark.parametrize("placement", ["dense", "transposed"])
def test_warpgroups_that_share_an_accumulator_share_its_scores(backend, placement):
    q, keys, values = (integers(shape, np.float16, bound=1) for shape in [(70, 32), (128, 32), (128, 512)])
    arrays = place(q), place(keys, placement), place(values), blank((70, 512), np.float32)
    backend.run(latent_attention, *arrays)
    scores = (q.astype(float) @ keys.T).reshape(70, 2, 64)
    assert_holds(arrays[3], (scores - scores.max(axis=2, keepdims=True)).reshape(70, 128) @ values.astype(float))
    ptx = latent_attention.compile(*arrays).ptx
    assert "m64n32k16" in ptx and "m64n64k16" not in ptx
