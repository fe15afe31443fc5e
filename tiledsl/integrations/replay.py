"""Replaying a forward or a backward by a warm launcher, since its Python costs several times what its launches do.

What such a function does follows from its arguments' signature: their layouts and constants. When a signature of torch
tensors comes a second time, `tracing.py` writes a launcher for it. When a second signature falls in a class of sizes,
it writes one in which the numbers that differ between the two are symbolic, and that serves every class that selects
the same variants of the same kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.integrations import launching
from tiledsl.integrations.symbolic_tensors import UntraceableError
from tiledsl.integrations.tracing import Function, Run, WarmLauncher, logged, write_warm_launcher
from tiledsl.jit.arguments import PLAIN, constant_key
from tiledsl.jit.dynamic_shapes import MOST_REMEMBERED, LaunchersByClass, classes_of, variant_of
from tiledsl.jit.launcher import shapes_of
from tiledsl.runtime.arrays import Array
from tiledsl.runtime.interop import is_tensor
from tiledsl.runtime.torch_state import is_intercepted, is_transformed
from tiledsl.targets import VECTOR_BYTES

_MAX_SIGNATURES = 1024
_MAX_REPLAYS = 8
"""For one signature, whose tensors may share memory in several ways, and which may run in several contexts."""
_MAX_FOLLOWERS = 4
_MAX_TRACES = 3
"""For one class of sizes."""
_VISITS = 100
"""Tracing a shape costs about what so many calls then save."""
_tensor_types: set[type] = set()

Signature = tuple[Hashable, tuple[int, ...]]
"""All but the numbers, and then those: the integers, and each tensor's sizes and strides."""


def signature_of(args: tuple[Any, ...]) -> Signature:
    """It only finds warm launchers, whose guards then decide."""
    parts: list[Any] = []
    numbers: list[int] = []
    _describe(args, parts, numbers)
    return tuple(parts), tuple(numbers)


def _describe(values: tuple[Any, ...], parts: list[Any], numbers: list[int]) -> None:
    for value in values:
        kind = type(value)
        if kind is int:
            parts.append(kind)
            numbers.append(value)
        elif kind in PLAIN:
            parts += kind, value
        elif kind in _tensor_types:
            if not (address := value.data_ptr()):
                raise UntraceableError
            numbers += value.shape
            numbers += value.stride()
            parts += kind, len(numbers), value.dtype, value.device, address % VECTOR_BYTES
            parts += value.requires_grad, value.is_neg()
        elif isinstance(value, tuple):
            parts += kind, len(value)
            _describe(value, parts, numbers)
        elif not hasattr(value, "shape"):
            parts.append(constant_key(value, ""))
        elif is_tensor(value) and kind in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter):
            _tensor_types.add(kind)
            _describe((value,), parts, numbers)
        else:
            raise UntraceableError


@dataclass(eq=False, slots=True)
class _Family:
    """The launchers for dynamic shapes that run the same variants of the same kernels."""

    launchers: list[tuple[list[int | None], WarmLauncher]] = field(default_factory=list)
    """Each has the pattern that it was written for."""
    admitted: set[tuple[int, ...]] = field(default_factory=set)
    """The classes of the launches' sizes that select these variants. Results must not depend on earlier calls."""


class _DynamicReplays(LaunchersByClass):
    def __init__(self, function: Function) -> None:
        super().__init__(_VISITS)
        self._function = function
        self._families: dict[Hashable, _Family] = {}
        self._classes: dict[Hashable, tuple[tuple[int, ...], int]] = {}
        """For each class, the numbers of its latest call, and how often it was traced."""

    def learn(self, args: tuple[Any, ...], shapes: tuple[Any, ...], signature: Signature) -> tuple[Any, ...]:
        """Call the function, for a new signature that no launcher has served."""
        if len(self._classes) >= MOST_REMEMBERED:
            self._classes.clear()
            self._families.clear()
        parts, numbers = signature
        earlier, traces = self._classes.get(key := (parts, classes_of(shapes)), (numbers, 0))
        self._classes[key] = numbers, traces
        if traces == _MAX_TRACES or (earlier == numbers and not self._families):
            return self._function(*args)
        run = logged(self._function, args)
        if (
            (family := self._family(parts, run))
            and not self._extend(family, run, shapes, numbers)
            and earlier != numbers
        ):
            pattern = [now if now == before else None for now, before in zip(numbers, earlier, strict=True)]
            if launcher := write_warm_launcher(self._function, run, pattern, family.admitted):
                family.launchers.insert(0, (pattern, launcher))
                self.add(shapes, [launcher])
            self._classes[key] = numbers, traces + 1 if launcher else _MAX_TRACES
        elif not family:
            self._classes[key] = numbers, _MAX_TRACES
        return run.result

    def _family(self, parts: Hashable, run: Run) -> _Family | None:
        variants = [(each.kernel._epoch, variant_of(each.prepared, each.arguments)) for each in run.launches]
        if variants and all(variant for _, variant in variants):
            return self._families.setdefault((parts, *variants), _Family())
        return None

    def _extend(self, family: _Family, run: Run, shapes: tuple[Any, ...], numbers: tuple[int, ...]) -> bool:
        """Offer the family's launchers to the run's class. Whether that may let one serve such a call."""
        classes = classes_of(x.shape for each in run.launches for x in each.arguments.values() if isinstance(x, Array))
        is_new = classes not in family.admitted
        family.admitted.add(classes)
        fitting = [
            launcher
            for pattern, launcher in family.launchers
            if all(wanted in (None, number) for wanted, number in zip(pattern, numbers, strict=True))
        ]
        return bool(fitting) and (self.add(shapes, fitting) or is_new)


@dataclass(eq=False, slots=True)
class _Replay:
    warm_launcher: WarmLauncher
    followers: list[_Replay] = field(default_factory=list)
    """What came next at other times. A model calls in a cycle, so these are tried before a signature is worked out."""


class Replayed:
    """A function that is replayed where it can be."""

    def __init__(self, function: Function) -> None:
        self._function, self._dynamic = function, _DynamicReplays(function)
        self._known: dict[Signature, list[_Replay] | None] = {}
        """A signature has an empty list once it has been seen, and None if it cannot be replayed."""
        self._latest = self._resized = _Replay(lambda _: None)

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        return self.call_with(args)

    def call_with(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """For the warm path, since Python calls a method much more quickly than an object."""
        latest = self._latest
        if launching.is_changed() or launching.diversion.get():
            return self._function(*args)
        for guess in latest.followers:
            if (result := guess.warm_launcher(args)) is not None:
                self._latest = guess
                return result
        if (result := self._dynamic.call(shapes := shapes_of(args, {}), args)) is not None:
            self._latest = self._resized
            return result  # type: ignore[no-any-return]
        result, replay = self._look_up(args, shapes)
        if replay:
            if replay not in latest.followers:
                latest.followers = [replay, *latest.followers][:_MAX_FOLLOWERS]
            self._latest = replay
        return result

    def _look_up(self, args: tuple[Any, ...], shapes: tuple[Any, ...]) -> tuple[tuple[Any, ...], _Replay | None]:
        function, known = self._function, self._known
        if is_intercepted() or is_transformed():  # These must see the same operations in every call.
            return function(*args), None
        try:
            earlier = known.get(signature := signature_of(args), ())
        except (UntraceableError, Error, RuntimeError, TypeError):  # torch's, for a tensor without plain memory
            earlier = None
        if earlier is None:
            return function(*args), None
        for replay in earlier:
            if (result := replay.warm_launcher(args)) is not None:
                return result, replay
        if earlier == ():
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
            known[signature] = []
            if not self._dynamic.is_frequent(shapes):
                return self._dynamic.learn(args, shapes, signature), None
        run = logged(function, args)
        launcher = write_warm_launcher(function, run, signature[1]) if len(earlier) < _MAX_REPLAYS else None
        made = _Replay(launcher) if launcher else None
        known[signature] = [made, *earlier] if made else None
        return run.result, made
