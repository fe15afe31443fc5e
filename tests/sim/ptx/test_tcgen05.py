"""Tensor memory under the strict rules. `tests/peers/` checks the layouts against Triton."""

import re

import numpy as np
import pytest

from tests.sim.ptx.harness import SEEDS, broken, launch, reports, wait
from tiledsl.sim.ptx import EmulationError

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
EIGHT = "{%r20, %r21, %r22, %r23, %r24, %r25, %r26, %r27}"
DESCRIPTION = str(1 << 4 | 16 // 8 << 17 | 128 // 16 << 24)
ALLOCATE = "@%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%smem+8], 64;"
FREE = "@%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r0, 64;"
LOAD = f"tcgen05.ld.sync.aligned.32x32b.x8.b32 {EIGHT}, [%r1];"


def product(accumulator="%r0", accumulates=0):
    operands = f"[{accumulator}], [%r0+32], %d1, {DESCRIPTION}, {accumulates}"
    return f"@%first tcgen05.mma.cta_group::1.kind::f16 {operands};"


# A is stored to columns 32 to 39, and B to shared memory as four core matrices. The result is twice A @ B.T.
GEMM = f"""
    setp.eq.u32 %p0, %warp, 0;
    {ALLOCATE}
    @%first mbarrier.init.shared.b64 [%smem], 1;
    mad.wide.u32 %d1, %thread, 4, %a1; ld.global.b32 %r2, [%d1];
    mad.lo.u32 %r3, %thread, 4, %smem; st.shared.b32 [%r3+1024], %r2;
    fence.proxy.async;
    bar.sync 0;
    ld.shared.b32 %r0, [%smem+8]; shl.b32 %r1, %warp, 21; add.u32 %r1, %r1, %r0;
    mad.wide.u32 %d0, %thread, 32, %a0;
    ld.global.v4.b32 {{%r20, %r21, %r22, %r23}}, [%d0]; ld.global.v4.b32 {{%r24, %r25, %r26, %r27}}, [%d0+16];
    tcgen05.st.sync.aligned.32x32b.x8.b32 [%r1+32], {EIGHT};
    tcgen05.wait::st.sync.aligned;
    {BEFORE}
    bar.sync 0;
    {AFTER}
    add.u32 %r4, %smem, 1024; shr.u32 %r4, %r4, 4; cvt.u64.u32 %d1, %r4;
    or.b64 %d1, %d1, {8 << 16 | 16 << 32 | 1 << 46};
    {product()}
    {product(accumulates=1)}
    @%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%smem];
    {wait("%smem", 0)}
    {AFTER}
    {LOAD}
    tcgen05.wait::ld.sync.aligned;
    mad.wide.u32 %d2, %thread, 32, %a2;
    st.global.v4.b32 [%d2], {{%r20, %r21, %r22, %r23}}; st.global.v4.b32 [%d2+16], {{%r24, %r25, %r26, %r27}};
    {BEFORE}
    bar.sync 0;
    {FREE}
"""


def run(body, seed=0, target="sm_100f"):
    draw = np.random.default_rng(0).integers
    a, b, out = draw(-4, 5, (128, 16)), draw(-4, 5, (16, 16)), np.zeros((128, 8), np.float32)
    cores = b.reshape(2, 8, 2, 8).transpose(0, 2, 1, 3).astype(np.float16, order="C")
    launch(body, a.astype(np.float16), cores, out, seed=seed, target=target)
    np.testing.assert_array_equal(out, 2 * a @ b[:8].T)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_with_a_in_tensor_memory(seed):
    run(GEMM, seed)


ORDERING = [each.span() for each in re.finditer(r".*(fence|wait|commit|bar\.sync).*", GEMM)]


@pytest.mark.parametrize(("start", "stop"), ORDERING, ids=[GEMM[slice(*each)].strip()[:40] for each in ORDERING])
def test_removing_any_wait_commit_or_fence_is_reported(start, stop):
    with reports("race", "deadlock", "unwritten"):
        run(GEMM[:start] + GEMM[stop:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FREE, "", "exits without freeing"),
        (FREE, FREE.replace("64", "32"), "no allocation of 32 columns"),
        (FREE, f"{FREE} bar.sync 0; {LOAD}", "not allocated"),
        (FREE, FREE.replace("::1", "::2"), "must have one `cta_group`"),
        (ALLOCATE, ALLOCATE.replace("64", "96"), "power of two"),
        (ALLOCATE, ALLOCATE.replace("%p0", "%first"), "the other threads of its warp"),
        (ALLOCATE, ALLOCATE.replace("64", "32") + ALLOCATE, "64 columns follows one of 32"),
        (ALLOCATE, ALLOCATE.replace("64", "512") + ALLOCATE, "waits for free columns"),
        (ALLOCATE, f"@%p0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {ALLOCATE}", "relinquished"),
        (LOAD, LOAD.replace("%r1]", "%r0]"), "reaches only the 32 lanes from"),
        (LOAD, LOAD.replace("%r1]", "%r1+16]"), "which nothing has written"),
        (product(), "", "which nothing has written"),
        (product(), product().replace("%first", "%p0"), "is not ordered after"),
        # Only the products of one accumulator are ordered.
        (product(accumulates=1), product("%r0+8"), "is not ordered after"),
        ("@%first tcgen05.commit", "setp.eq.u32 %p2, %thread, 1; @%p2 tcgen05.commit", "is not ordered after"),
        (DESCRIPTION, str(int(DESCRIPTION) + (1 << 17)), "no 128x24 product"),
        (DESCRIPTION, str(int(DESCRIPTION) | 4), "unsupported"),
        (str(8 << 16 | 16 << 32 | 1 << 46), str(8 << 16 | 16 << 32), "bits 46 to 48"),
    ],
)
def test_a_broken_rule_is_reported(old, new, message):
    with pytest.raises(EmulationError, match=message):
        run(broken(GEMM, old, new))


def test_an_allocation_need_not_start_at_column_0():
    with reports("bounds", match="not allocated"):
        for seed in SEEDS:
            run(broken(GEMM, "ld.shared.b32 %r0, [%smem+8]", "mov.b32 %r0, 0"), seed)


@pytest.mark.parametrize("target", ["sm_90a", "sm_120f"])
def test_other_targets_have_no_tensor_memory(target):
    with reports("invalid", match=f"{target} has no `tcgen05"):
        run(GEMM, target=target)
