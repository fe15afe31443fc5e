"""The expressions of a rewritten function: `and`, `or`, `not`, conditionals, comparisons, and Python's builtins.

On plain Python values each does just what Python does, inside a trace or outside one.
"""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

import tiledsl.frontend.checks as checks
from tiledsl.diagnostics import Error
from tiledsl.frontend.branches import Branch
from tiledsl.frontend.branches import truth as truth
from tiledsl.frontend.context import ACTIVE, Variable, emit, with_hidden
from tiledsl.frontend.inspection import identical
from tiledsl.frontend.library import arithmetic, conversions, creation
from tiledsl.frontend.operands import find_dtype
from tiledsl.frontend.ranges import Progression, Range, enumerated, zipped
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.dtypes import DType
from tiledsl.ir.types import BOOL

Thunk = Callable[[], Any]


def conditional(test: object, then: Thunk, otherwise: Thunk) -> Any:
    condition = truth(test)
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    result = Variable("<value>", CellType())
    arms = [lambda: result.set(then()), lambda: result.set(otherwise())]
    branch = Branch(condition, arms, with_hidden([result]), [then, otherwise])
    if not branch.join(result, promote=True):
        reason = branch.conflict(result, "this expression").reason
        assert reason
        raise Error([reason])
    del branch.outcomes[result]
    branch.join_all()
    return result.get()


def _as_known(value: Any, outcome: bool) -> Any:
    """`value`, on a path where its truth is `outcome`."""
    return outcome if isinstance(value, Tile) and value.ir.type == BOOL else value


def and_(first: Thunk, *rest: Thunk) -> Any:
    value = first()
    for operand in rest:
        value = conditional(value, operand, functools.partial(_as_known, value, False))
    return value


def or_(first: Thunk, *rest: Thunk) -> Any:
    value = first()
    for operand in rest:
        value = conditional(value, functools.partial(_as_known, value, True), operand)
    return value


def not_(operand: object) -> bool | Tile:
    condition = truth(operand)
    return not condition if isinstance(condition, bool) else Tile(emit("not", condition.ir))


def _combined(name: str, items: Iterable[object]) -> bool | Tile:
    """`all` for "and" and `any` for "or". Only a Python value cuts the iteration short."""
    decisive, result = name == "or", None
    for item in items:
        condition = truth(item)
        if condition is decisive:
            return decisive
        if isinstance(condition, Tile):
            result = condition if result is None else Tile(emit(name, result.ir, condition.ir))
    return not decisive if result is None else result


def assert_(test: object, message: Thunk | None, text: str) -> None:
    if ACTIVE.get():
        checks.assertion(test, message, text)
    elif not test:
        raise AssertionError(message() if message else text)


def counted(items: Iterable[Any]) -> Iterator[Any]:
    """A comprehension's items, which count toward the limit on unrolled iterations."""
    trace = ACTIVE.get()
    for item in items:
        if trace:
            trace.count_iteration()
        yield item


# Comparisons


def compare(relations: Sequence[str], left: Any, right: Any, *rest: Thunk) -> Any:
    outcome = _RELATIONS[relations[0]](left, right)
    if not rest:
        return outcome
    return and_(lambda: outcome, lambda: compare(relations[1:], right, rest[0](), *rest[1:]))


def _holds(thing: object, kinds: type | tuple[type, ...] = Tile) -> bool:
    return isinstance(thing, kinds) or (isinstance(thing, tuple | list) and any(_holds(x, kinds) for x in thing))


def _symbolic_sequences(a: object, b: object) -> bool:
    return any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)) and _holds((a, b), (Tile, DType))


def _equal(a: Any, b: Any) -> Any:
    if _symbolic_sequences(a, b):
        return len(a) == len(b) and _combined("and", map(_equal, a, b))
    if isinstance(a, DType) or isinstance(b, DType):
        return find_dtype(a) == find_dtype(b)
    return a == b


def _unequal(a: Any, b: Any) -> Any:
    special = _symbolic_sequences(a, b) or isinstance(a, DType) or isinstance(b, DType)
    return not_(_equal(a, b)) if special else a != b


def _ordered(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if not _symbolic_sequences(a, b):
        return relation(a, b)
    if not (a and b):
        return relation(len(a), len(b))
    rest, first = (functools.partial(_ordered, relation, *pair) for pair in [(a[1:], b[1:]), (a[0], b[0])])
    return conditional(_equal(a[0], b[0]), rest, first)


def _contained(item: Any, items: Any) -> Any:
    if isinstance(item, Tile) and isinstance(items, range | Range):
        steps, spare = divmod(item - items.start, items.step)
        return (spare == 0) & (steps >= 0) & (steps < arithmetic.cdiv(items.stop - items.start, items.step))
    symbolic = _holds((item, items), (Tile, DType))
    if symbolic and isinstance(items, tuple | list | set | frozenset | dict):
        return _combined("or", (_equal(item, other) for other in items))
    return item in items


_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": _equal,
    "NotEq": _unequal,
    "Lt": functools.partial(_ordered, operator.lt),
    "LtE": functools.partial(_ordered, operator.le),
    "Gt": functools.partial(_ordered, operator.gt),
    "GtE": functools.partial(_ordered, operator.ge),
    "Is": identical,
    "IsNot": lambda a, b: not identical(a, b),
    "In": _contained,
    "NotIn": lambda item, items: not_(_contained(item, items)),
}


# Builtins


def _range(*bounds: Any) -> Any:
    if not _holds(bounds) or len(bounds) > 3:
        return range(*bounds)
    return Range(0, bounds[0], 1) if len(bounds) == 1 else Range(*(*bounds, 1)[:3])


_range.__qualname__ = "range"  # Python's message for a wrong call names the function.


def _reversed(items: Any) -> Any:
    return items[::-1] if isinstance(items, range) else reversed(items)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    return enumerated(iterable, start) if isinstance(iterable, Progression) else enumerate(iterable, start)


def _zip(*parts: Any, strict: bool = False) -> Any:
    if not any(isinstance(p, Progression) for p in parts) or not all(isinstance(p, Progression | range) for p in parts):
        return zip(*parts, strict=strict)
    found = [Range(part.start, part.stop, part.step) if isinstance(part, range) else part for part in parts]
    if strict:
        first, *others = (arithmetic.maximum(Tile(part.count()), 0) for part in found)
        checks.assertion(_combined("and", (first == other for other in others)), None, "the ranges are equally long")
    return zipped(found)


def _extreme(plain: Callable[..., Any], *operands: Any, key: Any = None, **options: Any) -> Any:
    """As in Python, a later item wins only if it is strictly better, which decides what happens to NaN."""
    items = list(operands[0] if len(operands) == 1 else operands)
    keys = items if key is None else list(map(key, items))
    if not _holds(keys):
        return items[plain(range(len(items)), key=keys.__getitem__)] if items else plain(items, **options)
    best = items[0], keys[0]
    for candidate in zip(items[1:], keys[1:], strict=True):
        better = truth(_ordered(operator.gt if plain is max else operator.lt, candidate[1], best[1]))
        if key is None and isinstance(better, Tile) and not isinstance(best[0], tuple | list):
            best = (arithmetic.python_extreme(plain is max, better, candidate[0], best[0]),) * 2
        else:
            best = conditional(better, lambda new=candidate: new, lambda old=best: old)  # type: ignore[misc]
    return best[0]


def _limits(plain: Callable[..., Any], ours: Callable[..., Any], dtype: Any) -> Any:
    return (ours if isinstance(dtype, DType) else plain)(dtype)


_REPLACED: dict[Any, Callable[..., Any]] = {
    range: _range,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
    min: functools.partial(_extreme, min),
    max: functools.partial(_extreme, max),
    all: functools.partial(_combined, "and"),
    any: functools.partial(_combined, "or"),
    bool: lambda operand=False: truth(operand),
    builtins.print: checks.print,
    np.finfo: functools.partial(_limits, np.finfo, conversions.finfo),
    np.iinfo: functools.partial(_limits, np.iinfo, conversions.iinfo),
}


def callee(function: Any) -> Any:
    """What a call runs: `function`, or else a version of it that knows about run-time values and our dtypes."""
    if not ACTIVE.get():
        return function
    if isinstance(function, DType):
        return lambda value: creation.asarray(value, function)
    return next((ours for theirs, ours in _REPLACED.items() if theirs is function), function)
