"""Each classic synchronisation fault, made in the matmul's PTX, is caught by the emulator."""

import re

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code
from tiledsl.runtime import host
from tiledsl.runtime.interop import read_array

WAIT = r"\{[^{}]*mbarrier\.try_wait[^{}]*\}"
SWIZZLE_128, SWIZZLE_64 = 1 << 30, 2 << 30
"""In the upper word of a wgmma descriptor."""

# A pattern, what replaces it in the role that computes or in the loader, and the errors that may result.
FAULTS = {
    "dropped wait for a full slot": ("compute", WAIT, "", {Code.RACE, Code.UNWRITTEN}),
    "dropped wait for a free slot": ("loader", WAIT, "", {Code.RACE}),
    "wrong phase": ("compute", r"(try_wait\.parity.*\]), %r\d+;", r"\1, 0;", {Code.RACE, Code.DEADLOCK}),
    "too many bytes": ("loader", r"(expect_tx.*\]), (\d+);", lambda m: f"{m[1]}, {int(m[2]) + 16};", {Code.DEADLOCK}),
    "too few bytes": (
        "loader",
        r"(expect_tx.*\]), (\d+);",
        lambda m: f"{m[1]}, {int(m[2]) // 2};",
        {Code.RACE, Code.UNWRITTEN, Code.DEADLOCK},
    ),
    "missing proxy fence": ("compute", r"fence\.proxy\.async.*;", "", {Code.RACE}),
    "shallow wait for dots": ("compute", r"(wgmma\.wait_group\S*) 1;", r"\1 2;", {Code.RACE}),
    "shallow wait for the last dot": ("compute", r"(wgmma\.wait_group\S*) 0;", r"\1 1;", {Code.RACE}),
    "shallow wait for stores": ("compute", r"(bulk\.wait_group\.read) 1;", r"\1 2;", {Code.RACE}),
    "early release": (
        "compute",
        r"(?s)(wgmma\.wait_group\S* 1;)(.*?mbarrier\.arrive[^;]*;)",
        r"\2\n\1",
        {Code.RACE},
    ),
}


@pytest.fixture
def arrays():
    a, b = place(integers((128, 384), np.float16)), place(integers((384, 256), np.float16))
    return a, b, blank((128, 256), np.float16)


def emulate(arrays, role="compute", pattern="^", replacement=""):
    compiled = matmul.compile(*arrays, BM=128, BN=256, BK=64)
    loader, separator, compute = compiled.ptx.partition("setmaxnreg.inc")
    roles = {"loader": loader, "compute": separator + compute}
    roles[role], count = re.subn(pattern, replacement, roles[role])
    assert count, "the PTX no longer has what the fault changes"
    arguments = {name: read_array(array, name) for name, array in zip("abc", arrays, strict=True)}
    host.emulate(compiled._description, "".join(roles.values()), arguments, seed=0)


def test_the_unedited_ptx_is_right(arrays):
    emulate(arrays)
    a, b, c = arrays
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_synchronisation_is_reported_in_the_source(arrays, fault):
    *edit, codes = FAULTS[fault]
    with pytest.raises(tile.Error) as raised:
        emulate(arrays, *edit)
    first = raised.value.diagnostics[0]
    assert first.code in codes, first.message
    assert first.location.file.endswith("matmul.py")


def test_a_wrong_swizzle_gives_a_wrong_result(arrays):
    emulate(arrays, "compute", r"(mov\.b64 a, \{low, )(\d+)", lambda m: f"{m[1]}{int(m[2]) - SWIZZLE_128 + SWIZZLE_64}")
    a, b, c = arrays
    assert (c != a.astype(float) @ b.astype(float)).mean() > 0.5
