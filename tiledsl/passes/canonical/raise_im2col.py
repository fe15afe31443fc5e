"""Turn the gathered operands of dots into spans of a subsampled array, which TMA reads with its strides or as im2col.

    x[b, 2 * q.index + s, c]                        =>  subsample(x, 0, 2 * q.start + s, steps=[1, 2])[b, span(0), c]
    gather(x, (i // Q, 2 * (i % Q) + s, c.index))   =>  im2col(subsample(x, 0, s, steps=[1, 2]), Q)[i, c]
    where(0 <= i % W + s < W, rows[i + s, c], 0)    =>  im2col(subsample(x, 0, s, steps=[1, 1]), W)[i, c]

There `i` is a run of positions, which may have up to four digits, and `rows` is `x.reshape(-1, C)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from tiledsl.ir import dtypes
from tiledsl.ir.control_flow import controls
from tiledsl.ir.limits import MAX_IM2COL_RANK, MAX_STEP
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array, splat
from tiledsl.ir.table import is_mma
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis.def_use import reachable
from tiledsl.passes.analysis.digits import POSITION, Delinearizer, Digit, Polynomial, Product
from tiledsl.passes.analysis.ranges import FAR
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.eliminate_masks import mask_terms
from tiledsl.passes.canonical.raise_contiguous import varying_dims
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import VECTOR_BYTES

_SLACK = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
"""`x ? y` holds where `sign * (x - y) - margin` is not negative."""


def raise_im2col(kernel: KernelIR) -> KernelIR:
    if not any(map(is_mma, kernel.body.walk())):
        return kernel
    rewritten = (rewriter := _RaiseIm2col(kernel)).run()
    return clean_up(rewritten) if rewriter.changed else kernel


class _Axis(NamedTuple):
    """An index of the form `step * digit + start`."""

    digit: Digit
    step: int
    start: Polynomial


def _is_zero(value: Value) -> bool:
    return repr(splat(value)) in ("0", "0.0")


def _radices(digits: Sequence[Digit]) -> list[Product] | None:
    """Of all digits but the first, if together they spell one number."""
    is_whole = digits[0].above is None and digits[-1].below == Product()
    if not is_whole or any((x.first, x.below) != (y.first, y.above) for x, y in itertools.pairwise(digits)):
        return None
    return [radix for digit in digits[1:] if digit.above and (radix := digit.above.over(digit.below))]


class _RaiseIm2col(Rewriter):
    changed = False

    def visit(self, op: Op) -> None:
        load = op.operands[1].made_by("load") if op.name == "where" and _is_zero(op.operands[2]) else op
        ref = None
        if load and load.name == "load" and self._is_operand(op.result) and self._is_plain(load):
            reference, digits = Reference.of(load.operands[0]), Delinearizer(self.ranges, self._nonzero(op))
            if load is not op:
                is_bare = splat(load.operands[1]) is True and op.result.shape == load.result.shape
                ref = self._masked_rows(reference, op.operands[0], digits) if is_bare else None
            elif load.operands[0].made_by("pick"):
                ref = self._gathered_rows(reference, load.operands[1], digits)
            elif reference.gathers and splat(load.operands[1]) is True:
                ref = self._strided(reference, digits)
        if ref:
            self.substitute(op.result, self.builder.emit("load", ref))
            self.changed = True
        else:
            self.copy(op)

    def _is_operand(self, tile: Value) -> bool:
        return any(
            self._is_operand(user.result) if user.name in ("reshape", "transpose") else tile in user.operands[:2]
            for user in self.uses.users[tile]
            if user.name in ("reshape", "transpose", "dot")
        )

    def _is_plain(self, load: Op) -> bool:
        reference = Reference.of(load.operands[0])
        array, facts = reference.array, reference.type
        return (
            _is_zero(load.operands[2])
            and facts.mappable
            and not root_array(array).made_by("stack")
            and facts.unit_axis == facts.rank - 1
            and 1 < facts.rank <= MAX_IM2COL_RANK
            and bool(reference.indices[-1].dims)
            and reference.shape[-1] * array.dtype.itemsize % VECTOR_BYTES == 0
            and (not array.op or array.op.name == "restride")
            and root_array(array) not in self.written
        )

    def _nonzero(self, op: Op) -> set[Value]:
        """The factors of the grid's counts: with one of them 0, no iteration runs."""

        def factors(value: Value) -> list[Value]:
            made = value.made_by("mul", "cdiv", "floordiv")
            return made.operands[: 1 + (made.name == "mul")] if made else []

        return reachable(
            [n for grid in self.uses.ancestors(op) if grid.name == "grid" for n in controls(grid)], factors
        )

    def _size(self, reference: Reference, axis: int) -> Value | int:
        size = reference.type.shape[axis]
        if reference.restrided:
            return reference.restrided[0][axis]
        return self.kernel.sizes[size] if isinstance(size, str) else size or 0

    # The three spellings

    def _strided(self, reference: Reference, digits: Delinearizer) -> Value | None:
        starts, steps, indices = [], [], []
        for axis, index in enumerate(reference.indices[:-1]):
            start, step = Polynomial(), 1
            if index.value.is_tile:
                parts = (form := digits.of(index.value)) and form.split()
                if not parts or len(index.dims) > 1 or parts[0] != POSITION or not 1 <= parts[1] <= MAX_STEP:
                    return None
                _, step, start = parts
                indices.append(self._span(Polynomial(), index.value.shape[0]))
            elif index.stop and index.stop is not self._size(reference, axis):
                return None
            elif index.span:
                indices.append(self.builder.emit("span", self.get(index.start), **index.span.attrs))
            else:
                indices.append(self.get(index.value))
            starts.append(self._scalar(start))
            steps.append(step)
        if not reference.indices[-1].span:
            return None
        array = self.builder.emit("subsample", self.get(reference.array), *starts, steps=tuple(steps))
        return self.builder.emit("at", array, *indices, self.get(reference.indices[-1].value))

    def _gathered_rows(self, reference: Reference, mask: Value, digits: Delinearizer) -> Value | None:
        indices = [index.value for index in reference.indices]
        if len(reference.shape) != 2 or [*map(varying_dims, indices)] != [[0]] * (len(indices) - 1) + [[1]]:
            return None
        forms = [form for form in map(digits.of, indices) if form]
        *rows, columns = [form.split() for form in forms] if len(forms) == len(indices) else [None]
        axes = [_Axis(each[0], *each[1:]) for each in rows if each and isinstance(each[0], Digit)]
        if not columns or columns[:2] != (POSITION, 1) or len(axes) < max(len(rows), 2) or axes[0].step != 1:
            return None
        implied = set()
        for axis, form in enumerate(forms):
            size = self._size(reference, axis)
            last = (digits.of(size) if isinstance(size, Value) else Polynomial() + size) or Polynomial()
            implied |= {(axis == len(axes), slack) for slack in (form, last - 1 - form)}
        if (slacks := self._slacks(mask, digits, any)) is None or not slacks <= implied:
            return None
        return self._im2col(
            self.get(reference.array), axes, reference.shape[0], self._span(columns[2], reference.shape[1])
        )

    def _masked_rows(self, reference: Reference, mask: Value, digits: Delinearizer) -> Value | None:
        """The mask must keep just the rows whose digits, shifted as the span is, stay within their radices."""
        rows, columns = reference.indices[0], reference.indices[-1]
        if reference.type.rank != 2 or not (reference.restrided and rows.span and columns.span) or rows.stop:
            return None
        slacks = self._slacks(mask, digits, all) or set()
        bounds = [parts for is_column, slack in slacks if not is_column and (parts := slack.split())]
        found = {(digit, sign): rest for digit, sign, rest in bounds if isinstance(digit, Digit) and digit.above}
        if not found or len(found) < len(slacks) or any(abs(sign) != 1 for _, sign in found):
            return None
        weights = {Product(), *(each for digit, _ in found for each in (digit.below, digit.above) if each)}
        order = sorted(weights, key=lambda weight: sum(bool(each.over(weight)) for each in weights))
        first = next(iter(found))[0].first
        axes, shift = [_Axis(Digit(first, order[0], None), 1, Polynomial())], first
        for above, below in itertools.pairwise(order):
            if not (radix := above.over(below)):
                return None
            digit, last = Digit(first, below, above), Polynomial.of(radix) - 1
            low, high = found.pop((digit, 1), None), found.pop((digit, -1), None)
            start = low or (Polynomial() if high is None or low is not None else last - high)
            # A bound that always holds may have been folded away.
            if (low is None and (start.constant is None or start.constant < 0)) or (
                (start.constant is None or start.constant > 0) if high is None else high != last - start
            ):
                return None
            axes.append(_Axis(digit, 1, start))
            shift += start * Polynomial.of(below)
        (height, width), (pitch, unit) = reference.restrided
        images = self._elements(height, root_array(reference.array)).over(order[0])
        if found or not images or shift != digits.of(rows.start) or len(axes) >= MAX_IM2COL_RANK:
            return None
        radices = [images, *(_radices([axis.digit for axis in axes]) or ())]
        sizes = [self._scalar(Polynomial.of(radix)) for radix in radices]
        strides = [self.builder.emit("mul", self.get(pitch), self._scalar(Polynomial.of(weight))) for weight in order]
        numbers = *sizes, self.get(width), *strides, self.get(unit)
        array = self.builder.emit("restride", root_array(reference.array), *numbers, dtype=reference.array.dtype)
        return self._im2col(array, axes, reference.shape[0], self.get(columns.value))

    def _slacks(
        self, mask: Value, digits: Delinearizer, sides: Callable[[Iterable[bool]], bool]
    ) -> set[tuple[bool, Polynomial]] | None:
        """For each comparison of a mask, whether it varies along the columns, and by how much it holds.

        With `any` of its `sides` far from wrapping, it holds if that is small and not negative; with `all`, only then.
        """
        found = set()
        for term in mask_terms(mask):
            op = term.flags.made_by(*_SLACK)
            x, y = map(digits.of, op.operands) if op else (None, None)
            if not op or x is None or y is None or len(term.dims) != 1:
                return None
            if not sides(self.ranges.of(side).inside(-FAR, FAR) for side in op.operands):
                return None
            sign, margin = _SLACK[op.name]
            found.add((term.dims == [1], (x - y) * sign - margin))
        return found

    def _elements(self, count: Value, array: Value) -> Product:
        """`count` as a product of an array's sizes, as far as it is one. Those cannot wrap."""
        assert isinstance(array.type, ArrayType)
        whole = Product()
        for size in array.type.shape:
            whole *= Product.of(self.kernel.sizes[size]) if isinstance(size, str) else Product(size or 0)
        found: Product | None = Product(int(count.constant)) if count.constant is not None else None
        if op := count.made_by("mul", "floordiv"):
            x, y = (self._elements(each, array) for each in op.operands)
            # Dividing by the size of an empty axis gives 0, but then no element exists in either shape.
            found = x * y if op.name == "mul" else x.over(y)
        return found if found and whole.over(found) else Product.of(count)

    # Emitting

    def _im2col(self, array: Value, axes: Sequence[_Axis], rows: int, columns: Value) -> Value | None:
        emit, radices = self.builder.emit, _radices([axis.digit for axis in axes])
        if not radices or not all(1 <= axis.step <= MAX_STEP for axis in axes):
            return None
        starts, steps = [self._scalar(axis.start) for axis in axes], tuple(axis.step for axis in axes)
        counts = [self._scalar(Polynomial.of(radix)) for radix in radices]
        matrix = emit("im2col", emit("subsample", array, *starts, steps=steps), *counts)
        return emit("at", matrix, self._span(axes[0].digit.first, rows), columns)

    def _span(self, start: Polynomial, size: int) -> Value:
        return self.builder.emit("span", self._scalar(start), size=size)

    def _scalar(self, form: Polynomial) -> Value:
        """Its terms go in the order of their definitions, so that every process emits the same."""
        emit, constant = self.builder.emit, self.builder.constant
        order = {value: n for n, value in enumerate(self._values)}
        terms = [
            (sorted(order[atom] for atom, power in term.atoms if isinstance(atom, Value) for _ in range(power)), term)
            for term in form.terms
        ]
        total = constant(0)
        for factors, term in sorted(terms, key=lambda pair: pair[0]):
            product = constant((term.constant + 2**63) % 2**64 - 2**63)
            for number in factors:
                product = emit("mul", product, emit("cast", self.get(self._values[number]), dtype=dtypes.int64))
            total = emit("add", total, product)
        return total

    @cached_property
    def _values(self) -> list[Value]:
        ops = list(self.kernel.body.walk())
        args = (arg for op in ops for region in op.regions for arg in region.args)
        return [*self.kernel.params, *self.kernel.sizes.values(), *args, *(v for op in ops for v in op.results)]
