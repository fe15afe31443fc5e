"""The launch-time ownership check: no two grid iterations collide at this call's sizes and scalars.

Most kernels are proved once, for every call, by their footprints. For the rest the SMT solver (z3) is asked about each
call. When an input changes between calls, it first tries a proof for every value of that input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.nodes import KernelIR, Number, Value
from tiledsl.ir.phases import is_phased
from tiledsl.passes.phases.split import split
from tiledsl.verifier.conflicts import Answer, find_collision
from tiledsl.verifier.footprints import Site
from tiledsl.verifier.ownership import unproved_sites
from tiledsl.verifier.report import Counterexample
from tiledsl.verifier.smt import LARGEST_FREE, Input
from tiledsl.verifier.symbolic_values import SymbolicValues

_MOST_REMEMBERED = 4096


class Ownership:
    """Accesses whose indices are loaded from memory are left to the interpreter and the emulator."""

    def __init__(self, kernel: KernelIR) -> None:
        grids = [phase.kernel for phase in split(kernel)] if is_phased(kernel) else [kernel]
        self._arrays = [_Array(each, sites) for each in grids for sites in unproved_sites(each)]

    def __bool__(self) -> bool:
        """Whether a call has anything to check."""
        return bool(self._arrays)

    def check(self, given: Mapping[Input, Number]) -> set[Input]:
        """Raise on a collision. Otherwise give the inputs whose values the proof depends on."""
        return {each for array in self._arrays for each in array.check(given)}

    def check_every_call(self) -> None:
        """Rule out a collision at any size. An exported kernel needs this: its launcher checks only its asserts."""
        for array in self._arrays:
            if collision := array.ask({}).collision:
                help = "an exported kernel must be safe at every size it accepts, so exclude these with an `assert`"
                raise Error([replace(collision, help=help)])


class _Array:
    def __init__(self, kernel: KernelIR, sites: Sequence[Site]) -> None:
        self._kernel, self._sites = kernel, sites
        self._safe: dict[tuple[tuple[Input, ...], tuple[Input, ...]], set[tuple[Number, ...]]] = {}
        """By the inputs that a proof fixed and those that it left free: the fixed values at which it holds."""
        self._latest: dict[Input, Number] = {}
        self._tried: set[frozenset[Input]] = set()

    def ask(self, given: Mapping[Input, Number]) -> Answer:
        return find_collision(SymbolicValues(self._kernel), self._sites, given)

    def check(self, given: Mapping[Input, Number]) -> tuple[Input, ...]:
        for (fixed, free), values in reversed(list(self._safe.items())):
            if tuple(given[each] for each in fixed) in values and _may_be_free(free, given):
                return fixed
        free = next(reversed(self._safe), ((), ()))[1]
        changed = [each for each, number in self._latest.items() if given[each] != number and isinstance(each, Value)]
        attempts = dict.fromkeys((tuple(dict.fromkeys((*free, *changed))), free))
        for wider in attempts:
            if wider and frozenset(wider) not in self._tried and _may_be_free(wider, given):
                answer = self.ask({each: number for each, number in given.items() if each not in wider})
                if answer.verdict in ("proved", "unrefuted"):
                    return self._remember(answer, wider, given)
        if (answer := self.ask(given)).collision:
            raise Error([answer.collision])
        if answer.verdict == "unknown" and (collision := self._interpret(given)):
            raise Error([collision])
        self._tried.update(map(frozenset, attempts))
        return self._remember(answer, (), given)

    def _remember(self, answer: Answer, free: tuple[Input, ...], given: Mapping[Input, Number]) -> tuple[Input, ...]:
        self._latest = {each: given[each] for each in answer.inputs if each not in self._kernel.indices}
        fixed = tuple(each for each in self._latest if each not in free)
        values = self._safe.setdefault((fixed, free), set())
        if len(values) >= _MOST_REMEMBERED:
            values.clear()
        values.add(tuple(given[each] for each in fixed))
        return fixed

    def _interpret(self, given: Mapping[Input, Number]) -> Diagnostic | None:
        """The interpreter may decide what z3 cannot, such as an index computed in floats."""
        from tiledsl.verifier.counterexamples import first_collision  # A proof need not load the interpreter.

        if self._kernel.indices:
            return None
        sizes = {name: int(given[size]) for name, size in self._kernel.sizes.items()}
        scalars = {param.name or "": given[param] for param in self._kernel.params if param in given}
        found = first_collision(self._kernel, [Counterexample(sizes, scalars)], self._sites, Code.OWNERSHIP)
        return found and found[1]


def _may_be_free(inputs: Sequence[Input], given: Mapping[Input, Number]) -> bool:
    return all(isinstance(given[each], float) or abs(given[each]) <= LARGEST_FREE for each in inputs)
