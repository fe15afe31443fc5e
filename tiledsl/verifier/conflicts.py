"""The SMT query for whether two grid iterations collide on an array, for given inputs or for all.

Each of the two picks one access, one iteration of the loops around it, and one element of its tile. They collide if
both pick the same element and the first writes it. So the query grows with the accesses, and not with the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import Number, Value
from tiledsl.ir.table import is_serial_loop
from tiledsl.passes.analysis.ranges import Range
from tiledsl.verifier.footprints import Site
from tiledsl.verifier.iterations import Iteration, Place
from tiledsl.verifier.report import Counterexample, related
from tiledsl.verifier.smt import ONE, ZERO, Expression, Input, Problem, literal
from tiledsl.verifier.symbolic_values import SymbolicValues
from tiledsl.verifier.terms import TooLong

_BUDGET = 1_000_000
"""In z3's resource units, so that the answer is the same on every machine. Real kernels take under 50,000."""
_MOST_MILLISECONDS = 20_000
"""A fallback, since z3's resource count misses some of its work on nonlinear arithmetic."""


class Answer(NamedTuple):
    verdict: Literal["proved", "unrefuted", "refuted", "unknown"]
    """`unrefuted` means no collision under an unchecked guess, such as that a release orders two accesses."""
    inputs: tuple[Input, ...]
    """The inputs that the verdict depends on."""
    collision: Diagnostic | None = None
    """Its message gives the integer inputs at which it happens."""


def find_collision(symbolic: SymbolicValues, sites: Sequence[Site], given: Mapping[Input, Number]) -> Answer:
    """`sites` access one array, at positions that do not come from memory."""
    try:
        # Try without the stored values first. That decides most queries, and the answer then holds for more calls.
        answer = _Query(Problem(symbolic, given), sites, with_values=False).solve()
        if answer.verdict in ("proved", "unrefuted"):
            return answer
        return _Query(Problem(symbolic, given), sites, with_values=True).solve()
    except (TooLong, RecursionError):
        return Answer("unknown", tuple(given))


def _is_fenced(site: Site, order: str, symbolic: SymbolicValues) -> bool:
    """Whether a release may follow the access, or an acquire precede it."""
    uses, sign = symbolic.uses, 1 if order == "release" else -1
    loops = [op for op in uses.ancestors(site.op) if is_serial_loop(op)]
    return any(
        sign * (position - uses.position[site.op]) >= 0 or any(uses.within(op, loop) for loop in loops)
        for op, position in uses.position.items()
        if op.attrs.get("order") in (order, "acq_rel") and op.attrs["scope"] != "block"
    )


class _Access(NamedTuple):
    site: Site
    iteration: Iteration
    place: Place
    happens: Expression
    value: Expression | None
    """What a plain store writes."""

    @property
    def is_exact(self) -> bool:
        return all(each.exact for each in (self.happens, *self.place.position))


class _Query:
    def __init__(self, problem: Problem, sites: Sequence[Site], with_values: bool) -> None:
        self._problem = problem
        writers = [site for site in sites if site.writes]
        self._sides = [[self._access(s, side, with_values) for s in each] for side, each in enumerate((writers, sites))]
        self._picks = [problem.variable(("pick", n), Range(0, len(each) - 1)) for n, each in enumerate(self._sides)]
        conditions = list(self._conditions())
        problem.lines += [f"(assert {condition})" for condition in conditions]

    def _access(self, site: Site, side: int, with_values: bool) -> _Access:
        op, ref, iteration = site.op, site.target, Iteration(self._problem, site.op, side)
        at = iteration.any_position((side, op), ref.shape)
        place = iteration.place(ref, at)
        mask = iteration.spread(site.mask, at) if site.mask else ONE
        is_store = with_values and site.writes and not site.is_atomic
        value = iteration.spread(op.operands[op.name == "store"], at) if is_store else None
        return _Access(site, iteration, place, self._problem.all([iteration.reaches(), place.exists, mask]), value)

    def _picked(self, part: Callable[[_Access], Expression | bool]) -> list[str]:
        """For each of the two grid iterations, `part` of the access that it picks."""
        found = []
        for pick, accesses in zip(self._picks, self._sides, strict=True):
            parts = [literal(x) if isinstance(x := part(access), bool) else x for access in accesses]
            cases = "".join(f"(ite (= {pick} {number}) {each} " for number, each in enumerate(parts[:-1]))
            found.append(f"{cases}{parts[-1]}{')' * (len(parts) - 1)}")
        return found

    def _both(self, part: Callable[[_Access], Expression | bool]) -> str:
        return "(= 1 {} {})".format(*self._picked(part))

    def _conditions(self) -> Iterator[str]:
        problem, (first, second) = self._problem, (accesses[0].iteration for accesses in self._sides)
        yield from (f"(= 1 {first.element(op.operands[0])})" for op in problem.kernel.body.ops if op.name == "require")
        yield self._both(lambda access: access.happens)
        # Every block runs the code outside the grid, so that code counts as part of any other iteration.
        yield f"(or false {' '.join(f'(distinct {i} {j})' for i, j in zip(first.axes, second.axes, strict=True))})"
        if any(access.place.array.made_by("restride") for access in self._sides[1]):
            starts = self._picked(lambda access: access.iteration.first_byte(access.place))
            widths = self._picked(lambda access: literal(access.place.array.dtype.itemsize))
            yield from (f"(< {starts[side]} (+ {starts[1 - side]} {widths[1 - side]}))" for side in (0, 1))
        else:
            for axis in range(len(self._sides[0][0].place.position)):
                yield "(= {} {})".format(*self._picked(lambda access, axis=axis: access.place.position[axis]))  # type: ignore[misc]
        yield f"(not {self._both(lambda access: access.site.is_atomic)})"
        # Whether an acquire observes a release depends on memory, so accesses that they may order are left out.
        releases = self._picked(lambda access: _is_fenced(access.site, "release", problem.symbolic))
        acquires = self._picked(lambda access: _is_fenced(access.site, "acquire", problem.symbolic))
        yield from (f"(not (= 1 {releases[side]} {acquires[1 - side]}))" for side in (0, 1))
        problem.is_sound &= not any(_is_fenced(access.site, "acquire", problem.symbolic) for access in self._sides[1])
        same = "(= {} {})".format(*self._picked(lambda access: access.value or ZERO))
        yield f"(not (and {self._both(lambda access: access.value is not None)} {same}))"

    def solve(self) -> Answer:
        import z3

        problem, context = self._problem, z3.Context()
        inputs = tuple(problem.inputs)

        def check(*extra: str) -> tuple[object, z3.Solver]:
            solver = z3.SimpleSolver(ctx=context)
            solver.set("rlimit", _BUDGET, "timeout", _MOST_MILLISECONDS)
            solver.from_string("\n".join([*problem.lines, *extra]))
            return solver.check(), solver

        if check()[0] == z3.unsat:
            return Answer("proved" if problem.is_sound else "unrefuted", inputs)
        accesses = (access for side in self._sides for access in side)
        shown = [*self._picks, *(x for a in accesses for x in (*a.iteration.axes, *a.place.position))]
        names = {x.text: f"shown{n}" for n, x in enumerate((*shown, *problem.inputs.values()))}
        copies = (f"(declare-const {name} Int) (assert (= {name} {text}))" for text, name in names.items())
        found, solver = check(f"(assert {self._both(lambda access: access.is_exact)})", *copies)
        if found != z3.sat:
            return Answer("unknown", inputs)

        def number(x: Expression) -> int:
            return int(solver.model().eval(z3.Int(names[x.text], context), model_completion=True).as_long())

        integers = (v for v in problem.inputs if isinstance(v, Value) and not v.dtype.is_float)
        call = Counterexample({value.name or "": number(problem.inputs[value]) for value in integers}, {})
        return Answer("refuted", inputs, call.annotate(self._explain(number)))

    def _explain(self, number: Callable[[Expression], int]) -> Diagnostic:
        first, second = (accesses[number(pick)] for pick, accesses in zip(self._picks, self._sides, strict=True))
        ours, theirs = (f"iteration {[*map(number, each.iteration.axes)]}" for each in (first, second))
        name, index = first.site.array.name or "scratch", [*map(number, first.place.position)]
        element = (
            f"element {index} of a view of `{name}`" if first.place.array.made_by("restride") else f"`{name}{index}`"
        )
        verb = "also writes" if second.site.writes else "reads"
        help = "iterations run in any order; index by every axis of the grid, or use an atomic"
        if not second.site.writes:
            help = "iterations run in any order; mask what the load does not need, write elsewhere, or use an atomic"
        if not second.iteration.in_grid:
            theirs, help = "code outside the grid", "every block runs that code; pass the value in an array of its own"
        message = f"{ours} of the grid writes {element}, which {theirs} {verb}"
        return Diagnostic(
            Code.OWNERSHIP, message, first.site.op.location, help, related((second.site.op, f"{verb} it"))
        )
