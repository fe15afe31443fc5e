"""Packed sequences whose offsets leave rows over, or are wrong."""

import math

import pytest

import tiledsl as tile
from tests.ops.attention.expected import assert_same_gradients, attention, normal, torch
from tiledsl import ops
from tiledsl.ops.attention import flash as launcher

RIGHT = [0, 30, 70, 100]


@pytest.fixture(autouse=True)
def new_memory_is_not_zero(monkeypatch):
    empty = launcher.empty
    monkeypatch.setattr(launcher, "empty", lambda *args, **named: empty(*args, **named).fill_(777))


def packed(dtype=torch.bfloat16):
    return [normal(100, heads, 16, dtype=dtype, seed=seed) for seed, heads in enumerate((2, 1, 1))]


def results(arrays, queries, keys, most=(40, 40)):
    leaves = [x.requires_grad_() for x in arrays]
    out = ops.varlen_attn(*leaves, torch.tensor(queries), torch.tensor(keys), *most)
    return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))


def check_rows_outside(queries, keys, dtype, most=(40, 40)):
    def plain(q, k, v):
        out = 0 * (q + k.sum() + v.sum())
        for b in range(len(queries) - 1):
            rows, columns = slice(*queries[b : b + 2]), slice(*keys[b : b + 2])
            out[rows] = attention(*(x.transpose(0, 1) for x in (q[rows], k[columns], v[columns]))).transpose(0, 1)
        return out

    offsets = torch.tensor(queries), torch.tensor(keys)
    assert_same_gradients(lambda *x: ops.varlen_attn(*x, *offsets, *most), plain, packed(dtype))
    arrays, owners = packed(dtype), (queries, keys, keys)
    for x, ends in zip(arrays, owners, strict=True):
        x[: ends[0]] = x[ends[-1] :] = math.nan
    for x, ends in zip(results(arrays, queries, keys, most), (queries, *owners), strict=True):
        assert x.isfinite().all() and not x[: ends[0]].any() and not x[ends[-1] :].any()


def test_rows_outside_every_sequence_give_zeros(everywhere):
    check_rows_outside([3, 30, 41], [40, 45, 60], torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("offsets", "most"), [([0], 0), ([100], 5), ([7, 7, 7], 0), ([0, 9], 2**70)])
def test_any_number_of_rows_may_be_left_over(offsets, most, dtype):
    check_rows_outside(offsets, offsets, dtype, (most, most))


FAULTS = [
    ([0, 40, 30, 70], RIGHT, "`cu_seq_q` decrease"),
    (RIGHT, [0, 40, 30, 70], "`cu_seq_k` decrease"),
    ([-1, 30, 70, 100], RIGHT, "leave `query`"),
    (RIGHT, [0, 30, 70, 101], "leave `key`"),
    ([0, 2**63 - 1, -(2**63), 0], RIGHT, "leave `query`"),
    ([0, 41, 70, 100], RIGHT, "more than `max_q`"),
    (RIGHT, [0, 29, 70, 100], "more than `max_k`"),
    ([0] * 1024 + [1] * 1024 + [0], [0] * 2049, "`cu_seq_q` decrease"),
]


@pytest.mark.parametrize("options", [{}, {"backend": "emulator", "debug": True}], ids=str)
@pytest.mark.parametrize(("queries", "keys", "message"), FAULTS)
def test_wrong_offsets_are_refused(queries, keys, message, options):
    with ops.options(**options), pytest.raises(tile.Error, match=message):
        ops.varlen_attn(*packed(), torch.tensor(queries), torch.tensor(keys), 40, 40)


@pytest.mark.parametrize(("queries", "keys"), [fault[:2] for fault in FAULTS[:-1]])
def test_wrong_offsets_give_nan_when_compiled(compiled, queries, keys):
    assert all(x.isnan().all() for x in results(packed(), queries, keys))
