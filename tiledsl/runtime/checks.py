"""Checking a call against a kernel's interface. The same checks guard every back end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.launch import Argument, Check, Interface
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.runtime.aliasing import overlaps, overlaps_itself
from tiledsl.runtime.arrays import HOST, Arguments, Array, facts_along
from tiledsl.runtime.expressions import evaluate, scalars_read
from tiledsl.runtime.memo import by_identity

_FACTS = {
    "aligned": "have its address and strides aligned to 16 bytes",
    "whole": "have rows that are a multiple of 16 bytes",
    "mappable": "have positive strides below 2^40 bytes, and sizes below 2^31",
    "even": "have its address, strides and rows in multiples of two elements",
}
_MOST_PAIRS = 4096
"""Up to this, a warm launcher has a line for each pair of arrays that must not overlap."""
_MOST_SAFE_VALUES = 4096


def common_device(arguments: Arguments) -> int:
    """The ordinal of the GPU that holds every array, or `HOST`."""
    places: dict[int, str] = {}
    for name, value in arguments.items():
        if isinstance(value, Array):
            places.setdefault(value.device, name)
    if len(places) > 1 and HOST not in places:
        # The CUDA array interface gives an empty array no address, and so no GPU.
        placed = {name: a for name, a in arguments.items() if isinstance(a, Array) and (a.address or not a.is_empty)}
        places = {array.device: name for name, array in placed.items()} or places
    if len(places) > 1:
        where = (f"`{name}` is on {'the host' if at == HOST else f'GPU {at}'}" for at, name in places.items())
        advice = "`tile.to_device(array)` copies a host array to a GPU"
        raise error(Code.DEVICE, f"the arrays must be on one device, but {' and '.join(where)}", help=advice)
    return next(iter(places), HOST)


def check_types(pairs: Iterable[tuple[str, ArrayType | TileType, ArrayType | TileType]]) -> None:
    """Compare `(name, declared, found)` in kind, dtype, rank, and whichever sizes are known on both sides."""
    seen: dict[str, tuple[int, str, int]] = {}
    for name, declared, found in pairs:
        if type(declared) is not type(found) or declared.dtype != found.dtype or declared.rank != found.rank:
            code = Code.DTYPE if declared.dtype != found.dtype else Code.SHAPE
            raise error(code, f"`{name}` must be {declared}, found {found}")
        for axis, (wanted, size) in enumerate(zip(declared.shape, found.shape, strict=True)):
            if not isinstance(size, int):
                continue
            if isinstance(wanted, int) and wanted != size:
                raise error(Code.SHAPE, f"`{name}` must be {declared}, found {found}")
            if isinstance(wanted, str):
                first, other, other_axis = seen.setdefault(wanted, (size, name, axis))
                if first != size:
                    here, there = f"{name}.shape[{axis}]", f"{other}.shape[{other_axis}]"
                    raise error(Code.SHAPE, f"`{there}` is {first} and `{here}` is {size}, but both must be {wanted}")


def _check_facts(name: str, declared: ArrayType, alignment: int, arguments: Arguments) -> None:
    array = arguments[name]
    if not array.is_empty and array.address % array.dtype.itemsize:
        raise error(Code.ARGUMENTS, f"`{name}` is not aligned to the {array.dtype.itemsize} bytes of its elements")
    if not array.is_empty and array.address % alignment:
        message = f"`{name}` is viewed as a dtype of {alignment} bytes, but its address is {array.address:#x}"
        raise error(Code.ARGUMENTS, message, help="pass a copy")
    found = facts_along(array, declared.unit_axis, is_all=True)
    unmet = [text for fact, text in _FACTS.items() if getattr(declared, fact) and not getattr(found, fact)]
    if found.unit_axis != declared.unit_axis:
        unmet = [f"be contiguous along axis {declared.unit_axis}"]
    if declared.same_as and not array.is_identical(arguments[declared.same_as]):
        unmet.append(f"be the same array as `{declared.same_as}`")
    if unmet:
        layout = f"shape {tuple(array.shape)}, strides {array.strides} and address {array.address:#x}"
        raise error(Code.ARGUMENTS, f"`{name}` must {' and '.join(unmet)}, but has {layout}")


def _require(check: Check, arguments: Arguments) -> None:
    if evaluate(check.condition, arguments):
        return
    spellings = {"size": "{}.shape[{}]", "stride": "{}.strides[{}]", "argument": "{}"}
    values = dict.fromkeys(
        f"{spellings[step.name].format(*step.inputs)} = {evaluate((step,), arguments)}"
        for step in check.condition
        if step.name in spellings
    )
    message = "the arguments fail an assertion" + (f": {check.message}" if check.message else "")
    raise error(Code.ASSERTION, message + (f" ({', '.join(values)})" if values else ""), check.location)


def _overlap_error(name: str, other: str, certain: bool | None) -> Error:
    verb = "overlaps" if certain else "has strides too irregular to show that it does not overlap"
    advice = "pass a copy: a written array must be identical to each other argument, or share no element with it"
    return error(Code.OVERLAP, f"`{name}` is written, but {verb} {other}", help=advice)


class _Demands(NamedTuple):
    arrays: dict[str, Argument]
    tied: list[tuple[list[tuple[str, int]], set[int]]]
    """Axes that must have one size, and that size if it is a constant."""
    on_scalars: list[Check]
    scalars: list[str]
    """Those that `on_scalars` read."""


@by_identity
def _demands(interface: Interface) -> _Demands:
    arrays = {a.name: a for a in interface.arguments if isinstance(a.type, ArrayType)}
    axes: dict[object, list[tuple[str, int]]] = {}
    for name, argument in arrays.items():
        for axis, size in enumerate(argument.type.shape):
            axes.setdefault(size, []).append((name, axis))
    tied = [(same, {size} if isinstance(size, int) else set()) for size, same in axes.items()]
    on_scalars = [check for check in interface.checks if scalars_read(check.condition)]
    scalars = {name: None for check in on_scalars for name in scalars_read(check.condition)}
    return _Demands(arrays, [(same, size) for same, size in tied if size or len(same) > 1], on_scalars, list(scalars))


class Checker:
    """Checks calls whose arrays have one layout: building it checks what they share, and calling it checks the rest."""

    def __init__(
        self,
        interface: Interface,
        arguments: Arguments,
        has_facts: bool = False,
        ownership: Callable[[Arguments], tuple[str, ...]] | None = None,
    ) -> None:
        """`has_facts` says that they have the dtypes, ranks, alignment and facts of arguments that have passed.

        `ownership` refuses a collision between iterations, or else names the scalars that its answer depends on.
        """
        declared, tied, self._on_scalars, self.scalars = _demands(interface)
        arrays = {name: arguments[name] for name in declared}
        if not has_facts or any(
            len({arrays[name].shape[axis] for name, axis in axes} | size) > 1 for axes, size in tied
        ):
            check_types((name, declared[name].type, ArrayType(a.dtype, tuple(a.shape))) for name, a in arrays.items())
            for name, argument in declared.items():
                _check_facts(name, cast(ArrayType, argument.type), argument.alignment, arguments)
        for check in interface.checks:
            _require(check, arguments)

        written = [name for name, argument in declared.items() if argument.written]
        self._filled = {name: array.bounds for name, array in arrays.items() if not array.is_empty}
        self._written = {name: number for number, name in enumerate(written) if name in self._filled}
        self.has_many_pairs = len(self._written) * len(self._filled) > _MOST_PAIRS
        for name in written:
            if not arrays[name].writable:
                raise error(Code.ARGUMENTS, f"`{name}` is written, but is read-only")
            if (found := overlaps_itself(arrays[name])) is not False:
                raise _overlap_error(name, "itself", found)
        self._ownership = ownership
        self.owned: tuple[tuple[str, ...], set[tuple[object, ...]]] = (), set() if ownership else {()}
        """Some scalars, and values of them at which no iterations collide."""
        self._check_ownership(arguments)

    @functools.cached_property
    def pairs(self) -> list[tuple[str, str, int, int]]:
        """Two arrays, and the open range of distances between their addresses at which their bytes may overlap."""
        unpaired, found = dict(self._filled), []
        for name in self._written:
            low, high = unpaired.pop(name)
            found += [(name, other, low - end, high - start) for other, (start, end) in unpaired.items()]
        return found

    def near_pairs(self, addresses: Mapping[str, int]) -> Iterator[tuple[str, str]]:
        """A written array and another, whose ranges of bytes intersect. A sweep finds them without trying all pairs."""
        ranges = sorted([(addresses[x] + low, addresses[x] + high, x) for x, (low, high) in self._filled.items()])
        earlier: list[tuple[int, str]] = []
        for start, end, name in ranges:
            earlier = [each for each in earlier if each[0] > start]
            for _, other in earlier:
                first, second = sorted((name, other), key=lambda each: self._written.get(each, len(ranges)))
                if first in self._written:
                    yield first, second
            earlier.append((end, name))

    def _check_ownership(self, arguments: Arguments) -> None:
        names, safe = self.owned
        if self._ownership and (names and tuple([arguments[name] for name in names])) not in safe:
            if (deciding := self._ownership(arguments)) != names:
                names, safe = self.owned = deciding, set()
            if len(safe) >= _MOST_SAFE_VALUES:
                safe.clear()
            safe.add(tuple(arguments[name] for name in names))

    def check_scalars(self, arguments: Arguments) -> None:
        for check in self._on_scalars:
            _require(check, arguments)

    def __call__(self, arguments: Arguments) -> None:
        self.check_scalars(arguments)
        self._check_ownership(arguments)
        for name in self._filled:
            if not arguments[name].address:
                raise error(
                    Code.ARGUMENTS, f"`{name}` has elements but no memory: its storage was freed, or it is fake"
                )
        for name, other in self.near_pairs({name: arguments[name].address for name in self._filled}):
            first, second = arguments[name], arguments[other]
            if not first.is_identical(second) and (found := overlaps(first, second)) is not False:
                raise _overlap_error(name, f"part of `{other}`", found)
