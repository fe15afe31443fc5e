"""Operations along rows, or on single elements, whose speed is that of memory."""

from tiledsl.ops.rows.argmax import argmax
from tiledsl.ops.rows.cross_entropy import cross_entropy
from tiledsl.ops.rows.elementwise import add, swiglu
from tiledsl.ops.rows.embedding import embedding
from tiledsl.ops.rows.norms import layer_norm, rms_norm
from tiledsl.ops.rows.rope import rope, rope_qkv
from tiledsl.ops.rows.softmax import log_softmax, softmax

__all__ = [
    "add",
    "argmax",
    "cross_entropy",
    "embedding",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "rope",
    "rope_qkv",
    "softmax",
    "swiglu",
]
