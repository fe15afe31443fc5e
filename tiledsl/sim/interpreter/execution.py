"""One role of one block, as a coroutine that walks the kernel's body and yields wherever another may take over."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import Block, Op, Value, carried
from tiledsl.ir.table import is_elementwise, uses_flags, writes_global
from tiledsl.semantics import Array, as_array, evaluate
from tiledsl.sim.interpreter import asynchrony, global_memory, tiles
from tiledsl.sim.interpreter.buffers import fault
from tiledsl.sim.interpreter.clusters import Clusters, Multicast
from tiledsl.sim.interpreter.flags import Flags, Pause
from tiledsl.sim.interpreter.happens_before import Actor
from tiledsl.sim.interpreter.pipelines import Blocked
from tiledsl.sim.interpreter.races import Races
from tiledsl.sim.interpreter.spins import Spin
from tiledsl.sim.interpreter.timestamps import Clock

Steps = Generator[Blocked | None, None, Sequence[Any]]
Assemble = Callable[[Op, Sequence[Array]], Array]
"""Gives the result of an `inline_ptx` that has no twin."""

_RULES = tiles.RULES | global_memory.RULES | {"flags": Flags.of}
_VISIBLE_TO_OTHERS = frozenset(["load", "store", "atomic", "atomic_cas", "copy_async", "commit", "release"])


@dataclass
class Call:
    """What all blocks have in common."""

    arguments: dict[Value, Any]
    rng: random.Random
    most_blocks: int | None
    clusters: Clusters
    clock: Clock
    races: Races
    deciding: Mapping[Op, set[Value]]
    """For each `while` that may spin, the values that decide whether it ends."""
    made_once: dict[Op | str, Any]
    """Constants and scratch arrays. Phases share those by name."""
    assemble: Assemble | None = None
    chosen: slice | None = None
    """Which iterations run, and in what order. By default all do, shuffled."""
    undo: list[Callable[[], None]] | None = None
    """Set in a dry run, which prints nothing: the undo log that restores memory."""
    pause: Pause = lambda is_stuck: False
    iteration_count: int = 0
    progress: int = 0
    """Grows whenever a role may have changed memory, which wakes the roles that spin."""
    _grid: tuple[Op, list[int]] | None = None
    _order: list[int] = field(default_factory=list)

    @property
    def block_count(self) -> int:
        """It is 1 until the first block has reached its grid."""
        return max(min(len(self._order), self.most_blocks or len(self._order)) * self.clusters.together, 1)

    def iterations(self, op: Op, counts: list[int], block: int) -> Iterator[tuple[int, Sequence[int]]]:
        """A block's grid iterations, numbered. The blocks of a cluster that reduce together share one number."""
        together, axis = self.clusters.together, self.clusters.axis
        others = [1 if number == axis else count for number, count in enumerate(counts)]
        if self._grid is None:
            self._grid = op, counts
            self.iteration_count = math.prod(max(count, 0) for count in others)
            self._order = list(range(self.iteration_count)[self.chosen or slice(None)])
            if not self.chosen:
                self.rng.shuffle(self._order)
        first, expected = self._grid
        if counts != expected:
            message = f"every role's grid must be the same, but one has counts {expected} and another {counts}"
            raise fault(Code.PROTOCOL, message, op, (first, "the other grid"))
        for number in self._order[block // together :: max(self.block_count // together, 1)]:
            indices = [*map(int, np.unravel_index(number, others))]
            if axis is not None:
                indices[axis] = block % together
            yield number + (self.iteration_count > 1), indices


class Execution:
    """As on the GPU, each role runs the code outside the roles for itself, and passes over the other roles."""

    def __init__(self, call: Call, block: int, role: Op | None, state: asynchrony.RoleState) -> None:
        self._call, self._block, self._role, self._state = call, block, role, state
        self._values = dict(call.arguments)
        self._multicasts: list[Multicast] = []
        self._spins: list[Spin] = []
        # What is printed outside the grid appears once, however many blocks and roles pass it.
        self._prints = block == 0 and state.number == 0

    def region(self, region: Block, args: Sequence[Any] = ()) -> Steps:
        values = self._values
        values.update(zip(region.args, args, strict=True))
        for op in region.ops:
            operands = [values[operand] for operand in op.operands]
            if op.regions:
                results = yield from self._structured(op, operands)
                values.update(zip(op.results, results, strict=True))
            elif op.name == "acquire":
                values[op.result] = yield from operands[0].acquire(op, self._state.actor)
            elif op.name == "wait":
                values[op.result] = yield from operands[0].wait(op, self._state.actor)
            elif op.name == "cluster_reduce":
                values[op.result] = yield from self._call.clusters.reduce(op, self._state.actor, operands[0])
            elif op.name in ("signal", "wait_for"):
                yield from self._state.synchronise(op)
            elif uses_flags(op):
                self._state.land_stores()
                if self._call.undo is None:
                    operands[0].run(op, [*map(int, operands[1:])], self._call.pause)
                values.update((result, np.asarray(0)) for result in op.results)
            elif op.name == "take_turn":
                yield from self._state.turn.take(op, self._state.replica, self._state.actor)
            else:
                is_visible = op.name in _VISIBLE_TO_OTHERS
                result = self._visible(op, operands) if is_visible else self._simple(op, operands)
                if op.results:
                    values[op.results[0]] = result
                if is_visible and not self._spins:
                    yield None
        return [values[value] for value in region.yields]

    def _visible(self, op: Op, operands: list[Any]) -> Any:
        call, actor = self._call, self._state.actor
        if call.undo is not None and writes_global(op):
            call.undo.append(operands[op.name == "copy_async"].saved())
        result = self._simple(op, operands)
        match op.name:
            case "load":
                call.races.access(actor, op, *operands[:2])
            case "store":
                call.races.access(actor, op, operands[0], operands[2], operands[1])
            case "atomic" | "atomic_cas":
                written = result == operands[1] if op.name == "atomic_cas" else global_memory.UNMASKED
                call.races.atomic(actor, op, operands[0], operands[-1], written)
            case "copy_async" if op.attrs["multicast"]:
                self._multicasts.append(Multicast.of(op, operands[0]))
        for spin in self._spins if op.results else ():
            spin.note(op.result, result)
        return result

    def _simple(self, op: Op, operands: list[Any]) -> Any:
        if rule := _RULES.get(op.name):
            return rule(op, *operands)
        if rule := asynchrony.RULES.get(op.name):
            return rule(self._state, op, *operands)
        match op.name:
            case "constant" | "scratch":
                if (key := op.attrs.get("name") or op) not in self._call.made_once:
                    made = as_array(**op.attrs) if op.name == "constant" else global_memory.scratch(op, *operands)
                    self._call.made_once[key] = made
                if op.name == "scratch":
                    self._call.races.track(op.result, self._call.made_once[key])
                return self._call.made_once[key]
            case "require" | "assert":
                if not operands[0].all():
                    detail = f": {op.attrs['message']}" if op.attrs["message"] else ""
                    raise error(Code.ASSERTION, f"assertion failed{detail}", op.location)
                return None
            case "print" | "timestamp" if self._call.undo is not None:
                return None
            case "print":
                if self._prints:
                    print(op.attrs["format"].format(*map(tiles.spell, operands)))
                return None
            case "timestamp":
                self._call.clock.record(op, operands[0].data, self._block, self._call.block_count, self._state.number)
                return None
            case "inline_ptx" if op.attrs["twin"] is None:
                if self._call.assemble:
                    return self._call.assemble(op, operands)
                message = "this `inline_ptx` has no Python twin, so it cannot be interpreted"
                raise error(Code.OPERANDS, message, op.location, 'give it one, or use `backend="emulator"`')
        return evaluate(op.name, operands, op.attrs, op.result.dtype)

    def _structured(self, op: Op, operands: list[Any]) -> Steps:
        body = op.regions[0]
        split = len(operands) - len(carried(op))
        match op.name:
            case "if":
                return (yield from self.region(op.regions[0 if operands[0] else 1]))
            case "for":
                start, stop, step = map(int, operands[:split])
                return (yield from self._loop(body, zip(range(start, stop, step)) if step else (), operands[split:]))
            case "while" if op in self._call.deciding:
                return (yield from self._poll(op, operands))
            case "while":
                state: Sequence[Any] = operands
                while (yield from self.region(body, state))[0]:
                    state = yield from self.region(op.regions[1], state)
                return state
            case "grid":
                iterations = self._iterations(op, list(map(int, operands[:split])))
                prints, self._prints = self._prints, True
                state = yield from self._loop(body, iterations, operands[split:])
                self._prints = prints
                return state
            case "role":
                if op is self._role:
                    prints, self._prints = self._prints, self._block == 0
                    yield from self.region(body)
                    self._prints = prints
                return []
        arrange = {"fold": tiles.fold, "scan": tiles.scan}[op.name]
        return arrange(partial(self._combine, body), operands, op.attrs["axis"])

    def _iterations(self, grid: Op, counts: list[int]) -> Iterator[Sequence[int]]:
        state, outside = self._state, self._state.actor
        for number, indices in self._call.iterations(grid, counts, self._block):
            self._multicasts = []
            state.actor = Actor(state.name, self._block, number, tuple(indices), state.acquired) if number else outside
            yield indices
            if number and state.synchronise is not asynchrony.alone:
                state.finished |= state.actor.release().known
            self._call.clusters.compare(state.name, counts, indices, self._multicasts)
        state.actor = outside

    def _poll(self, loop: Op, state: Sequence[Any]) -> Steps:
        """A `while` that lets others run only when it spins."""
        test, body = loop.regions
        self._spins.append(spin := Spin(self._call.deciding[loop]))
        while (yield from self.region(test, state))[0]:
            for region in loop.regions:
                for arg, value in zip(region.args, state, strict=True):
                    spin.note(arg, value)
            state = yield from self.region(body, state)
            if spin.end_iteration():
                yield self._wait_for_progress(loop)
        self._spins.pop()
        return state

    def _wait_for_progress(self, loop: Op) -> Blocked:
        call, seen, indices = self._call, self._call.progress, self._state.actor.indices
        reason = f"spins for ever in iteration {list(indices)}" if indices else "spins for ever"
        news = [spin.pause() for spin in self._spins]
        return Blocked(loop, lambda: call.progress != seen, lambda: reason, is_idle=not any(news))

    def _loop(self, body: Block, iterations: Iterable[Sequence[int]], state: Sequence[Any]) -> Steps:
        for indices in iterations:
            state = yield from self.region(body, [*map(np.asarray, indices), *state])
        return state

    def _combine(self, region: Block, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
        """Apply a region on scalars to whole tiles: at once if it is all elementwise, and else element by element."""
        shape, args = earlier[0].shape, [*earlier, *later]
        if all(op.name == "constant" or (is_elementwise(op) and op.result.is_scalar) for op in region.ops):
            return [np.broadcast_to(result, shape) for result in self._call_region(region, args)]
        results = [np.empty(shape, tile.dtype) for tile in earlier]
        for index in np.ndindex(shape):
            scalars = self._call_region(region, [np.asarray(arg[index]) for arg in args])
            for result, scalar in zip(results, scalars, strict=True):
                result[index] = scalar
        return results

    def _call_region(self, region: Block, args: Sequence[Array]) -> list[Array]:
        for blocked in self.region(region, args):
            if blocked:
                raise error(Code.STRUCTURE, "a `fold` or `scan` cannot wait for a pipeline", blocked.op.location)
        return [self._values[value] for value in region.yields]
