"""Inputs of a compiled graph that overlap in a written storage.

torch makes them views of the first one's storage, and neither its guards nor its cache's keys say so. A later call with
separate tensors would write the wrong one.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from tiledsl.jit.torch_op.constants import current_tracer
from tiledsl.runtime.interop import is_tensor, reach_of


def guard_shared_inputs(written: Iterable[Any]) -> None:
    """Call it with the fake tensors that an operation writes. It does nothing unless dynamo is tracing."""
    torch = sys.modules["torch"]
    if not (tracer := current_tracer()):
        return
    # Within checkpointing or an `autograd.Function`, the current graph is a subgraph.
    given = (node.meta["grapharg"] for node in tracer.output.root_tracer.graph.find_nodes(op="placeholder"))
    inputs = [each for each in given if is_tensor(each.fake_tensor) and each.source]
    for tensor in written:
        sharing = [each for each in inputs if torch._C._is_alias_of(each.fake_tensor, tensor)]
        spans = sorted(_span(each.example) for each in sharing)
        if any(start < stop for (_, stop), (start, _) in itertools.pairwise(spans)):
            first, *others = sharing
            for other in others:
                places = _places(first.example, other.example)
                tracer.output.guards.add(other.source.make_guard(functools.partial(_keep, places, first.source)))
                # The graph's text is part of the key.
                note = f"{first.source.name} and {other.source.name} are at {places}"
                tracer.output.create_node("call_function", torch._assert, (True, note), {})


def _span(tensor: Any) -> tuple[int, int]:
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + reach_of(tensor) * tensor.itemsize


def _places(first: Any, second: Any) -> tuple[int, int] | None:
    is_shared = sys.modules["torch"]._C._is_alias_of(first, second)
    return (first.storage_offset(), second.storage_offset()) if is_shared else None


def _keep(places: object, first: Any, builder: Any, guard: Any) -> None:
    code = [f"places({builder.arg_ref(first.name)}, {builder.arg_ref(guard)}) == {places}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code, {"places": _places})
