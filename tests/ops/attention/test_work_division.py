"""The ways in which attention skips and divides its work: padding masks, parts of the backward pass, few queries."""

import math

import pytest

from tests.ops.attention.expected import assert_close, attention, torch
from tests.ops.attention.test_attention import check, check_packed, inputs, sdpa
from tiledsl.integrations.launching import intercepted
from tiledsl.ops.attention import flash as module
from tiledsl.ops.attention.flash_bwd import balancing_parts

KEYS = torch.arange(300)
SEEN = {
    "right": KEYS < 131,
    "left": KEYS >= 170,
    "both": (KEYS >= 3) & (KEYS < 297),
    "holes": (KEYS % 7 != 2) & (KEYS < 250),
    "none": KEYS < 0,
    "all": KEYS >= 0,
}


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": 90}])
def test_padding_masks(unemulated, either_dq, additive, options):
    mask = torch.stack(list(SEEN.values()))[:, None, None, :]
    mask = torch.where(mask, (KEYS % 3).float(), -math.inf).bfloat16() if additive else mask
    check({"batch": len(SEEN), "heads": 2, "kv_heads": 1, "queries": 140, "keys": 300}, attn_mask=mask, **options)


def test_a_padding_mask_for_each_head(everywhere, either_dq):
    mask = torch.stack([SEEN["left"], SEEN["holes"]])[None, :, None, :]
    check({"heads": 2, "kv_heads": 1, "queries": 20, "keys": 300, "head_dim": 16}, attn_mask=mask)


def test_tiles_that_a_padding_mask_hides_are_never_read():
    q, k, v = (x.detach() for x in inputs(keys=600))
    expected = attention(q, k[:, :, :100], v[:, :, :100])
    v[:, :, 256:] = math.nan
    assert_close(sdpa(q, k, v, torch.arange(600) < 100), expected, q.dtype)


@pytest.mark.parametrize("parts", [(2, 1), (4, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_backward_pass_in_parts(unemulated, either_dq, monkeypatch, parts, dtype):
    monkeypatch.setattr(module, "balancing_parts", lambda *_: parts)
    check({"heads": 8, "kv_heads": 2, "queries": 270, "dtype": dtype}, is_causal=True)


def test_only_a_grid_that_leaves_sms_idle_is_divided():
    assert balancing_parts(8, 4, 831, 831, True, 132) == (4, 1)
    assert balancing_parts(64, 4, 4096, 4096, True, 132) == (1, 1)
    assert balancing_parts(24, 1, 4608, 77, False, 132)[1] > 1


@pytest.mark.parametrize("head_dim", [72, 256])
def test_head_dims_that_are_padded_or_wide(everywhere, head_dim):
    check({"heads": 1, "queries": 37, "head_dim": head_dim})


@pytest.mark.parametrize("keys", [50, 1100])
def test_a_few_queries_share_their_keys(everywhere, keys):
    arrays, names = [x.detach() for x in inputs(heads=3, kv_heads=1, queries=4, keys=keys)], []
    with intercepted(lambda kernel, *args, **constants: names.append(kernel.name)):
        sdpa(*arrays)
    assert names[0] == "flash_decode"
    assert_close(sdpa(*arrays), attention(*arrays), torch.bfloat16)


def test_packed_sequences_add_to_dq(unemulated, atomically):
    check_packed([1, 70, 0, 5], [90, 31, 4, 0], is_causal=True)


@pytest.mark.parametrize(
    ("head_dim", "keys", "is_owned"), [(128, 4096, False), (128, 512, True), (64, 2048, True), (256, 4096, True)]
)
def test_atomics_are_kept_for_long_rows_of_middling_heads(head_dim, keys, is_owned):
    arrays, names = [x.requires_grad_() for x in inputs(heads=1, keys=keys, head_dim=head_dim)], []
    with intercepted(lambda kernel, *args, **constants: names.append(kernel.name)):
        torch.autograd.grad(out := sdpa(*arrays), arrays, out.detach())
    assert ("flash_bwd_dq" in names) == is_owned != ("flash_bwd_postprocess" in names)
