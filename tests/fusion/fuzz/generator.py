"""Random formulas, as text that runs with `xp` as either `tile` or NumPy."""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

DTYPES = {"float32": np.float32, "float64": np.float64, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
SIZES = (1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 33, 48, 64, 70, 130)
MOST_ELEMENTS = 40_000
UNARY = (
    "xp.tanh({})",
    "xp.sigmoid({})",
    "xp.sin({})",
    "-{}",
    "abs({})",
    "xp.maximum({}, 0.125)",
    "xp.exp(xp.tanh({}))",
    "xp.sqrt({0} * {0} + 1)",
    "xp.log1p({0} * {0})",
    "xp.clip({}, -0.75, 1.25)",
    "{} * scale",
    "{} / 3",
    "{} ** 2",
    "xp.where({0} > 0.0625, {0}, {0} * 0.25)",
)
BINARY = ("{} + {}", "{} - {}", "{} * {}", "{} / (abs({}) + 1)", "xp.minimum({}, {})")
ALONG = (
    "xp.softmax({x}, {a})",
    "xp.softmax({x} * scale, {a})",
    "xp.log_softmax({x}, {a})",
    "xp.rms_norm({x}, axis={a})",
    "xp.layer_norm({x}, axis={a})",
    "xp.cumsum({x}, {a}) / 4",
    "xp.flip({x}, {a})",
    "xp.roll({x}, 3, {a})",
    "{x} - {x}.mean({a}, keepdims=True)",
    "xp.exp({x} - {x}.max({a}, keepdims=True))",
    "xp.exp({x}.min({a}, keepdims=True) - {x})",
)
REDUCTIONS = ("sum", "mean", "max", "min", "var", "logsumexp")
MASKS = ("i >= j", "i < j", "(i >= j) & (i - j < reach)", "abs(i - j) <= reach", "i + reach > 2 * j", "j < reach")


@dataclass
class Case:
    seed: int
    text: str
    arrays: list
    numbers: tuple
    is_extreme: bool
    """Whether it has infinities or hidden rows, behind which a gradient's NaN need not show."""


class _Generator:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtype = DTYPES[self.random.choice([*DTYPES, "float32", "bfloat16"])]
        self.sizes = self.random.sample(SIZES, 4)
        self.inputs, self.lines, self.shapes, self.is_extreme = {}, [], {}, False

    def size(self):
        return self.random.choice(self.sizes)

    def given(self, array):
        layout = self.random.random()
        if layout < 0.15 and array.ndim > 1:
            array = np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)
        elif layout < 0.25 and array.ndim:
            array = np.repeat(array, 2, 0)[::2]
        self.inputs[name := f"a{len(self.inputs)}"] = array
        return name

    def input(self, shape, scale=1.0):
        name = self.given(np.asarray(self.rng.standard_normal(shape) * scale).astype(self.dtype))
        self.shapes[name] = tuple(shape)
        return name

    def define(self, code, shape):
        if math.prod(shape) > MOST_ELEMENTS:
            return None
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {code}")
        self.shapes[name] = tuple(shape)
        return name

    def like(self, shape):
        """Something that broadcasts to this shape."""
        known = [name for name, own in self.shapes.items() if own == shape]
        if self.random.random() < 0.5:
            return self.random.choice(known)
        return self.input([n if self.random.random() < 0.7 else 1 for n in shape][self.random.randint(0, 1) :])

    def elementwise(self, x, shape):
        if self.random.random() < 0.5:
            return self.define(self.random.choice(UNARY).format(x), shape)
        return self.define(self.random.choice(BINARY).format(x, self.like(shape)), shape)

    def along(self, x, shape):
        axis = self.random.choice([-1, self.random.randrange(len(shape))])
        return self.define(self.random.choice(ALONG).format(x=x, a=axis), shape)

    def reduce(self, x, shape):
        axes = tuple(sorted(self.random.sample(range(len(shape)), self.random.choice([1, 1, len(shape)]))))
        keeps, kind = self.random.random() < 0.5, self.random.choice(REDUCTIONS)
        after = [1 if at in axes else n for at, n in enumerate(shape) if keeps or at not in axes]
        scale = f" / {math.isqrt(math.prod(shape[at] for at in axes))}" * (kind == "sum")
        return self.define(f"xp.{kind}({x}, {axes}, keepdims={keeps}){scale}", after)

    def matmul(self, x, shape):
        batch, width = shape[:-2] if self.random.random() < 0.5 else (), self.size()
        if len(shape) > 1 and self.random.random() < 0.15:
            return self.define(f"{x} @ {x}.mT / {shape[-1]}", (*shape[:-1], shape[-2]))
        is_transposed = self.random.random() < 0.5
        other = self.input((*batch, *(width, shape[-1])[:: 1 if is_transposed else -1]), shape[-1] ** -0.5)
        return self.define(f"{x} @ {other}{'.mT' * is_transposed}", (*shape[:-1], width))

    def mask(self, x, shape):
        """Its text, and whether it hides a whole row."""
        rows, columns = shape[-2:]
        kind = self.random.random()
        if kind < 0.2:
            keep = self.rng.random((rows, columns)) < self.random.choice([0.05, 0.9])
            return self.given(keep), not keep.any(-1).all()
        if kind < 0.4:
            first, second = (np.sort(self.rng.integers(0, 3, n)).astype(np.int32) for n in (rows, columns))
            return f"{self.given(first)}[:, None] == {self.given(second)}", not np.isin(first, second).all()
        text = self.random.choice(MASKS)
        keep = eval(text, {"i": np.arange(rows)[:, None], "j": np.arange(columns), "reach": self.reach})
        self.lines.append(f"i, j = xp.arange({x}.shape[-2])[:, None], xp.arange({x}.shape[-1])")
        return text, not keep.any(-1).all()

    def masked(self, x, shape):
        if len(shape) < 2:
            return None
        mask, hides_row = self.mask(x, shape)
        if self.random.random() < 0.3:
            return self.define(f"xp.where({mask}, {x}, 0)", shape)
        self.is_extreme |= hides_row
        return self.define(f"xp.softmax(xp.where({mask}, {x} * scale, -math.inf), -1)", shape)

    def infinite(self, x, shape):
        bias = self.input(shape)
        self.inputs[bias][self.rng.random(shape) < self.random.choice([0.1, 0.8])] = -np.inf
        self.inputs[bias][..., : shape[-1] // 2] *= 1000
        del self.shapes[bias]
        self.is_extreme = True
        return self.define(f"xp.softmax({x} + {bias}, -1)", shape)

    def attend(self, x, shape):
        for step in self.matmul, self.random.choice([self.masked, self.masked, self.along, self.infinite]), self.matmul:
            x = step(x, self.shapes[x]) or x
        return x

    def view(self, x, shape):
        kind, at = self.random.randrange(7), self.random.randrange(len(shape))
        before, size, after, lead = shape[:at], shape[at], shape[at + 1 :], ":, " * at
        if kind == 0:
            order = self.random.sample(range(len(shape)), len(shape))
            return self.define(f"xp.transpose({x}, {order})", [shape[n] for n in order])
        if kind == 1 and after:
            new = (*before, -1, *after[1:])
            return self.define(f"{x}.reshape({new})", (*before, size * after[0], *after[1:]))
        if kind == 2 and len(shape) < 4 and (factor := next((n for n in (8, 3, 2) if size % n == 0), None)):
            code = f"{x}.reshape(*{x}.shape[:{at}], -1, {factor}, *{x}.shape[{at + 1}:])"
            return self.define(code, (*before, size // factor, factor, *after))
        if kind == 3:
            piece = slice(
                self.random.randrange(size), self.random.choice([None, -1, 40]), self.random.choice([1, 1, 2])
            )
            count = len(range(size)[piece])
            code = f"{x}[{lead}{piece.start}:{piece.stop}:{piece.step}]"
            return self.define(code, (*before, count, *after)) if count else None
        if kind == 4:
            other = self.input((*before, extra := self.size(), *after))
            return self.define(f"xp.concatenate([{x}, {other}], {at})", (*before, size + extra, *after))
        if kind == 5:
            index = self.given(self.rng.integers(-size, size, count := self.size()))
            return self.define(f"{x}[{lead}{index}]", (*before, count, *after))
        index = self.given(self.rng.integers(0, size, (*before, 1, *after)))
        return self.define(f"xp.take_along_axis({x}, {index}, {at})", (*before, 1, *after))

    def case(self, seed):
        self.reach = self.random.choice([1, 5, 20])
        shape = [self.random.choice([2, 3]), self.size(), self.size()][-self.random.choice([1, 2, 2, 3, 3]) :]
        x = self.input(shape)
        steps = [self.elementwise] * 2 + [self.along, self.reduce, self.matmul, self.masked, self.view, self.attend]
        for _ in range(self.random.randint(1, 6)):
            source = x if self.shapes[x] and self.random.random() < 0.85 else self.random.choice(list(self.shapes))
            if self.shapes[source]:
                x = self.random.choice(steps)(source, self.shapes[source]) or x
        results = [x, *self.random.sample(list(self.shapes), self.random.random() < 0.3)]
        if self.shapes[x] and self.random.random() < 0.1:
            results.append(f"{x}.arg{self.random.choice(['max', 'min'])}(-1)")
        lines = [*self.lines, f"return {', '.join(results)},"]
        text = "\n    ".join([f"def formula({', '.join(self.inputs)}, scale, reach):", *lines])
        numbers = self.random.choice([0.3, 0.3, -0.7, 2.0]), self.reach
        return Case(seed, text, list(self.inputs.values()), numbers, self.is_extreme)


def generate(seed):
    return _Generator(seed).case(seed)
