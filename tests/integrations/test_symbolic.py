"""Whatever is traced on symbolic integers or tensors gives Python's or torch's answer at all sizes that it accepts."""

import itertools
import math
import random

import pytest

import tiledsl as tile
from tiledsl.integrations.arrays import broadcast_to, reshape, sliced, swapaxes
from tiledsl.integrations.symbolic_tensors import SymbolicTensor, UntraceableError
from tiledsl.runtime.generated_python import FunctionWriter
from tiledsl.symint import Symbols


def traced(function, *hints):
    """A function of as many integers, which gives None where a guard fails."""
    writer = FunctionWriter()
    symbols = Symbols(writer)
    given = [symbols.new(hint) for hint in hints]
    writer.lines.append(f"return {function(*given)!r},")
    return writer.function(f"traced({', '.join(map(repr, given))})")


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x // y if y else -x,
    lambda x, y: x % y if y > 0 else x & y,
    lambda x, y: x | y,
    lambda x, y: tile.cdiv(x, y) if y >= 1 else 1 << x.bit_length(),
    lambda x, y: min(x, y),
    lambda x, y: max(x, y),
    lambda x, y: x if x == y else y >> 1,
    lambda x, y: 3 if x <= y else x,
    lambda x, y: x if x != 2 and x < 4.5 else y,
    lambda x, y: math.ceil(x / 3) + y,
    lambda x, y: len(range(x)) + {1: 5}.get(y, len(str(y))),
]


@pytest.mark.parametrize("seed", range(4))
def test_integers(seed):
    draw, accepted = random.Random(seed), 0
    for _ in range(300):
        program = [(draw.choice(STEPS), draw.randrange(6 + n), draw.randrange(6 + n)) for n in range(6)]

        def function(x, y, program=program):
            values = [x, y, 0, 1, 2, -3]
            for step, first, second in program:
                values.append(step(values[first], values[second]))
            return tuple(values)

        generated = traced(function, *(hints := (draw.randint(-4, 6), draw.randint(-4, 6))))
        assert generated(*hints)
        for pair in itertools.product(range(-4, 7), repeat=2):
            if found := generated(*pair):
                accepted += 1
                assert found[0] == function(*pair)
    assert accepted > 3000


VIEWS = [
    lambda x: reshape(x, math.prod(x.shape)),
    lambda x: reshape(x, math.prod(x.shape[:-1]), *x.shape[-1:]),
    lambda x: reshape(x, *x.shape[:1], 1, math.prod(x.shape[1:])),
    lambda x: reshape(x, *x.shape[::-1]),
    lambda x: reshape(x, 2, math.prod(x.shape) // 2) if math.prod(x.shape) % 2 == 0 else x,
    lambda x: swapaxes(x, 0, -1) if x.shape else x,
    lambda x: sliced(x, None),
    lambda x: sliced(x, -1) if x.shape else x,
    lambda x: sliced(x, slice(x.shape[0] // 2, 5)) if x.shape else x,
    lambda x: sliced(x, slice(-3, None, 2)) if x.shape else x,
    lambda x: sliced(x, slice(None), slice(x.shape[0])) if len(x.shape) > 1 else x,
    lambda x: broadcast_to(x, 2, *(3 if size == 1 else size for size in x.shape)),
]


@pytest.mark.parametrize("seed", range(4))
def test_views(seed):
    torch = pytest.importorskip("torch")
    draw, accepted = random.Random(seed), 0
    for _ in range(150):
        steps, hints = draw.choices(VIEWS, k=3), [draw.randint(1, 4) for _ in range(3)]

        def viewed(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        def layout(a, b, c):
            x = viewed(SymbolicTensor(None, None, torch.int64, (a, b, c), (b * c, c, 1)))
            return x.shape, x.strides, x.offset

        try:
            generated = traced(layout, *hints)
        except UntraceableError:
            view = viewed(whole := torch.empty(hints))
            assert not view.numel() or view.untyped_storage().data_ptr() != whole.data_ptr()
            continue
        for shape in itertools.product(range(1, 5), repeat=3):
            if found := generated(*shape):
                accepted, whole = accepted + 1, torch.arange(math.prod(shape)).view(shape)
                assert torch.equal(whole.as_strided(*found[0]), viewed(whole))
    assert accepted > 1000
