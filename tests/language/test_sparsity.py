import numpy as np
import pytest

import tiledsl as tile


@tile.kernel
def product(values, metadata, b, out, BK: tile.Const, SCALE: tile.Const = 1):
    for _ in tile.grid(1):
        acc = tile.zeros(out.shape)
        for k in tile.tiles(b.shape[0], BK):
            a = values[:, tile.span(k.number * (BK // 2), BK // 2)]
            places = metadata[:, tile.span(k.number * (BK // 16), BK // 16)]
            acc += tile.dot(a * SCALE if SCALE != 1 else a, b[k, :], a_metadata=places)
        out[:, :] = acc


def operands(M, N, K, dtype):
    """Every nibble occurs, those with equal positions included."""
    rng = np.random.default_rng(0)
    values, b = rng.integers(-4, 5, (M, K // 2)), rng.integers(-4, 5, (K, N))
    metadata, dense = rng.integers(2**16, size=(M, K // 16)), np.zeros((M, K))
    for row, four in np.ndindex(M, K // 4):
        second, first = divmod(metadata[row, four // 4] >> 4 * (four % 4) & 15, 4)
        dense[row, 4 * four + first] = values[row, 2 * four]
        dense[row, 4 * four + (second ^ (first == second))] = values[row, 2 * four + 1]
    return values.astype(dtype), metadata.astype(np.uint16), b.astype(dtype), dense @ b


@pytest.mark.parametrize(
    ("M", "N", "BK", "scale", "warps"),
    [(64, 24, 64, 1, 4), (128, 64, 128, 1, 4), (192, 16, 64, 2, 8), (64, 128, 64, 1, 8), (10, 8, 32, 1, 4)],
)
def test_a_sparse_dot(backend, M, N, BK, scale, warps):
    *arrays, expected = operands(M, N, 2 * BK + 16, np.float16)
    backend.run(product.with_options(warps=warps), *arrays, out := np.zeros((M, N), np.float32), BK=BK, SCALE=scale)
    np.testing.assert_array_equal(out, expected * scale)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_hopper_has_an_instruction_for_it(arch):
    *arrays, expected = operands(64, 16, 64, np.float16)
    kernel = product.with_options(arch=arch, backend="emulator")
    kernel(*arrays, out := np.zeros((64, 16), np.float32), BK=64)
    np.testing.assert_array_equal(out, expected)
    compiled = kernel.compile(*arrays, out, BK=64)
    assert ("wgmma.mma_async.sp" in compiled.ptx) == (arch == "sm_90")
    tile.parse(compiled.scheduled_ir, arch=arch, backend="emulator")(*arrays, again := np.zeros_like(out))
    np.testing.assert_array_equal(again, expected)


def test_metadata_of_another_dtype_is_refused():
    values, metadata, b, _ = operands(64, 16, 64, np.float16)
    with pytest.raises(tile.Error, match="`a_metadata` must be int16"):
        product(values, metadata.astype(np.int32), b, np.zeros((64, 16), np.float32), BK=64)
