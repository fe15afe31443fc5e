"""The SMT encoding of an operation as some rank runs it, in some iteration of its grid and of the loops around it."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.ranks import MAX_RANKS, declaration_of, names_a_rank
from tiledsl.passes.analysis.ranges import Range
from tiledsl.verifier.footprints import Site
from tiledsl.verifier.iterations import Iteration
from tiledsl.verifier.smt import ANY, ONE, Expression, Input, Problem, literal
from tiledsl.verifier.symbolic_values import SymbolicValues

_BUDGET, _MOST_MILLISECONDS, _MOST_WITNESSES, _PROBE = 2_000_000, 20_000, 256, 1009


class Instance(NamedTuple):
    op: Op
    happens: Expression
    position: tuple[Expression, ...]
    """Of an element or a flag, starting with the rank that has it."""


class Rank(Problem):
    """One rank in one phase. It shares sizes and scalars with the others of its query, but no memory."""

    def __init__(self, query: Query, symbolic: SymbolicValues, rank: Value, count: int) -> None:
        super().__init__(symbolic, {})
        self.lines, self._names = query.lines or self.lines, query.names
        query.lines, self._count, self._is_input = self.lines, count, False
        self.bounds: dict[str, str] = {}
        """By each variable that is its own, the range of that."""
        self.few: set[str] = set()
        """Those that have few values."""
        self.rank = self.inputs[rank] = self.variable("rank", Range(0, count - 1))
        self._iterations: dict[Op, Iteration] = {}
        query.ranks.append(self)

    def variable(self, key: Hashable, known: Range = ANY, exact: bool = True) -> Expression:
        if self._is_input and exact:
            return super().variable(key, known)
        name = self._name((self, key), "(declare-const {} Int)")
        self.few |= {name} if known.high - known.low < MAX_RANKS else set()
        self.bounds[name] = f"(<= {literal(known.low)} {name} {literal(known.high)})"
        return Expression(name, known, exact)

    def _input(self, source: Input) -> Expression:
        outer, self._is_input = self._is_input, True
        found, self._is_input = super()._input(source), outer
        return found

    def uninterpreted(self, label: Hashable, parts: Sequence[Expression]) -> Expression:
        return super().uninterpreted((self, label), parts)

    def at(self, op: Op) -> Iteration:
        if op not in self._iterations:
            self._iterations[op] = Iteration(self, op, 0)
        return self._iterations[op]

    def access(self, site: Site) -> Instance:
        iteration = self.at(site.op)
        at = iteration.any_position(site.op, site.target.shape)
        place, mask = iteration.place(site.target, at), iteration.spread(site.mask, at) if site.mask else ONE
        return Instance(site.op, self.all([iteration.reaches(), place.exists, mask]), place.position)

    def flag(self, op: Op) -> Instance:
        """Any one of those that a signal raises, or that a wait needs."""
        iteration = self.at(op)
        sizes = [literal(self._count), *map(iteration.element, declaration_of(op).operands[2:])]
        position = [*map(iteration.element, op.operands[1:])]
        if op.name != "signal_flag":
            position.insert(0, self.rank)
        elif not names_a_rank(op):
            position.insert(0, self.variable((op, 0)))
        position += [self.variable((op, axis)) for axis in range(len(position), len(sizes))]
        return Instance(op, self.all([iteration.reaches(), *map(self.within, position, sizes)]), tuple(position))

    def raises(self, signal: Instance) -> str:
        """Whether a signal that runs names a flag that exists."""
        sizes = map(self.at(signal.op).element, declaration_of(signal.op).operands[2:])
        return every(map(holds, map(self.within, signal.position[1:], sizes)))

    def identity(self, op: Op) -> list[Expression]:
        """What tells one run of an operation from another."""
        iteration, loops = self.at(op), (x for x in self.symbolic.uses.ancestors(op) if x.name == "for")
        return [self.rank, *iteration.axes, *(iteration.element(loop.regions[0].args[0]) for loop in loops)]

    def is_predictable(self, flag: Instance) -> bool:
        """Whether the rank, the sizes and the indices of its loops alone decide where and whether it runs."""
        uses = self.symbolic.uses
        deciding = [*flag.op.operands[1:], *(value for outer in uses.ancestors(flag.op) for value in controls(outer))]
        is_carried = any(value in self.symbolic.feeds for value in uses.sources(deciding))
        return not is_carried and all(each.exact for each in (flag.happens, *flag.position))

    def requirements(self, op: Op) -> list[str]:
        return [holds(self.at(op).element(x.operands[0])) for x in self.kernel.body.ops if x.name == "require"]


def holds(condition: Expression) -> str:
    return f"(= 1 {condition})"


def every(conditions: Iterable[str]) -> str:
    return f"(and true {' '.join(conditions)})"


def some(conditions: Iterable[str]) -> str:
    return f"(or false {' '.join(conditions)})"


def same(first: Sequence[Expression], second: Sequence[Expression]) -> str:
    return every(f"(= {a} {b})" for a, b in zip(first, second, strict=True))


class Query:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Hashable, str] = {}
        self.ranks: list[Rank] = []

    @property
    def variables(self) -> list[str]:
        return [line.split()[1] for line in self.lines if line.startswith("(declare-const")]

    def _parsed(self, conditions: Sequence[str], numbers: Sequence[Expression]) -> tuple[Any, list[Any], list[Any]]:
        """A solver that knows the ranges of the shared inputs, and z3's terms for both lists."""
        import z3

        texts = [*conditions, *(f"(= 0 {each})" for each in numbers)]
        source, context = "\n".join([*self.lines, *(f"(assert {text})" for text in texts)]), z3.Context()
        parsed, solver = list(z3.parse_smt2_string(source, ctx=context)), _solver(context)
        solver.add(*parsed[: -len(texts)])
        terms = parsed[-len(texts) :]
        return solver, terms[: len(conditions)], [each.arg(1) for each in terms[len(conditions) :]]

    def find(self, condition: str, shown: Sequence[Expression]) -> list[int] | bool:
        """Values of `shown` for which it holds; False if there are none, and True if that cannot be decided."""
        import z3

        ranges = (each for rank in self.ranks for each in rank.bounds.values())
        solver, (formula,), terms = self._parsed([every([condition, *ranges])], shown)
        if (verdict := solver.check(formula)) != z3.sat:
            return verdict != z3.unsat or not all(rank.is_sound for rank in self.ranks)
        return [solver.model().eval(term, model_completion=True).as_long() for term in terms]

    def find_unmatched(self, rank: Rank, wanted: Instance, offers: Sequence[tuple[Rank, Instance]]) -> list[int] | bool:
        """As `find`, for a position of `wanted` that no run of any of `offers` has.

        z3 is unreliable on quantifiers, so this instantiates them by counterexample: it picks a position, finds the run
        that has it, generalizes that run to a function of the position, and excludes all that the function serves.
        """
        import z3

        conditions = [every([holds(wanted.happens), *rank.bounds.values(), *rank.requirements(wanted.op)])]
        conditions += [
            every([holds(offer.happens), same(offer.position, wanted.position), *other.bounds.values()])
            for other, offer in offers
        ]
        count, numbers = len(wanted.position), [x for each in (wanted, *(y for _, y in offers)) for x in each.position]
        solver, (first, *matches), terms = self._parsed(conditions, numbers)
        own = [[z3.Int(name, solver.ctx) for name in other.bounds] for other, _ in offers]
        names = {name for other, _ in offers for name in other.bounds}
        given = [z3.Int(name, solver.ctx) for name in self.variables if name not in names]
        solver.add(first)
        for _ in range(_MOST_WITNESSES):
            if (verdict := solver.check()) != z3.sat:
                return verdict != z3.unsat or not rank.is_sound
            model, undecided = solver.model(), False
            fixed = [each == model.eval(each, model_completion=True) for each in given]
            for number, (match, variables) in enumerate(zip(matches, own, strict=True), 1):
                (inner := _solver(solver.ctx)).add(match, *fixed)
                if (verdict := inner.check()) == z3.sat:
                    axes = list(zip(terms[number * count :], terms[:count], strict=False))
                    witness = _generalized(variables, offers[number - 1][0].few, axes, inner.model())
                    solver.add(z3.Not(z3.substitute(match, *witness)))
                    break
                undecided |= verdict != z3.unsat
            else:
                return undecided or [model.eval(term, model_completion=True).as_long() for term in terms[:count]]
        return True


def _solver(context: Any) -> Any:
    import z3

    solver = z3.SimpleSolver(ctx=context)
    solver.set("rlimit", _BUDGET, "timeout", _MOST_MILLISECONDS)
    return solver


def _generalized(
    variables: Sequence[Any], few: Container[str], axes: Sequence[tuple[Any, Any]], model: Any
) -> list[tuple[Any, Any]]:
    """Each variable with its value in the model, except that on each axis one follows the wanted position.

    That is the one with the largest slope there, among those with many values if there are any.
    """
    import z3

    def value(term: Any) -> int:
        return int(model.eval(term, model_completion=True).as_long())

    def slope(term: Any, along: Any) -> int:
        """0 unless it looks linear."""
        near, far = (value(z3.substitute(term, (along, along + step))) - value(term) for step in (1, _PROBE))
        return near if far == near * _PROBE else 0

    constants = [(each, z3.IntVal(value(each), each.ctx)) for each in variables]
    found = list(constants)
    for offered, wanted in axes:
        slopes = {
            n: own for n, each in enumerate(variables) if found[n] is constants[n] and (own := slope(offered, each))
        }
        ranked = sorted((str(variables[n]) not in few, abs(own), n) for n, own in slopes.items())
        for *_, n in ranked[-1:]:
            found[n] = variables[n], constants[n][1] + (wanted - z3.substitute(offered, *found)) / slopes[n]
    return found
