"""Warm calls of a public operation, which skip its checks and go straight to its forward's warm launcher.

An operation gets one where it only hands its tensors to a primitive, and returns what that gives. Its checks depend
on the tensors' layouts, which the launcher guards, and on its other arguments, which are guarded here:

    def shortcut(args, kwargs):
        x, shape, weight, eps = args
        if shape != (4096,) or eps != 1e-5 or not is_grad_enabled() ...: return
        values = (x, weight, None, 1, 1e-5, False)
        if (results := warm_launcher((wanted, *values))) is None: return
        return record(values + results)
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from tiledsl.diagnostics import Error
from tiledsl.integrations import launching
from tiledsl.integrations.primitive import Wanted, take_arrays
from tiledsl.integrations.tracing import WarmLauncher
from tiledsl.jit.launcher import LauncherWriter
from tiledsl.runtime.generated_python import tuple_of
from tiledsl.runtime.torch_state import FORWARD_AD

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""It gives None for a call that it declines."""
_MOST_SHAPES, _MOST_FOR_A_SHAPE, _MOST_WRITTEN = 256, 8, 4096


class Call(NamedTuple):
    """Of a forward primitive."""

    launcher: WarmLauncher
    """The one for exactly these layouts."""
    wanted: Wanted
    args: tuple[Any, ...]
    record: Callable[[tuple[Any, ...]], Any] | None
    """Gives the result, from the arguments and the launcher's results, if a gradient is needed."""
    results: int
    result: Any


_noted: ContextVar[list[Call] | None] = ContextVar("noted", default=None)


def note(call: Call) -> None:
    if (calls := _noted.get()) is not None:
        calls.append(call)


class Shortcuts:
    def __init__(self) -> None:
        self.by_shape: dict[Any, list[Shortcut]] = {}
        """By that of the first argument."""
        self._tried: dict[WarmLauncher, int] = {}

    def learn(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function, which no shortcut has served."""
        token = _noted.set(calls := list[Call]())
        try:
            result = function(*args, **kwargs)
        finally:
            _noted.reset(token)
        if len(calls) == 1 and calls[0].result is result and args:
            launcher = calls[0].launcher
            if len(self._tried) >= _MOST_WRITTEN or len(self.by_shape) >= _MOST_SHAPES:
                self._tried.clear()
                self.by_shape.clear()
            # One launcher may serve several spellings of a call, and some calls that no shortcut can.
            self._tried[launcher] = tries = self._tried.get(launcher, 0) + 1
            if tries <= 2 and (shortcut := _written(calls[0], args, kwargs)):
                self.by_shape[args[0].shape] = [shortcut, *self.by_shape.get(args[0].shape, ())][:_MOST_FOR_A_SHAPE]
        return result


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def _written(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shortcut | None:
    torch, writer, given = sys.modules["torch"], LauncherWriter(), (*args, *kwargs.values())
    k, tensors = writer.constant, [x for x in call.args if _is_array(x)]
    # What a function reads may change, and a cast may make a tensor of another.
    if take_arrays(given, callable)[1] or torch._C._is_any_autocast_enabled() or not _is_array(args[0]):
        return None
    writer.refuse(f"len(kwargs) != {len(kwargs)}" if kwargs else "kwargs")
    variables = writer.unpack("args", len(args))
    variables += [writer.assign(f"kwargs.get({keyword!r}, {k(object())})") for keyword in kwargs]
    try:
        for number, (variable, value) in enumerate(zip(variables, given, strict=True)):
            writer.read(variable, value, str(number))
    except Error:
        return None
    held: dict[int, str] = {}
    for variable, x in writer.arrays.values():
        if (first := held.setdefault(id(x), variable)) != variable:
            writer.refuse(f"{variable} is not {first}")
    if held.keys() != set(map(id, tensors)) or len(take_arrays(call.args, _is_array)[1]) != len(tensors):
        return None
    if any(x.requires_grad for x in tensors):
        writer.refuse(f"{'not ' * bool(call.record)}{k(torch.is_grad_enabled)}()")
    writer.refuse(f"{k(torch._C._is_any_autocast_enabled)}() or {k(sys.modules[FORWARD_AD])}._current_level >= 0")
    writer.refuse(f"{k(launching.is_changed)}() or {k(launching.diversion.get)}()")
    values = [held[id(x)] if _is_array(x) else k(x) for x in call.args]
    results = writer.assign(f"{k(call.launcher)}({tuple_of([k(call.wanted), *values])})")
    writer.refuse(f"{results} is None")
    if call.record:
        writer.lines.append(f"return {k(call.record)}({tuple_of([*values, f'*{results}'])})")
    else:
        writer.lines.append(f"return {results}[{0 if call.results == 1 else f':{call.results}'}]")
    return writer.function("shortcut(args, kwargs)")
