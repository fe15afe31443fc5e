"""The layout algebra against plain enumeration of which thread holds which element."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tiledsl.ir.layouts import Layout, Mode, SharedLayout

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def count(modes, rank):
    """The coordinates that each number adds, in order, by counting like an odometer."""
    table = np.zeros((1, rank), int)
    for size, dim, stride in modes:
        step = np.array([stride * (d == dim) for d in range(rank)], int)
        table = np.concatenate([table + value * step for value in range(size)])
    return table


def holdings(registers, lanes, warps, rank):
    """The coordinates held, by warp, lane and register."""
    return count(warps, rank)[:, None, None] + count(lanes, rank)[None, :, None] + count(registers, rank)[None, None]


def held(layout, rank):
    return holdings(layout.registers, layout.lanes, layout.warps, rank)


def elements(layout, shape):
    """The row-major number of the element in each warp, lane and register, or -1 for padding."""
    coordinates = held(layout, len(shape))
    pitches = np.array([math.prod(shape[dim + 1 :]) for dim in range(len(shape))], int)
    return np.where((coordinates < shape).all(-1), coordinates @ pitches, -1)


@st.composite
def spellings(draw):
    """The modes of a valid layout, not in canonical form, and the extent of each dimension."""
    rank = draw(st.integers(1, 3))
    lanes = draw(st.sampled_from([[2] * 5, [4, 8], [2, 4, 4], [32], [8, 1, 4]]))
    sizes = [draw(st.lists(st.integers(1, 4), max_size=3)), lanes, draw(st.lists(st.integers(1, 3), max_size=2))]
    places = [(level, i) for level in range(3) for i in range(len(sizes[level]))]
    levels, extents = [[None] * len(level) for level in sizes], [1] * rank
    for level, i in draw(st.just(places) | st.permutations(places)):
        size, dim = sizes[level][i], draw(st.sampled_from([*range(rank), *[None] * (level > 0)]))
        levels[level][i] = Mode(size) if dim is None else Mode(size, dim, extents[dim])
        if dim is not None:
            extents[dim] *= size
    return tuple(map(tuple, levels)), tuple(extents)


@st.composite
def tiles(draw):
    """A layout and a shape, which it often pads."""
    levels, extents = draw(spellings())
    return Layout(*levels), draw(st.just(extents) | st.tuples(*(st.integers(1, extent) for extent in extents)))


@st.composite
def shapes_of_size(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    return draw(st.permutations([*shape, size]))


@seeded
@given(spellings())
def test_the_canonical_form_holds_the_same_elements(spelling):
    levels, extents = spelling
    layout, rank = Layout(*levels), len(extents)
    expected = holdings(*levels, rank)
    np.testing.assert_array_equal(held(layout, rank), expected)
    assert (layout.warp_count, 32, layout.register_count) == expected.shape[:3]
    assert layout.offsets(rank) == list(map(tuple, expected[0, 0].tolist()))
    for dim, extent in enumerate(extents):
        assert layout.extent(dim) == extent


@seeded
@given(spellings())
def test_a_run_is_consecutive_positions_in_one_thread(spelling):
    levels, extents = spelling
    layout = Layout(*levels)
    for dim in range(len(extents)):
        assert set(range(layout.run_length(dim))) <= set(holdings(*levels, len(extents))[0, 0, :, dim].tolist())


@seeded
@given(spellings())
def test_layouts_that_hold_the_same_elements_are_equal(spelling):
    levels, _ = spelling

    def halves(mode):
        if mode.size % 2:
            return [mode, Mode(1, 0, 5)]
        return [mode._replace(size=2), *halves(Mode(mode.size // 2, mode.dim, 2 * mode.stride))]

    finest = Layout(*(tuple(half for mode in level for half in halves(mode)) for level in levels))
    assert finest == Layout(*levels)
    assert hash(finest) == hash(Layout(*levels))


@seeded
@given(tiles(), st.data())
def test_transpose_permutes_each_registers_coordinates(tile, data):
    layout, shape = tile
    axes = data.draw(st.permutations(range(len(shape))))
    moved = layout.transpose(axes)
    np.testing.assert_array_equal(held(moved, len(shape)), held(layout, len(shape))[..., axes])
    assert moved.fault([shape[axis] for axis in axes], layout.warp_count) is None


@seeded
@given(tiles(), st.data())
def test_collapse_leaves_each_thread_the_rest_of_what_it_held(tile, data):
    layout, shape = tile
    dims = sorted(data.draw(st.sets(st.sampled_from(range(len(shape))))))
    collapsed, before = layout.collapse(dims), held(layout, len(shape))
    first_of_each = (before[0, 0][:, dims] == 0).all(-1)
    before[..., dims] = 0
    np.testing.assert_array_equal(held(collapsed, len(shape)), before[:, :, first_of_each])
    assert collapsed.fault([1 if d in dims else size for d, size in enumerate(shape)], layout.warp_count) is None


@seeded
@given(tiles(), st.data())
def test_reshape_keeps_each_element_in_its_register(tile, data):
    layout, shape = tile
    new = data.draw(shapes_of_size(math.prod(shape)))
    reshaped = layout.reshape(shape, new)
    if reshaped is None:
        padded = (elements(layout, shape) < 0).any()
        assert padded or math.prod(shape).bit_count() > 1, "modes can express any reshape among powers of two"
    else:
        np.testing.assert_array_equal(elements(reshaped, new), elements(layout, shape))
        assert reshaped.fault(new, layout.warp_count) is None


@seeded
@given(tiles(), st.data())
def test_fault_accepts_exactly_the_layouts_that_count_each_position_once(tile, data):
    layout, shape = tile
    assert layout.fault(shape, layout.warp_count) is None
    assert layout.fault(shape, layout.warp_count + 1)

    victim = data.draw(st.sampled_from(list(layout.modes())))
    dim = data.draw(st.sampled_from(range(len(shape))))
    new = data.draw(
        st.sampled_from([Mode(victim.size), victim._replace(size=victim.size + 1)])
        | st.builds(Mode, st.just(victim.size), st.just(dim), st.integers(1, 8))
    )
    levels = (layout.registers, layout.lanes, layout.warps)
    changed = Layout(*(tuple(new if mode is victim else mode for mode in level) for level in levels))
    positions = [
        sorted(count([d for d in changed.modes() if d.dim == dim], len(shape))[:, dim]) for dim in range(len(shape))
    ]
    once = all(found == list(range(max(len(found), size))) for found, size in zip(positions, shape, strict=True))
    sound = once and len(count(changed.lanes, len(shape))) == 32
    assert (changed.fault(shape, changed.warp_count) is None) == sound


def test_a_shared_layout_is_the_least_padding_that_meets_its_multiples():
    for rows, columns, panel, row_multiple, column_multiple in itertools.product(
        [1, 8, 9], [1, 16, 17], [4, 16], [1, 8], [1, 32]
    ):
        layout = SharedLayout(1, panel, 0, row_multiple, column_multiple)
        height = next(n for n in itertools.count(rows) if n % row_multiple == 0)
        width = next(n for n in itertools.count(columns) if n % column_multiple == 0 and n % panel == 0)
        assert layout.elements((rows, columns)) == height * width
