"""cp.async, bulk copies and tensor maps."""

from dataclasses import replace

import numpy as np
import pytest

from tests.sim.ptx.harness import SEEDS, broken, element, launch, reports, wait
from tiledsl.sim.ptx import Memory, TensorMap

LOAD = "shared::cluster.global.mbarrier::complete_tx::bytes"
BARRIER = "%smem+2048"
SETUP = f"@%first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0; mad.lo.u32 %r0, %thread, 16, %smem;"
DUMP = f"{element(1, 16)} ld.shared.v2.b64 {{%d4, %d5}}, [%r0]; st.global.v2.b64 [%d1], {{%d4, %d5}};"
FILL = f"{element(1, 16)} ld.global.v2.b64 {{%d4, %d5}}, [%d1]; st.shared.v2.b64 [%r0], {{%d4, %d5}};"


def tensor_map(memory, array, box, swizzle=0, dtype="u32"):
    return TensorMap(memory.map(array), dtype, array.shape[::-1], array.strides[-2::-1], box[::-1], swizzle)


def coordinates(corner):
    return "{" + ", ".join(map(str, corner[::-1])) + "}"


def tensor_load(corner):
    return f"""{SETUP} @%first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 2048;
        @%first prefetch.tensormap [%a0];
        @%first cp.async.bulk.tensor.{len(corner)}d.{LOAD} [%smem], [%a0, {coordinates(corner)}], [{BARRIER}];
        {wait(BARRIER, 0)} {DUMP}"""


def tensor_store(corner, opcode="cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"):
    return f"""{SETUP} {FILL} fence.proxy.async.shared::cta; bar.sync 1;
        @%first {opcode} [%a0, {coordinates(corner)}], [%smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.sync 2; st.shared.b32 [%r0], 0;"""


@pytest.mark.parametrize(
    ("box", "corner"),
    [((32, 16), (-3, -4)), ((32, 16), (2, 8)), ((32, 16), (40, 0)), ((2, 2, 2, 4, 16), (0, 1, -1, 7, 4))],
)
def test_a_box_is_zero_outside_the_tensor(box, corner):
    shape = (*[2] * (len(box) - 2), 9, 16)
    array = np.arange(1, 1 + np.prod(shape), dtype="u4").reshape(shape)[..., :13]
    out, memory, expected = np.ones(box, "u4"), Memory(), np.zeros(box, "u4")
    launch(tensor_load(corner), tensor_map(memory, array, box), out, memory=memory)
    for index in np.ndindex(box):
        place = np.add(index, corner)
        if (place >= 0).all() and (place < array.shape).all():
            expected[index] = array[tuple(place)]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzles_permute_the_chunks_of_each_line(swizzle):
    array, memory = np.arange(512, dtype="u4").reshape(-1, swizzle // 4), Memory()
    out = np.zeros((16, 8, 4), "u4")
    launch(tensor_load((0, 0)), tensor_map(memory, array, array.shape, swizzle), out, memory=memory)
    for line, chunk in np.ndindex(16, 8):
        assert out[line, chunk ^ line % (swizzle // 16), 0] == 32 * line + 4 * chunk


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        (wait(BARRIER, 0), "", ["race", "unwritten"]),
        (wait(BARRIER, 0), wait(BARRIER, 1), ["race", "unwritten", "deadlock"]),
        ("], 2048;", "], 4096;", ["deadlock"]),
        ("], 2048;", "], 1024;", ["deadlock"]),
        ("], 2048;", "], 0;", ["race", "unwritten"]),
        (f"{wait(BARRIER, 0)} {DUMP}", "", ["race"]),
        ("{0, 0}", "{1, 0}", ["alignment"]),
        ("[%smem], [%a0", "[%smem+16], [%a0", ["alignment"]),
        ("[%smem], [%a0", "[%smem+3072], [%a0", ["bounds"]),
    ],
)
def test_a_broken_load(seed, old, new, kinds):
    array, memory = np.zeros((32, 16), "u4"), Memory()
    with reports(*kinds):
        body = broken(tensor_load((0, 0)), old, new)
        launch(body, tensor_map(memory, array, array.shape), array.copy(), memory=memory, seed=seed)


def test_a_store_is_clipped_to_whole_chunks():
    base, tile, memory = np.zeros((8, 16), "u4"), np.arange(512, dtype="u4").reshape(32, 16), Memory()
    target = tensor_map(memory, base[:7, :9], tile.shape)
    with reports("bounds"):
        launch(tensor_store((2, 4)), target, tile, memory=memory)
    memory.map(base)
    launch(tensor_store((2, 4)), target, tile, memory=memory)
    np.testing.assert_array_equal(base, np.pad(tile[:5, :8], ((2, 1), (4, 4))))


def test_reductions_from_two_blocks_add_up():
    total, tile, memory = np.ones((32, 16), "f4"), np.arange(512, dtype="f4").reshape(32, 16), Memory()
    body = tensor_store((0, 0), "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group")
    launch(body, tensor_map(memory, total, tile.shape, dtype="f32"), tile, blocks=2, memory=memory)
    np.testing.assert_array_equal(total, 1 + 2 * tile)


FENCE = "fence.proxy.async.shared::cta;"


@pytest.mark.parametrize("seed", SEEDS)
def test_the_proxy_fence_may_be_on_either_side_of_the_barrier(seed):
    out, tile, memory = np.zeros((32, 16), "u4"), np.arange(512, dtype="u4").reshape(32, 16), Memory()
    body = broken(tensor_store((0, 0)), f"{FENCE} bar.sync 1;", f"bar.sync 1; @%first {FENCE}")
    launch(body, tensor_map(memory, out, tile.shape), tile, memory=memory, seed=seed)
    np.testing.assert_array_equal(out, tile)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FENCE, "", "fence.proxy.async"),
        (FENCE, f"@%first {FENCE}", "fence.proxy.async"),
        (FENCE, "fence.proxy.async.global;", "fence.proxy.async"),
        (f"{FILL} {FENCE}", f"{FENCE} {FILL}", "fence.proxy.async"),
        ("read 0", "read 1", "not ordered"),
        ("cp.async.bulk.commit_group;", "", "not ordered"),
        ("bar.sync 2;", "", "not ordered"),
        ("st.shared.b32 [%r0], 0;", "ld.global.b32 %r1, [%a2];", "global"),
        ("cp.async.bulk.wait_group.read 0; bar.sync 2; st.shared.b32 [%r0], 0;", "", "exit"),
        ("{0, 0}", "{0, -1}", "negative"),
    ],
)
def test_a_broken_store(seed, old, new, message):
    out, memory = np.zeros((32, 16), "u4"), Memory()
    body = broken(tensor_store((0, 0)), old, new)
    with reports("race", "bounds", match=message):
        launch(body, tensor_map(memory, out, out.shape), out.copy(), out, memory=memory, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_block_of_a_cluster_multicasts_a_half(seed):
    source, out = np.arange(512, dtype="u4"), np.zeros((2, 512), "u4")
    sync = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
    body = f"""{SETUP} {sync} @%first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 2048;
        mad.lo.u32 %r1, %block, 1024, %smem; {element(0, 1024, "%block")} mov.b16 %h0, 3;
        @%first cp.async.bulk.{LOAD}.multicast::cluster [%r1], [%d0], 1024, [{BARRIER}], %h0;
        {wait(BARRIER, 0)} mad.wide.u32 %a1, %block, 2048, %a1; {DUMP}"""
    launch(body, source, out, blocks=2, cluster=2, seed=seed)
    np.testing.assert_array_equal(out, [source, source])
    with reports("race", "unwritten"):
        launch(broken(body, sync), source, out, blocks=2, cluster=2, seed=seed)
    with reports("race", "unwritten"):
        launch(broken(body, "], 2048;", "], 1024;"), source, out, blocks=2, cluster=2, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("finish", "old", "new"),
    [
        ("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 1;", "group 1", "group 2"),
        ("cp.async.wait_all; bar.sync 1;", "cp.async.wait_all; bar.sync 1;", "bar.sync 1; cp.async.wait_all;"),
        (
            f"cp.async.mbarrier.arrive.noinc.shared.b64 [%smem+2056]; {wait('%smem+2056', 0)}",
            "cp.async.mbarrier.arrive.noinc.shared.b64",
            "mbarrier.arrive.shared.b64 _,",
        ),
        (
            f"""cp.async.mbarrier.arrive.shared.b64 [%smem+2056]; mbarrier.arrive.shared.b64 _, [%smem+2056];
            {wait("%smem+2056", 0)}""",
            "cp.async.mbarrier.arrive.shared.b64 [%smem+2056];",
            "",
        ),
    ],
)
def test_cp_async_fills_with_zeros_and_must_be_waited_for(seed, finish, old, new):
    source, out = np.arange(1, 1000, dtype="u2")[:901], np.ones(1024, "u2")
    body = f"""@%first mbarrier.init.shared.b64 [%smem+2056], 128; {SETUP}
        xor.b32 %r1, %thread, 32; {element(0, 16, "%r1")} mad.lo.u32 %r2, %r1, 16, %smem;
        mad.lo.s32 %r3, %r1, -16, {source.nbytes}; max.s32 %r3, %r3, 0; min.s32 %r3, %r3, 16;
        cp.async.cg.shared.global [%r2], [%d0], 16, %r3; {finish} {DUMP}"""
    launch(body, source, out, seed=seed)
    np.testing.assert_array_equal(out, np.pad(source, (0, 123)))
    with reports("race"):
        launch(broken(body, old, new), source, out, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_blocks_of_a_cluster_swap_tiles(seed):
    tiles = np.arange(1024, dtype="u4").reshape(2, 512)
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""{SETUP} mad.wide.u32 %a1, %block, 2048, %a1; add.u32 %r0, %r0, 4096; {FILL} {FENCE} {sync}
        xor.b32 %r1, %block, 1; mapa.shared::cluster.u32 %r1, %smem, %r1; sub.u32 %r0, %r0, 4096;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 2048;
        @%first cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
            [%r1], [%smem+4096], 2048, [%r1+2048];
        {wait(BARRIER, 0)} {DUMP}"""
    launch(body + sync, 0, tiles, blocks=2, cluster=2, shared=8192, seed=seed)
    assert tiles.ravel().tolist() == [*range(512, 1024), *range(512)]
    with reports("race", match="exit"):
        launch(body, 0, tiles, blocks=2, cluster=2, shared=8192, seed=seed)


@pytest.mark.parametrize(
    "change",
    [
        {"address": 4104},
        {"dtype": "f8"},
        {"shape": (0, 8)},
        {"strides": (136,)},
        {"strides": (-128,)},
        {"strides": ()},
        {"box": (64, 257)},
        {"box": (60, 8)},
        {"swizzle": 64},
        {"swizzle": 256},
        {"steps": (1, 9)},
        {"shape": (64, 8, 8, 2), "strides": (128, 1024, 8192), "steps": (), "corners": (0, 0, 128, 0)},
        {"shape": (64, 8, 8, 2), "strides": (128, 1024, 8192), "steps": (), "corners": (0, 0, -8, 0)},
    ],
    ids=str,
)
def test_tensor_maps_that_the_driver_refuses(change):
    valid = TensorMap(4096, "f16", (64, 8), (128,), (64, 8), 128)
    with reports("invalid"):
        replace(valid, **change)
