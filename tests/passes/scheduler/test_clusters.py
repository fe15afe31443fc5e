"""Multicast clusters along either axis of a grid, or both."""

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place
from tests.verifier.kernels import check
from tiledsl.diagnostics import Code

TILES = {"BM": 64, "BN": 64, "BK": 32}


def operands(m, n, k=96):
    return place(integers((m, k), np.float16)), place(integers((k, n), np.float16)), blank((m, n), np.float16)


@pytest.mark.parametrize(("cluster", "multicasts"), [((2, 1), 1), ((1, 2), 1), ((2, 2), 2), ((2, 4), 2), ((4, 1), 1)])
def test_a_grid_that_is_not_whole_clusters(backend, cluster, multicasts):
    a, b, c = operands(130, 264)
    kernel = matmul.with_options(cluster=cluster)
    assert kernel.compile(a, b, c, **TILES).ptx.count("multicast::cluster") == multicasts
    backend.run(kernel, a, b, c, **TILES)
    assert_holds(c, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("cluster", [(1, 2), (1, 4)])
def test_blocks_take_turns_to_load_a_tile_that_does_not_divide_among_them(backend, cluster):
    a, b, c = operands(200, 264, 224)
    kernel, tiles = matmul.with_options(cluster=cluster), TILES | {"BM": 104}
    assert "multicast::cluster" in kernel.compile(a, b, c, **tiles).ptx
    backend.run(kernel, a, b, c, **tiles)
    assert_holds(c, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(("replicas", "barriers"), [(1, 1), (2, 2)])
def test_a_block_outlives_its_neighbours_releases(backend, replicas, barriers):
    a, b, c = operands(512, 128, 32)
    kernel = matmul.with_options(cluster=(2, 1), warps=4, replicas=replicas)
    ptx = kernel.compile(a, b, c, **TILES).ptx
    assert min(ptx.count("barrier.cluster.wait"), 2) == barriers
    backend.run(kernel, a, b, c, **TILES)
    assert_holds(c, a.astype(np.float32) @ b.astype(np.float32))


def test_a_plan_keeps_the_shape_of_its_cluster():
    compiled = matmul.with_options(cluster=(2, 4)).compile(*operands(128, 256), **TILES)
    plan = tile.plans.loads(tile.plans.dumps(compiled.plan))
    assert plan.traversal.cluster_shape == {0: 2, 1: 4}
    assert matmul.with_options(plan=plan).compile(*operands(128, 256), **TILES).ptx == compiled.ptx


def test_a_multicast_along_the_wrong_axis_is_refuted():
    text = matmul.with_options(cluster=(2, 2)).compile(*operands(128, 128), **TILES).scheduled_ir
    assert check(text)[1]["clusters"].verdict == "proved"
    wrong = text.replace("along=0", "along=1")
    assert check(wrong)[1]["clusters"].verdict != "proved"
    with pytest.raises(tile.Error, match="multicast different memory"):
        tile.parse(wrong)(*operands(128, 128))


@pytest.mark.parametrize(
    ("cluster", "code"), [((2, 2, 2), Code.OPTION), ((2, 0), Code.OPTION), ((4, 4), Code.CONSTRAINTS)]
)
def test_a_bad_cluster_is_refused(cluster, code):
    with pytest.raises(tile.Error) as raised:
        matmul.with_options(cluster=cluster).compile(*operands(128, 128), **TILES)
    assert raised.value.diagnostics[0].code == code
