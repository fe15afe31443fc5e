"""Each public operation as a composite op, such as `tiledsl::ops_rms_norm`, which has the function's own parameters.

Dynamo and `torch.export` record it whole. It decomposes, by the function itself, into views and primitives.
A function with a flag such as `return_lse` has an overload of that name, for the result that `Annotated` gives.
"""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable
from typing import Any

import torch

from tiledsl.integrations.pytorch import schemas
from tiledsl.integrations.pytorch.primitives import LIBRARY, PREFIX
from tiledsl.jit.torch_op.constants import never_trace, run_while_tracing
from tiledsl.jit.torch_op.packing import pack, unpack


@run_while_tracing
def _nonce() -> str:
    return f"nonce:{uuid.uuid4().hex}"


def _uncached(layout: list[str]) -> list[str]:
    """A decomposition depends on what users' functions read, which torch's disk cache cannot tell from their names.

    `unpack` does not read as far as the word that this adds.
    """
    named = [word for word in layout if word.startswith(("object:", "method:"))]
    has_users = any([not word.startswith(("object:torch:", "object:tiledsl.")) for word in named])  # noqa: C419
    return [*layout, _nonce()] if has_users and torch.compiler.is_dynamo_compiling() else layout


def define(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function that calls the op, and that Dynamo can trace."""
    signature, name = inspect.signature(function), PREFIX + function.__name__
    typed = {each.name: text for each in signature.parameters.values() if (text := schemas.spelled(each))}
    packed = {each.name: each.default for each in signature.parameters.values() if each.name not in typed}
    lists = [each for each, text in typed.items() if text.startswith("SymInt[]")]
    positional = [each.name for each in signature.parameters.values() if each.kind is not each.KEYWORD_ONLY]
    parameters = [*typed.values(), *("*", *schemas.PACKED) * bool(packed)]
    flag = next((each for each in typed if each.startswith("return_")), None)
    count = signature.return_annotation.count("Tensor")
    counts = {name: 1, f"{name}.{flag}": count - 1} if flag else {name: count}

    @never_trace
    def decompose(*args: Any, **kwargs: Any) -> Any:
        others = zip(packed, unpack(**kwargs), strict=True) if packed else ()
        return function(**dict(zip(typed, args, strict=False)), **dict(others))

    for each, results in counts.items():
        LIBRARY.define(f"{each}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})")
        # The second key puts it above `torch.func`'s transforms, where its `autograd.Function`s may be applied.
        for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
            LIBRARY.impl(each, decompose, key)
    plain, longer = (getattr(getattr(torch.ops.tiledsl, name), each) for each in ("default", flag or "default"))

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = dict(zip(positional, args, strict=False))
        if len(values) < len(args) or any([each in values for each in kwargs]):  # noqa: C419
            raise TypeError(f"{function.__name__}() got too many arguments, or one of them twice")
        values.update(kwargs)
        for each in lists:
            values[each] = list(values[each]) if isinstance(values[each], (tuple, list)) else [values[each]]
        if packed:
            others = tuple([values.pop(each, default) for each, default in packed.items()])
            values["tensors"], values["integers"], values["floats"], layout = pack(others)
            values["layout"] = _uncached(layout)
        return (longer if flag and values.get(flag) else plain)(**values)

    return call
