"""Each kernel runs both right and broken, under every seed: a race must be found whichever warp goes first."""

import numpy as np
import pytest

from tests.sim.ptx.harness import SEEDS, broken, element, launch, reports, wait

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def exchange(distance):
    return f"""{element(0)} mad.lo.u32 %r0, %thread, 4, %smem; xor.b32 %r1, %thread, {distance};
        mad.lo.u32 %r1, %r1, 4, %smem; st.shared.b32 [%r0], 0; bar.sync 1;
        st.shared.b32 [%r0], %thread; bar.sync 2; ld.shared.b32 %r2, [%r1]; bar.sync 3;
        st.shared.b32 [%r0], 0; st.global.b32 [%d0], %r2;"""


@pytest.mark.parametrize("distance", [1, 32, 128])
@pytest.mark.parametrize("barrier", ["bar.sync 2;", "bar.sync 3;"])
def test_only_lanes_of_one_warp_need_no_barrier(seed, distance, barrier):
    out, body = np.zeros(256, "u4"), exchange(distance)
    launch(broken(body, barrier) if distance == 1 else body, out, threads=256, seed=seed)
    np.testing.assert_array_equal(out, np.arange(256) ^ distance)
    if distance > 1:
        with reports("race"):
            launch(broken(body, barrier), out, threads=256, seed=seed)


def test_warps_may_share_a_word_but_not_a_byte(seed):
    body = "add.u32 %r0, %smem, %warp; st.shared.b8 [%r0], %warp;"
    launch(body, threads=256, seed=seed)
    with reports("race"):
        launch(broken(body, "[%r0]", "[%smem]"), threads=128, seed=seed)


def test_warps_may_store_copies_of_one_value(seed):
    body = "mad.lo.u32 %r0, %lane, 4, %smem; st.shared.b32 [%r0], %lane;"
    launch(body, threads=256, seed=seed)
    with reports("race"):
        launch("shr.u32 %r1, %thread, 7;" + broken(body, "], %lane", "], %r1"), threads=256, seed=seed)


def test_shared_atomics_race_only_with_plain_accesses(seed):
    out = np.zeros(1, "u4")
    body = """@%first st.shared.b32 [%smem], 0; bar.sync 0; red.shared.add.u32 [%smem], 2; bar.sync 1;
        @%first ld.shared.b32 %r0, [%smem]; @%first st.global.b32 [%a0], %r0;"""
    launch(body, out, threads=256, seed=seed)
    assert out[0] == 512
    with reports("race"):
        launch(broken(body, "bar.sync 1;"), out, threads=256, seed=seed)


@pytest.mark.parametrize("barrier", ["bar.sync 1;", "bar.sync 2;"])
def test_global_races_are_found_through_any_view(seed, barrier):
    array = np.zeros(256, "u4")
    body = f"""{element(0)} sub.u32 %r0, 255, %thread; {element(1, index="%r0")}
        st.global.b32 [%d0], %thread; bar.sync 1; ld.global.b32 %r1, [%d1]; bar.sync 2;
        st.global.b32 [%d0], %r1;"""
    launch(body, array, array[:], threads=256, seed=seed)
    np.testing.assert_array_equal(array, np.arange(256)[::-1])
    with reports("race", match="global"):
        launch(broken(body, barrier), array, array[:], threads=256, seed=seed)


def test_stores_of_one_source_position_may_collide(seed):
    body = ".loc 1 4 2\n st.global.b32 [%a0], %thread;\n.loc 1 4 2\n st.global.b32 [%a0], %lane;"
    launch(body, np.zeros(1, "u4"), threads=256, seed=seed)
    with reports("race"):
        launch(body.replace("1 4 2", "1 3 2", 1), np.zeros(1, "u4"), threads=256, seed=seed)


def test_a_non_coherent_load_must_not_follow_a_store(seed):
    with reports("race", match="non-coherent"):
        launch("st.global.b32 [%a0], 1; bar.sync 0; ld.global.nc.b32 %r0, [%a0];", np.zeros(1, "u4"), seed=seed)


def test_named_barriers(seed):
    out = np.zeros(1, "u4")
    body = """setp.eq.u32 %p0, %warp, 1; @%p0 bra reader; setp.ne.u32 %p0, %warp, 0; @%p0 bra rest;
        st.shared.b32 [%smem], 7; bar.arrive 1, 64; bra rest;
        reader: bar.sync 1, 64; ld.shared.b32 %r0, [%smem]; st.global.b32 [%a0], %r0;
        rest: setp.eq.u32 %p0, %warp, 3; @%p0 ret; bar.sync 0;"""
    launch(body, out, seed=seed)
    assert out[0] == 7
    with reports("deadlock", match="barrier 1, which 2 of 3"):
        launch(broken(body, "1, 64", "1, 96"), out, seed=seed)
    with reports("race", "unwritten"):
        launch(broken(body, "bar.sync 1", "bar.arrive 1"), out, seed=seed)


FREE, FILLED = wait("%r2+16", "%r4"), wait("%r2", "%r3")
TAKE, RELEASE = "ld.shared.b32 %r6, [%r2+32];", "mbarrier.arrive.shared.b64 _, [%r2+16];"
RING = f"""
    @%first mbarrier.init.shared.b64 [%smem], 32; @%first mbarrier.init.shared.b64 [%smem+8], 32;
    @%first mbarrier.init.shared.b64 [%smem+16], 128; @%first mbarrier.init.shared.b64 [%smem+24], 128;
    bar.sync 0;
    setp.eq.u32 %p0, %warp, 0; mov.u32 %r0, 0; mov.u32 %r5, 0;
    next: and.b32 %r1, %r0, 1; mad.lo.u32 %r2, %r1, 8, %smem; bfe.u32 %r3, %r0, 1, 1; xor.b32 %r4, %r3, 1;
    @!%p0 bra consume;
    {FREE} st.shared.b32 [%r2+32], %r0; mbarrier.arrive.shared.b64 _, [%r2]; bra latch;
    consume: {FILLED} {TAKE} {RELEASE} add.u32 %r5, %r5, %r6;
    latch: add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 7; @%p1 bra next;
    {element(0)} st.global.b32 [%d0], %r5;"""


@pytest.mark.parametrize("instruction", ["try_wait", "test_wait"])
def test_a_ring_of_two_slots(seed, instruction):
    out = np.zeros(160, "u4")
    launch(broken(RING, "try_wait", instruction), out, threads=160, seed=seed)
    assert out.tolist() == [0] * 32 + [sum(range(7))] * 128


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        (FREE, "", ["race", "deadlock"]),
        (FILLED, "", ["race", "unwritten"]),
        (FREE, wait("%r2+16", "%r3"), ["deadlock"]),
        (FILLED, wait("%r2", "%r4"), ["race", "unwritten", "deadlock"]),
        (f"{TAKE} {RELEASE}", f"{RELEASE} {TAKE}", ["race"]),
        ("bar.sync 0;", "", ["race", "unwritten"]),
        ("[%r2+32]", "[%r2+16]", ["invalid"]),
    ],
    ids=["no wait for room", "no wait for data", "late phase", "early phase", "early release", "no sync", "overlap"],
)
def test_a_broken_ring(seed, old, new, kinds):
    with reports(*kinds):
        launch(broken(RING, old, new), np.zeros(160, "u4"), threads=160, seed=seed)


def test_a_block_must_outlive_accesses_from_its_cluster(seed):
    out, sync = np.zeros(4, "u4"), "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""@%first mbarrier.init.shared.b64 [%smem], 1; fence.mbarrier_init.release.cluster; {sync}
        mov.u32 %r0, %cluster_ctarank; xor.b32 %r0, %r0, 1; mapa.shared::cluster.u32 %r1, %smem, %r0;
        @%first st.shared::cluster.b32 [%r1+8], %block;
        @%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1];
        """
    rest = f"{wait('%smem', 0)} ld.shared.b32 %r2, [%smem+8]; {element(0, index='%block')} st.global.b32 [%d0], %r2;"
    launch(body + rest, out, blocks=4, cluster=2, seed=seed)
    assert out.tolist() == [1, 0, 3, 2]
    with reports("race", match="exit"):
        launch(body, out, blocks=4, cluster=2, seed=seed)
    with reports("race", "unwritten"):
        launch(broken(body, sync, "bar.sync 0;") + rest, out, blocks=4, cluster=2, seed=seed)


def test_registers_must_be_given_up_before_they_are_taken(seed):
    body = """setp.lt.u32 %p0, %warp, 4; @%p0 setmaxnreg.dec.sync.aligned.u32 24;
        @!%p0 setmaxnreg.inc.sync.aligned.u32 240;"""
    launch(body, threads=384, seed=seed)
    with reports("deadlock", match="registers"):
        launch(broken(body, "u32 24;", "u32 40;"), threads=384, seed=seed)
