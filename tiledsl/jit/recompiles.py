"""Noticing that a kernel is traced again and again, and naming the value that makes it so."""

from __future__ import annotations

import reprlib
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tiledsl.diagnostics import Code, Diagnostic, Location, Related
from tiledsl.diagnostics.render import render
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.jit.arguments import constant_key
from tiledsl.jit.call_site import call_site

if TYPE_CHECKING:
    from tiledsl.jit.specialization import Request, Specialization

MAX_VALUES = 16
"""A constant or size that has taken this many values is unlikely to settle. Fewer may be a sweep of tile sizes."""


class _Cause(NamedTuple):
    subject: str
    value: object
    help: str


class Watch:
    """Counts the specializations of one kernel, and warns once if they keep coming."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[Hashable, Specialization]] = defaultdict(dict)
        self._warned = False

    def note(self, request: Request, specialization: Specialization, siblings: Sequence[Specialization]) -> None:
        """`siblings` are the earlier specializations for the same constants and facts."""
        if self._warned or request.described:
            return
        for cause in _specialized_values(request, specialization):
            seen = self._seen[cause.subject]
            seen.setdefault(constant_key(cause.value, cause.subject), specialization)
            if len(seen) >= MAX_VALUES:
                self._warn(cause, specialization, list(seen.values())[-2])
                return
        stale = [sibling for sibling in siblings if sibling.fits(request.arguments)]
        if len(stale) + 1 >= MAX_VALUES:
            self._warn(_changed_state(specialization, stale[-1]), specialization, stale[-1])

    def _warn(self, cause: _Cause, specialization: Specialization, previous: Specialization) -> None:
        self._warned = True
        kernel, site = specialization.kernel, call_site()
        now = "" if cause.value is None else f", now {reprlib.repr(cause.value)}"
        message = f"`{kernel.name}` keeps recompiling, once for each of {MAX_VALUES} values of {cause.subject}{now}"
        related = (Related(site, "in this call"),) if site else ()
        location = _place_of_change(kernel, previous.kernel) or kernel.location
        text = render(Diagnostic(Code.RECOMPILES, message, location, cause.help, related, "warning"))
        site = site or Location(kernel.name, 0)
        warnings.warn_explicit(text, RuntimeWarning, site.file, site.line)


def _specialized_values(request: Request, specialization: Specialization) -> Iterator[_Cause]:
    for name, value in specialization.constants.items():
        if name not in request.chosen:
            advice = "pass the same function each time" if callable(value) else "make it an ordinary argument"
            yield _Cause(f"the constant `{name}`", value, f"{advice}, or round it to a few values")
    for argument in specialization.interface.arguments:
        for axis, size in enumerate(argument.type.shape):
            if isinstance(size, int):
                advice = "`:`, a tile's shape and Python's own functions need a number; `tile.tiles` takes any size"
                yield _Cause(f"`{argument.name}.shape[{axis}]`", size, advice)


def _changed_state(specialization: Specialization, previous: Specialization) -> _Cause:
    advice = "pass it as an argument"
    for namespace, name, value in getattr(getattr(previous.is_current, "__self__", None), "bindings", ()):
        if namespace.get(name, value) is not value:
            return _Cause(f"`{name}`", namespace[name], advice)
    op = _first_change(specialization.kernel, previous.kernel)
    return _Cause("something that it reads from outside", op.attrs.get("value") if op else None, advice)


def _outline(op: Op) -> object:
    return op.name, repr({k: v for k, v in op.attrs.items() if not callable(v)}), [value.type for value in op.results]


def _first_change(kernel: KernelIR, previous: KernelIR) -> Op | None:
    pairs = zip(kernel.body.walk(), previous.body.walk(), strict=False)
    return next((op for op, before in pairs if _outline(op) != _outline(before)), None)


def _place_of_change(kernel: KernelIR, previous: KernelIR) -> Location | None:
    """A constant is shared by all that use it, so its own location says less than that of its first use."""
    op = _first_change(kernel, previous)
    if op and op.name == "constant":
        op = next((user for user in kernel.body.walk() if op.result in user.operands), op)
    return op.location if op else None
