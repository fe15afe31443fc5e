"""A dynamic race detector for global memory: between grid iterations, and within one, between roles and copies.

In shadow memory, each cell of a written array has the number of a `_History`. Cells that were accessed together share
one, so an access costs a pass over its tile, and a little Python for each history that it meets.
"""

from __future__ import annotations

import itertools
import math
import mmap
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tiledsl.diagnostics import Code, Error
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_atomic, writes_global
from tiledsl.passes.analysis.references import access_target
from tiledsl.semantics import Array
from tiledsl.sim.interpreter.buffers import fault
from tiledsl.sim.interpreter.global_memory import UNMASKED, GlobalArray, Reference
from tiledsl.sim.interpreter.happens_before import Access, Actor

_MAP_NORESERVE, _LARGE = 0x4000, 1 << 24
_Chain = tuple[Access, "_Chain"] | None
"""A linked list, newest first. An access is dropped once it happens before a later one of its kind."""


class _History(NamedTuple):
    loads: _Chain = None
    atomics: _Chain = None
    stores: _Chain = None
    """The stores that wrote the current bits."""
    overwritten: _Chain = None
    """The stores before them."""


def memories_of(kernel: KernelIR, arguments: Mapping[Value, Any]) -> dict[Op, Value]:
    """For each access to an array that the kernel writes: its scratch, or the first parameter that is that array."""
    first: dict[object, Value] = {}
    twins = {
        param: first.setdefault((byte_bounds(_bits(given.data)), given.data.shape), param)
        for param, given in arguments.items()
        if isinstance(given, GlobalArray)
    }
    roots = {op: root_array(ref) for op in kernel.body.walk() if (ref := access_target(op))}
    memories = {op: twins.get(root, root) for op, root in roots.items()}
    written = {memory for op, memory in memories.items() if writes_global(op)}
    return {op: memory for op, memory in memories.items() if memory in written}


def _members(memory: Value) -> list[Value]:
    return stack.operands if (stack := memory.made_by("stack")) else [memory]


def is_ordered(op: Op) -> bool:
    return bool(op.attrs.get("order", "relaxed") != "relaxed")


def _kind(op: Op) -> str:
    if is_atomic(op) or op.attrs.get("add"):
        return "atomics"
    return "stores" if writes_global(op) else "loads"


def _bits(data: Array) -> Array:
    """A view as unsigned integers, since NumPy's array interface cannot name the small floats."""
    return data.view(f"u{data.itemsize}")


def _zeros(size: int) -> Any:
    """Only the pages that are touched take memory, however far apart an array's elements lie."""
    if size > _LARGE and sys.platform == "linux":
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return np.zeros(size, np.uint8)


class _Shadow:
    """The shadow memory of one array, in cells as wide as the narrowest view's elements."""

    def __init__(self, name: str, array: Array, cell: int, is_contested: bool) -> None:
        self.name, self._array, self._cell, self.is_contested = name, array, cell, is_contested
        self._low, self._high = byte_bounds(_bits(array))
        cells = (self._high - self._low) // cell * is_contested
        self._buffers = (_zeros(4 * cells), np.dtype("i4")), (_zeros(cell * cells), np.dtype(f"u{cell}"))
        self._last: tuple[Array, list[Array]] | None = None
        self.released: dict[int, dict[object, int]] = {}
        """By element and scope, the epochs that have been released since its last plain store."""

    def holds(self, data: Array) -> bool:
        return bool(data.size) and self._low <= data.ctypes.data < self._high

    def beside(self, data: Array) -> list[Array]:
        """The histories and the last stored bits of a view's elements, with an axis more for their cells."""
        if not self._last or self._last[0] is not data:
            shape = (*data.shape, data.itemsize // self._cell)
            first, *steps = (n // self._cell for n in (data.ctypes.data - self._low, *data.strides, self._cell))
            views: list[Array] = [
                np.ndarray(shape, dtype, buffer, first * dtype.itemsize, [step * dtype.itemsize for step in steps])
                for buffer, dtype in self._buffers
            ]
            self._last = data, views
        return self._last[1]

    def offsets(self, data: Array, index: Any) -> Array:
        """The byte offsets of the elements of a view that an index selects."""
        found: Array = np.asarray(data.ctypes.data - self._low)
        for axis, (size, stride) in enumerate(zip(data.shape, data.strides, strict=True)):
            part = index[axis]
            positions = np.arange(*part.indices(size)) if isinstance(part, slice) else np.asarray(part)
            later = sum(isinstance(each, slice) for each in index[axis + 1 :]) * isinstance(part, slice)
            found = found + stride * positions.reshape(positions.shape + (1,) * later)
        return np.ravel(found if data.ndim else found[index])

    def element(self, offset: int) -> str:
        array, position = self._array, [0] * self._array.ndim
        for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
            if array.shape[axis] > 1 and (stride := array.strides[axis]):
                steps, offset = divmod(offset, abs(stride))
                position[axis] = steps if stride > 0 else array.shape[axis] - 1 - steps
        return f"`{self.name}[{', '.join(map(str, position)) or '()'}]`"


class Races:
    def __init__(self, memories: Mapping[Op, Value], phases: Mapping[Op, int] | None = None) -> None:
        """In one launch, `phases` has the number of each access's."""
        self._phases = phases or {}
        self._memories, self._kinds = memories, {op: _kind(op) for op in memories}
        self._accesses: dict[Value, list[Op]] = defaultdict(list)
        for op, memory in memories.items():
            for each in _members(memory):
                self._accesses[each].append(op)
        self._shadows: dict[Value, _Shadow] = {}
        self._histories = [_History()]
        self._epochs, self._numbers = itertools.count(), itertools.count()
        self._starts: dict[int, int] = {}
        """The number of each iteration's first access."""

    def track(self, memory: Value, array: GlobalArray) -> None:
        """Atomics alone cannot race, so they are followed only if they order other accesses."""
        ops = self._accesses.get(memory, [])
        is_contested = any(_kind(op) != "atomics" for op in ops)
        if memory not in self._shadows and array.data.size and (is_contested or any(map(is_ordered, ops))):
            widths = (ref.dtype.itemsize for ref in map(access_target, ops) if ref)
            cell = math.gcd(array.data.itemsize, *array.data.strides, *widths)
            self._shadows[memory] = _Shadow(memory.name or "scratch", array.data, cell, is_contested)

    def access(self, actor: Actor, op: Op, target: Reference, mask: Array = UNMASKED, value: Array = UNMASKED) -> None:
        """A load or store, or the start of a copy. `value` is what is stored."""
        if not (shadow := self._shadow(op, target)) or not shadow.is_contested:
            return
        (in_tile, index), data = target.select(mask), target.array.data
        histories, bits = shadow.beside(data)
        if not (found := histories[index]).size:
            return
        if actor.epoch is None:
            actor.epoch = next(self._epochs)
        access = Access(op, actor, actor.epoch, next(self._numbers))
        self._starts.setdefault(actor.iteration, access.number)
        if self._kinds[op] == "stores":
            before = bits[index].copy() if np.count_nonzero(found) else None
            whole = value if value.shape == target.shape else np.broadcast_to(value, target.shape)
            bits[index] = np.asarray(whole[in_tile])[..., None].view(bits.dtype)
            if before is not None:
                found = np.where(before == bits[index], ~found, found)  # A negative number: the bits are the same.
            for offset in shadow.offsets(data, index).tolist() if shadow.released else ():
                shadow.released.pop(offset, None)
        keys, places = _distinct(found)
        for key in keys:
            if other := self._conflict(self._histories[max(key, ~key)], access, key < 0):
                element, cell = divmod(int(np.argmax(found == key)), found.shape[-1])
                offset = int(shadow.offsets(data, index)[element]) + cell * bits.itemsize
                raise _explain(access, other, shadow.element(offset), self._phases)
        following = self._extend(keys, access)
        histories[index] = following[0] if places is None else np.array(following)[places]

    def atomic(self, actor: Actor, op: Op, target: Reference, mask: Array, written: Array) -> None:
        """It continues the release sequence of each element, so an acquire observes every release before it."""
        if not (shadow := self._shadow(op, target)):
            return
        order, data = op.attrs["order"], target.array.data
        own = actor.iteration, actor.block
        scopes = [own] if op.attrs["scope"] == "block" else [own, None]
        if order in ("acquire", "acq_rel"):
            for offset, scope in itertools.product(shadow.offsets(data, target.select(mask)[1]).tolist(), scopes):
                actor.known |= shadow.released.get(offset, {}).get(scope, 0)
        self.access(actor, op, target, mask)
        if order in ("release", "acq_rel"):
            known, offsets = actor.release().known, shadow.offsets(data, target.select(mask & written)[1])
            for offset, scope in itertools.product(offsets.tolist(), scopes):
                released = shadow.released.setdefault(offset, {})
                released[scope] = released[scope] | known if scope in released else known

    def _shadow(self, op: Op, target: Reference) -> _Shadow | None:
        found = map(self._shadows.get, _members(self._memories[op]) if op in self._memories else ())
        return next((each for each in found if each and each.holds(target.array.data)), None)

    def _conflict(self, history: _History, access: Access, same_bits: bool) -> Access | None:
        """An earlier, conflicting access that does not happen before this one."""
        kind, actor = self._kinds[access.op], access.actor
        loads, atomics = history.loads if kind != "loads" else None, history.atomics if kind != "atomics" else None
        for chain in loads, atomics, history.overwritten if same_bits else history.stores:
            while chain:
                earlier, chain = chain
                if not actor.follows(earlier):
                    return earlier
        # Storing equal bits is allowed only between different blocks or grid iterations.
        chain = history.stores if same_bits else None
        while chain and chain[0].number >= self._starts[actor.iteration]:
            earlier, chain = chain
            if actor.works_with(earlier.actor) and not actor.follows(earlier):
                return earlier
        return None

    def _extend(self, keys: list[int], access: Access) -> list[int]:
        """The numbers of these histories after an access. Those that have become equal are merged."""
        kind, numbers = self._kinds[access.op], []
        place, made = _History._fields.index(kind), dict[tuple[int, ...], int]()
        heads: dict[int, _Chain] = {}
        for key in keys:
            history = self._histories[max(key, ~key)]
            chains = [*history[:2], None, history.stores] if kind == "stores" and key >= 0 else [*history]
            rest = chains[place]
            while rest and access.actor.follows(rest[0]):
                rest = rest[1]
            chains[place] = heads.setdefault(id(rest), (access, rest))
            numbers.append(made.setdefault(tuple(map(id, chains)), len(self._histories)))
            if numbers[-1] == len(self._histories):
                self._histories.append(_History(*chains))
        return numbers


def _distinct(numbers: Array) -> tuple[list[int], Array | None]:
    """Its values, and if there are several, which each element has."""
    if not np.count_nonzero(numbers != (first := numbers.item(0))):
        return [first], None
    values, places = np.unique(numbers, return_inverse=True)
    return values.tolist(), places.reshape(numbers.shape)


def _explain(ours: Access, theirs: Access, element: str, phases: Mapping[Op, int]) -> Error:
    is_own = ours.actor.works_with(theirs.actor)
    verbs = {"loads": "reads", "stores": "writes", "atomics": "updates"}
    if (other_phase := phases.get(theirs.op)) != phases.get(ours.op):
        message = f"this {verbs[_kind(ours.op)]} {element}, which phase {other_phase} {verbs[_kind(theirs.op)]}"
        help = "the earlier phase must `signal`, and the later one `wait_for` it"
        return fault(Code.RACE, f"{message}, and nothing orders the two", ours.op, (theirs.op, "here"), help=help)
    if is_own and ours.actor.name == theirs.actor.name:
        message = f"this {verbs[_kind(ours.op)]} {element} while a copy still {verbs[_kind(theirs.op)]} it"
        note = theirs.op, "runs until it is awaited"
        return fault(Code.RACE, message, ours.op, note, help="await the copy, or wait for its slot")
    first, second = sorted([ours, theirs], key=lambda access: ["stores", "atomics", "loads"].index(_kind(access.op)))
    does, did = verbs[_kind(first.op)], verbs[_kind(second.op)]
    did = "writes with another value" if does == did and not is_own else did
    related = [(second.op, f"{verbs[_kind(second.op)]} it")] * (second.op.location != first.op.location)
    if ours.actor.iteration == theirs.actor.iteration:
        names = [f"`{each.actor.name}`" if is_own else "a block of the cluster" for each in (first, second)]
        message = f"{names[0]} {does} {element}, which {names[1]} {did}, and nothing orders the two"
        between = "pass a slot of a pipeline" if is_own else "put a `cluster_reduce`"
        help = f"give each its own elements, or {between} between the two accesses"
        return fault(Code.RACE, message, first.op, *related, help=help)
    if second.actor.indices is None:
        other, help = "code outside the grid", "every block runs that code; load from an array that is not written"
    else:
        other = f"iteration {list(second.actor.indices)}"
        help = "iterations run in any order; index by every axis of the grid, or use an atomic"
    message = f"iteration {list(first.actor.indices or ())} of the grid {does} {element}, which {other} {did}"
    return fault(Code.OWNERSHIP, message, first.op, *related, help=help)
