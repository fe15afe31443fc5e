"""Divergence, calls, and the instructions that cross lanes."""

import numpy as np
import pytest

from tests.sim.ptx.harness import SEEDS, element, launch, reports

THREAD = np.arange(160)
LANE = THREAD % 32


def computed(body, **options):
    """What each of 160 threads leaves in %r0."""
    out = np.zeros(160, "i4")
    launch(f"{element(0)} {body} st.global.b32 [%d0], %r0;", out, threads=160, **options)
    return out


def test_each_thread_makes_its_own_iterations():
    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    body = """add.u32 %r1, %thread, 1; mov.u32 %r0, 0;
        head: setp.eq.u32 %p0, %r1, 1; @%p0 bra done;
        add.u32 %r0, %r0, 1; and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 0; @%p1 bra even;
        mad.lo.u32 %r1, %r1, 3, 1; bra head;
        even: shr.u32 %r1, %r1, 1; bra head;
        done:"""
    assert computed(body).tolist() == [collatz(n) for n in range(1, 161)]


def test_a_warp_reconverges_after_a_block_that_is_placed_last():
    body = """mad.lo.u32 %r1, %warp, 4, %smem; setp.eq.u32 %p0, %lane, 5; @%p0 bra cold;
        join: ld.shared.b32 %r0, [%r1]; st.global.b32 [%d0], %r0; ret;
        cold: st.shared.b32 [%r1], %thread; bra join;"""
    np.testing.assert_array_equal(computed(body), THREAD - LANE + 5)


def test_calls_keep_their_own_registers_and_labels():
    prelude = """.func (.param .b32 result) clamp(.param .b32 x) {
        .reg .b32 %r<2>; .reg .pred %p0; ld.param.b32 %r1, [x]; setp.lt.s32 %p0, %r1, 50; @%p0 bra small;
        st.param.b32 [result], 50; ret;
        small: st.param.b32 [result], %r1; ret; }"""
    call = "{{ .param .b32 x; .param .b32 y; st.param.b32 [x], {}; call (y), clamp, (x); ld.param.b32 {}, [y]; }}"
    body = call.format("%thread", "%r1") + call.format("%lane", "%r0") + "add.u32 %r0, %r0, %r1;"
    np.testing.assert_array_equal(computed(body, prelude=prelude), np.minimum(THREAD, 50) + LANE)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1;", THREAD ^ 5),
        ("shfl.sync.idx.b32 %r0, %thread, 3, 0x181f, -1;", THREAD // 8 * 8 + 3),
        ("shfl.sync.up.b32 %r0, %thread, 2, 0, -1;", np.where(LANE < 2, THREAD, THREAD - 2)),
        (
            "shfl.sync.down.b32 %r0|%p0, %thread, 4, 0x101f, -1; @!%p0 mov.b32 %r0, -1;",
            np.where(LANE % 16 < 12, THREAD + 4, -1),
        ),
        ("setp.lt.u32 %p0, %thread, 35; vote.sync.ballot.b32 %r0, %p0, -1;", np.repeat([-1, 7, 0, 0, 0], 32)),
        ("setp.lt.u32 %p0, %thread, 35; vote.sync.all.pred %p1, !%p0, -1; selp.b32 %r0, 1, 0, %p1;", THREAD >= 64),
        ("redux.sync.add.s32 %r0, %thread, -1;", THREAD.reshape(5, 32).sum(1).repeat(32)),
        ("neg.s32 %r1, %thread; redux.sync.min.s32 %r0, %r1, -1;", -(THREAD | 31)),
        ("elect.sync _|%p0, -1; selp.b32 %r0, 1, 0, %p0;", LANE == 0),
        ("and.b32 %r1, %lane, 1; match.any.sync.b32 %r0, %r1, -1;", np.where(LANE % 2, ~0x55555555, 0x55555555)),
        ("setp.lt.u32 %p0, %lane, 3; bar.red.popc.u32 %r0, 0, %p0;", np.full(160, 15)),
    ],
)
def test_collectives(body, expected):
    np.testing.assert_array_equal(computed(body), expected)


def test_a_shuffle_that_some_members_never_reach_hangs():
    body = "setp.lt.u32 %p0, %lane, 16; @%p0 bra skip; shfl.sync.bfly.b32 %r0, %thread, 1, 31, {}; skip: bar.sync 0;"
    np.testing.assert_array_equal(computed(body.format("0xffff0000"))[LANE >= 16], THREAD[LANE >= 16] ^ 1)
    with reports("deadlock"):
        computed(body.format(-1))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lock_is_handed_between_lanes_warps_and_blocks(seed):
    state = np.zeros(2, "u4")
    body = """setp.ge.u32 %p0, %lane, 3; @%p0 ret;
        spin: atom.acquire.gpu.global.cas.b32 %r0, [%a0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.global.b32 %r1, [%a0+4]; add.u32 %r1, %r1, 1; st.global.b32 [%a0+4], %r1;
        atom.release.gpu.global.exch.b32 %r0, [%a0], 0;"""
    launch(body, state, threads=160, blocks=2, seed=seed)
    assert state.tolist() == [0, 30]
    with reports("race"):
        launch(body.replace("release", "relaxed"), state, threads=160, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_blocks_may_wait_for_each_other(seed):
    turn = np.zeros(1, "u4")
    body = """spin: nanosleep.u32 20; ld.acquire.gpu.global.b32 %r0, [%a0]; setp.ne.u32 %p0, %r0, %block; @%p0 bra spin;
        add.u32 %r0, %r0, 1; st.release.gpu.global.b32 [%a0], %r0;"""
    launch(body, turn, threads=1, blocks=5, seed=seed)
    assert turn[0] == 5
    with reports("deadlock"):
        launch(body, turn, threads=1, blocks=5, seed=seed)


def test_a_loop_whose_latch_falls_into_its_header_is_seen_to_spin():
    body = """bra head; latch: nanosleep.u32 1;
        head: ld.volatile.global.b32 %r0, [%a0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra latch;"""
    with reports("deadlock"):
        launch(body, np.zeros(1, "u4"))
