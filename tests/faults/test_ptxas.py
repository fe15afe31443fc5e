"""Valid PTX that ptxas compiles wrongly. Only a GPU shows the wrong result, so the PTX is checked too."""

import re

import numpy as np
import pytest

import tiledsl as tile


@tile.kernel
def relax(x, combine: tile.Const, change: tile.Const):
    for m in tile.grid(x.shape[0]):
        a = x[m, :8, :8]
        for j in range(8):
            a = combine(a, change(a[:, j])[None, :])
        x[m, :8, :8] = a


NEGATIONS = {"-x": lambda x: -x, "0 - x": lambda x: 0 - x, "x * -1": lambda x: x * -1, "~x + 1": lambda x: ~x + 1}


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32, np.int64])
def test_a_negation_survives_a_chain_of_maxima(backend, dtype, name):
    x = np.random.default_rng(0).integers(-99, 99, (3, 8, 8)).astype(dtype)
    expected = x.copy()
    for j in range(8):
        expected = getattr(np, name)(expected, -expected[:, None, :, j])
    backend.run(relax, x, combine=getattr(tile, name), change=NEGATIONS["-x"])
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("change", NEGATIONS)
def test_ptxas_sees_no_negation_before_a_maximum(change):
    ptx = relax.compile("i32[M,8,8]", tile.maximum, NEGATIONS[change]).ptx
    assert ptx.count("max.s32") >= 16 and not re.search(r"neg\.s32|sub\.s32\s+%\w+, 0,|mul\.lo\.s32.*-1;", ptx)
