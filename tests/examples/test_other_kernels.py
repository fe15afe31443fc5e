"""Kernels unlike the examples, to show that the compiler's rules are general. Small whole numbers keep them exact."""

import ml_dtypes
import numpy as np

import tiledsl as tile


def whole(*shape, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def test_the_last_arrival_finishes_a_split_k_gemm(backend):
    @tile.kernel
    def split(a, b, c):
        parts, arrivals = tile.scratch((4, 64, 64), tile.float32), tile.scratch((1,), tile.int32, zero=True)
        for s in tile.grid(4):
            acc = tile.zeros((64, 64), tile.float32)
            for k in tile.tiles(s * 128, (s + 1) * 128, 64):
                acc += a[0:64, k] @ b[k, 0:64]
            parts[s, 0:64, 0:64] = acc
            if tile.atomic_add(arrivals, 0, 1, order="acq_rel") == 3:
                c[0:64, 0:64] = tile.sum(parts[0:4, 0:64, 0:64], axis=0)

    a, b, c = whole(64, 512), whole(512, 64), np.zeros((64, 64), np.float32)
    backend.run(split, a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_ragged_groups_of_rows_add_to_their_output(backend):
    @tile.kernel
    def grouped(a, w, offsets, c):
        for e, n in tile.grid(w.shape[0], tile.tiles(w.shape[2], 128)):
            for m in tile.tiles(offsets[e], offsets[e + 1], 128):
                acc = tile.zeros((128, 128), tile.float32)
                for k in tile.tiles(a.shape[1], 64):
                    acc += a[m, k] @ w[e, k, n]
                c[m, n] = acc + c[m, n]

    a, w, c = whole(300, 136), whole(3, 136, 136), whole(300, 136, dtype=np.float32)
    offsets, expected = np.array([0, 0, 131, 300], np.int32), c.copy()
    for weights, first, end in zip(w, offsets, offsets[1:], strict=False):
        expected[first:end] += a[first:end].astype(np.float32) @ weights.astype(np.float32)
    backend.run(grouped, a, w, offsets, c)
    np.testing.assert_array_equal(c, expected)


def test_a_register_operand_may_be_in_flight_across_iterations(backend):
    @tile.kernel
    def carried(a, b, c):
        with tile.role("math", warps=4):
            weights = tile.shared((16, 16), b.dtype)
            for _ in tile.grid(1):
                weights[...] = b[0:16, 0:16]
                acc = tile.ready(tile.zeros((64, 16), tile.float32))
                for k in range(a.shape[0]):
                    acc = tile.dot_async(a[k, 0:64, 0:16], weights, acc)
                c[0:64, 0:16] = acc.result()

    a, b, c = whole(3, 64, 16), whole(16, 16), np.zeros((64, 16), np.float32)
    backend.run(carried, a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32).sum(0) @ b.astype(np.float32))
