"""Race freedom in global memory: an element belongs to one grid iteration, and within it to one role at a time.

    grid m in tiles(M, 128) { store(y[m], ...) }              proved by footprints: the rows of `y` differ
    grid i in N { store(y[0], load(x[i])) }                   refuted, with a counterexample
    grid i in N { store(y[load(places[i])], load(x[i])) }     unknown: it depends on the data

Conflicting accesses go to `footprints` first, then to the SMT solver (`conflicts`), and what is still unproved to the
search for a counterexample. Two roles' accesses are also safe if a pipeline transfer orders them (happens-before).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.types import TileType
from tiledsl.passes.analysis.def_use import reachable
from tiledsl.passes.analysis.producers import filled_pipeline, pipeline_of
from tiledsl.verifier.footprints import Footprints, Site, equalities_around, sites_of
from tiledsl.verifier.programs import QUEUE_OPERATIONS
from tiledsl.verifier.report import Property, Report, related, unproved
from tiledsl.verifier.symbolic_values import SymbolicValues
from tiledsl.verifier.terms import TooLong

OWNERSHIP, ROLE_RACES = "ownership", "global memory between roles"
_ASSUMPTIONS = (
    "a written array overlaps neither itself nor part of another argument, which the launcher checks",
    "no index is divided by 0",
    "no index overflows",
)
_BOUNDED = ("sizes and integer arguments are below 2^31",)
_MOST_PAIRS = 20_000
Pair = tuple[Site, Site]


def check_ownership(kernel: KernelIR) -> Report:
    sites, symbolic = sites_of(kernel), SymbolicValues(kernel)
    doubts = list(_unproved_pairs(symbolic, sites))
    static = (site for site in sites if not depends_on_data(site, symbolic))
    proved = []
    for group in _by_array(static, {a.array for a, _ in doubts}):
        from tiledsl.verifier.conflicts import find_collision  # A proof by footprints need not load NumPy.

        proved += [group] * (find_collision(symbolic, group, {}).verdict == "proved")
    left = (pair for pair in doubts if not any(pair[0] in group and pair[1] in group for group in proved))
    return _judge(symbolic, OWNERSHIP, left, _ASSUMPTIONS + _BOUNDED * bool(proved))


def unproved_sites(kernel: KernelIR) -> list[list[Site]]:
    """By array, the accesses whose indices are not loaded from memory, and whose footprints may overlap."""
    sites, symbolic = sites_of(kernel), SymbolicValues(kernel)
    static = [site for site in sites if not depends_on_data(site, symbolic)]
    try:
        return _by_array(static, {a.array for a, _ in _unproved_pairs(symbolic, static)})
    except TooLong:
        return _by_array(static, {site.array for site in static})


def _by_array(sites: Iterable[Site], arrays: Container[Value]) -> list[list[Site]]:
    groups: dict[Value, list[Site]] = {}
    for site in sites:
        groups.setdefault(site.array, []).append(site)
    return [group for array, group in groups.items() if array in arrays and any(site.writes for site in group)]


def _unproved_pairs(symbolic: SymbolicValues, sites: Sequence[Site]) -> Iterator[Pair]:
    footprints = Footprints(symbolic)

    def is_safe(pair: Pair) -> bool:
        in_grid = (any(outer.name == "grid" for outer in symbolic.uses.ancestors(site.op)) for site in pair)
        return footprints.iterations_keep_apart(*pair) and all(in_grid)

    return _doubts(_conflicts(sites), is_safe)


def check_role_races(kernel: KernelIR) -> Report:
    sites = sites_of(kernel) if kernel.roles else []
    pairs = [(a, b) for a, b in _conflicts(sites) if a.role is not b.role or a.replicas > 1]
    if not pairs:
        return Report((Property(ROLE_RACES, "proved"),))
    symbolic = SymbolicValues(kernel)
    footprints = Footprints(symbolic)

    def is_safe(pair: Pair) -> bool:
        a, b = pair
        if a.role is b.role and _replica_of(a, symbolic) & _replica_of(b, symbolic):
            return True
        replicas = itertools.product(range(a.replicas), range(b.replicas))
        distinct = ((i, j) for i, j in replicas if a.role is not b.role or i != j)
        apart = all(footprints.keep_apart_within_iteration(a, i, b, j) for i, j in distinct)
        return apart or _happens_before(a, b, symbolic) or _happens_before(b, a, symbolic)

    return _judge(symbolic, ROLE_RACES, _doubts(pairs, is_safe), _ASSUMPTIONS)


def _conflicts(sites: Sequence[Site]) -> Iterator[Pair]:
    for group in _by_array(sites, {site.array for site in sites}):
        pairs = itertools.combinations_with_replacement(group, 2)
        yield from itertools.islice((pair for pair in pairs if pair[0].conflicts_with(pair[1])), _MOST_PAIRS + 1)


def _doubts(pairs: Iterable[Pair], is_safe: Callable[[Pair], bool]) -> Iterator[Pair]:
    """The pairs that are not proved safe. Their number is quadratic, so those past a limit count as unproved."""
    return (pair for number, pair in enumerate(pairs) if number >= _MOST_PAIRS or not is_safe(pair))


def _replica_of(site: Site, symbolic: SymbolicValues) -> set[Value | int]:
    """Values that `replica()` must equal for the access to run, and on which all replicas agree."""
    found: set[Value | int] = set()
    for pair in equalities_around(site.op, symbolic):
        for mine, due in pair, pair[::-1]:
            own = (v for v in symbolic.uses.sources([due]) if v.made_by("replica") or symbolic.is_unshared(v))
            if mine.made_by("replica") and len(symbolic.loops_around(due)) <= 1 and not any(own):
                found.add(due if due.constant is None else int(due.constant))
    return found


def _grid_body(site: Site) -> Block | None:
    grids = [op for op in site.role.regions[0].ops if op.name == "grid"] if site.role else []
    return grids[0].regions[0] if grids and site.op in grids[0].walk() else None


def _happens_before(first: Site, second: Site, symbolic: SymbolicValues) -> bool:
    """Happens-before: whether each grid iteration has a chain of transfers from one access to the other."""
    position, roles = symbolic.uses.position, symbolic.kernel.roles
    if not (_grid_body(first) and _grid_body(second) and first.role) or first.role is second.role:
        return False

    def transfers(role: Op) -> Iterator[tuple[Op, Op]]:
        """The role's only `commit` of a pipeline, with another's only `wait`, if both run once in every iteration."""
        for commit in (op for op in role.walk() if op.name == "commit"):
            sent, name = _only_step(role, pipeline_of(commit), ("commit",), symbolic), pipeline_of(commit)
            received = (_only_step(other, name, ("wait", "skip"), symbolic) for other in roles if other is not role)
            yield from ((commit, wait) for wait in received if sent and wait)

    def role_of(op: Op) -> Op:
        return [*symbolic.uses.ancestors(op)][-1]

    def follows(commit: Op) -> bool:
        done = _completion(first.op, pipeline_of(commit), symbolic)
        return done is not None and position[done] < position[commit]

    waits = reachable(
        (wait for commit, wait in transfers(first.role) if follows(commit)),
        lambda wait: [
            later
            for commit, later in transfers(role_of(wait))
            if position[wait] < position[commit] and role_of(wait).attrs["replicas"] == 1
        ],
    )
    return any(role_of(wait) is second.role and position[wait] < position[second.op] for wait in waits)


def _only_step(role: Op, pipeline: str, names: Sequence[str], symbolic: SymbolicValues) -> Op | None:
    """The role's one such step, if it stands directly in the grid."""
    found = [op for op in role.walk() if op.name in names and pipeline_of(op) == pipeline]
    parent = symbolic.uses.parent[found[0]] if len(found) == 1 else None
    return found[0] if parent and parent.name == "grid" else None


def _completion(access: Op, pipeline: str, symbolic: SymbolicValues) -> Op | None:
    """The statement after which a `commit` of the pipeline tells its readers that the access is complete."""
    if access.name != "copy_async":
        return access
    if (filled := filled_pipeline(access)) is not None:
        return access if filled == pipeline else None
    uses = symbolic.uses
    return next(
        (op for op in uses.users[access.result] if op.name == "await" and uses.block[op] is uses.block[access]), None
    )


def _may_be_ordered(site: Site, symbolic: SymbolicValues) -> bool:
    """Whether its role can signal to another between the access and the end of the iteration."""
    body, uses = _grid_body(site), symbolic.uses
    if not body or not (top := uses.lift(site.op, body)):
        return True
    later = (op for each in body.ops[body.ops.index(top) :] for op in each.walk())
    return any(op.name in (*QUEUE_OPERATIONS, "pass_turn") for op in later) or site.op.name == "copy_async"


def depends_on_data(site: Site, symbolic: SymbolicValues) -> bool:
    uses, masks = symbolic.uses, [site.mask] if site.mask else []
    sources = uses.sources([site.target, *masks, *(v for outer in uses.ancestors(site.op) for v in controls(outer))])
    return any(isinstance(v.type, TileType) and (v.made_by("load") or symbolic.is_unshared(v)) for v in sources)


def _judge(symbolic: SymbolicValues, name: str, doubts: Iterator[Pair], assumptions: tuple[str, ...]) -> Report:
    by_array: dict[Value, list[Pair]] = {}
    for pair in doubts:
        by_array.setdefault(pair[0].array, []).append(pair)
    report, diagnostics = Property(name, "unknown" if by_array else "proved", assumptions), []
    for pairs in by_array.values():
        from tiledsl.verifier.counterexamples import Calls, first_collision  # A proof need not load the interpreter.

        plain = (pair for pair in pairs if not any(depends_on_data(site, symbolic) for site in pair))
        if name == ROLE_RACES:
            plain = (pair for pair in plain if not any(_may_be_ordered(site, symbolic) for site in pair))
        calls, code = Calls(symbolic).across_the_grid(), Code.RACE if name == ROLE_RACES else Code.OWNERSHIP
        if found := first_collision(symbolic.kernel, calls, itertools.chain(*plain), code):
            report = Property(name, "refuted", assumptions, report.witness or found[0])
        diagnostics.append(found[1] if found else _doubt(pairs[0], name, symbolic))
    return Report((report,), tuple(diagnostics))


def _doubt(pair: Pair, name: str, symbolic: SymbolicValues) -> Diagnostic:
    first, second = sorted(pair, key=lambda site: not site.writes)
    parties = "iterations of the grid" if name == OWNERSHIP else "roles or replicas"
    message = f"cannot prove that {parties} keep to their own elements of `{first.array.name or 'scratch'}`"
    if any(depends_on_data(site, symbolic) for site in pair):
        help = "which elements are touched depends on values in memory, so it is for the caller to keep them apart"
    elif name == OWNERSHIP:
        help = "the proof needs each axis of the grid to move some index by at least the width that is touched"
    else:
        help = "the proof needs separate elements, or one transfer in each iteration between the two accesses"
    notes = related((second.op, "the other access")) if second is not first else ()
    return unproved(message, first.op.location, help, notes)
