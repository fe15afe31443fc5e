"""Order and progress between the ranks of a collective kernel, for every size.

Every rank runs the same kernel on the same shapes and integers, which its barrier checks. It is then enough that

1. the kernel starts with a barrier, and ends with one unless its peer arrays are scratch, so calls do not mix;
2. no flag is raised twice, so a wait knows which signal it has seen;
3. of two conflicting accesses by different ranks, a signal follows the one, and a wait for its flag precedes the other;
   or both are atomics of system scope;
4. each flag that is waited for is raised in an earlier grid.

A rank's grids run in order, so by the last rule the earliest unfinished grid of all can always finish. No block needs
to be resident for that. Signals and waits have system scope by construction.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import memory_name
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.phases import is_one_launch, placed_phases
from tiledsl.ir.ranks import declaration_of, is_peers, names_a_rank, pads_of, peer_arrays
from tiledsl.ir.table import has_effect, is_flag_wait, uses_flags, writes_global
from tiledsl.passes.phases.split import Phase, split
from tiledsl.verifier.footprints import Site, sites_of
from tiledsl.verifier.rank_instances import Instance, Query, Rank, every, holds, same, some
from tiledsl.verifier.report import Property, Report, Verdict, related
from tiledsl.verifier.symbolic_values import SymbolicValues

_EARLIER = "the signal must be in an earlier grid; if it depends on the range of a scalar, `assert` that range"
ORDER, PROGRESS = "order between ranks", "progress of ranks"


@functools.lru_cache(maxsize=16)
def check_ranks(kernel: KernelIR) -> Report:
    if malformed := tuple(itertools.islice(_structure_faults(kernel), 1)):
        return Report((Property(ORDER, "refuted"), Property(PROGRESS, "unknown")), malformed)
    parts = [_Part(phase) for phase in split(kernel)]
    if unlike := tuple(_unlike_flags(parts)):
        return Report((Property(ORDER, "refuted"), Property(PROGRESS, "unknown")), unlike)
    found = {ORDER: [*_raised_twice(parts), *_races(parts)], PROGRESS: [*_never_raised(parts)]}
    properties = tuple(Property(name, _verdict(faults)) for name, faults in found.items())
    return Report(properties, tuple(dict.fromkeys(each for faults in found.values() for each in faults)))


def _verdict(faults: Sequence[Diagnostic]) -> Verdict:
    return "refuted" if any(each.severity == "error" for each in faults) else "unknown" if faults else "proved"


def _fault(code: Code, op: Op, message: str, help: str | None, *notes: tuple[Op, str]) -> Diagnostic:
    severity = "warning" if code == Code.UNPROVED else "error"
    return Diagnostic(code, message, op.location, help, related(*notes), severity)  # type: ignore[arg-type]


def _is_barrier(phase: Op) -> bool:
    """Whether it is a grid of one iteration that does nothing else."""
    ops = list(phase.walk())
    grids, effects = [x for x in ops if x.name == "grid"], [x for x in ops if has_effect(x) or x.name == "load"]
    is_single = len(grids) == 1 and all(count.constant == 1 for count in controls(grids[0]))
    own = [x for x in effects if x.name not in ("phase", "role")]
    is_once = all(x.attrs.get("replicas", 1) == x.attrs.get("cluster", 1) == 1 for x in ops)
    return is_single and is_once and len(own) == 1 and own[0].name == "barrier" and own[0] in grids[0].regions[0].ops


def _structure_faults(kernel: KernelIR) -> Iterator[Diagnostic]:
    shared, placed = peer_arrays(kernel), list(placed_phases(kernel.body))
    flags, help = [op for op in kernel.body.walk() if op.name == "flags"], "call `tile.flags`, which adds the barriers"
    if len(placed) < 2 or placed[0][1] or not _is_barrier(placed[0][0]):
        yield _fault(Code.RACE, shared[0], "a kernel with peer arrays must start with a grid that is a `barrier`", help)
    ends = not placed[-1][1] and _is_barrier(placed[-1][0])
    for op in (op for op in shared if not (op.attrs["scratch"] or ends)):
        yield _fault(Code.RACE, op, "this peer array is no scratch, so the kernel must end with a `barrier`", help)
    for op in (op for op in flags if (pads_of(op), op.operands[1]) != (pads_of(flags[0]), flags[0].operands[1])):
        yield _fault(Code.STRUCTURE, op, "every phase must have the same pads and rank", None)
    for first, second in itertools.combinations(shared, 2):
        if first.operands != second.operands and not set(first.operands).isdisjoint(second.operands):
            yield _fault(Code.STRUCTURE, second, "an array can belong to only one peer array", None)
    if is_one_launch(kernel):
        yield _fault(Code.STRUCTURE, shared[0], "the grids of a collective kernel cannot be one launch", None)
    for phase, (_, outer) in list(zip(split(kernel), placed, strict=True))[1 : len(placed) - ends]:
        traversal, ops = phase.kernel.traversal, list(phase.kernel.body.walk())
        is_shared = (traversal and traversal.cluster > 1) or any(op.attrs.get("replicas", 1) > 1 for op in ops)
        for op in [
            *filter(uses_flags, ops),
            *(site.op for site in sites_of(phase.kernel, False) if is_peers(site.array)),
        ]:
            if outer:
                yield _fault(Code.STRUCTURE, op, "a grid in a loop or a branch cannot use peer arrays or flags", None)
            elif op.name == "barrier":
                yield _fault(Code.STRUCTURE, op, "a `barrier` must be the whole of the first grid or the last", None)
            elif op.name == "signal_flag" and is_shared:
                yield _fault(Code.STRUCTURE, op, "a phase that signals cannot have clusters or replicas", None)
        for op in (op for op in ops if op.operands and op.operands[0] in pads_of(flags[0]) and op.name != "stack"):
            yield _fault(Code.STRUCTURE, op, "the pads belong to the flags", None)


class _Part:
    def __init__(self, phase: Phase) -> None:
        self.number, self.kernel, self.symbolic = phase.number, phase.kernel, SymbolicValues(phase.kernel)
        ops, self._uses = list(phase.kernel.body.walk()), self.symbolic.uses
        self.on_flags = [op for op in ops if uses_flags(op)]
        self.signals, self.waits = [op for op in ops if op.name == "signal_flag"], [*filter(is_flag_wait, ops)]
        self.sites = [site for site in sites_of(phase.kernel, False) if is_peers(site.array)]

    def signals_after(self, access: Op) -> list[Op]:
        """Those that run later in its iteration whenever it does. A copy into a buffer may end at any time."""
        is_running = access.name == "copy_async" and not writes_global(access)
        return [] if is_running else [op for op in self.signals if self._order(access, op) < 0]

    def waits_before(self, access: Op) -> list[Op]:
        """An `after_flag` whose result goes unused is dropped, so the access must use it."""
        needed = {value.op for value in self._uses.sources(access.operands)}
        return [x for x in self.waits if self._order(access, x) > 0 and (x.name == "wait_for_flag" or x in needed)]

    def _order(self, inner: Op, other: Op) -> int:
        """Negative if `inner` lies in an earlier statement of the other's block, positive if a later, and else 0."""
        statement = self._uses.lift(inner, self._uses.block[other])
        return self._uses.position[statement] - self._uses.position[other] if statement else 0


def _rank(query: Query, part: _Part, parts: Sequence[_Part]) -> Rank:
    flags = declaration_of(parts[0].on_flags[0])
    return Rank(query, part.symbolic, flags.operands[1], len(pads_of(flags)))


def _unproved(op: Op, what: str, *notes: tuple[Op, str]) -> Diagnostic:
    help = "give the flags an axis for the rank and for the index of each loop, and compute no position from data"
    return _fault(Code.UNPROVED, op, f"the verifier could not prove {what}", help, *notes)


def _unlike_flags(parts: Sequence[_Part]) -> Iterator[Diagnostic]:
    for part in (part for part in parts if part.on_flags):
        query, pairs = Query(), [(each, each.on_flags[0]) for each in (parts[0], part)]
        first, second = (
            [*map(_rank(query, each, parts).at(op).element, declaration_of(op).operands[2:])] for each, op in pairs
        )
        if len(first) != len(second) or query.find(f"(not {same(first, second)})", []) is not False:
            flags = declaration_of(part.on_flags[0])
            yield _fault(Code.RACE, flags, "the flags must have one shape, on every rank and in every phase", None)
            return


def _raised_twice(parts: Sequence[_Part]) -> Iterator[Diagnostic]:
    signals = [(part, op) for part in parts for op in part.signals]
    for pair in itertools.combinations_with_replacement(signals, 2):
        query, (first, second) = Query(), (op for _, op in pair)
        one, other = (_rank(query, part, parts) for part, _ in pair)
        a, b = one.flag(first), other.flag(second)
        is_again = f"(not {same(one.identity(first), other.identity(first))})" if first is second else "true"
        conditions = [holds(a.happens), holds(b.happens), same(a.position, b.position), is_again]
        found = query.find(every([*conditions, *one.requirements(first)]), a.position)
        if found is True or not (one.is_predictable(a) and other.is_predictable(b)):
            yield _unproved(second if one.is_predictable(a) else first, "that this signal raises flags of its own")
        elif found:
            message = f"the flag {found[1:]} of rank {found[0]} is raised twice, so a wait could pass too early"
            help = "give each signal a flag of its own, as with an axis for the rank that signals"
            yield _fault(Code.RACE, second, message, help, *[(first, "also raises it")] * (first is not second))


def _covers(signal: Instance, wait: Instance) -> str:
    """Whether the wait needs a flag that the signal raises. The positions that either leaves out match any."""
    start, stop = int(not names_a_rank(signal.op)), len(wait.op.operands)
    return same(signal.position[start:stop], wait.position[start:stop])


def _races(parts: Sequence[_Part]) -> Iterator[Diagnostic]:
    sites = [(part, site) for part in parts for site in part.sites]
    for (first, a), (second, b) in itertools.combinations_with_replacement(sites, 2):
        name = memory_name(first.kernel, a.array)
        is_shared = a.is_atomic and b.is_atomic and a.op.attrs.get("scope") == b.op.attrs.get("scope") == "system"
        if name != memory_name(second.kernel, b.array) or not (a.writes or b.writes) or is_shared:
            continue
        query = Query()
        one, other = _rank(query, first, parts), _rank(query, second, parts)
        ours, theirs = one.access(a), other.access(b)
        signals = map(one.flag, first.signals_after(a.op) if first is not second else ())
        waits = [other.flag(op) for op in second.waits_before(b.op)]
        ordered = some(every([one.raises(x), _covers(x, y)]) for x in signals for y in waits)
        conditions = [holds(ours.happens), holds(theirs.happens), same(ours.position, theirs.position)]
        conditions += [f"(distinct {one.rank} {other.rank})", f"(not {ordered})", *one.requirements(a.op)]
        found = query.find(every(conditions), [one.rank, other.rank, *ours.position])
        is_exact = all(each.exact for x in (ours, theirs, *waits) for each in (x.happens, *x.position))
        if found is True or (found and not is_exact):
            yield _unproved(b.op, "that this access follows another rank's", (a.op, "the other"))
        elif found:
            yield _explain(a, b, found, first is second)


def _explain(a: Site, b: Site, found: Sequence[int], is_one_grid: bool) -> Diagnostic:
    does, did = ("updates" if each.is_atomic else "writes" if each.writes else "reads" for each in (b, a))
    element = f"`{b.array.name or 'peers'}{found[2:]}`"
    message = f"rank {found[1]} {does} {element}, which rank {found[0]} {did}, and no flag orders the two"
    if a.is_atomic and b.is_atomic:
        help = 'atomics that two ranks share need `scope="system"`'
    elif is_one_grid:
        help = "give each rank its own elements, or move one of the two to a later grid"
    else:
        help = "`signal` this rank after the earlier access, and `wait_for` that flag before this one"
        help += ", each in the grid iteration of its access, and at a position that exists"
    return _fault(Code.RACE, b.op, message, help, *[(a.op, f"{did} it")] * (a is not b))


def _never_raised(parts: Sequence[_Part]) -> Iterator[Diagnostic]:
    for part, op in ((each, wait) for each in parts for wait in each.waits):
        query, offers = Query(), []
        wait = (waiter := _rank(query, part, parts)).flag(op)
        for earlier, signal in ((each, x) for each in parts[: part.number] for x in each.signals):
            flag = (signaller := _rank(query, earlier, parts)).flag(signal)
            offers += [(signaller, flag)] * signaller.is_predictable(flag)
        found = query.find_unmatched(waiter, wait, offers)
        if found is True or (found and not all(each.exact for each in (wait.happens, *wait.position))):
            yield _unproved(op, "that an earlier grid raises each flag of this wait")
        elif found:
            message = f"rank {found[0]} waits for its flag {found[1:]}, which no earlier grid raises"
            yield _fault(Code.DEADLOCK, op, message, _EARLIER)
