"""Warm calls of a public operation, whose checks become guards of the warm launcher.

The whole function is replayed, views and all. Where a gradient is needed, the launcher runs the forward primitive and
gives its arguments and results, from which the call is then recorded. That needs a function which hands its own
tensors to the primitive and returns what that gives. Any other still has the primitive's own warm launcher.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from tiledsl.integrations.replay import Replayed
from tiledsl.integrations.symbolic_tensors import SymbolicTensor, UntraceableError

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Recorded(NamedTuple):
    """A call of a forward primitive that needs a gradient."""

    record: Callable[[tuple[Any, ...]], Any]
    values: tuple[Any, ...]
    """The primitive's arguments and results, from which `record` gives `result` with its history."""
    result: Any


class _Running(NamedTuple):
    is_grad_enabled: bool
    calls: list[Recorded]


running: ContextVar[_Running] = ContextVar("running")


def with_warm_launchers(function: Call) -> Call:
    """For calls on torch's tensors."""
    torch = sys.modules["torch"]
    is_grad_enabled, is_cast, forward_ad = (
        torch.is_grad_enabled,
        torch._C._is_any_autocast_enabled,
        torch.autograd.forward_ad,
    )

    def traceable(records: bool, _: object, keywords: tuple[str, ...], *given: Any) -> tuple[Any, ...]:
        """Gives the result, and `record` and `values` if those can stand for the call."""
        count, token = len(given) - len(keywords), running.set(state := _Running(records, []))
        try:
            result = function(given[:count], dict(zip(keywords, given[count:], strict=True)))
        finally:
            running.reset(token)
        if not state.calls:
            return result, None, None
        (record, values, returned), *others = state.calls
        known = {*map(id, given), *map(id, result if isinstance(result, tuple) else [result])}
        if (
            returned is result
            and not others
            and all(id(x) in known for x in values if getattr(x, "requires_grad", False))
        ):
            return result, record, values
        if any(isinstance(x, SymbolicTensor) for x in values):
            raise UntraceableError
        return result, None, None

    replayed = Replayed(traceable)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if forward_ad._current_level >= 0:
            return function(args, kwargs)
        dtype = is_cast() and torch.get_autocast_dtype("cuda")
        if kwargs:
            result, record, values = replayed.call_with(
                (is_grad_enabled(), dtype, tuple(kwargs), *args, *kwargs.values())
            )
        else:
            result, record, values = replayed.call_with((is_grad_enabled(), dtype, (), *args))
        # The function itself has recorded its result, and a warm launcher has not.
        if record is None or (result[0] if type(result) is tuple else result).requires_grad:
            return result
        return record(values)

    return call
