"""A model's operations, written as serial kernels: `ops.softmax(x, -1)`, `ops.matmul(a, b)`.

They follow torch's names and arguments, and return their result in the caller's kind of array. Each module is imported
when one of its names is first used, or once torch is imported, which must know every operation.
"""

import importlib
import sys
from typing import TYPE_CHECKING

import wrapt

from tiledsl.integrations.launching import options as options

_HOMES = {
    name: module
    for module, names in {
        "attention.paged": "mla_decode paged_attention",
        "attention.sdpa": "scaled_dot_product_attention varlen_attn",
        "conv.causal": "causal_conv1d",
        "conv.conv2d": "conv2d",
        "gemm.block_scaled": "block_quantize",
        "gemm.dense": "linear matmul",
        "gemm.fp8_gemm": "scaled_matmul",
        "gemm.gated": "gated_mlp",
        "gemm.grouped_gemm": "grouped_matmul",
        "gemm.kmeans": "kmeans_assign",
        "gemm.linear_cross_entropy": "linear_cross_entropy",
        "gemm.lora": "lora_linear",
        "gemm.moe": "moe moe_experts",
        "gemm.packing": "from_awq from_gptq quantize_lookup",
        "gemm.quantized": "PackedWeight QuantizedWeight dequantize quantize quantized_linear",
        "huggingface.patching": "patch",
        "gemm.sparse": "SparseWeight sparse_linear sparsify",
        "linear_attention.delta_rule": "gated_delta_rule kda",
        "linear_attention.mamba": "mamba2",
        "linear_attention.mlstm": "mlstm",
        "optim.adamw": "adamw",
        "rows.argmax": "argmax",
        "rows.cross_entropy": "cross_entropy",
        "rows.elementwise": "add swiglu",
        "rows.embedding": "embedding",
        "rows.norms": "layer_norm rms_norm",
        "rows.rope": "rope rope_qkv",
        "rows.softmax": "log_softmax softmax",
        "selection.knn": "knn",
        "selection.sampling": "sample",
        "selection.topk": "topk",
    }.items()
    for name in names.split()
}

# A pickled `QuantizedWeight` names this module path, which has no file. Unpickling imports it and its parent.
sys.modules["tiledsl.ops.products"] = sys.modules["tiledsl.ops.products.quantized"] = sys.modules[__name__]

if TYPE_CHECKING:
    from tiledsl.ops.attention.paged import mla_decode as mla_decode
    from tiledsl.ops.attention.paged import paged_attention as paged_attention
    from tiledsl.ops.attention.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from tiledsl.ops.attention.sdpa import varlen_attn as varlen_attn
    from tiledsl.ops.conv.causal import causal_conv1d as causal_conv1d
    from tiledsl.ops.conv.conv2d import conv2d as conv2d
    from tiledsl.ops.gemm.block_scaled import block_quantize as block_quantize
    from tiledsl.ops.gemm.dense import linear as linear
    from tiledsl.ops.gemm.dense import matmul as matmul
    from tiledsl.ops.gemm.fp8_gemm import scaled_matmul as scaled_matmul
    from tiledsl.ops.gemm.gated import gated_mlp as gated_mlp
    from tiledsl.ops.gemm.grouped_gemm import grouped_matmul as grouped_matmul
    from tiledsl.ops.gemm.kmeans import kmeans_assign as kmeans_assign
    from tiledsl.ops.gemm.linear_cross_entropy import linear_cross_entropy as linear_cross_entropy
    from tiledsl.ops.gemm.lora import lora_linear as lora_linear
    from tiledsl.ops.gemm.moe import moe as moe
    from tiledsl.ops.gemm.moe import moe_experts as moe_experts
    from tiledsl.ops.gemm.packing import from_awq as from_awq
    from tiledsl.ops.gemm.packing import from_gptq as from_gptq
    from tiledsl.ops.gemm.packing import quantize_lookup as quantize_lookup
    from tiledsl.ops.gemm.quantized import PackedWeight as PackedWeight
    from tiledsl.ops.gemm.quantized import QuantizedWeight as QuantizedWeight
    from tiledsl.ops.gemm.quantized import dequantize as dequantize
    from tiledsl.ops.gemm.quantized import quantize as quantize
    from tiledsl.ops.gemm.quantized import quantized_linear as quantized_linear
    from tiledsl.ops.gemm.sparse import SparseWeight as SparseWeight
    from tiledsl.ops.gemm.sparse import sparse_linear as sparse_linear
    from tiledsl.ops.gemm.sparse import sparsify as sparsify
    from tiledsl.ops.huggingface.patching import patch as patch
    from tiledsl.ops.linear_attention.delta_rule import gated_delta_rule as gated_delta_rule
    from tiledsl.ops.linear_attention.delta_rule import kda as kda
    from tiledsl.ops.linear_attention.mamba import mamba2 as mamba2
    from tiledsl.ops.linear_attention.mlstm import mlstm as mlstm
    from tiledsl.ops.optim.adamw import adamw as adamw
    from tiledsl.ops.rows.argmax import argmax as argmax
    from tiledsl.ops.rows.cross_entropy import cross_entropy as cross_entropy
    from tiledsl.ops.rows.elementwise import add as add
    from tiledsl.ops.rows.elementwise import swiglu as swiglu
    from tiledsl.ops.rows.embedding import embedding as embedding
    from tiledsl.ops.rows.norms import layer_norm as layer_norm
    from tiledsl.ops.rows.norms import rms_norm as rms_norm
    from tiledsl.ops.rows.rope import rope as rope
    from tiledsl.ops.rows.rope import rope_qkv as rope_qkv
    from tiledsl.ops.rows.softmax import log_softmax as log_softmax
    from tiledsl.ops.rows.softmax import softmax as softmax
    from tiledsl.ops.selection.knn import knn as knn
    from tiledsl.ops.selection.sampling import sample as sample
    from tiledsl.ops.selection.topk import topk as topk
else:
    __all__ = ["options", *_HOMES]

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__

    def _register_with_torch(_):
        for module in set(_HOMES.values()):
            importlib.import_module(f"{__name__}.{module}")
        importlib.import_module("tiledsl.integrations.pytorch.registration").register()

    wrapt.register_post_import_hook(_register_with_torch, "torch")
