"""Models of `transformers` on the ready-made operations. Importing this package needs neither it nor torch."""

NAME = "tiledsl"
"""The value of `attn_implementation`."""


def register() -> None:
    """Lets `transformers` take `attn_implementation="tiledsl"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from tiledsl.ops.huggingface.attention import attention_forward
    from tiledsl.ops.huggingface.masks import create_mask

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, create_mask)
