"""`mma.sync`, with fragments gathered by the manual's formulas, and the instructions that a target lacks."""

import ml_dtypes
import numpy as np
import pytest

from tests.sim.ptx.harness import element, launch, module, reports
from tiledsl.sim.ptx import Memory, run

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "s8": np.int8}
TYPES |= {"e4m3": ml_dtypes.float8_e4m3fn}
GROUP, PLACE = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4


def mma(name, guard=""):
    result, k = "s32" if name == "s8" else "f32", 32 // np.dtype(TYPES[name]).itemsize
    return f"""{element(0, 16)} {element(1, 8)} {element(2, 16)}
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0]; ld.global.v2.b32 {{%r4, %r5}}, [%d1];
        ld.global.v4.b32 {{%r6, %r7, %r8, %r9}}, [%d2]; {guard}
        mma.sync.aligned.m16n8k{k}.row.col.{result}.{name}.{name}.{result}
            {{%r10, %r11, %r12, %r13}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}};
        st.global.v4.b32 [%d2], {{%r10, %r11, %r12, %r13}};"""


@pytest.mark.parametrize("name", TYPES)
def test_each_warp_has_its_own_mma(name):
    rng, each = np.random.default_rng(0), 4 // np.dtype(TYPES[name]).itemsize
    a, b, c = (rng.integers(-4, 5, (3, *shape)) for shape in ((16, 8 * each), (8 * each, 8), (16, 8)))
    i = np.arange(4 * each)
    left = a[:, GROUP + 8 * (i // each % 2), PLACE * each + i % each + 4 * each * (i // (2 * each))]
    i = np.arange(2 * each)
    right = b[:, PLACE * each + i % each + 4 * each * (i // each), GROUP]
    i = np.arange(4)
    held = np.s_[:, GROUP + 8 * (i // 2), 2 * PLACE + i % 2]
    sums = np.ascontiguousarray(c[held], np.int32 if name == "s8" else np.float32)
    launch(mma(name), *(np.ascontiguousarray(x, TYPES[name]) for x in (left, right)), sums, threads=96)
    np.testing.assert_array_equal(sums, (a @ b + c)[held])


def test_it_needs_the_whole_warp():
    with reports("invalid", match="all 32 threads"):
        launch(mma("f16", "@%first ret;"), *np.zeros((3, 32, 4), np.float32), threads=32)


@pytest.mark.parametrize(
    ("instruction", "lacking", "having"),
    [
        ("cvt.rn.f16x2.e4m3x2 %r0, 0;", "sm_86", "sm_89"),
        ("fence.proxy.async;", "sm_89", "sm_120a"),
        ("add.bf16x2 %r0, %thread, %thread;", "sm_80", "sm_90a"),
        ("mov.b16 %h0, 0; fma.rn.f32.f16 %r0, %h0, %h0, %thread;", "sm_90a", "sm_100a"),
        ("wgmma.fence.sync.aligned;", "sm_100a", "sm_90a"),
    ],
)
def test_an_instruction_that_the_target_lacks(instruction, lacking, having):
    def attempt(target):
        run(module(instruction).replace("sm_90a", target), [], Memory(), blocks=1, threads=128, shared_bytes=0)

    attempt(having)
    with reports("invalid", match=f"{lacking} has no"):
        attempt(lacking)
