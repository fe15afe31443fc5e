"""The scheduler finds Blackwell's structures from serial source, and only when it is asked to."""

from importlib import import_module

import pytest

import tiledsl as tile
from benchmarks.compile_time import EXAMPLES
from examples.attention import attention
from examples.matmul import matmul
from examples.scheduled import matmul as hopper
from tests.blackwell.programs import PROGRAMS, TCGEN05
from tiledsl import plans

MATRICES, HEADS = ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"], ["bf16[B,H,S,128]"] * 4
FLOP_PER_CYCLE = 8192


def names(compiled):
    return [role.name for role in compiled.plan.roles]


def test_a_matmul_keeps_the_tensor_cores_busy_with_a_pair_and_two_accumulators():
    compiled = matmul.with_options(**TCGEN05).compile(*MATRICES, BM=128, BN=256, BK=64)
    (loop,) = compiled.plan.loops
    assert 2 * 128 * 256 * 64 / FLOP_PER_CYCLE / loop.initiation_interval >= 0.95
    assert names(compiled) == ["loader", "issuer", "compute"] and compiled.plan.structure.pair
    assert [(each.depth, each.columns) for each in compiled.plan.pipelines if each.columns] == [(2, 256)]
    assert "sm_100f" in compiled.ptx and not compiled.resources.spill_bytes


@pytest.mark.parametrize("causal", [False, True])
def test_attention_keeps_them_busy_with_two_query_tiles(causal):
    compiled = attention.with_options(**TCGEN05).compile(*HEADS, causal=causal)
    work = 2 * 2 * 2 * 128**3  # two tiles, with two dots each
    assert work / FLOP_PER_CYCLE / compiled.plan.loops[0].initiation_interval >= 0.8
    assert names(compiled) == ["loader", "issuer", "compute0", "compute1"] and not compiled.resources.spill_bytes


@pytest.mark.parametrize(("kernel", "signature"), [(matmul, MATRICES), (attention, HEADS)], ids=["matmul", "attention"])
def test_a_plan_and_a_schedule_can_be_stored(kernel, signature):
    compiled = kernel.with_options(**TCGEN05).compile(*signature)
    pinned = kernel.with_options(**TCGEN05, plan=plans.loads(plans.dumps(compiled.plan))).compile(*signature)
    assert pinned.scheduled_ir == compiled.scheduled_ir
    assert tile.parse(compiled.scheduled_ir, arch="sm_100").compile().ptx.count("tcgen05.mma") == compiled.ptx.count(
        "tcgen05.mma"
    )


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - {"matmul", "attention"}))
def test_an_example_uses_tensor_memory_and_does_not_spill(name):
    module, *signature = EXAMPLES[name]
    compiled = getattr(import_module(f"examples.{module}"), name).with_options(**TCGEN05).compile(*signature)
    assert "tcgen05.mma" in compiled.ptx and not compiled.resources.spill_bytes


@tile.kernel
def batched(a, b, c):
    for i in tile.grid(tile.tiles(c.shape[0], 1)):
        c[i, :, :] = a[i, :, :] @ b[i, :, :]


def test_an_operand_whose_rows_come_from_several_axes_is_not_halved():
    structure = batched.with_options(**TCGEN05).compile(*["bf16[B,128,128]"] * 3).plan.structure
    assert structure.issuer and not structure.pair


@tile.kernel
def int8_matmul(a, b, c):
    for m, n in tile.grid(tile.tiles(c.shape[0], 128), tile.tiles(c.shape[1], 128)):
        acc = tile.zeros((128, 128), tile.int32)
        for k in tile.tiles(a.shape[1], 128):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = acc


@pytest.mark.parametrize(
    ("kernel", "signature", "options"),
    [
        (matmul, MATRICES, {"arch": "sm_100"}),
        (matmul, MATRICES, {"arch": "sm_120", "tcgen05": True}),
        (int8_matmul, ["i8[M,K]", "i8[N,K]", "i32[M,N]"], TCGEN05),
        (hopper.matmul, MATRICES, TCGEN05),
    ],
    ids=["by default", "without tensor memory", "int8", "a schedule for Hopper"],
)
def test_what_keeps_mma_sync(kernel, signature, options):
    ptx = kernel.with_options(**options).compile(*signature).ptx
    assert "mma.sync" in ptx and "tcgen05" not in ptx


@pytest.mark.parametrize("name", ["gemm, pair", "attention"])
def test_delays_change_nothing(name):
    PROGRAMS[name](jitter=True, seed=5)
