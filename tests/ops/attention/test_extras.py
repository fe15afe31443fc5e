"""Dropout, block masks, sinks, the log-sum-exp, and the gradient of a mask."""

import math

import numpy as np
import pytest

import tiledsl as tile
from tests.ops.attention.expected import with_extras
from tests.ops.comparing import assert_same_outcome, draws, torch
from tests.ops.devices import on
from tiledsl import ops


def heads(queries, keys, dtype=torch.bfloat16, head_dim=32, batch=(1,)):
    normal = draws()
    return [normal(*batch, *sizes, head_dim).to(dtype) for sizes in ((2, queries), (1, keys), (1, keys))]


def attend(*arrays, **options):
    return ops.scaled_dot_product_attention(*arrays, enable_gqa=True, **options)


def survivors(batch, queries, keys, p, seed, device="cpu", count=2):
    """Equal weights, and values that show each."""
    q, k = (torch.zeros(batch, count, size, 16, device=device) for size in (queries, keys))
    return attend(q, k, torch.eye(keys, device=device).expand(batch, count, -1, -1), dropout_p=p, seed=seed).cpu() > 0


def check_all_at_once(device, dtype, scale=1.0, head_dim=32):
    seed, normal = torch.tensor([5]), draws(1)
    kept, (q, k, v) = survivors(1, 70, 100, 0.25, seed) / 0.75, heads(70, 100, dtype, head_dim)
    options = {"dropout_p": 0.25, "seed": seed.to(device), "return_lse": True, "is_causal": True}
    assert_same_outcome(
        lambda *x: attend(*x[:4], sinks=x[4], **options),
        lambda *x: with_extras(*x, kept=kept.double(), is_causal=True),
        [q, k, v, normal(70, 100) + (scale - 1), normal(2) + (scale - 1)],
        device,
    )


@on("emulator")
def test_all_at_once(device):
    check_all_at_once(device, torch.bfloat16)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1.0), (torch.float16, 1.0), (torch.float16, 500.0)])
def test_all_at_once_in_each_backward_pass(either_dq, dtype, scale):
    check_all_at_once("cpu", dtype, scale)


def test_dropout_is_independent_and_has_its_rate():
    kept = survivors(2, 256, 256, 0.3, torch.tensor([1])).double()
    centred = (kept - 0.7) / math.sqrt(0.21)
    assert abs(centred.mean()) < 4 / 512
    for lines in centred.flatten(0, 2), centred.mT.flatten(0, 2):
        others = (lines @ lines.T / 16)[~torch.eye(len(lines), dtype=torch.bool)]
        assert others.abs().max() < 6 and abs(others.std() - 1) < 0.02
    corners = centred[..., ::2, ::2] * centred[..., 1::2, ::2] * centred[..., ::2, 1::2] * centred[..., 1::2, 1::2]
    assert abs(corners.mean()) < 4 / 256
    assert not survivors(1, 4, 4, 1.0, None).any()


@on("interpreter")
def test_each_call_draws_from_torchs_generator(device):
    torch.manual_seed(0)
    calls = [survivors(1, 8, 8, 0.5, None, device) for _ in range(4)]
    torch.manual_seed(0)
    assert survivors(1, 8, 8, 0.5, None, device).equal(calls[0]) and len(torch.stack(calls).unique(dim=0)) == 4


@pytest.mark.parametrize("shape", [(), (90,), (70, 1), (2, 1, 1), (3, 1, 1, 90), (2, 1, 2, 70, 90), (1, 3, 1, 70, 90)])
def test_the_gradient_of_a_mask_that_broadcasts(shape):
    arrays = [*heads(70, 90, torch.float32, 8, (2, 3)), draws(1)(*shape)]
    assert_same_outcome(lambda *x: attend(*x, return_lse=True), with_extras, arrays)


def check_blocks(device, dtype, shape, size=64, queries=200, keys=270, **options):
    blocks = draws(2)(*shape, -(-queries // size), -(-keys // size)) > -0.3
    blocks[..., 1, :] = False
    seen = blocks.repeat_interleave(size, -2).repeat_interleave(size, -1)[..., :queries, :keys]
    arrays = [*heads(queries, keys, dtype), draws(3)(queries, keys)][: 3 + (dtype == torch.float32)]
    assert_same_outcome(
        lambda *x: attend(*x, block_mask=blocks.to(device), block_size=size, **options),
        lambda *x: with_extras(*x, seen=seen, **options)[0],
        arrays,
        device,
    )


@on("emulator")
def test_a_block_mask(device):
    check_blocks(device, torch.bfloat16, (2,), is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "options", [{}, {"window": 129}, {"is_causal": True, "window": 65, "keys": 100}, {"size": 128}]
)
def test_a_block_mask_beside_other_masks(either_dq, dtype, options):
    check_blocks("cpu", dtype, (), **options)


def test_the_log_sum_exp_of_no_key_and_of_huge_scores():
    bias = torch.tensor([[-math.inf], [3e38], [-1e20]])
    _, lse = attend(*heads(3, 5, torch.float32), bias, return_lse=True)
    torch.testing.assert_close(lse, bias.T.expand(1, 2, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_packed_sequences_with_sinks(dtype):
    def ours(*arrays):
        offsets = torch.tensor([0, 30, 37])
        return ops.varlen_attn(*arrays[:3], offsets, offsets, 30, 30, sinks=arrays[3], return_lse=True)

    def each_alone(*arrays):
        parts = [
            with_extras(*(x[at].transpose(0, 1) for x in arrays[:3]), sinks=arrays[3])
            for at in (slice(30), slice(30, 37))
        ]
        out, lse = (torch.cat([*each, 0 * each[0][:, :3]], 1) for each in zip(*parts, strict=True))
        return out.transpose(0, 1), lse

    assert_same_outcome(ours, each_alone, [*(x[0].transpose(0, 1) for x in heads(40, 40, dtype)), draws(1)(2)])


def test_decoding_with_sinks():
    arrays, sinks = heads(1, 3000, torch.float32), torch.tensor([9.0, -math.inf])
    expected = with_extras(*(x.double() for x in arrays), sinks=sinks.double())[0]
    torch.testing.assert_close(attend(*arrays, sinks=sinks), expected.float())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dropout_p", {"dropout_p": 1.5}),
        ("seed", {"dropout_p": 0.5}),
        ("sinks", {"sinks": np.ones(3, np.float32)}),
        ("block_mask", {"block_mask": np.ones((1, 1), bool)}),
        ("block_size", {"block_size": 100}),
        ("return_lse", {"return_lse": 1}),
    ],
)
def test_wrong_arguments_are_named(name, options):
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        attend(*(x.numpy() for x in heads(4, 130, torch.float32)), **options)
