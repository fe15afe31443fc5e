"""Selecting what runs a call without measuring: the choices, tiles, cluster and split that the cost model prefers."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tiledsl import cache
from tiledsl.diagnostics import Code, Error, error
from tiledsl.integers import size_class
from tiledsl.ir.phases import is_phased
from tiledsl.jit.choices import MAX_COMBINATIONS, Candidate, Choices
from tiledsl.jit.options import Options
from tiledsl.jit.sizes import LARGE, pitches_of, sizes_of, typical_sizes
from tiledsl.jit.stored import COMPILER_LOCK, assembler_version
from tiledsl.targets import Target

if TYPE_CHECKING:
    from tiledsl.passes.scheduler.autotile import Menus, Variant
    from tiledsl.passes.scheduler.cost_model import Call

_MAX_COMPILED, _MAX_REFUSED = 3, 12
"""Attempts after a spill, which only ptxas can tell, and after a kernel that does not fit."""
_TOLERATED_SLOWDOWN = 1.05
"""The next variant is seldom faster than one that spills a few registers."""
_UNROLLED_SIZES = (16, 32, 64, 128, 256)
_MOST_UNROLLED_DOTS = 4
"""Planning a kernel takes far longer as its dots multiply."""


class Selector:
    """`sms` is as `Target.cluster_sms`. With `described`, some arguments have no sizes."""

    def __init__(self, choices: Choices, described: bool, target: Target, options: Options, sms: Sequence[int]) -> None:
        self.choices, self._described, self._target, self._options, self._sms = choices, described, target, options, sms

    def _accepts(self, candidate: Candidate) -> bool:
        return self._described or candidate.specialization.accepts(self.choices.arguments)

    def _bases(self) -> list[Candidate]:
        """Combinations that the kernel refuses, by an assert or by its size, are passed over."""
        choices = self.choices
        if not choices.autos:
            return list({each.specialization: each for each in choices.combinations() if self._accepts(each)}.values())
        fixed = (
            {n: pick for n, pick in each.picks.items() if n not in choices.autos} for each in choices.combinations()
        )
        return [each for picks in fixed for each in itertools.islice(filter(self._accepts, choices.sized(picks)), 1)]

    def best(self) -> Candidate | None:
        """None if the kernel takes no pick, or the compiler none, so that any gives the error."""
        choices, constraints = self.choices, self._options.constraints
        if constraints.plan and choices.autos:
            return self._as_planned()
        if not (bases := self._bases()):
            return None
        sizes = {name: size_class(size) for name, size in self._sizes(bases).items()}
        about = sizes, pitches_of(choices.arguments), self._sms, constraints, self._options.debug
        key = (
            *(each.specialization for each in bases),
            self._target.name,
            *choices.options,
            repr(about[:3]),
            *about[3:],
        )
        known, digests = choices.specializations.selected, [each.specialization.digest for each in bases]

        def remembered(name: str | None) -> Candidate | None:
            if name and (stored := cache.read("choice", name)):
                known[key] = stored[0], {n: tuple(x) if isinstance(x, list) else x for n, x in stored[1].items()}
            if key in known and (found := choices.traced(known[key][0])) and self._accepts(found):
                return found._replace(changes=known[key][1])
            return None

        name = None
        if key not in known and cache.is_enabled() and None not in digests:
            name = cache.key_of(digests, [each.picks for each in bases], self._target, about, assembler_version())
        if best := remembered(name):
            return best
        with COMPILER_LOCK, cache.making(name) if name else contextlib.nullcontext():
            if best := remembered(name):
                return best
            if best := self._fastest(bases):
                known[key] = best.picks, best.changes
            if best and name:
                cache.write("choice", name, known[key])
            return best

    def _as_planned(self) -> Candidate | None:
        sizes = {each.name: each.size for each in self._options.constraints.plan.sizes}
        if missing := [name for name in self.choices.autos if name not in sizes]:
            message = f"the pinned plan does not fit: it gives no size for `{missing[0]}`, which is `tile.auto`"
            raise error(
                Code.CONSTRAINTS, message, help=f"pass the size that it was saved with, as in `{missing[0]}=128`"
            )
        given = {name: sizes[name] for name in self.choices.autos}
        rest = Choices(self.choices.specializations, {**self.choices.values, **given}, self.choices.arguments)
        best = Selector(rest, self._described, self._target, self._options, self._sms).best()
        return self.choices.candidate({**dict.fromkeys(rest.options, 0), **(best.picks if best else {}), **given})

    def _sizes(self, bases: Sequence[Candidate]) -> dict[str, int]:
        kernels = [each.specialization.kernel for each in bases]
        given = {name: size for kernel in kernels for name, size in sizes_of(kernel, self.choices.arguments).items()}
        return {name: n for kernel in kernels for name, n in typical_sizes(kernel).items() if n < LARGE} | given

    def _call(self, bases: Sequence[Candidate]) -> Call:
        from tiledsl.passes.scheduler.cost_model import Call

        return Call(self._sizes(bases), pitches_of(self.choices.arguments), self._sms)

    def _menus(self, base: Candidate) -> Menus | None:
        """None if there is nothing to rank."""
        from tiledsl.passes.scheduler.autotile import Family, Menus
        from tiledsl.passes.scheduler.manual import is_hand_scheduled

        choices, kernel, constraints = self.choices, base.specialization.kernel, self._options.constraints
        if (
            constraints.plan
            or is_phased(kernel)
            or is_hand_scheduled(kernel)
            or not any(op.name == "grid" for op in kernel.body.ops)
        ):
            return None
        if not choices.autos and not any(op.name == "dot" for op in kernel.body.walk()):
            return None
        known, key = (
            choices.specializations.menus,
            (base.specialization, *choices.options, self._target.name, constraints),
        )
        if key not in known:
            family = Family(
                kernel,
                self._target,
                {name: base.picks[name] for name in choices.autos},
                lambda sizes: ((found := choices.resized(base, sizes)) and found.specialization.kernel) or None,
                constraints.fast_math,
            )
            known[key] = Menus(family, self._target, constraints, may_split=bool(choices.options))
        menus: Menus = known[key]
        return menus

    def _each_structure(self, base: Candidate) -> list[Candidate]:
        """A size that changes the kernel's operations, as that of a sort does, is ranked as a `tile.choice` is."""
        free = menus.facts.family.free if self.choices.autos and (menus := self._menus(base)) else self.choices.autos
        names = [name for name in self.choices.autos if name not in free]
        found = self._at_sizes(base, names, _UNROLLED_SIZES) or [base]
        if names and min(map(_count_dots, found)) >= _UNROLLED_SIZES[0]:  # It counts matmuls, as a batch axis does.
            found = self._at_sizes(base, names, (1, 2, 4, 8)) or found
        most = max(min(map(_count_dots, found)), _MOST_UNROLLED_DOTS)
        return [each for each in found if _count_dots(each) <= most]

    def _at_sizes(self, base: Candidate, names: Sequence[str], sizes: Sequence[int]) -> list[Candidate]:
        options = [list(sizes) for _ in names]
        while math.prod(map(len, options)) > MAX_COMBINATIONS // 8:
            max(options, key=len).pop(0)
        found = (
            self.choices.resized(base, dict(zip(names, each, strict=True))) for each in itertools.product(*options)
        )
        return [each for each in found if each and self._accepts(each)]

    def _built(self, base: Candidate, variant: Variant) -> Candidate | None:
        found = self.choices.resized(base, variant.sizes)
        return found._replace(changes=variant.changes) if found and self._accepts(found) else None

    def _from_menu(self, base: Candidate, call: Call) -> Candidate:
        # A cluster or a split suits only some sizes.
        is_sized = self.choices.autos or all(name in call.sizes for name in base.specialization.kernel.sizes)
        menus = self._menus(base) if is_sized else None
        return (menus and self._built(base, menus.pick(_rounded(call, menus.is_exact)))) or base

    def ranked(self) -> Iterator[Candidate]:
        """From the fastest at the call's very sizes, as far as the model tells them apart."""
        with COMPILER_LOCK:
            bases = [each for base in self._bases() for each in self._each_structure(base)]
        if len(bases) != 1 or is_phased(bases[0].specialization.kernel):
            yield from self._by_plan(bases)
        elif self.choices.autos and (menus := self._menus(bases[0])):
            yield from filter(None, (self._built(bases[0], each) for each in menus.ranked(self._call(bases))))

    def contenders(self, within: float) -> list[Variant]:
        """For a kernel with `tile.auto`, the variants that may take up to so many times as long as the best."""
        bases = self._bases()[:1] if self.choices.autos else []
        return [
            each for base in bases if (menus := self._menus(base)) for each in menus.ranked(self._call(bases), within)
        ]

    def _by_plan(self, bases: Sequence[Candidate]) -> Iterator[Candidate]:
        from tiledsl.passes.scheduler.ranking import fastest_kernel

        call = self._call(bases)
        if any(is_phased(each.specialization.kernel) for each in bases):
            yield from self._by_lowering(bases, call)
            return
        with COMPILER_LOCK:
            left = {each.specialization.kernel: each for each in (self._from_menu(base, call) for base in bases)}
        while left:
            with COMPILER_LOCK:
                wanted = {kernel: each.changes for kernel, each in left.items()}
                found = fastest_kernel(wanted, _rounded(call), self._target, self._options.constraints)
            if not found:  # The model does not rank kernels that have their own schedule.
                yield from left.values()
                return
            yield left.pop(found[0])._replace(changes=found[1])

    def _by_lowering(self, bases: Sequence[Candidate], call: Call) -> list[Candidate]:
        """Kernels of several grids, each as one launch and as separate ones."""
        from tiledsl.passes.scheduler.manual import is_hand_scheduled
        from tiledsl.passes.scheduler.phases import ranked_lowerings

        constraints, found = self._options.constraints, list[tuple[float, Candidate]]()
        is_open = not constraints.plan and (len(bases) > 1 or not constraints.launches)
        with COMPILER_LOCK:
            for base in bases if is_open else ():
                if not is_hand_scheduled(kernel := base.specialization.kernel):
                    ranked = ranked_lowerings(kernel, self._target, constraints, _rounded(call))
                    found += [(seconds, base._replace(changes={"launches": name})) for seconds, name in ranked]
        return [each for _, each in sorted(found, key=lambda each: each[0])] or list(bases)

    def _fastest(self, bases: list[Candidate]) -> Candidate | None:
        bases, call = [each for base in bases for each in self._each_structure(base)], self._call(bases)
        if any(is_phased(each.specialization.kernel) for each in bases):
            return next((each for each in self._by_lowering(bases, call) if self._try(each, call, [])), None)
        if len(bases) == 1 and self.choices.autos and (menus := self._menus(bases[0])):
            return self._first_that_fits(bases[0], menus, _rounded(call, menus.is_exact))
        order = self._by_plan(bases) if len(bases) > 1 else iter([self._from_menu(bases[0], call)])
        tried: list[tuple[float, Candidate]] = []
        for candidate in itertools.islice(order, _MAX_COMPILED):
            if len(bases) == 1 and not candidate.changes:
                return candidate if _count_dots(candidate) or self._described else self._for_its_grid(candidate, call)
            # The verifier may not be able to prove the structure that the changes ask for.
            if self._try(candidate, call, tried) == 1 or self._try(candidate._replace(changes={}), call, tried) == 1:
                break
        return min(tried, key=lambda each: each[0])[1] if tried else None

    def _for_its_grid(self, base: Candidate, call: Call) -> Candidate:
        """Without dots, warps are chosen for a full GPU. A few long iterations may want more."""
        from tiledsl.passes.scheduler.ranking import warps_for_call

        with contextlib.suppress(Error):
            compilation, kernel = base.specialization.compiled(self._target, self._options), base.specialization.kernel
            expected, warps = compilation.model.predict(_rounded(call)), compilation.warps
            if more := warps_for_call(kernel, self._target, self._options.constraints, warps, expected):
                wider = base._replace(changes={"warps": more})
                return wider if self._try(wider, call, []) == 1 else base
        return base

    def _first_that_fits(self, base: Candidate, menus: Menus, call: Call) -> Candidate | None:
        """The model's registers and shared memory are estimates, so after a failure it tries what needs less."""
        tried: list[tuple[float, Candidate]] = []
        registers = shared_bytes = math.inf
        variants = itertools.chain([menus.pick(call)], menus.ranked(call))
        smaller = (each for each in variants if each.registers < registers and each.shared_bytes < shared_bytes)
        for variant in itertools.islice(smaller, _MAX_REFUSED):
            slowdown = self._try(candidate, call, tried) if (candidate := self._built(base, variant)) else None
            if (slowdown and slowdown < _TOLERATED_SLOWDOWN) or len(tried) == _MAX_COMPILED:
                break
            if slowdown:
                registers = variant.registers
            else:
                shared_bytes = 0.9 * variant.shared_bytes or math.inf
        if not tried:
            self._try(base, call, tried)
        return min(tried, key=lambda each: each[0])[1] if tried else None

    def _try(self, candidate: Candidate, call: Call, tried: list[tuple[float, Candidate]]) -> float | None:
        """Compile it, and give its slowdown by spills, or None if it is refused."""
        with contextlib.suppress(Error):
            compilation = candidate.specialization.compiled(self._target, self._options.merged(candidate.changes))
            is_settled = compilation.slowdown < _TOLERATED_SLOWDOWN and not tried
            tried.append((0 if is_settled else compilation.model.predict(call).worst, candidate))
            return compilation.slowdown
        return None


def _count_dots(candidate: Candidate) -> int:
    return sum(op.name == "dot" for op in candidate.specialization.kernel.body.walk())


def _rounded(call: Call, is_exact: bool = False) -> Call:
    return call if is_exact else replace(call, sizes={name: size_class(size) for name, size in call.sizes.items()})
