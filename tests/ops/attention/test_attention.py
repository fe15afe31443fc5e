import functools
import itertools
import math

import numpy as np
import pytest

import tiledsl as tile
from tests.ops.attention.expected import assert_close, assert_same_gradients, attention, normal, torch
from tiledsl import ops
from tiledsl.integrations.launching import intercepted
from tiledsl.ir.text import parse_kernel, print_kernel
from tiledsl.passes import pipeline
from tiledsl.targets.hopper import SM_90

sdpa = ops.scaled_dot_product_attention


def inputs(batch=1, heads=2, kv_heads=None, queries=70, keys=None, head_dim=32, values=None, **how):
    """Views of (batch, sequence, heads, head dim), as a model has them."""
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    shapes = (queries, heads, head_dim), (keys, kv_heads, head_dim), (keys, kv_heads, values or head_dim)
    return [normal(batch, *shape, seed=seed, **how).transpose(1, 2) for seed, shape in enumerate(shapes)]


def check(sizes, baseline=None, **options):
    ours = functools.partial(sdpa, enable_gqa=True, **options)
    assert_same_gradients(ours, functools.partial(attention, **options), inputs(**sizes), baseline)


def test_grouped_causal_attention_and_its_gradients(everywhere, either_dq):
    check({"heads": 2, "kv_heads": 1, "queries": 130, "head_dim": 64}, is_causal=True)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"heads": 1, "queries": 65, "keys": 129, "head_dim": 128}, {}),
        ({"heads": 1, "queries": 140, "head_dim": 40, "dtype": torch.float16}, {"is_causal": True, "window": 9}),
        ({"heads": 1, "queries": 35, "keys": 33, "head_dim": 7, "dtype": torch.float32}, {"is_causal": True}),
    ],
)
def test_attention_and_its_gradients(unemulated, sizes, options):
    check(sizes, **options)


def test_an_additive_mask_at_head_dim_256(unemulated):
    check({"batch": 2, "heads": 2, "kv_heads": 1, "queries": 64, "keys": 96, "head_dim": 256}, attn_mask=normal(64, 96))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": 20}, {"is_causal": True, "window": 40}])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (33, 1), (31, 97), (97, 31), (64, 64), (0, 5), (5, 0)])
def test_unequal_lengths(queries, keys, options):
    check({"batch": 2, "heads": 4, "kv_heads": 2, "queries": queries, "keys": keys, "dtype": torch.float32}, **options)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.3])
def test_any_scale_and_a_head_dim_of_values_that_differs(scale):
    check({"head_dim": 12, "values": 20, "dtype": torch.float32}, scale=scale, is_causal=True)


@pytest.mark.parametrize("outer", [(), (3,), (2, 3, 2)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_it_is_torchs_for_any_number_of_axes(outer, is_causal):
    arrays = [normal(*outer, length, 8, dtype=torch.float32, seed=seed) for seed, length in enumerate((9, 5, 5))]
    functions = (sdpa, torch.nn.functional.scaled_dot_product_attention)
    assert_same_gradients(*(functools.partial(f, is_causal=is_causal) for f in functions), arrays)


def test_a_mask_of_flags_may_hide_whole_rows(unemulated):
    mask = normal(66, 70) > 0
    mask[3] = False
    check({"heads": 1, "queries": 66, "keys": 70}, attn_mask=mask)


@pytest.mark.parametrize("hidden", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_mask_is_added_to_the_scores(hidden):
    mask = normal(2, 1, 1, 70, dtype=torch.float32)
    mask[1, ..., :40] = hidden
    check({"batch": 2, "dtype": torch.float32}, attn_mask=mask)


def capped_and_sloped(score, b, h, query, key, slopes):
    return 2 * tile.tanh(score / 2) + slopes[h] * (key - query)


def its_derivative(score, b, h, query, key, slopes):
    return 1 - tile.square(tile.tanh(score / 2))


def check_scoring(slope, dtype, score_grad=its_derivative):
    slopes = torch.tensor([0.05, slope])
    scoring = {"score_mod": capped_and_sloped, "score_grad": score_grad, "score_args": (slopes,)}

    def change(scores, ahead):
        return 2 * torch.tanh(scores / 2) + slopes[:, None, None] * ahead

    ours = functools.partial(sdpa, is_causal=True, **scoring)
    plain = functools.partial(attention, is_causal=True, change=change)
    assert_same_gradients(ours, plain, inputs(queries=33, dtype=dtype))


@pytest.mark.parametrize("score_grad", [its_derivative, None])
def test_a_score_function(unemulated, either_dq, score_grad):
    check_scoring(-0.5, torch.bfloat16, score_grad)


def test_what_a_score_function_reads_may_not_change_before_the_backward_pass():
    settings = {"slope": 0.5, "step": 0}
    q, k, v = (x.requires_grad_() for x in inputs(queries=9))
    out = sdpa(q, k, v, score_mod=lambda s, b, h, i, j: s + settings["slope"] * (j - i), score_grad=lambda *_: 1.0)
    (before,) = torch.autograd.grad(out.sum(), q, retain_graph=True)
    settings["step"] = 1
    assert torch.equal(torch.autograd.grad(out.sum(), q, retain_graph=True)[0], before)
    settings["slope"] = 0.25
    with pytest.raises(tile.Error, match="has changed since the forward pass"):
        out.sum().backward()


@pytest.mark.parametrize("hidden", [-1e30, torch.finfo(torch.float32).min])
def test_a_score_function_may_hide_a_whole_tile_behind_a_huge_number(everywhere, hidden):
    def ahead_only(scores, b, h, query, key):
        return tile.where(key >= query, scores, hidden)

    ours = functools.partial(sdpa, score_mod=ahead_only, score_grad=lambda *_: 1.0)
    plain = functools.partial(attention, change=lambda scores, ahead: torch.where(ahead >= 0, scores, hidden))
    assert_same_gradients(ours, plain, inputs(heads=1, queries=140))


@pytest.mark.filterwarnings("ignore:.*keeps recompiling")
@pytest.mark.parametrize("mask", [None, normal(9, 9) > -1, normal(9, 9, dtype=torch.float32)], ids=["", "flags", "sum"])
@pytest.mark.parametrize(
    "change",
    [
        lambda library, s: 3 * library.tanh(s / 3),
        lambda library, s: library.sigmoid(0.5 * s * 3) * 2,
        lambda library, s: -2 * library.sin(s * -1.5),
        lambda library, s: library.cos(s) * library.tanh(s * s),
        lambda library, s: s * 1e-30 * 1e30 + 1 / (s * s + 1) + s / (s * s + 1),
        lambda library, s: library.tanh(s) * 0,
    ],
)
def test_a_score_functions_factors_keep_their_meaning(change, mask):
    q, k, v = (x.detach() for x in inputs(queries=9, dtype=torch.float32))
    found = sdpa(q, k, v, mask, score_mod=lambda scores, *_: change(tile, scores))
    expected = attention(q, k, v, attn_mask=mask, change=lambda scores, _: change(torch, scores))
    assert_close(found, expected, torch.float32)


def test_a_soft_cap_adds_one_multiplication_of_each_score():
    def multiplications(**options):
        texts = []
        with intercepted(lambda kernel, *args, **constants: texts.append(kernel.trace(*args, BM=128, BN=128))):
            sdpa(*(x.detach() for x in inputs(queries=200)), **options)
        simplified = pipeline.run(
            pipeline.SIMPLIFY, parse_kernel(texts[0]), pipeline.Decisions(SM_90, restructures=True)
        )
        return print_kernel(simplified).count("f32[128, 128] = mul(")

    assert multiplications(score_mod=lambda s, *_: 50 * tile.tanh(s / 50)) == multiplications() + 1


def test_a_change_to_what_a_score_function_reads_is_seen():
    def sharpened(scores, *_):
        return scores * gain

    q, k, v = (x.detach() for x in inputs(queries=9, dtype=torch.float32))
    for gain in 1.0, 3.0:
        assert torch.allclose(sdpa(q, k, v, score_mod=sharpened), sdpa(q * gain, k, v), atol=1e-4)


def test_a_score_function_may_overflow_past_the_end():
    check_scoring(-3.0, torch.float32)


def check_packed(
    queries, keys, heads=2, kv_heads=1, head_dim=32, device="cpu", dtype=torch.bfloat16, baseline=None, **options
):
    offsets = [torch.tensor([0, *itertools.accumulate(x)], dtype=torch.int32, device=device) for x in (queries, keys)]
    arrays = inputs(1, heads, kv_heads, sum(queries), sum(keys), head_dim, dtype=dtype, device=device)

    def each_alone(q, k, v):
        parts = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        found = (attention(*(x.transpose(0, 1) for x in p), shift=len(p[1]) - len(p[0]), **options) for p in parts)
        return torch.cat(list(found), 1).transpose(0, 1)

    def ours(q, k, v):
        return ops.varlen_attn(q, k, v, *offsets, max(queries), max(keys), **options)

    assert_same_gradients(ours, each_alone, [x[0].transpose(0, 1) for x in arrays], baseline)


@pytest.mark.parametrize(
    ("arch", "head_dim", "dtype"),
    [
        ("sm_89", 128, torch.bfloat16),
        ("sm_86", 192, torch.float16),
        ("sm_120", 256, torch.bfloat16),
        ("sm_89", 256, torch.float32),
    ],
)
def test_the_backward_pass_fits_a_gpu_with_little_shared_memory(arch, head_dim, dtype):
    with ops.options(backend="emulator", arch=arch):
        check({"heads": 1, "queries": 70, "head_dim": head_dim, "dtype": dtype}, is_causal=True)
        check_packed([3, 37], [5, 66], heads=1, head_dim=head_dim, dtype=dtype)


def test_packed_sequences(unemulated):
    check_packed([3, 0, 131], [3, 0, 131], heads=1, is_causal=True)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": 7}, {"is_causal": True, "window": 40}])
def test_packed_sequences_are_level_at_their_ends(options):
    check_packed([1, 70, 0, 5, 33], [90, 31, 4, 0, 33], dtype=torch.float32, **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [8, 9, 2**31, 2**63 - 1, 2**70])
def test_a_window_of_any_size(window, is_causal):
    ours = functools.partial(sdpa, window=window, is_causal=is_causal)
    plain = functools.partial(attention, window=min(window, 99), is_causal=is_causal)
    assert_same_gradients(ours, plain, inputs(queries=9, dtype=torch.float32))


def test_a_small_backward_pass_takes_two_launches(monkeypatch):
    monkeypatch.undo()
    out, kernels = sdpa(*(x.requires_grad_() for x in inputs())), []
    with intercepted(lambda kernel, *args, **constants: kernels.append(kernel)):
        out.backward(out.detach())
    assert len(kernels) == 2


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("packed", [False, True])
def test_deterministic_gradients_do_not_depend_on_the_order_of_iterations(deterministic, atomically, packed):
    arrays, offsets = inputs(heads=1, queries=520, head_dim=16), torch.tensor([0, 20, 520])
    arrays[1][..., 0] += 100  # so that the terms of `dq` cancel, and the order of their sum shows in 16 bits

    def gradients(seed):
        leaves = [(x[0].transpose(0, 1) if packed else x).detach().requires_grad_() for x in arrays]
        with ops.options(seed=seed):
            out = ops.varlen_attn(*leaves, offsets, offsets, 500, 500) if packed else sdpa(*leaves)
            return torch.autograd.grad(out, leaves, out.detach())

    assert all(map(torch.equal, gradients(1), gradients(2)))


def test_deterministic_gradients(deterministic, unemulated):
    check({"heads": 2, "kv_heads": 1, "queries": 130, "head_dim": 64}, is_causal=True, window=70)
    check_packed([1, 70, 0, 5], [90, 31, 4, 0], is_causal=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")
def test_gradients_repeat_on_the_gpu(deterministic):
    leaves = [x.requires_grad_() for x in inputs(2, 4, queries=2048, head_dim=128, device="cuda")]
    out = sdpa(*leaves)
    first, *others = (torch.autograd.grad(out, leaves, out.detach(), retain_graph=True) for _ in range(5))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other, strict=True))


def test_one_query_splits_its_keys(unemulated):
    q, k, v = inputs(heads=3, kv_heads=1, queries=1, keys=1100, head_dim=64)
    assert_close(sdpa(q, k, v, enable_gqa=True), attention(q, k, v), q.dtype)


def test_numpy_arrays():
    q, k, v = inputs(dtype=torch.float32)
    found = sdpa(q.numpy(), k.numpy(), v.numpy(), is_causal=True)
    assert isinstance(found, np.ndarray)
    assert_close(torch.from_numpy(found), attention(q, k, v, is_causal=True), q.dtype)


def test_the_result_has_the_order_of_the_queries_and_may_be_changed():
    q, k, v = (x.requires_grad_() for x in inputs(dtype=torch.float32))
    out = sdpa(q, k, v)
    assert out.transpose(1, 2).is_contiguous()
    out.sum().backward()
    assert_close(v.grad, torch.autograd.grad(attention(q, k, v).sum(), v)[0].double(), v.dtype)
    sdpa(q, k, v).mul_(2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize(("head_dim", "is_causal"), [(64, True), (128, True), (128, False), (256, True), (80, False)])
def test_long_sequences_on_the_gpu(head_dim, is_causal):
    def torchs(*arrays):
        return torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=is_causal, enable_gqa=True)

    def torchs_packed(*arrays):
        parts = zip(*(x.split(lengths) for x in arrays), strict=True)
        return torch.cat([torchs(*(x.transpose(0, 1)[None] for x in part))[0].transpose(0, 1) for part in parts])

    sizes, lengths = {"batch": 3, "heads": 8, "kv_heads": 2, "queries": 1111, "head_dim": head_dim}, [700, 1, 1300, 257]
    check(sizes | {"device": "cuda"}, torchs, is_causal=is_causal)
    if (head_dim, is_causal) == (128, True):
        check_packed(lengths, lengths, 8, 2, head_dim, "cuda", baseline=torchs_packed, is_causal=True)


Q, K, V = inputs(heads=4, queries=3, head_dim=8)
OFFSETS = torch.tensor([0, 1, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdpa(Q.double(), K, V), "`query` must be float16, bfloat16 or float32"),
        (lambda: sdpa(Q, K.float(), V), "`key` must be bfloat16"),
        (lambda: sdpa(Q, K[..., :4], V), "`key` must have shape"),
        (lambda: sdpa(Q, K, V[:, :, :2]), "`value` must have shape"),
        (lambda: sdpa(Q, K[:, :2], V[:, :2]), "`key` must have 1 head or the 4"),
        (lambda: sdpa(Q, K[:, :3], V[:, :3], enable_gqa=True), "4 heads of `query`"),
        (lambda: sdpa(*inputs(head_dim=257)), "head dim of `query`"),
        (lambda: sdpa(Q, K, V, torch.ones(2, 3)), "`attn_mask` must broadcast"),
        (lambda: sdpa(Q, K, V, window=0), "`window` must be at least 1"),
        (lambda: sdpa(Q, K, V, scale=math.nan), "`scale` must be finite"),
        (lambda: sdpa(Q, K, V, score_mod=3), "`score_mod` must be a function"),
        (lambda: ops.varlen_attn(Q[0], K[0], V[0], OFFSETS.float(), OFFSETS, 3, 3), "`cu_seq_q` must be int32"),
        (lambda: ops.varlen_attn(Q[0], K[0], V[0], OFFSETS, OFFSETS[:2], 3, 3), "`cu_seq_k` must have shape"),
        (lambda: ops.varlen_attn(Q[0], K[0], V[0], OFFSETS, OFFSETS, 3, -1), "`max_k` must be at least 0"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(tile.Error, match=message):
        call()
