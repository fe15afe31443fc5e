"""Runs the warpgroups of a cluster in a seeded order, and finds deadlocks.

A warpgroup's threads are divided into strands, each at one step. A branch or a stall splits a strand, and strands at
the same step merge. The strand of lowest rank runs (see control_flow), so threads that are ahead wait for the rest of
their warp. They overtake only when nothing else in the cluster can move, as independent thread scheduling lets them.
"""

import numpy as np

from .errors import EmulationError
from .lanes import Array, bits_of, lanes_of, whole_warps
from .machine import Cluster, Launch, Strand, Warpgroup
from .program import EXIT, Program, Registers, Step

_ITERATIONS_BETWEEN_SPIN_CHECKS = 16
_SPINNING = "a change in memory, in a loop"
_TURNS = (1, 3, 10, 100)  # how many loop iterations and synchronisations a warpgroup gets at a time


def run_grid(launch: Launch) -> None:
    """Clusters run one after another. One that spins on global memory is set aside while the others run."""
    order = list(range(launch.blocks // launch.cluster))
    launch.random.shuffle(order)
    launch.unstarted, waiting = order[::-1], list[Cluster]()
    while launch.unstarted or waiting:
        before, changes = launch.changes, None
        if launch.unstarted:
            waiting.append(Cluster(launch, launch.unstarted.pop()))
        while waiting and changes != launch.changes:
            changes = launch.changes
            waiting = [cluster for cluster in waiting if not _run_cluster(cluster)]
        is_stuck = bool(waiting) and not launch.unstarted and launch.changes == before
        if launch.rank and launch.rank.pause(is_stuck):
            launch.changes += 1
        elif is_stuck:
            raise _deadlock(waiting[0])


def _run_cluster(cluster: Cluster) -> bool:
    """Returns whether it has finished; if not, it waits for another cluster."""
    launch, random = cluster.launch, cluster.launch.random
    groups = [group for block in cluster.blocks for group in block.warpgroups]
    while cluster.running:
        while cluster.completions and random.random() < launch.eagerness:
            _complete_copy(cluster)
        ready = [(group, strand) for group in groups for strand in _ready(group, overtake=False)[:1]]
        if not ready and cluster.completions:
            _complete_copy(cluster)
            continue
        # Now and then every strand is a candidate, so that a busy loop starves nobody.
        if not ready or launch.progress % 1024 == 1023:
            ready = [(group, strand) for group in groups for strand in _ready(group, overtake=not ready)]
            if cluster.completions:
                _complete_copy(cluster)
        if not ready:
            if any(strand.spinning_at == launch.changes for group in groups for strand in group.strands):
                return False
            raise _deadlock(cluster)
        group, strand = random.choice(ready)
        try:
            _run_strand(group, strand, random.choice(_TURNS))
        except EmulationError as error:
            raise launch.program.located(error, group.site) from None
        _merge(group)
    return True


def _complete_copy(cluster: Cluster) -> None:
    launch = cluster.launch
    site, complete = cluster.completions.pop(launch.random.randrange(len(cluster.completions)))
    launch.progress += 1
    launch.changes += 1
    try:
        complete()
    except EmulationError as error:
        raise launch.program.located(error, site) from None


def _ready(group: Warpgroup, overtake: bool) -> list[Strand]:
    launch, ready, behind = group.launch, [], 0
    for strand in group.strands:
        waits = strand.stalled_at == launch.progress or strand.spinning_at == launch.changes
        if not waits and (overtake or not strand.bits & behind):
            ready.append(strand)
        behind |= whole_warps(strand.bits)
    return ready


def _merge(group: Warpgroup) -> None:
    merged: dict[int, Strand] = {}
    for strand in group.strands:
        if strand.bits:
            other = merged.get(strand.step)
            rank = max(strand.rank, other.rank) if other else 0
            merged[strand.step] = Strand(strand.step, strand.bits | other.bits, rank) if other else strand
    group.strands = sorted(merged.values(), key=lambda strand: strand.rank)


def _run_strand(group: Warpgroup, strand: Strand, turns: int) -> None:
    """Runs until the strand splits, stalls, may meet another, or has used its turns."""
    launch, program = group.launch, group.launch.program
    steps, registers, held = program.steps, group.registers, group.in_flight.held.keys()
    bits, index = strand.bits, strand.step
    alone = bits == group.alive
    stops = () if alone else program.joins.union(other.step for other in group.strands)
    moved = False
    while not (moved and index in stops):
        step = steps[index]
        active = bits
        if step.guard is not None:
            true = bits_of(registers[step.guard])
            active &= ~true if step.negated else true
        if held and active and not (held.isdisjoint(step.reads) and held.isdisjoint(step.writes)):
            group.site = index
            group.in_flight.touch(step, registers)

        if not active:
            pass
        elif step.compute:
            if alone and active == bits:
                step.compute(registers)
            else:
                old = [registers[register] for register in step.writes]
                step.compute(registers)
                _keep_inactive(registers, step, old, active)
        elif step.effect:
            group.site = index
            old = [registers[register] for register in step.writes]
            stalled = (step.effect(group, lanes_of(active)) or 0) & bits
            if old and (stalled or active != group.alive):
                _keep_inactive(registers, step, old, active & ~stalled)
            if stalled:
                launch.progress += moved or stalled != bits
                group.strands.append(Strand(index, stalled, program.ranks[index], launch.progress, -1, group.reason))
                _move(strand, bits & ~stalled, index + 1, program.ranks[index + 1])
                return
            if step.synchronises:
                turns -= 1
                if not (turns and alone):
                    index += 1
                    break
        elif step.target is not None:
            group.site, target = index, step.target
            looping = target != EXIT and target <= index  # every cycle has such a branch
            spinning = looping and _spins(group, target, active)
            turns -= looping
            if alone and active == bits and target != EXIT and turns and not spinning:
                index, moved = target, True
                continue
            launch.progress += 1
            if target == EXIT:
                group.exit(active)
            else:
                spinning_at = launch.changes if spinning else -1
                group.strands.append(Strand(target, active, _rank(program, index, target), -1, spinning_at, _SPINNING))
            _move(strand, bits & ~active, index + 1, _rank(program, index, index + 1) if bits != active else 0)
            return
        index += 1
        moved = True
    launch.progress += 1
    _move(strand, bits, index, _rank(program, index - 1, index))


def _rank(program: Program, source: int, target: int) -> int:
    """Threads that take a loop's back edge wait for those still in this iteration."""
    rank = program.ranks[target]
    return program.loop_ends.get(target, rank) if rank <= program.ranks[source] else rank


def _move(strand: Strand, bits: int, step: int, rank: int) -> None:
    strand.bits, strand.step, strand.rank = bits, step, rank


def _keep_inactive(registers: Registers, step: Step, old: list[Array], active: int) -> None:
    mask = lanes_of(active).mask
    for register, before in zip(step.writes, old, strict=True):
        after = registers[register]
        if after is not before:
            merged = np.where(mask, after, before.view(after.dtype))
            # A copy that warps make one after another is still a copy, as far as wgmma.fence is concerned.
            if not (step.is_copy and merged.tobytes() == after.tobytes()):
                registers[register] = merged


def _spins(group: Warpgroup, header: int, bits: int) -> bool:
    """Whether a whole loop iteration has changed no register and no memory, so that no later one will."""
    group.iterations += 1
    state = header, bits, group.launch.changes
    if group.snapshot and group.snapshot[0] == state:
        before, group.snapshot = group.snapshot[1], None
        return all(a is b or a.tobytes() == b.tobytes() for a, b in zip(before, group.registers, strict=True))
    if group.iterations % _ITERATIONS_BETWEEN_SPIN_CHECKS == 0:
        group.snapshot = state, group.registers.copy()
    return False


def _deadlock(cluster: Cluster) -> EmulationError:
    program = cluster.launch.program
    waits = [(group, strand) for block in cluster.blocks for group in block.warpgroups for strand in group.strands]
    # Threads that only wait for the rest of their warp are a symptom, so they come last.
    waits.sort(key=lambda wait: isinstance(wait[1].reason, str) and wait[1].spinning_at < 0)
    lines = ["no thread can go on"]
    for group, strand in waits:
        warps = ", ".join(str(4 * group.index + warp) for warp in lanes_of(strand.bits).warps)
        place = program.describe(strand.step)
        lines.append(f"block {group.block.index}, warp {warps}: {place} waits for {strand.reason}")
    return program.located(EmulationError("deadlock", "\n  ".join(lines)), waits[0][1].step)
