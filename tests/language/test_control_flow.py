"""A `tile.function` is plain Python outside a kernel, so Python itself says what each one should give."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

import tiledsl as tile
from tests.language.checking import assert_close, sample

PROGRAMS = []


def program(function):
    PROGRAMS.append(tile.function(function))
    return PROGRAMS[-1]


@program
def branches(a, b):
    if a > b:
        c, d = a, 1
    elif 0 <= a < b <= 4:
        c, d = b * 2, 2
    elif a in (-1, -2) and b not in range(0, 6, 2):
        c, d = 7, 3
    else:
        c = d = -b
    return c * 10 + d + (100 if (a, b) < (1, 2) else 200 if [a, 1] != [b, 1] else 0)


@program
def short_circuits(a, b):
    c = 5
    if (a > 0 and (c := b + 1) > 2) or not (b or a < -1):
        c += 50
    flags = any(v == 3 for v in (a, b)) * 2 + all([a, b, True]) * 4 + bool(a) * 8
    return c + (a and b) * 100 + (a or b or 9) * 1000 + flags * 10000


@program
def extremes(a, b):
    return min(a, b, 2) + 10 * max([a, 0]) + 100 * max(a, b, key=abs) + 1000 * min((a, 1), (b, 2))[1]


@program
def ranges(a, b):
    total = 0
    for i in range(a, b):
        total = total * 3 + i
    for i in range(a, -3, -2):
        total -= i
    for i in range(a, 2, b or 1):
        total += i * i
    for n, i in enumerate(reversed(range(a, b, 3)), 1):
        total += n * i
    for i, j in zip(range(b), range(5, 1, -1), strict=False):
        total += i * j
    for i in range(3):
        last = i + a
    return total + last


@program
def breaks_and_continues(a, b):
    total, i = 0, -9
    for i in range(8):
        if i == a:
            continue
        step = i + 1
        if i == b:
            break
        if i > 5:
            if a < 0:
                continue
            else:
                extra = 3
            step += extra
        total += step
    else:
        total += 1000
    for j in range(a, -4, b or -1):
        for k in range(j):
            if k == 2:
                break
            total += 7
        if j == -1:
            break
    return total * 10 + i


@program
def whiles(a, b):
    n, steps = abs(a) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if steps == b:
            break
        if n % 4:
            continue
        steps += 100
    else:
        steps = -steps
    while True:
        found = a * a
        if found > b:
            break
        a += 2
    done = False
    while not done:
        b += 3
        done = b > 4
    while (a := a - 2) > 0:
        steps += a
    count = 0
    while count < 3:
        steps += (1, 10, 100)[count]
        count += 1
    return steps * 1000 + found * 20 + b + a


@program
def returns(a, b):
    if a == b:
        return 0
    for i in range(a):
        for j in range(b):
            if i * j == 6:
                return i * 10 + j
            if j > 3:
                break
        if i == 5:
            return -1
    while True:
        a += 1
        if a > b:
            return a * 100


@program
def unrolled(a, b):
    total = 0
    for position, weight in enumerate((3, 5, 7, 11)):
        if position == a:
            break
        if position == b:
            continue
        total += weight
    else:
        total += 100
    for i in tile.unroll(range(40)):
        if i == a * b:
            return total + [i, -i][i % 2]
    return total - 1


@dataclass(frozen=True)
class State:
    total: object
    pair: tuple
    width: int = 2


class Pair(NamedTuple):
    low: object
    high: object


@program
def structures(a, b):
    state, table, items = State(0, Pair(a, b)), {"sum": 0}, [a, 1]
    for i in range(b):
        low, high = state.pair
        state = replace(state, total=state.total + (4, 5, 6)[state.width], pair=Pair(high, low + high))
        items = [item + i for item in items]
        if i > a:
            table = {"sum": table["sum"] + i}
    return state.total + state.pair.high * 10 + table["sum"] * 1000 + sum(items)


@program
def nested_functions(a, b):
    total = 0

    def add(amount):
        nonlocal total
        if amount < 0:
            return
        total += amount

    def power(base, exponent):
        return 1 if exponent == 0 else base * power(base, exponent - 1)

    pick = lambda value: value if value % 2 else -value  # noqa: E731
    for i in range(a):
        add(pick(i))
    if b > 1:
        add(power(b, 3))
    return total + extremes(b, a)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_python_means_what_it_means(backend, function):
    @tile.kernel
    def kernel(pairs, out):
        for _ in tile.grid(1):
            for row in range(pairs.shape[0]):
                out[row] = function(pairs[row, 0], pairs[row, 1])

    pairs = list(itertools.product([-2, -1, 0, 1, 3, 4, 7], [-1, 0, 1, 2, 3, 6]))
    out = np.zeros(len(pairs), np.int64)
    backend.run(kernel, np.array(pairs), out)
    assert out.tolist() == [function(a, b) for a, b in pairs]


def test_numbers_take_the_type_that_the_body_gives_them(backend):
    @tile.kernel
    def kernel(x, out, exact):
        for _ in tile.grid(1):
            total, largest, count, mixed, previous = 0, -np.inf, 0, 0, 0.1
            for i in range(x.shape[0]):
                mixed = mixed + x[i, 0] + previous
                total, largest, previous = total + x[i], tile.maximum(largest, x[i, 0]), exact[()]
                count += 0.5
            assert (total.dtype, total.shape, largest.dtype, mixed.dtype) == (tile.float16, (4,), "float16", "float64")
            scaled = total * count + (1 if largest > 0 else 2)
            assert scaled.dtype == np.float16
            out[:] = scaled + largest
            exact[()] = mixed

    x, out, exact = np.arange(12, dtype=np.float16).reshape(3, 4), np.zeros(4, np.float16), np.array(0.25)
    backend.run(kernel, x, out, exact)
    assert_close(out, x.sum(0) * 1.5 + 1 + 8, exact=True)
    assert_close(exact, 12.6)


def test_tiles_and_spans_through_branches_and_loops(backend):
    @tile.kernel
    def kernel(x, out, skip):
        for row in tile.grid(x.shape[0]):
            if row == skip:
                continue
            best, where = tile.full(4, -np.inf), tile.span(0, 4)
            for n in tile.tiles(x.shape[1], 4):
                values = tile.load(x, (row, n), fill=-np.inf)
                if values.max() > best.max():
                    best, where = values, n
            out[row, where] = best

    x = sample((4, 10), np.float32)
    x[0, 9] = 9
    out, expected = np.zeros_like(x), np.zeros_like(x)
    for row in 0, 1, 3:
        start = x[row].argmax() // 4 * 4
        expected[row, start : start + 4] = x[row, start : start + 4]
    backend.run(kernel, x, out, 2)
    assert_close(out, expected, exact=True)


def test_only_the_taken_side_has_effects(backend):
    @tile.kernel
    def kernel(counts, out):
        for i in tile.grid(4):
            if i % 2 and tile.atomic_add(counts, 0, 1) >= 0:
                out[i] = tile.atomic_add(counts, 1, 10) * 0 + 1 if i == 3 else 2
            while tile.atomic_add(counts, 2 + i, 1) < i:
                pass

    counts, out = np.zeros(6, np.int32), np.zeros(4, np.int32)
    backend.run(kernel, counts, out)
    assert (counts.tolist(), out.tolist()) == ([2, 10, 1, 2, 3, 4], [0, 2, 0, 1])
