"""Lookup tables, GPTQ and AWQ checkpoints, and int8 operands."""

import math
import pickle

import numpy as np
import pytest

import tiledsl as tile
from tests.ops.comparing import assert_same_outcome, draws, torch
from tests.ops.devices import on
from tiledsl import ops
from tiledsl.ops.gemm.lookup import NF4


def check(packed, expected, device="cpu"):
    torch.testing.assert_close(ops.dequantize(packed).cpu(), expected, rtol=0, atol=0)
    x, bias = (draws()(*shape).to(expected.dtype) for shape in ((5, expected.shape[1]), expected.shape[:1]))
    assert_same_outcome(
        lambda x, bias: ops.quantized_linear(x, packed, bias),
        lambda x, bias: x @ expected.double().T + bias,
        [x, bias],
        device,
    )


def by_table(weight, table, size):
    table = table.to(weight.dtype)
    groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size)).float()
    scales = (groups.abs().amax(2, keepdim=True) / table.abs().max()).to(weight.dtype)
    nearest = ((groups / scales)[..., None] - table).abs().argmin(-1)
    return (table[nearest] * scales).flatten(1)[:, : weight.shape[1]]


@on("emulator")
def test_nf4(device):
    weight = draws()(72, 256).bfloat16()
    check(ops.quantize_lookup(weight.to(device)), by_table(weight, torch.tensor(NF4), 64), device)


@pytest.mark.parametrize("size", [16, 128])
def test_any_table(size):
    weight, table = draws()(19, 150).half(), draws(1)(16)
    check(
        pickle.loads(pickle.dumps(ops.quantize_lookup(weight, table, group_size=size))), by_table(weight, table, size)
    )


def test_a_group_with_an_infinity_is_nan():
    weight = torch.zeros(1, 128, dtype=torch.float16)
    weight[0, 70] = math.inf
    found = ops.dequantize(ops.quantize_lookup(weight))[0]
    assert found[:64].eq(0).all() and found[64:].isnan().all()
    assert ops.dequantize(ops.quantize_lookup(torch.full((1, 8), 3e3).half(), torch.full((16,), 0.02))).isnan().all()


def bit_stream(levels, bits):
    """Along the last axis, low bits first."""
    flags = (levels[..., None] >> np.arange(bits) & 1).reshape(*levels.shape[:-1], -1).astype(np.uint8)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(flags, axis=-1, bitorder="little")).view(np.int32))


def checkpoint(bits, size, is_shuffled=False, K=352, N=32):
    rng, size = np.random.default_rng(0), K if size < 0 else size
    groups = (rng.permutation(K) if is_shuffled else np.arange(K)) // size
    levels, zeros = (rng.integers(2**bits, size=(rows, N)) for rows in (K, groups.max() + 1))
    scales = draws()(*zeros.shape).half() / 2**bits
    return levels, zeros, scales, torch.tensor(groups), (torch.tensor(levels - zeros[groups]).half() * scales[groups]).T


def check_gptq(bits, size, is_shuffled, format, device="cpu"):
    levels, zeros, scales, groups, expected = checkpoint(bits, size, is_shuffled)
    arrays = bit_stream(levels.T, bits).T, bit_stream(zeros - (format == "gptq"), bits), scales, groups
    given = (x.to(device) for x in arrays[: 3 + is_shuffled])
    check(ops.from_gptq(*given, bits=bits, group_size=size, checkpoint_format=format), expected, device)


@on("emulator")
def test_gptq(device):
    check_gptq(4, 32, True, "gptq", device)


@pytest.mark.parametrize(
    "form", [(2, 16, False, "gptq"), (3, 128, True, "gptq"), (4, 256, False, "gptq_v2"), (8, -1, False, "gptq")]
)
def test_each_kind_of_gptq(form):
    check_gptq(*form)


@on("interpreter")
def test_awq(device):
    levels, zeros, scales, _, expected = checkpoint(4, 128)
    packed = (
        bit_stream(x.reshape(len(x), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.shape), 4) for x in (levels, zeros)
    )
    check(ops.from_awq(*(x.to(device) for x in (*packed, scales))), expected, device)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bits", 5),
        ("group_size", 48),
        ("checkpoint_format", "marlin"),
        ("g_idx", torch.zeros(352, dtype=torch.int32)),
        ("scales", torch.ones(2, 32).half()),
    ],
)
def test_a_wrong_checkpoint_is_named(name, value):
    levels, zeros, scales, *_ = checkpoint(4, 128)
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        ops.from_gptq(bit_stream(levels.T, 4).T, bit_stream(zeros, 4), **{"scales": scales} | {name: value})


@on("emulator")
def test_int8_by_int8(device):
    a, b = torch.randint(-128, 128, (2, 40, 200), dtype=torch.int8)
    arrays = a, b.T, draws()(40, 1), draws(1)(1, 40)
    found = ops.scaled_matmul(*(x.to(device) for x in arrays), out_dtype=torch.float32)
    torch.testing.assert_close(found.cpu(), (a.double() @ b.double().T).float() * arrays[2] * arrays[3])


def test_a_sum_that_could_overflow_int32_is_refused():
    a = torch.ones(1, 2**17, dtype=torch.int8)
    with pytest.raises(tile.Error, match="`a` of int8 must"):
        ops.scaled_matmul(a, a.T, torch.ones(1), torch.ones(1))


def check_sparse(rows, N, K, dtype, device="cpu"):
    normal = draws()
    fours = torch.nn.functional.pad(normal(N, K).to(dtype), (0, -K % 4)).unflatten(1, (-1, 4))
    pruned = fours.scatter(2, fours.abs().sort(descending=True, stable=True)[1][..., 2:], 0).flatten(1)[:, :K]
    packed = pickle.loads(pickle.dumps(ops.sparsify(fours.flatten(1)[:, :K].to(device))))
    arrays = [normal(*rows, K).to(dtype), normal(N).to(dtype)]
    assert_same_outcome(
        lambda x, bias: ops.sparse_linear(x, packed, bias), lambda x, bias: x @ pruned.double().T + bias, arrays, device
    )


@on("emulator")
def test_sparse_weights(device):
    check_sparse((20,), 136, 200, torch.bfloat16, device)


@pytest.mark.parametrize(("rows", "N", "K"), [((), 1, 1), ((0,), 8, 8), ((2, 150), 19, 70)])
def test_sparse_weights_at_any_size(rows, N, K):
    check_sparse(rows, N, K, torch.float16)
