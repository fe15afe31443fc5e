"""What is claimed of an integer holds for every value that it takes."""

import random

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.ir.text import parse_kernel
from tiledsl.passes.analysis.ranges import Range, RangeAnalysis

SOURCE = """
import tiledsl as tile
def integers(out, n):
    assert n >= 0 and n <= 24 and n % 4 == 0
    for block in tile.grid(3):
        for i in range({loop}):
            column = tile.arange(8)
            {stores}
"""
LOOPS = ("n", "-6, n, 3", "n, -9, -2", "4 * block, n, 8")
FORMS = (
    *(f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "//", "%", "&")),
    *(f"tile.{name}({{}}, {{}})" for name in ("minimum", "maximum", "cdiv")),
    "tile.where(column < 3, {}, {})",
    "({} << ({} & 7))",
    "({} >> ({} & 3))",
    "(({} * 12).astype(tile.int8) + {})",
)


def expression(draw, depth):
    if not depth:
        return draw.choice(("n", "i", "block", "column", "(i * 6)", *(f"tile.full((), {n})" for n in (-4, 6, 16))))
    return draw.choice(FORMS).format(expression(draw, depth - 1), expression(draw, draw.randrange(depth)))


def kernel_storing(loop, expressions):
    stores = "; ".join(
        f"out[{row}, block, i + 9, 0:8] = ({text} + column * 0).astype(tile.int64)"
        for row, text in enumerate(expressions)
    )
    return tile.from_source(SOURCE.format(loop=loop, stores=stores))


def claims(kernel, out):
    traced = parse_kernel(kernel.trace(out, 0))
    ranges = RangeAnalysis(traced)
    return [ranges.of(op.operands[1]) for op in traced.body.walk() if op.name == "store"]


@pytest.mark.parametrize("loop", LOOPS)
def test_ranges_and_divisors_hold_for_every_value(loop):
    draw, unwritten = random.Random(loop), 2**62 + 1
    expressions = [expression(draw, depth) for depth in (1, 2, 3) for _ in range(8)]
    kernel, outs = kernel_storing(loop, expressions), np.full((7, len(expressions), 3, 34, 8), unwritten)
    for number, out in enumerate(outs):
        kernel(out, 4 * number)
    for row, (text, claim) in enumerate(zip(expressions, claims(kernel, outs[0]), strict=True)):
        values = outs[:, row][outs[:, row] != unwritten]
        assert claim.low <= values.min() and values.max() <= claim.high, text
        assert not (values % claim.divisor if claim.divisor else values).any(), text


def test_plain_expressions_get_the_tightest_claims():
    kernel = kernel_storing("n", ["n", "i", "block * 16 + column * 2", "n // 4 - 1"])
    found = claims(kernel, np.zeros((4, 3, 34, 8), np.int64))
    assert found == [Range(0, 24, 4), Range(0, 23), Range(0, 46, 2), Range(-1, 5)]


def test_a_requirement_that_repeats_itself_is_read_once():
    doubled = "\n".join(f"c{i + 1} = and(c{i}, c{i})" for i in range(60))
    kernel = parse_kernel(f'tile 1\nkernel k(n: i64) {{\nc0 = ge(n, 7)\n{doubled}\nrequire(c60, message="small")\n}}')
    assert RangeAnalysis(kernel).of(kernel.params[0]).low == 7


@tile.kernel
def through_views(x, y):
    rows, turned = x.reshape(-1, y.shape[2]), y.reshape(-1, y.shape[2]).T
    for m, n in tile.grid(tile.tiles(rows.shape[0], 32), tile.tiles(rows.shape[1], 32)):
        turned[n, m] = rows[m, n].T


@pytest.mark.parametrize("allocation", ["dense", "offset"])
def test_a_view_moves_whole_vectors_if_its_array_is_aligned(allocation):
    ptx = through_views.compile(*(blank((2, 3, 40), np.float16, allocation) for _ in "xy")).ptx
    assert ("ld.global.v4" in ptx) == ("st.global.v4" in ptx) == (allocation == "dense")


@pytest.mark.parametrize(
    ("shape", "strides"), [((2, 2, 24), (48, 24, 1)), ((1, 2, 24), (7, 24, 1)), ((2, 1, 24), (24, 5, 1))]
)
def test_an_axis_of_one_element_may_have_any_stride_in_a_view(backend, shape, strides):
    x = np.lib.stride_tricks.as_strided(place(integers((96,), np.float16)), shape, [2 * each for each in strides])
    backend.run(through_views, x, y := blank(shape, np.float16))
    assert_holds(y, x)


@tile.kernel
def distances(starts, out):
    for i in tile.grid(starts.shape[0]):
        ahead = starts[i].astype(tile.int64) * 128 + 3 * tile.arange(32)[None, :] - tile.arange(16)[:, None]
        out[i, 0:16, 0:32] = ahead.astype(tile.float32)


def test_positions_round_once_on_their_way_to_float32(backend):
    starts = np.array(
        [0, -1, 511, 512, -512, 2**17, 2**17 + 1, -(2**18) - 1, 2**31 - 1, -(2**31), 2**23 + 511], np.int32
    )
    backend.run(distances, starts, out := blank((len(starts), 16, 32), np.float32))
    assert_holds(out, starts.astype(np.int64)[:, None, None] * 128 + 3 * np.arange(32) - np.arange(16)[:, None])
    assert distances.compile(starts, out).ptx.count("cvt.rn.f32.") <= 3
