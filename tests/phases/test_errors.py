"""What a kernel of several grids may not do is refused at its line."""

import textwrap

import numpy as np
import pytest

import tiledsl as tile
from examples import iterative

EACH = "for i in tile.grid(4):"
CASES = {
    "used past the first grid after its load": f"a = x[0]  # here\n{EACH}\n  x[i] = 1\n{EACH}\n  y[i] = a",
    "used past the first grid": f"a = x[0]  # here\nfor t in range(n):\n  {EACH}\n    y[i] = a\n{EACH}\n  x[i] = 1",
    "a loop around a grid must be decided at launch": f"while x[0] < 9:  # here\n  {EACH}\n    y[i] = 1",
    "a branch around a grid must be decided": f"if x[0] > 0:  # here\n  {EACH}\n    y[i] = 1",
    "cannot be carried from one grid": f"k = 1\nfor t in range(n):  # here\n  k *= 2\n  {EACH}\n    y[i] = k",
    "belongs to no grid": f"for t in range(n):\n  {EACH}\n    y[i] = 1\n  print(t)  # here",
    "cannot be inside another": f"{EACH}\n  for j in tile.grid(2):  # here\n    y[i] = 1",
    "counts of a grid must be known": (
        "for t in range(n):\n  for i in tile.grid(x[0].astype('int64')):  # here\n    y[i] = 1"
    ),
    "pick the array by an index": f"for t in range(n):\n  {EACH}\n    y[i] = x[i]  # here\n  x, y = y, x",
    "too many indices": "z = x.sub[0, 1]  # here",
    "picks among like arrays": "z = (x, y.view('int32'))[n]  # here",
    "cannot change its shape": "z = (x, y)[n].reshape(2, 2)  # here",
    "which code outside the grid reads": f"for t in range(n):\n  a = x[0]\n  {EACH}\n    x[i] = a + i  # here",
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_line(message):
    source = f"import tiledsl as tile\ndef kernel(x, y, n):\n{textwrap.indent(CASES[message], '  ')}\n"
    with pytest.raises(tile.Error, match=message) as caught:
        tile.from_source(source)(np.zeros(4, np.float32), np.zeros(4, np.float32), 2)
    assert source.splitlines()[caught.value.diagnostics[0].location.line - 1].endswith("# here")


def test_arrays_that_an_index_picks_among_must_be_laid_out_alike():
    @tile.kernel
    def pick(arrays, number: int, out):
        for i in tile.grid(4):
            out[i, :] = arrays[number][i, :]

    wide = np.zeros((4, 8), np.float32)
    with pytest.raises(tile.Error, match="same shape and strides"):
        pick((wide[:, :4], wide[:, :4].copy()), 1, np.zeros((4, 4), np.float32))


def test_a_layer_chosen_by_a_branch_is_not_taken_for_the_other():
    @tile.kernel
    def either(x, out):
        for i in tile.grid(2):
            layer = x.sub[0]
            if i == 1:
                layer = x.sub[1]
            out[i] = layer[0]

    with pytest.raises(tile.Error, match="`layer`"):
        either(np.zeros((2, 2), np.float32), np.zeros(2, np.float32))


@pytest.mark.parametrize(
    ("options", "message"), [({"launches": "two"}, "'separate', 'one'"), ({"split": 2}, "of one grid")]
)
def test_options(options, message):
    with pytest.raises(tile.Error, match=message):
        iterative.recurrent.with_options(**options).compile("f32[64,64]", "f32[5,64]", "f32[6,64]")
