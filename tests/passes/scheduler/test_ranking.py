"""The model picks a tile and a structure for a call's sizes, and its pick compiles to what it ranked."""

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.constraints import Constraints
from tiledsl.ir.text import parse_kernel
from tiledsl.passes.scheduler.cost_model import Call
from tiledsl.passes.scheduler.ranking import fastest_kernel
from tiledsl.targets.hopper import SM_90

MATRICES = ("bf16[M,K]", "bf16[K,N]", "bf16[M,N]")
SMALL, LARGE = {"BM": 64, "BN": 64, "BK": 64}, {"BM": 128, "BN": 256, "BK": 64}


@pytest.fixture(scope="module")
def kernels():
    return {parse_kernel(matmul.compile(*MATRICES, **tiles).ir): tiles for tiles in (SMALL, LARGE)}


def fastest(kernels, side, **constraints):
    call = Call(dict.fromkeys("MNK", side))
    return fastest_kernel({kernel: {} for kernel in kernels}, call, SM_90, Constraints(**constraints))


@pytest.mark.parametrize(("side", "tiles"), [(512, SMALL), (8192, LARGE)])
def test_tiles_are_as_large_as_still_fills_the_card(kernels, side, tiles):
    for order in list(kernels), list(kernels)[::-1]:
        assert kernels[fastest(order, side)[0]] == tiles


@pytest.mark.parametrize(
    ("options", "is_split"), [({}, True), ({"arch": "sm_80"}, True), ({"split": 1}, False), ({"cluster": 2}, False)]
)
def test_a_long_sum_on_an_idle_card_is_split_where_that_is_free_to_choose(options, is_split):
    deep = "bf16[128,65536]", "bf16[65536,128]", "bf16[128,128]"
    structure = matmul.with_options(**options).compile(*deep, BM=tile.choice(64, 128), BN=64, BK=64).plan.structure
    assert (structure.split * structure.slices >= 8) == is_split


def test_a_kernel_that_does_not_fit_is_passed_over(kernels):
    assert kernels[fastest(kernels, 8192, stages=8)[0]] == SMALL
    assert fastest(kernels, 8192, stages=64) is None


def test_a_schedule_written_by_hand_is_not_ranked():
    assert fastest([parse_kernel(matmul.compile(*MATRICES, **SMALL).scheduled_ir)], 8192) is None


def test_a_call_gets_the_split_and_the_right_result(backend):
    @tile.kernel
    def product(a, b, c, BN: tile.Const[int] = tile.choice(16, 32)):
        for m, n in tile.grid(tile.tiles(c.shape[0], 64), tile.tiles(c.shape[1], BN)):
            acc = tile.zeros((64, BN), tile.float32)
            for k in tile.tiles(a.shape[1], 64):
                acc += a[m, k] @ b[k, n]
            c[m, n] = acc

    a, b = (place(integers(shape, np.float16)) for shape in [(20, 4104), (4104, 16)])
    backend.run(product, a, b, c := blank((20, 16), np.float32))
    assert_holds(c, a.astype(float) @ b.astype(float))
    assert product.compile(a, b, c).plan.structure.split > 1


def test_short_iterations_behind_a_chain_of_lookups_get_a_loader_each():
    """Replicas would share one loader, which waits for each load of the chain in turn."""

    @tile.kernel
    def best_match(queries, keys, ids, offsets, out):
        for q, c in tile.grid(*ids.shape):
            query, best, sequence = queries[q], tile.zeros(32), ids[q, c]
            for n in tile.tiles(offsets[sequence], offsets[sequence + 1], 64):
                best = tile.maximum(best, (query @ keys[n, :].T).max(axis=1))
            out[q, c] = best.sum()

    plan = best_match.compile("bf16[Q,32,128]", "bf16[N,128]", "i32[Q,C]", "i32[S]", "f32[Q,C]").plan
    assert (plan.structure.replicas, plan.traversal.resident) == (1, 3)
