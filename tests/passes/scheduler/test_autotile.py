"""`tile.auto`: what the compiler picks, and that whatever it picks is right."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from examples.fused_matmul import dequantised
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code
from tiledsl.jit.specialization import Request
from tiledsl.passes.scheduler.cost_model import Call
from tiledsl.targets import TARGETS

DESCRIBED = "bf16[M,K]", "bf16[K,N]", "bf16[M,N]"


def layer(m, n, k):
    """Arrays that are never touched, and so take no memory."""
    return np.empty((m, k), bfloat16), np.empty((n, k), bfloat16).T, np.empty((m, n), bfloat16)


def menus_of(kernel, *args):
    values = kernel._binder.bind(args, {})
    selector = kernel._selector(values, Request(kernel._source, values))
    return selector._menus(selector._bases()[0])


def pick(m, n, k, sms=()):
    sizes = {"a_0": m, "a_1": k, "b_0": k, "b_1": n, "c_0": m, "c_1": n}
    return menus_of(matmul, *layer(8, 8, 8)).pick(Call(sizes, sms=sms))


def blocks(variant, m, n):
    return -(-m // variant.sizes["BM"]) * -(-n // variant.sizes["BN"]) * variant.changes.get("split", 1)


@pytest.mark.parametrize("sizes", [(1, 40, 520), (100, 72, 64), (200, 136, 48), (33, 9, 17)])
def test_a_gemm_is_right(backend, sizes):
    m, n, k = sizes
    a, b, c = place(integers((m, k), bfloat16)), place(integers((k, n), bfloat16)), blank((m, n), np.float32)
    backend.run(matmul, a, b, c)
    assert_holds(c, a.astype(float) @ b.astype(float))


def test_tiles_fill_whole_waves_whatever_the_rows():
    for m in 200, 300, 450:
        variant = pick(m, 5120, 13824)
        assert blocks(variant, m, 5120) <= 2 * 132 and -blocks(variant, m, 5120) % 132 <= 32
    assert pick(300, 5120, 13824).sizes["BM"] % 64


def test_the_pick_follows_the_number_of_sms():
    assert 60 <= blocks(pick(300, 5120, 13824, sms=(80, 80)), 300, 5120) <= 80


def test_a_small_result_with_a_long_loop_is_split():
    assert pick(64, 64, 1 << 18).changes["split"] > pick(320, 384, 32768).changes["split"] > 1
    assert "split" not in pick(4096, 4096, 4096).changes


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (896, 4864), (28672, 4096)])
def test_every_number_of_rows_takes_few_variants(n, k):
    picks = (pick(m, n, k) for m in range(2, 4097, 7))
    assert len({repr((each.sizes, each.changes)) for each in picks}) <= 22


def test_a_pick_does_not_depend_on_earlier_calls():
    fresh = tile.kernel(matmul.__wrapped__)
    matmul.compile(*layer(296, 1024, 1024))
    assert fresh.compile(*layer(290, 1024, 1024)).cubin == matmul.compile(*layer(290, 1024, 1024)).cubin


@pytest.mark.parametrize("arch", TARGETS)
def test_tiles_fit_every_target(arch):
    compiled = matmul.with_options(arch=arch).compile(*DESCRIBED)
    assert compiled.constants["BM"] * compiled.constants["BN"] >= 128 * 64 and compiled.resources.spill_bytes <= 64


def test_given_sizes_and_constraints_are_kept():
    compiled = matmul.with_options(warps=4, stages=6, cluster=1).compile(*DESCRIBED, BK=32)
    plan = compiled.plan
    assert (compiled.constants["BK"], plan.structure.warps, plan.pipelines[0].depth) == (32, 4, 6)
    assert plan.traversal.cluster == 1 and [each.name for each in plan.sizes] == ["BM", "BN"]


def test_constraints_that_no_size_can_meet_are_named():
    with pytest.raises(tile.Error, match="warps=64"):
        matmul.with_options(warps=64).compile(*DESCRIBED)


def test_a_plan_pins_the_sizes_too():
    small = matmul.compile(*layer(100, 512, 512))
    pinned = matmul.with_options(plan=tile.plans.loads(tile.plans.dumps(small.plan))).compile(*layer(4096, 512, 512))
    assert pinned.constants == small.constants and pinned.plan == small.plan and pinned.cubin == small.cubin


def test_a_plan_without_sizes_asks_for_them():
    tiles = {"BM": 64, "BN": 64, "BK": 32}
    kernel = matmul.with_options(plan=matmul.compile(*DESCRIBED, **tiles).plan)
    with pytest.raises(tile.Error, match="no size for `BM`") as raised:
        kernel.compile(*DESCRIBED)
    assert raised.value.diagnostics[0].code == Code.CONSTRAINTS and kernel.compile(*DESCRIBED, **tiles).cubin


def test_given_tiles_are_multicast_where_that_pays():
    tiles = {"BM": 128, "BN": 256, "BK": 64}
    assert matmul.compile(*layer(5000, 5000, 5000), **tiles).plan.traversal.cluster > 1
    assert matmul.compile(*layer(256, 256, 64), **tiles).plan.traversal.cluster == 1
    assert matmul.with_options(cluster=1).compile(*layer(5000, 5000, 5000), **tiles).plan.traversal.cluster == 1


@tile.kernel
def choosy(a, b, c, rule: tile.Const, BM: tile.Const[int] = tile.auto):
    assert rule(BM, a.shape[0])
    for m in tile.grid(tile.tiles(a.shape[0], BM)):
        c[m, :] = a[m, :] @ b[:, :]


@pytest.mark.parametrize(
    "rule",
    [
        lambda size, rows: size % 32 == 0,
        lambda size, rows: size <= 16,
        lambda size, rows: size == 32,
        lambda size, rows: size & (size - 1) == 0,
        lambda size, rows: rows % size == 0,
    ],
)
def test_asserts_limit_the_sizes(backend, rule):
    a, b, c = place(integers((120, 16), bfloat16)), place(integers((16, 64), bfloat16)), blank((120, 64), np.float32)
    assert rule(choosy.compile(a, b, c, rule).constants["BM"], 120)
    backend.run(choosy, a, b, c, rule)
    assert_holds(c, a.astype(float) @ b.astype(float))


def test_a_kernel_that_takes_no_size_gives_its_own_error(backend):
    with pytest.raises(tile.Error, match="rule"):
        backend.run(choosy, *(blank((16, 16), bfloat16) for _ in "abc"), lambda size, rows: False)


@tile.kernel
def double(x, out, ROWS: tile.Const[int] = tile.auto, COLUMNS: tile.Const[int] = tile.auto):
    for m, n in tile.grid(tile.tiles(x.shape[0], ROWS), tile.tiles(x.shape[1], COLUMNS)):
        out[m, n] = 2 * x[m, n]


def test_a_kernel_without_dots(backend):
    x, out = place(integers((37, 200), np.float32)), blank((37, 200), np.float32)
    backend.run(double, x, out)
    assert_holds(out, 2 * x)
    large = double.compile("bf16[M,N]", "bf16[M,N]").constants
    assert large["COLUMNS"] >= 64 and 1024 <= large["ROWS"] * large["COLUMNS"] <= 32768


@tile.kernel
def sort_rows(x, out, ROWS: tile.Const[int] = tile.auto, mode: tile.Const = tile.choice("up", "down")):
    for m in tile.grid(tile.tiles(x.shape[0], ROWS)):
        row = x[m, :]
        for _ in tile.unroll(range(ROWS // 16)):
            row = row + 0
        out[m, :] = tile.sort(row, axis=1) if mode == "up" else -tile.sort(-row, axis=1)[:, ::-1]


def test_a_size_that_changes_the_operations_beside_a_choice(backend):
    x, out = place(integers((20, 4), np.int32, 99)), blank((20, 4), np.int32)
    backend.run(sort_rows, x, out)
    assert_holds(out, np.sort(x))


def test_a_size_that_counts_matmuls_stays_small(backend):
    @tile.kernel
    def batched(a, b, c, B: tile.Const[int] = tile.auto):
        for i in tile.grid(tile.tiles(a.shape[0], B)):
            c[i, :, :] = a[i, :, :] @ b[i, :, :]

    assert batched.compile(*["bf16[N,64,64]"] * 3).constants["B"] <= 4
    a, c = integers((5, 16, 16), np.float16, 3), blank((5, 16, 16), np.float32)
    backend.run(batched, place(a), place(a), c)
    assert_holds(c, a.astype(np.float32) @ a)


@pytest.mark.parametrize("is_unrolled", [True, False])
@pytest.mark.parametrize("has_dot", [True, False])
def test_a_size_that_empties_a_loop_is_passed_over(backend, is_unrolled, has_dot):
    @tile.kernel
    def stepped(a, b, c, BK: tile.Const[int] = tile.auto):
        for m in tile.grid(tile.tiles(a.shape[0], 64)):
            acc = tile.zeros((64, 64))
            for k in tile.tiles(a.shape[1], BK):
                for step in tile.unroll(range(BK // 64)) if is_unrolled else range(BK // 64):
                    part = tile.span(k.start + 64 * step, 64)
                    acc += a[m, part] @ b[part, :] if has_dot else a[m, part]
            c[m, :] = acc

    a, b, c = integers((64, 64), np.float16, 3), integers((64, 64), np.float16, 3), blank((64, 64), np.float32)
    backend.run(stepped, place(a), place(b), c)
    assert_holds(c, a.astype(np.float32) @ b if has_dot else a.astype(np.float32))


@pytest.mark.parametrize("options", [{"split": 24}, {"split": 3, "cluster": (1, 2)}, {"split": 17}])
def test_split_k_through_a_workspace_repeats_to_the_bit(backend, options):
    a, b = (place(np.random.default_rng(0).normal(size=shape).astype(np.float16)) for shape in [(24, 600), (600, 40)])
    first, second = results = [blank((24, 40), np.float32) for _ in range(2)]
    for seed, c in enumerate(results):
        backend.run(matmul.with_options(seed=seed, **options), a, b, c, BM=32, BN=32, BK=16)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, a.astype(float) @ b.astype(float), atol=1e-3)


@pytest.mark.parametrize(("cluster", "split"), [((2, 2), 3), ((4, 1), 2), ((1, 4), 4)])
def test_split_k_with_multicast_over_clusters_that_are_not_full(backend, cluster, split):
    a, b = (place(integers(shape, np.float16, 3)) for shape in [(70, 216), (216, 88)])
    c = blank((70, 88), np.float32)
    backend.run(matmul.with_options(cluster=cluster, split=split), a, b, c, BM=32, BN=32, BK=32)
    assert_holds(c, a.astype(np.float32) @ b.astype(np.float32))


@tile.kernel
def spelled(a, b, c, BM: tile.Const[int] = tile.auto, BN: tile.Const[int] = tile.auto, BK: tile.Const[int] = tile.auto):
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K and c.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            acc = tile.dot(a[m, k], b[k, n], acc)
        c[m, n] = acc


@pytest.mark.parametrize("sizes", [(300, 5120, 13824), (2000, 2880, 2880)])
def test_the_spelling_of_an_accumulation_does_not_change_the_pick(sizes):
    call = Call(dict(zip(["a_0", "b_1", "a_1", "c_0", "c_1", "b_0"], sizes * 2, strict=True)))
    first, second = (menus_of(kernel, *layer(8, 8, 8)).pick(call) for kernel in (matmul, spelled))
    assert first.sizes == second.sizes


@pytest.mark.parametrize("rows", [16, 2048])
def test_dequantized_weights_stay_in_registers(rows):
    x, _, out = layer(rows, 4096, 4096)
    packed, scales = np.empty((4096, 2048), np.int8), np.empty((32, 4096), bfloat16)
    compiled = dequantised.compile(x, packed, scales, out, BM=tile.auto, BN=tile.auto)
    assert compiled.plan.structure.flips == (0,) and not compiled.plan.structure.helper
    assert compiled.constants["BN"] % (16 * compiled.plan.structure.warps) == 0


@pytest.mark.parametrize(("BM", "BN", "warps"), [(256, 192, 8), (128, 200, 4), (192, 128, 4)])
def test_an_epilogue_in_pieces_along_both_axes(backend, BM, BN, warps):
    a, b = place(integers((300, 32), bfloat16)), place(integers((32, 232), bfloat16))
    backend.run(matmul.with_options(warps=warps), a, b, c := blank((300, 232), bfloat16), BM=BM, BN=BN, BK=32)
    assert_holds(c, (a.astype(float) @ b.astype(float)).astype(bfloat16))


def test_a_wide_instruction_gets_an_sm_to_itself():
    plan = matmul.with_options(warps=4, replicas=1).compile(*DESCRIBED, BM=64, BN=224, BK=32).plan
    assert plan.traversal.resident == 1


def test_weights_that_stream_from_memory_are_read_by_one_block_each():
    assert pick(128, 4096, 14336).sizes["BM"] >= 128


def test_static_sizes_that_no_tile_divides_are_tiled_as_dynamic_ones():
    compiled = matmul.compile("bf16[3000,4096]", "bf16[4096,5000]", "bf16[3000,5000]")
    assert compiled.predict().seconds < 1.1 * matmul.compile(*DESCRIBED).predict(M=3000, K=4096, N=5000).seconds


@pytest.mark.parametrize("backend", ["interpreter", "emulator"])
def test_an_assert_within_a_loop_rules_out_sizes(backend):
    @tile.kernel
    def sums(x, out, B: tile.Const[int] = tile.auto):
        for row in tile.grid(x.shape[0]):
            total = tile.zeros(B)
            for n in tile.tiles(x.shape[1], B):
                assert B <= 16
                total += tile.where(tile.arange(B) < 16, x[row, n], 0)
            out[row] = total.sum()

    sums.with_options(backend=backend)(np.ones((2, 300), np.float32), out := np.zeros(2, np.float32))
    assert out.tolist() == [300, 300]
