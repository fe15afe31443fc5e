"""Operations built on matrix products."""

from tiledsl.ops.gemm.dense import linear, matmul
from tiledsl.ops.gemm.fp8_gemm import scaled_matmul
from tiledsl.ops.gemm.gated import gated_mlp
from tiledsl.ops.gemm.grouped_gemm import grouped_matmul
from tiledsl.ops.gemm.kmeans import kmeans_assign
from tiledsl.ops.gemm.linear_cross_entropy import linear_cross_entropy
from tiledsl.ops.gemm.quantized import QuantizedWeight, dequantize, quantize, quantized_linear

__all__ = [
    "QuantizedWeight",
    "dequantize",
    "gated_mlp",
    "grouped_matmul",
    "kmeans_assign",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "quantize",
    "quantized_linear",
    "scaled_matmul",
]
