"""A GEMM operation's wrong argument is refused by name, at the caller's line."""

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tiledsl import ops


def maker(dtype):
    return lambda *shape: np.zeros(shape, dtype)


f16, f32, fp8, i32 = map(maker, (np.float16, np.float32, ml_dtypes.float8_e4m3fn, np.int32))
PACKED = ops.QuantizedWeight(i32(2, 5, 16), f16(2, 5), 200)
SCALES = f32(), f32()

REFUSALS = {
    "`a` must be an array": lambda: ops.matmul([1.0], f32(1)),
    "`a` must be float16, .* found int32": lambda: ops.matmul(i32(2, 2), i32(2, 2)),
    "`a` must have at least 1 axis": lambda: ops.matmul(f32(), f32(1)),
    "`b` must be float32, found float16": lambda: ops.matmul(f32(2, 2), f16(2, 2)),
    r"`b` must have shape \(3, 5\), found \(4, 5\)": lambda: ops.matmul(f32(2, 3), f32(4, 5)),
    r"`b` must have shape \(3,\)": lambda: ops.matmul(f32(2, 3), f32(2)),
    "batch axes of `a` and `b`": lambda: ops.matmul(f32(2, 1, 1), f32(3, 1, 1)),
    r"`bias` must broadcast to shape \(2, 5\)": lambda: ops.matmul(f32(2, 3), f32(3, 5), bias=f32(2)),
    "`bias` must be float32": lambda: ops.linear(f32(2, 3), f32(5, 3), f16(5)),
    "`activation` must be None, 'relu'": lambda: ops.linear(f32(2, 3), f32(5, 3), activation="swish"),
    r"`weight` must have shape \(N, 3\)": lambda: ops.linear(f32(2, 3), f32(3, 5)),
    r"`gate` must have shape \(3, N\)": lambda: ops.gated_mlp(f32(2, 3), f32(5, 3), f32(5, 3)),
    r"`up` must have shape \(3, 5\)": lambda: ops.gated_mlp(f32(2, 3), f32(3, 5), f32(3, 4)),
    "`a` must be float8_e4m3fn or float8_e5m2": lambda: ops.scaled_matmul(f16(2, 3), fp8(3, 5), *SCALES),
    "`scale_b` must be float32": lambda: ops.scaled_matmul(fp8(2, 3), fp8(3, 5), f32(), f16()),
    "`scale_a` and `scale_b` must have": lambda: ops.scaled_matmul(fp8(2, 3), fp8(3, 5), f32(2), f32(5)),
    "`out_dtype` must be": lambda: ops.scaled_matmul(fp8(2, 3), fp8(3, 5), *SCALES, out_dtype="int8"),
    "`bits` must be 1, .* found 9": lambda: ops.quantize(f16(5, 200), 9),
    "`weight` must be float16 or bfloat16": lambda: ops.quantize(f32(5, 200)),
    r"`scales` must have shape \(5, 2\)": lambda: ops.quantize(f16(5, 200), scales=f16(2, 5)),
    "`weight` must be a result of `ops.quantize`": lambda: ops.quantized_linear(f16(1, 200), f16(5, 200)),
    r"`input` must have shape \(1, 200\)": lambda: ops.quantized_linear(f16(1, 256), PACKED),
    "`input` must be float16": lambda: ops.quantized_linear(f32(1, 200), PACKED),
    "`weight` is packed in version 2": lambda: ops.dequantize(PACKED._replace(version=2)),
    r"`weight.scales` must have shape \(3, N\)": lambda: ops.dequantize(PACKED._replace(columns=300)),
    r"`weight.words.shape\[2\]` must be 4, 8": lambda: ops.dequantize(PACKED._replace(words=i32(2, 5, 6))),
    r"`b` must have shape \(groups, 3, N\)": lambda: ops.grouped_matmul(f32(2, 3), f32(3, 5), i32(1)),
    r"`offs` must have shape \(4,\)": lambda: ops.grouped_matmul(f32(2, 3), f32(4, 3, 5), i32(5)),
    "`gather` must be int32 or int64": lambda: ops.grouped_matmul(f32(2, 3), f32(4, 3, 5), i32(4), gather=f32(2)),
    r"`scatter` must have shape \(2,\)": lambda: ops.grouped_matmul(f32(2, 3), f32(4, 3, 5), i32(4), scatter=i32(3)),
    r"`weight` must have shape \(classes, 3\)": lambda: ops.linear_cross_entropy(f32(2, 3), f32(3, 5), i32(2)),
    r"`target` must have shape \(2,\)": lambda: ops.linear_cross_entropy(f32(2, 3), f32(5, 3), i32(5)),
    "`reduction` must be": lambda: ops.linear_cross_entropy(f32(2, 3), f32(5, 3), i32(2), reduction="max"),
    r"`centers` must have shape \(count, 3\)": lambda: ops.kmeans_assign(f32(2, 3), f32(5, 4)),
    "`centers` must have at least one row": lambda: ops.kmeans_assign(f32(2, 3), f32(0, 3)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(tile.Error, match=message) as caught:
        REFUSALS[message]()
    diagnostic = caught.value.diagnostics[0]
    assert (diagnostic.file, diagnostic.line) == (__file__, REFUSALS[message].__code__.co_firstlineno)
