"""Registering every operation with torch, so that Dynamo finds them and saved programs load."""

from __future__ import annotations

import importlib
from types import ModuleType

import wrapt

from tiledsl.integrations.autograd import DIFFERENTIABLES
from tiledsl.integrations.operation import register_operations
from tiledsl.integrations.pytorch import composites
from tiledsl.integrations.pytorch.primitives import custom_op
from tiledsl.jit.torch_op.cache_key import add_version_to_cache_key


def register() -> None:
    add_version_to_cache_key()
    register_operations(composites.define)
    ops = [custom_op(each, pair) for pair in DIFFERENTIABLES for each in (pair.forward, pair.backward) if each]

    def register_sharding(_: ModuleType) -> None:
        for op in ops:
            importlib.import_module("tiledsl.integrations.pytorch.sharding").register(op)

    wrapt.register_post_import_hook(register_sharding, "torch.distributed.tensor")
