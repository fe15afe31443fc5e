"""Running a kernel: binding its arguments, starting its blocks, and interleaving their roles."""

from __future__ import annotations

import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.nodes import KernelIR, Number, Op, Value
from tiledsl.ir.table import is_scheduled
from tiledsl.ir.timestamps import tracks_in_block
from tiledsl.ir.types import ArrayType, PipelineType
from tiledsl.semantics import Array, as_array, numpy_dtype
from tiledsl.sim.interpreter.asynchrony import RoleState, SharedMemory
from tiledsl.sim.interpreter.buffers import fault
from tiledsl.sim.interpreter.clusters import Clusters
from tiledsl.sim.interpreter.execution import Assemble, Call, Execution, Steps
from tiledsl.sim.interpreter.flags import Pause
from tiledsl.sim.interpreter.global_memory import GlobalArray
from tiledsl.sim.interpreter.happens_before import Actor
from tiledsl.sim.interpreter.pipelines import Blocked, Turn
from tiledsl.sim.interpreter.races import Races, is_ordered, memories_of
from tiledsl.sim.interpreter.spins import deciding_values
from tiledsl.sim.interpreter.timestamps import Clock

BLOCKS_AT_ONCE = 3


def run(
    kernel: KernelIR,
    arguments: Mapping[str, Array | Number],
    *,
    seed: int = 0,
    blocks: int | None = None,
    watched: Container[Op] | None = None,
    spins: bool = True,
    pause: Pause | None = None,
) -> None:
    """Run a kernel in place. The seed picks the order of grid iterations, and the timing of roles and copies.

    `blocks` share the grid of a scheduled kernel. By default a persistent kernel has a few, so that each takes several
    iterations, and any other has one for each iteration. Races in global memory are reported among the `watched`
    accesses, which by default are all. Unless `spins`, a loop that spins just goes on.
    """
    launch = Launch(kernel, arguments, seed, blocks, watched, spins, pause=pause)
    launch.try_other_orders()
    launch.execute(launch.call())


@contextlib.contextmanager
def undone() -> Iterator[list[Callable[[], None]]]:
    """For a dry run: restore memory from the log that it gives, and ignore every fault but a race or a deadlock."""
    undo: list[Callable[[], None]] = []
    try:
        yield undo
    except Error as failure:
        if failure.diagnostics[0].code in (Code.DEADLOCK, Code.OWNERSHIP, Code.RACE):
            raise
    finally:
        for restore in reversed(undo):
            restore()


def chance_of_landing(seed: int) -> float:
    """That a copy in flight completes at a step: as late as possible, as early, or in between."""
    return (0.0, 1.0, 0.2)[seed % 3]


def run_all_at_once(kernel: KernelIR, arguments: Mapping[str, Array | Number]) -> None:
    """Run with a block for each grid iteration, all resident at once, which no GPU promises. Races are ignored."""
    launch = Launch(kernel, arguments, 0)
    _interleave(kernel, replace(launch.call(races=False), most_blocks=None), 1.0, math.inf)


class Launch:
    def __init__(
        self,
        kernel: KernelIR,
        arguments: Mapping[str, Array | Number],
        seed: int,
        blocks: int | None = None,
        watched: Container[Op] | None = None,
        spins: bool = True,
        assemble: Assemble | None = None,
        made_once: dict[Op | str, Any] | None = None,
        pause: Pause | None = None,
    ) -> None:
        self._pause = pause or (lambda is_stuck: False)
        self._kernel, self._arguments, self._seed, self._assemble = kernel, bind(kernel, arguments), seed, assemble
        self._is_scheduled = any(is_scheduled(op) for op in kernel.body.walk())
        if not self._is_scheduled:
            blocks = 1
        elif blocks is None and (kernel.traversal is None or kernel.traversal.resident):
            blocks = BLOCKS_AT_ONCE
        self._blocks, self._tracks = blocks, tracks_in_block(kernel)
        memories = memories_of(kernel, self._arguments)
        self._deciding = deciding_values(kernel, memories) if spins else {}
        self._polls = any(value.op in memories for values in self._deciding.values() for value in values)
        self._memories = {
            op: memory
            for op, memory in memories.items()
            if watched is None or op in watched or (watched and is_ordered(op))
        }
        self._made_once = {} if made_once is None else made_once

    def call(self, chosen: slice | None = None, races: bool = True) -> Call:
        found = Races(self._memories if races else {})
        for memory, given in self._arguments.items():
            if isinstance(given, GlobalArray):
                found.track(memory, given)
        blocks = 1 if chosen and self._blocks else self._blocks
        state = random.Random(self._seed), blocks, Clusters(self._kernel), Clock(self._tracks), found
        return Call(self._arguments, *state, self._deciding, self._made_once, self._assemble, chosen, pause=self._pause)

    def execute(self, call: Call) -> None:
        kernel = self._kernel
        if self._is_scheduled:
            _interleave(kernel, call, chance_of_landing(self._seed), 1 if call.chosen else BLOCKS_AT_ONCE)
            return
        state = RoleState(SharedMemory({}), call.races, Actor(kernel.name, 0), 0, 0, Turn(1))
        with np.errstate(all="ignore"):
            for blocked in Execution(call, 0, None, state).region(kernel.body):
                if blocked:
                    raise deadlock([(kernel.name, blocked)])

    def dry_run(self, call: Call) -> None:
        with undone() as call.undo:
            self.execute(call)

    def try_other_orders(self) -> None:
        """Try other orders of grid iterations that communicate, so that finding a fault does not depend on the seed.

        Any iteration may be the only one that has started, and any may come before any other.
        """
        number, count = 0, int(self._polls)
        while number < count:
            self.dry_run(call := self.call(slice(number, number + 1), races=False))
            number, count = number + 1, call.iteration_count
        if self._polls or any(map(is_ordered, self._memories)):
            for step in 1, -1:
                self.dry_run(self.call(slice(None, None, step)))


def bind(kernel: KernelIR, arguments: Mapping[str, Any]) -> dict[Value, Any]:
    values: dict[Value, Any] = {}
    for param in kernel.params:
        if param.name is None or param.name not in arguments:
            raise error(Code.ARGUMENTS, f"the argument `{param.name}` is missing", kernel.location)
        given = arguments[param.name]
        if not isinstance(param.type, ArrayType):
            values[param] = as_array(given.item() if isinstance(given, np.ndarray | np.generic) else given, param.dtype)
            continue
        dtype, rank = numpy_dtype(param.dtype), param.type.rank
        if not isinstance(given, np.ndarray) or (given.dtype, given.ndim) != (dtype, rank):
            raise error(Code.ARGUMENTS, f"`{param.name}` must be an array of type {param.type}", kernel.location)
        for axis, (size, found) in enumerate(zip(param.type.shape, given.shape, strict=True)):
            expected = values.setdefault(kernel.sizes[size], np.asarray(found)) if isinstance(size, str) else size
            if expected is not None and expected != found:
                message = f"axis {axis} of `{param.name}: {param.type}` must have size {expected}, found {found}"
                raise error(Code.ARGUMENTS, message, kernel.location)
        values[param] = GlobalArray.of(given)
    return values


@dataclass(eq=False)
class Coroutine:
    name: str
    steps: Steps
    speed: float
    """Uneven speeds let one role run as far ahead of another as the pipelines allow."""
    blocked: Blocked | None = None


@np.errstate(all="ignore")
def _interleave(kernel: KernelIR, call: Call, chance: float, at_once: float) -> None:
    roles, rng = _named_roles(kernel), call.rng
    users = pipeline_users(kernel, roles)
    running: list[tuple[SharedMemory, list[Coroutine]]] = []
    started = 0
    while running or started < call.block_count:
        if can_start := len(running) < max(at_once, call.clusters.together) and started < call.block_count:
            memory, coroutines = SharedMemory(users), list[Coroutine]()
            for name, role in roles.items():
                names = _replica_names(name, role)
                turn = Turn(len(names))
                for replica, own in enumerate(names):
                    state = RoleState(memory, call.races, Actor(own, started), len(coroutines), replica, turn)
                    steps = Execution(call, started, role, state).region(kernel.body)
                    coroutines.append(Coroutine(own, steps, rng.choice((1, 1, 30))))
            running.append((memory, coroutines))
            started += 1
        place = rng.randrange(len(running))
        memory, coroutines = running[place]
        ready = [coroutine for coroutine in coroutines if not coroutine.blocked or coroutine.blocked.ready()]
        if not ready:
            waits = [(each.name, each.blocked) for each in coroutines if each.blocked]
            spins = any(blocked.op.name == "while" for _, blocked in waits)
            others = (each for _, block in running for each in block if spins or call.clusters.together > 1)
            if any(can_start or not other.blocked or other.blocked.ready() for other in others):
                continue
            if spins and (late := [copy for block, _ in running for copy in block.copies if copy.effect]):
                late[0].land()
                call.progress += 1
                continue
            raise deadlock(waits)
        (chosen,) = rng.choices(ready, [coroutine.speed for coroutine in ready])
        try:
            chosen.blocked = next(chosen.steps)
        except StopIteration:
            coroutines.remove(chosen)
            chosen.blocked = None
        call.progress += not (chosen.blocked and chosen.blocked.is_idle)
        memory.land_copies(chance, rng)
        if not coroutines:
            memory.check_idle(kernel.is_phase)
            del running[place]


def _named_roles(kernel: KernelIR) -> dict[str, Op | None]:
    roles: dict[str, Op | None] = {}
    for role in kernel.roles:
        if roles.setdefault(role.attrs["name"], role) is not role:
            raise error(Code.STRUCTURE, f"two roles are named `{role.attrs['name']}`", role.location)
    return roles or {kernel.name: None}


def _replica_names(name: str, role: Op | None) -> list[str]:
    replicas = role.attrs["replicas"] if role else 1
    return [name] if replicas == 1 else [f"{name}[{replica}]" for replica in range(replicas)]


def pipeline_users(kernel: KernelIR, roles: Mapping[str, Op | None]) -> dict[tuple[str, str], dict[str, str]]:
    users: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, role in roles.items():
        ops = (op for top in kernel.body.ops if top is role or top.name != "role" for op in top.walk())
        uses = {(op.name, used.type.name) for op in ops for used in op.operands if isinstance(used.type, PipelineType)}
        for step, pipeline in uses:
            take_shares = step == "wait" and ("skip", pipeline) in uses
            users[step, pipeline] |= {own: name if take_shares else own for own in _replica_names(name, role)}
    return users


def deadlock(blocked: list[tuple[str, Blocked]]) -> Error:
    waits = [(each.op, f"`{name}` {each.reason()}") for name, each in blocked]
    waits.sort(key=lambda wait: wait[0].name != "while")
    message = f"deadlock: {'; '.join(reason for _, reason in waits)}"
    help = "each pipeline needs as many commits as waits, and a release before its slots run out"
    if any(op.name == "take_turn" for op, _ in waits):
        help += "; the replicas of a role must take and pass the turn equally often"
    if any(op.name == "cluster_reduce" for op, _ in waits):
        help = "the blocks of a cluster must reach each `cluster_reduce` equally often"
    if any(op.name == "wait_for" for op, _ in waits):
        help = "a role must reach each of its `signal`s once in every block that has work"
    if waits[0][0].name == "while":
        help = "nothing that runs ends this loop; iterations start in any order, so none may wait for another to start"
    return fault(Code.DEADLOCK, message, waits[0][0], *waits[1:], help=help)
