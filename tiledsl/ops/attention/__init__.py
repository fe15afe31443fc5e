"""Attention and its relatives."""

from tiledsl.ops.attention.linear_attention import gated_delta_rule
from tiledsl.ops.attention.paged import paged_attention
from tiledsl.ops.attention.sdpa import scaled_dot_product_attention, varlen_attn

__all__ = ["gated_delta_rule", "paged_attention", "scaled_dot_product_attention", "varlen_attn"]
