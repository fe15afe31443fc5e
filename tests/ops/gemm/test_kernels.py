"""Each GEMM kernel under `tiledsl.testing`, at its edge sizes, strides and distributions."""

import numpy as np
import pytest

from tiledsl.ops.gemm import (
    activations,
    alignment,
    dispatch,
    fp8_gemm,
    gated,
    grouped_gemm,
    kmeans,
    linear_cross_entropy,
    lora,
    quantized,
    sparse,
    sums,
)

SMALL = {"BM": 16, "BN": 16, "BK": 32}


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def spread(scales, shape, rows=1):
    return scales.repeat(rows, 0).repeat(128, 1)[: shape[0], : shape[1]]


def levels_of(words):
    """The stored format, element by element, as the documentation gives it."""
    groups, rows, bits = *words.shape[:2], words.shape[2] // 4
    column = np.arange(128)
    pair, thread, half = column // 8, column // 2 % 4, column % 2
    levels, done = np.zeros((groups, rows, 128), np.int64), 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        word, field = np.divmod(pair, 16 // width)
        levels |= (words[..., 4 * done + thread * width + word] >> (16 * half + width * field)) % 2**width << done
        done += width
    return levels - (2 ** (bits - 1) if bits > 1 else 0.5)


def weight_of(words, scales, columns):
    weight = levels_of(words).astype(scales.dtype) * scales[..., None]
    return weight.transpose(1, 0, 2).reshape(words.shape[1], 128 * len(words))[:, :columns]


def random_words(bits):
    return {"words": lambda rng, sizes: rng.integers(-(2**31), 2**31, (sizes["G"], sizes["N"], 4 * bits), np.int32)}


def test_gemm_with_bias_and_activation(matches):
    def reference(a, b, bias):
        return a @ b + bias, np.maximum(a @ b + bias, 0)

    signature = "bf16[M,K], bf16[K,N], bf16[N], bf16[M,N], bf16[M,N]"
    matches(dispatch.gemm, reference, signature, {"activation": "relu"}, SMALL)


def test_batched_gemm_of_few_rows(matches):
    signature = ["f16[2,M,K]", "f16[1,K,N]", "f16[2,M,N]", None, "f16[2,M,N]"]
    matches(
        dispatch.gemm,
        lambda a, b, bias: a @ b + bias,
        signature,
        {"BM": 8, "BN": 64, "BK": 128},
        {"BM": 8, "BN": 16, "BK": 16},
    )


def test_strided_copy(matches):
    matches(alignment.strided_copy, lambda x: x, "bf16[2,M,N], bf16[2,M,N]", small={"BN": 32})


def test_bias_grad(matches):
    def reference(x):
        return np.stack([x[:40].sum(0), x[40:80].sum(0)])

    matches(sums.bias_grad, reference, ["bf16[M,N]", 40, "f32[2,N]"], small={"BN": 16})


def test_gated_gemm(matches):
    def reference(x, gate, up):
        return (x @ gate) * sigmoid(x @ gate) * (x @ up)

    signature = ["bf16[M,K]", "bf16[K,N]", "bf16[K,N]", (), "bf16[M,N]"]
    matches(gated.gated_gemm, reference, signature, small=SMALL)


def test_activation_bwd(matches):
    def reference(x, factor, dout):
        return dout * factor * sigmoid(x) * (1 + x * sigmoid(-x)), dout * x * sigmoid(x)

    matches(activations.activation_bwd, reference, ["bf16[M,N]"] * 5, {"activation": "silu"}, {"BN": 32})


def test_fp8_gemm_rowwise(matches):
    def reference(a, b, scale_a, scale_b, bias):
        return a @ b * scale_a[:, None] * scale_b + bias

    signature = "e4m3[M,K], e4m3[K,N], f32[M], f32[N], bf16[N], bf16[M,N]"
    matches(fp8_gemm.fp8_gemm_rowwise, reference, signature, small=SMALL)


def test_fp8_gemm_blockwise(matches):
    def reference(a, b, scale_a, scale_b):
        return (a * spread(scale_a, a.shape)) @ (b * spread(scale_b, b.shape, 128))

    signature = ["e4m3[M,K]", "e4m3[K,N]", "f32[M,G]", "f32[G,H]", None, "bf16[M,N]"]
    matches(fp8_gemm.fp8_gemm_blockwise, reference, signature, small={"BM": 8}, held={"N": 24, "H": 1, "G": 2})


def test_quantized_gemm(matches):
    def reference(x, words, scales):
        return x @ weight_of(words, scales, x.shape[1]).T

    signature, small = ["bf16[M,K]", "i32[G,N,16]", "bf16[G,N]", None, "bf16[M,N]"], {"BM": 8, "BN": 16}
    matches(quantized.quantized_gemm, reference, signature, {"BN": 128}, small, {"G": 2}, inputs=random_words(4))


@pytest.mark.parametrize("bits", [7, 8])
def test_dequantize_weight(matches, bits):
    def reference(words, scales, out):
        out[...] = weight_of(words, scales, out.shape[1])

    signature = f"i32[G,N,{4 * bits}], f16[G,N], f16[N,K]"
    matches(
        quantized.dequantize_weight, reference, signature, small={"BN": 8}, held={"G": 2}, inputs=random_words(bits)
    )


def tiles_of(offs, rows, height):
    bounds = zip([0, *offs], [*offs, rows], strict=True)
    return [(group, first, stop) for group, (start, stop) in enumerate(bounds) for first in range(start, stop, height)]


def uneven(rows):
    """Three groups, of which the second is empty, and some rows after them."""
    return np.array([rows // 3, rows // 3, rows - rows // 8], np.int32)


def test_grouped_gemm_tile_table(matches):
    def reference(offs, table, out):
        found = tiles_of(offs, 100, 16)[: len(table)]
        table[...] = np.reshape(found + [(0, 0, 0)] * (len(table) - len(found)), (-1, 3))

    inputs = {"offs": lambda rng, sizes: np.sort(rng.integers(0, 100, 5, endpoint=True))}
    matches(
        grouped_gemm.grouped_gemm_tile_table,
        reference,
        ["i32[5]", 100, "i32[T,3]", None, None, "f32[2,2]"],
        {"BM": 16},
        inputs=inputs,
    )


@pytest.mark.parametrize("routed", [False, True])
def test_grouped_gemm(matches, routed):
    def table(rng, sizes):
        found = tiles_of(uneven(sizes["M"]), sizes["M"], 64)
        return np.array(found + [(0, 0, 0)] * (8 - len(found)))

    def reference(a, b, gather, scatter):
        rows, out = a if gather is None else a[gather], np.zeros((len(a), b.shape[2]), a.dtype)
        for group, (start, stop) in enumerate(zip([0, *uneven(len(a))], uneven(len(a)), strict=False)):
            out[start:stop] = rows[start:stop] @ b[group]
        return out if scatter is None else out[np.argsort(scatter)]

    ids = ["i32[M]" if routed else None] * 2
    inputs = {"table": table} | ({"scatter": lambda rng, sizes: rng.permutation(sizes["M"])} if routed else {})
    signature = ["bf16[M,K]", "bf16[3,K,N]", "i32[8,3]", *ids, "bf16[M,N]"]
    matches(
        grouped_gemm.grouped_gemm,
        reference,
        signature,
        {"add": False, "BM": 64, "BN": 256, "BK": 64},
        {"BM": 64, "BN": 16, "BK": 32},
        inputs=inputs,
        sizes={"M": 200},
    )


def test_grouped_gemm_wgrad(matches):
    def reference(a, dout, offs, gather):
        return np.stack(
            [a[gather[start:stop]].T @ dout[start:stop] for start, stop in zip([0, *offs], offs, strict=False)]
        )

    signature = ["bf16[M,K]", "bf16[M,N]", "i32[3]", "i32[M]", None, "bf16[3,K,N]"]
    inputs = {"offs": lambda rng, sizes: uneven(sizes["M"])}
    matches(grouped_gemm.grouped_gemm_wgrad, reference, signature, small=SMALL, inputs=inputs)


def test_cross_entropy_row_weight(matches):
    def reference(target):
        return np.array([1 / np.sum(target != 0)])

    inputs = {"target": lambda rng, sizes: np.arange(1, sizes["M"] + 1) % 3}
    matches(
        linear_cross_entropy.cross_entropy_row_weight,
        reference,
        ["i64[M]", 0, "f32[1]"],
        {"mean": True},
        {"B": 64},
        inputs=inputs,
    )


def test_scale_gradient(matches):
    matches(
        linear_cross_entropy.scale_gradient,
        lambda x, factor: x * factor,
        "bf16[M,N], f32[1]",
        small={"BM": 4, "BN": 32},
    )


def test_kmeans_half_norms(matches):
    def reference(centers, out, lengths):
        out[...] = (centers**2).sum(1) / 2
        lengths[:] = 0 if len(out) else lengths

    matches(kmeans.kmeans_half_norms, reference, "bf16[N,K], f32[N], i64[2]", small={"BK": 16})


@pytest.mark.parametrize("dim", [32, None])
def test_kmeans_nearest(matches, dim):
    """On small integers every score is exact, so ties are common and must go to the first."""

    def reference(points, centers, norms):
        scores = points @ centers.T - norms[: len(centers)]
        return scores.argmax(1), scores.max(1)

    inputs = {
        "points": lambda rng, sizes: rng.integers(-2, 3, (sizes["M"], sizes["K"])),
        "centers": lambda rng, sizes: rng.integers(-2, 3, (sizes["N"], sizes["K"])),
        "norms": lambda rng, sizes: np.where(np.arange(sizes["P"]) < sizes["N"], rng.integers(0, 3, sizes["P"]), 1e30),
    }
    signature, small = "bf16[M,K], bf16[N,K], f32[P], i64[M], f32[M]", {"BM": 16, "BN": 16, "BK": 16}
    matches(kmeans.kmeans_nearest, reference, signature, {"dim": dim}, small, {"P": 304}, inputs=inputs)


def test_lora_gemm(matches):
    def reference(x, weight, low, b, ids, scaling):
        return x @ weight.T + (ids >= 0)[:, None] * np.einsum("mr,mnr->mn", low[:, 0] * scaling, b[ids])

    signature = ["f16[M,K]", "f16[N,K]", "f16[M,1,16]", "f16[3,N,16]", "i32[M]", 0.5, None, "f16[M,N]"]
    ids = {"ids": lambda rng, sizes: rng.integers(-1, 3, sizes["M"], np.int32)}
    matches(lora.lora_gemm, reference, signature, small=SMALL, inputs=ids)


def test_sparse_gemm(matches):
    def reference(x, values, metadata):
        """The metadata keep the first and last of every four."""
        weight = np.zeros_like(values, shape=(values.shape[1], 32, 4))
        weight[..., ::3] = values.transpose(1, 0, 2).reshape(-1, 32, 2)
        return x @ weight.reshape(-1, 128).T

    signature = ["bf16[M,128]", "bf16[2,64,32]", "u16[2,4,64]", None, "bf16[M,64]"]
    metadata = {"metadata": lambda rng, sizes: np.full((2, 4, 64), 0xCCCC, np.uint16)}
    matches(sparse.sparse_gemm, reference, signature, {"BM": 32, "BN": 64}, inputs=metadata)
