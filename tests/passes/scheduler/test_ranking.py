"""The model picks a tile and a structure for a call's sizes, and its pick compiles to what it ranked."""

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.constraints import Constraints
from tiledsl.ir.text import parse_kernel
from tiledsl.passes.scheduler.ranking import fastest_kernel
from tiledsl.targets.ampere import SM_80
from tiledsl.targets.hopper import SM_90

MATRICES = ("bf16[M,K]", "bf16[K,N]", "bf16[M,N]")
SMALL, LARGE = {"BM": 64, "BN": 64, "BK": 64}, {"BM": 128, "BN": 256, "BK": 64}
DEEP = {"M": 128, "N": 128, "K": 65536}


@pytest.fixture(scope="module")
def kernels():
    return {parse_kernel(matmul.compile(*MATRICES, **tiles).ir): tiles for tiles in (SMALL, LARGE)}


@pytest.mark.parametrize(("side", "tiles"), [(512, SMALL), (8192, LARGE)])
def test_tiles_are_as_large_as_still_fills_the_card(kernels, side, tiles):
    for order in list(kernels), list(kernels)[::-1]:
        kernel, changes = fastest_kernel(order, dict.fromkeys("MNK", side), SM_90, Constraints())
        assert kernels[kernel] == tiles and "split" not in changes


def test_a_long_sum_on_an_idle_card_is_split(kernels):
    kernel, changes = fastest_kernel(kernels, DEEP, SM_90, Constraints())
    structure = matmul.with_options(**changes).compile(*MATRICES, **kernels[kernel]).plan.structure
    assert structure.split == changes["split"] == 8


@pytest.mark.parametrize(
    ("target", "constraints"), [(SM_80, Constraints()), (SM_90, Constraints(split=1)), (SM_90, Constraints(cluster=2))]
)
def test_a_split_is_offered_only_where_it_is_free_to_choose(kernels, target, constraints):
    assert "split" not in fastest_kernel(kernels, DEEP, target, constraints)[1]


def test_a_kernel_that_does_not_fit_is_passed_over(kernels):
    sizes = dict.fromkeys("MNK", 8192)
    assert kernels[fastest_kernel(kernels, sizes, SM_90, Constraints(stages=8))[0]] == SMALL
    assert fastest_kernel(kernels, sizes, SM_90, Constraints(stages=64)) is None


def test_a_schedule_written_by_hand_is_not_ranked():
    scheduled = parse_kernel(matmul.compile(*MATRICES, **SMALL).scheduled_ir)
    assert fastest_kernel([scheduled], DEEP, SM_90, Constraints()) is None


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
