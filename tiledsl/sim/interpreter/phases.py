"""Running a kernel of several grids: each phase to its end, or, in one launch, all blocks at once by their signals."""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import memory_name
from tiledsl.ir.nodes import Block, KernelIR, Number, Op, Value, root_array
from tiledsl.ir.phases import holds_phases, is_one_launch, is_phased
from tiledsl.passes.analysis.references import access_target
from tiledsl.passes.phases.split import Phase, split
from tiledsl.semantics import Array, as_array, evaluate
from tiledsl.sim.interpreter import global_memory, launch
from tiledsl.sim.interpreter.asynchrony import RoleState, SharedMemory
from tiledsl.sim.interpreter.execution import Assemble, Call, Execution, Steps
from tiledsl.sim.interpreter.happens_before import Actor
from tiledsl.sim.interpreter.launch import Coroutine, Launch, bind, deadlock, pipeline_users
from tiledsl.sim.interpreter.pipelines import Blocked, Turn
from tiledsl.sim.interpreter.races import Races

Arguments = Mapping[str, Array | Number]


def run(kernel: KernelIR, arguments: Arguments, *, seed: int = 0, blocks: int | None = None, **options: Any) -> None:
    """As `launch.run`, for any kernel."""
    if not is_phased(kernel):
        launch.run(kernel, arguments, seed=seed, blocks=blocks, **options)
    elif is_one_launch(kernel):
        _OneLaunch(kernel, arguments, seed, blocks or launch.BLOCKS_AT_ONCE).run()
    else:
        for _, each in _runs(kernel, arguments, partial(Launch, seed=seed, blocks=blocks, **options)):
            each.try_other_orders()
            each.execute(each.call())


def dry_run(kernel: KernelIR, arguments: Arguments, seed: int, assemble: Assemble) -> None:
    """Raise the race or deadlock that `run` would, but leave memory as it is, and ignore any other fault."""
    start = partial(Launch, seed=seed, assemble=assemble)
    with launch.undone() as undo:
        for _, each in _runs(kernel, arguments, start) if is_phased(kernel) else [(None, start(kernel, arguments))]:
            each.try_other_orders()
            each.execute(replace(each.call(), undo=undo))


def _number(value: Value, known: dict[Value, Any]) -> Any:
    """Of a scalar that is decided at launch."""
    pending, values = [value], dict(known)
    while pending:
        if (top := pending[-1]) in values:
            pending.pop()
        elif missing := [operand for operand in (top.op.operands if top.op else ()) if operand not in values]:
            pending += missing
        else:
            op = top.op
            assert op
            operands = [values[operand] for operand in op.operands]
            if op.name == "constant":
                values[top] = as_array(**op.attrs)
            elif op.name == "stride":
                values[top] = global_memory.RULES["stride"](op, *operands)
            else:
                values[top] = evaluate(op.name, operands, op.attrs, top.dtype)
    return values[value]


def _runs(kernel: KernelIR, arguments: Arguments, start: Callable[..., Launch]) -> Iterator[tuple[Phase, Launch]]:
    known, phases, scratch = bind(kernel, arguments), {each.op: each for each in split(kernel)}, dict[Any, Any]()

    def walk(block: Block) -> Iterator[tuple[Phase, Launch]]:
        for op in filter(holds_phases, block.ops):
            if phase := phases.get(op):
                trips = (int(known[loop.regions[0].args[0]]) for loop in phase.loops)
                indices = {str(index.name): trip for index, trip in zip(phase.kernel.indices, trips, strict=True)}
                yield phase, start(phase.kernel, {**arguments, **indices}, made_once=scratch)
                continue
            with np.errstate(all="ignore"):
                numbers = [int(_number(value, known)) for value in op.operands]
            if op.name == "if":
                yield from walk(op.regions[not numbers[0]])
            for index in range(*numbers) if op.name == "for" and numbers[2] else ():
                known[op.regions[0].args[0]] = np.asarray(index)
                yield from walk(op.regions[0])

    return walk(kernel.body)


@dataclass(eq=False)
class _Run:
    phase: Phase
    call: Call
    first: int
    """The block that takes its first iteration."""
    working: int
    owed: Mapping[int, int]
    """By phase, the signals of all earlier runs."""
    memories: dict[int, tuple[SharedMemory, set[Op]]] = field(default_factory=dict)
    """For each block that has begun it, its shared memory, and the roles that have not finished."""


class _OneLaunch:
    """Only signals and waits order one phase after another, so an access that lacks them is reported as a race."""

    def __init__(self, kernel: KernelIR, arguments: Arguments, seed: int, blocks: int) -> None:
        self._blocks, self._rng, self._seed = blocks, random.Random(seed), seed
        self._signals, self._released = Counter[int](), defaultdict[int, int](int)
        self._in_use: dict[SharedMemory, Call] = {}
        arrays = [*kernel.params, *(op.result for op in kernel.body.ops if op.name == "scratch")]
        named = {memory_name(kernel, array): array for array in reversed(arrays)}
        refs = ((x.kernel, op, ref) for x in split(kernel) for op in x.kernel.body.walk() if (ref := access_target(op)))
        names = {op: name for own, op, ref in refs if (name := memory_name(own, root_array(ref))) in own.volatile}
        numbers = {op: each.number for each in split(kernel) for op in each.kernel.body.walk()}
        races, known = Races({op: named[name] for op, name in names.items()}, numbers), bind(kernel, arguments)
        self._runs, owed, first = list[_Run](), Counter[int](), 0
        for phase, each in _runs(kernel, arguments, partial(Launch, seed=seed, blocks=blocks)):
            call, ops = replace(each.call(races=False), races=races), list(phase.kernel.body.walk())
            grid = next((op for op in ops if op.name == "grid"), None)
            total = math.prod(max(int(_number(n, call.arguments)), 0) for n in controls(grid)) if grid else 0
            self._runs.append(_Run(phase, call, first, min(total, blocks), dict(owed)))
            owed[phase.number] += min(total, blocks) * sum(op.name == "signal" for op in ops)
            first = (first + total) % blocks
        for name, array in named.items() if self._runs else ():
            if op := array.op:
                sizes = (_number(size, known) for size in op.operands)
                known[array] = self._runs[0].call.made_once[name] = global_memory.scratch(op, *sizes)
            if name in names.values():
                races.track(array, known[array])

    def _role(self, block: int, name: str) -> Steps:
        known = 0
        for each in self._runs:
            kernel, own = each.phase.kernel, (block - each.first) % self._blocks
            roles = {role.attrs["name"]: role for role in kernel.roles}
            if name not in roles or own >= each.working:
                continue
            fresh = SharedMemory(pipeline_users(kernel, roles)), set(roles.values())
            memory, unfinished = each.memories.setdefault(block, fresh)
            state = RoleState(memory, each.call.races, Actor(name, own, known=known), [*roles].index(name), 0, Turn(1))
            state.acquired, state.synchronise = known, partial(self._synchronise, each, state)
            self._in_use[memory] = each.call
            yield from Execution(each.call, own, roles[name], state).region(kernel.body)
            known = state.acquired | state.finished | state.actor.release().known
            unfinished.remove(roles[name])
            if not unfinished:
                memory.check_idle(is_phase=True)
                del self._in_use[memory]
                del each.memories[block]
        return []

    def _synchronise(self, each: _Run, state: RoleState, op: Op) -> Iterator[Blocked | None]:
        if op.name == "signal":
            self._signals[each.phase.number] += 1
            self._released[each.phase.number] |= state.finished | state.actor.release().known
            yield None
            return
        for number in op.attrs["phases"]:
            due, reason = each.owed.get(number, 0), f"waits for phase {number} to signal"
            if self._signals[number] < due:
                yield Blocked(op, lambda n=number, due=due: self._signals[n] >= due, partial(str, reason))  # type: ignore[misc]
            state.acquired |= self._released[number]
        state.actor.known |= state.acquired

    @np.errstate(all="ignore")
    def run(self) -> None:
        rng = self._rng
        names = dict.fromkeys(role.attrs["name"] for each in self._runs for role in each.phase.kernel.roles)
        pairs = ((block, name) for block in range(self._blocks) for name in names)
        running = [Coroutine(name, self._role(block, name), rng.choice((1, 1, 30))) for block, name in pairs]
        while running:
            if not (ready := [each for each in running if not each.blocked or each.blocked.ready()]):
                raise deadlock([(each.name, each.blocked) for each in running if each.blocked])
            (chosen,) = rng.choices(ready, [each.speed for each in ready])
            try:
                chosen.blocked = next(chosen.steps)
            except StopIteration:
                running.remove(chosen)
            for memory, call in self._in_use.items():
                call.progress += not (chosen.blocked and chosen.blocked.is_idle)
                memory.land_copies(launch.chance_of_landing(self._seed), rng)
