import collections
import importlib

import pytest


@pytest.fixture
def calls():
    """The positional and keyword arguments of each call that a model makes, by the name of the operation."""
    seen = collections.defaultdict(list)
    used = {
        "attention": "scaled_dot_product_attention varlen_attn",
        "layers": "gated_mlp rms_norm rope swiglu",
        "loss": "cross_entropy linear_cross_entropy",
    }

    def watched(name, operation):
        def call(*args, **kwargs):
            seen[name].append((args, kwargs))
            return operation(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for home, names in used.items():
            module = importlib.import_module(f"tiledsl.ops.huggingface.{home}")
            for name in names.split():
                patch.setattr(module, name, watched(name, getattr(module, name)))
        yield seen
