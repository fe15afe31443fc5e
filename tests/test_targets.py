"""Every target besides Hopper: a sample of kernels assembles, is right in the emulator, and takes the fast paths."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from examples.attention import attention
from examples.fused_matmul import gathered
from examples.matmul import matmul
from tests.backends import Backend
from tests.sim.ptx.harness import assert_same
from tiledsl.diagnostics import Code
from tiledsl.targets import DEFAULT_ARCH, TARGETS

OTHERS = [name for name in TARGETS if name != DEFAULT_ARCH]
MATRICES, HEADS = ("bf16[M,K]", "bf16[K,N]", "bf16[M,N]"), ["bf16[B,H,S,128]"] * 4
every_target = pytest.mark.parametrize("arch", OTHERS)


def whole_numbers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def check_product(backend, kernel, shape, dtype=ml_dtypes.bfloat16, out=np.float32, stored="KN", **constants):
    m, n, k = shape
    a, c = whole_numbers((m, k), dtype, 0), np.zeros((m, n), out)
    b = whole_numbers((k, n), dtype, 1) if stored == "KN" else whole_numbers((n, k), dtype, 1).T
    backend.run(kernel, a, b, c, **constants)
    np.testing.assert_array_equal(c, (a.astype(float) @ b.astype(float)).astype(out))
    return kernel.with_options(arch=backend.arch).compile(a, b, c, **constants)


def check_attention(backend, kernel, length, causal, **constants):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, length, 128)).astype(ml_dtypes.bfloat16)
    out = np.zeros_like(q)
    backend.run(kernel, q, k, v, out, causal=causal, **constants)
    scores = q.astype(float) @ k.astype(float).mT / 128**0.5
    weights = np.exp(np.where(np.tri(length, dtype=bool) | (not causal), scores, -np.inf))
    expected = weights @ v.astype(float) / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(out.astype(float), expected, atol=0.02)
    return kernel.with_options(arch=backend.arch).compile(q, k, v, out, causal=causal, **constants)


def assert_fast(compiled, arch):
    loads = r"cp\.async\.bulk\.tensor" if TARGETS[arch].copy.is_bulk else r"cp\.async\.cg"
    assert TARGETS[arch].features.clusters or "shared::cluster" not in compiled.ptx
    assert [p for p in (r"mma\.sync", r"ldmatrix\S*trans", loads) if not re.search(p, compiled.ptx)] == []
    assert {advice.code for advice in compiled.advice} - {Code.IDLE_SMS} <= {Code.SPILL}  # The test's grid is tiny.
    assert compiled.resources.spill_bytes <= 16
    assert compiled.resources.shared_bytes <= TARGETS[arch].shared.bytes


@every_target
def test_the_matmul_example(arch):
    assert_fast(check_product(Backend("emulator", arch), matmul, (136, 264, 264), out=ml_dtypes.bfloat16), arch)


@every_target
def test_the_attention_example(arch):
    assert_fast(check_attention(Backend("emulator", arch), attention, 300, causal=True), arch)


@tile.kernel
def product(a, b, c, block: tile.Const[tuple] = (64, 64, 64), precision: tile.Const[str | None] = None):
    (M, K), N, (BM, BN, BK) = a.shape, b.shape[1], block
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), c.dtype)
        for k in tile.tiles(K, BK):
            acc = tile.dot(a[m, k], b[k, n], acc, precision=precision)
        c[m, n] = acc


@pytest.mark.parametrize(
    ("arch", "dtype", "out", "precision", "instruction"),
    [
        ("sm_80", np.float16, np.float32, None, "m16n8k16.row.col.f32.f16.f16"),
        ("sm_80", np.int8, np.int32, None, "m16n8k32.row.col.s32.s8.s8"),
        ("sm_86", np.float32, np.float32, "tf32", "m16n8k8.row.col.f32.tf32.tf32"),
        ("sm_86", ml_dtypes.float8_e4m3fn, np.float32, None, None),
        ("sm_89", ml_dtypes.float8_e4m3fn, np.float32, None, "m16n8k32.row.col.f32.e4m3.e4m3"),
        ("sm_100", ml_dtypes.float8_e5m2, np.float32, "fast", "m16n8k32.row.col.f32.e5m2.e5m2"),
        ("sm_120", np.int8, np.int32, None, "m16n8k32.row.col.s32.s8.s8"),
    ],
)
def test_each_dtype_uses_the_tensor_cores_that_there_are(arch, dtype, out, precision, instruction):
    compiled = check_product(Backend("emulator", arch), product, (70, 64, 144), dtype, out, "NK", precision=precision)
    assert (instruction or "fma.rn.f32") in compiled.ptx
    assert [advice.code for advice in compiled.advice] == ([] if instruction else [Code.SLOW_DOT])


@pytest.mark.parametrize(
    ("block", "options"),
    [
        ((16, 8, 16), {"warps": 1}),
        ((48, 24, 40), {"warps": 3}),
        ((5, 130, 20), {}),
        ((64, 64, 32), {"roles": 2, "stages": 3}),
        ((64, 64, 32), {"persistent": True, "stages": 1}),
    ],
    ids=str,
)
def test_odd_tiles_and_structures(block, options):
    compiled = check_product(Backend("emulator", "sm_80"), product.with_options(**options), (70, 72, 88), block=block)
    assert "mma.sync" in compiled.ptx


def test_a_gather_moves_its_indices_once():
    a, b, c = whole_numbers((40, 136), np.float16, 0), whole_numbers((136, 64), np.float16, 1), np.zeros((70, 64), "f4")
    ids, tiles = np.random.default_rng(0).integers(0, 40, 70, np.int32), {"BM": 64, "BN": 64}
    Backend("emulator", "sm_80").run(gathered, a, ids, b, c, **tiles)
    np.testing.assert_array_equal(c, a[ids].astype(float) @ b)
    assert gathered.with_options(arch="sm_80").compile(a, ids, b, c, **tiles).advice == []


def test_warps_take_square_shares_of_a_product():
    """A trip of 64 x 64 x 64 for each warp is 128 instructions, fed by 32 loads. Whole rows would need 68."""
    compiled = matmul.with_options(arch="sm_80").compile(*MATRICES, BM=128, BN=256, BK=64)
    assert (compiled.ptx.count("mma.sync"), compiled.ptx.count("ldmatrix"), compiled.advice) == (128, 32, [])


@pytest.mark.parametrize(("stages", "ahead"), [(2, 2), (3, 2), (4, 3)])
def test_a_load_always_has_a_trip_in_which_to_land(stages, ahead):
    """A refill is put off, so that warps need not meet, only where that leaves a dot between it and its use."""
    kernel = product.with_options(arch="sm_86", stages=stages)
    before_the_loop = kernel.compile(*MATRICES[:2], "f32[M,N]").scheduled_ir.partition("wait(")[0]
    assert before_the_loop.count("acquire(") == ahead


def test_attention_keeps_its_weights_in_registers():
    compiled = attention.with_options(arch="sm_80").compile(*HEADS, causal=True)
    assert "st.shared" not in compiled.ptx and compiled.advice == []


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_a_schedule_written_for_hopper(arch):
    """Its loader, clusters, register budgets and stores through shared memory all keep their meaning."""
    text = (Path(__file__).parents[1] / "examples/matmul.tile").read_text(encoding="utf-8")
    text = text.replace("ab[4]", "ab[2]").replace("256", "128")
    text = re.sub(r"      await\(sent_0\).*yield sent_2, sent_3", "      yield sent_0, sent_1", text, flags=re.DOTALL)
    check_product(Backend("emulator", arch), tile.parse(text), (136, 136, 200), out=ml_dtypes.bfloat16)


def test_a_solved_schedule_for_hopper_keeps_its_layouts():
    solved = product.compile("bf16[M,K]", "bf16[K,N]", "f32[M,N]", block=(32, 64, 32)).scheduled_ir
    assert "mma.sync" in check_product(Backend("emulator", "sm_80"), tile.parse(solved), (40, 72, 72)).ptx


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fp8_conversions_without_their_instructions(dtype):
    """Every value widens exactly, and each tie and its two neighbours narrow to the right side."""

    @tile.kernel
    def convert(source, target):
        for i in tile.grid(tile.tiles(source.shape[0], 256)):
            target[i] = source[i].astype(target.dtype)

    every, wide = np.arange(256, dtype=np.uint8).view(dtype), np.zeros(256, np.float32)
    Backend("emulator", "sm_80").run(convert, every, wide)
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    finite = np.sort(wide[np.isfinite(wide)])
    ties = np.float32([*(finite[1:] + finite[:-1]) / 2, 464, 61440, -464, -61440])
    values = np.float32(
        [*finite, np.nan, *ties, *np.nextafter(ties, -np.inf), *np.nextafter(ties, np.inf), 1e-40, 3e38, np.inf]
    )
    narrow = np.zeros(len(values), dtype)
    Backend("emulator", "sm_80").run(convert, values, narrow)
    assert_same(narrow, values.astype(dtype))


def test_blackwell_widens_within_its_arithmetic():
    @tile.kernel
    def mixed(x, y, z):
        for i in tile.grid(tile.tiles(x.shape[0], 32)):
            a, b = x[i].astype(tile.float32), y[i].astype(tile.float32)
            z[0, i], z[1, i], z[2, i] = a + z[0, i], b - z[1, i], a * b + z[2, i]

    x, y = whole_numbers((2, 32), np.float16, 0)
    z = whole_numbers((3, 32), np.float32, 2) / 4096
    expected = np.float32([x + z[0], y - z[1], x * y + z[2]])
    Backend("emulator", "sm_100").run(mixed, x, y, z)
    np.testing.assert_array_equal(z, expected)
    ptx = mixed.with_options(arch="sm_100").compile(x, y, z).ptx
    assert set(re.findall(r"(\w+)(?:\.rn)?\.f32\.b?f16", ptx)) >= {"add", "sub", "fma"}


def test_bfloat16_atomic_addition_without_its_instruction():
    @tile.kernel
    def count(ids, totals):
        for i in tile.grid(tile.tiles(ids.shape[0], 64)):
            tile.atomic_add(totals.at[ids[i]], 1, mask=i.valid)

    ids, totals = np.random.default_rng(0).integers(0, 5, 100, np.int32), np.zeros(5, ml_dtypes.bfloat16)
    Backend("emulator", "sm_86").run(count, ids, totals)
    np.testing.assert_array_equal(totals, np.bincount(ids))


def test_a_schedule_that_sums_across_a_cluster_is_refused_where_there_are_none():
    solved = product.with_options(split=2).compile("bf16[M,K]", "bf16[K,N]", "f32[M,N]").scheduled_ir
    with pytest.raises(tile.Error, match="`cluster_reduce` needs clusters, which sm_80 does not have"):
        tile.parse(solved).with_options(arch="sm_80").compile("bf16[M,K]", "bf16[K,N]", "f32[M,N]")


def test_clusters_are_refused_where_there_are_none():
    with pytest.raises(tile.Error, match="cluster=2 needs multicast, which sm_120 does not have"):
        matmul.with_options(arch="sm_120", cluster=2).compile(*MATRICES)
