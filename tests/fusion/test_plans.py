"""What the rules derive at realistic sizes, and that each kind of plan is right at small ones."""

import math

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tests.fusion.formulas import attention, normal, normalize, softmax
from tiledsl.fusion import backward
from tiledsl.fusion.algebra.proofs import proves, unknown
from tiledsl.fusion.algebra.repair import correction
from tiledsl.fusion.graph.nodes import apply, const
from tiledsl.fusion.planning import chunks, stages, tiling

HEADS = "bf16[8,8,4096,128]"


def dots_in(source):
    """Of each kernel that has any."""
    return [count for each in source.split("@tile.kernel") if (count := each.count(" @ "))]


def test_attention_is_one_kernel_and_its_backward_pass_has_five_dots():
    assert dots_in(attention.backward.source(HEADS, HEADS, HEADS)) == [2, 5]
    text = attention.explain(HEADS, HEADS, HEADS)
    assert "1 kernel\n" in text and "online, proved by z3" in text and "skips the masked tiles" in text


def test_a_bias_gets_its_gradient_without_the_scores_being_stored():
    formula = tile.formula(lambda q, k, v, bias: tile.softmax(q @ k.mT + bias) @ v)
    assert "[8,8,4096,4096]" not in formula.backward.explain(HEADS, HEADS, HEADS, "bf16[8,4096,4096]")


def test_few_rows_split_a_long_axis():
    formula, keys = tile.formula(lambda q, k, v: tile.softmax(q @ k.mT) @ v), "bf16[4,65536,128]"
    assert "split" in formula.explain("bf16[4,16,128]", keys, keys)


def test_huge_logits_are_taken_in_chunks_and_overwritten_by_their_gradient():
    formula = tile.formula(lambda x, w, y: tile.cross_entropy(x @ w.T, y))
    source = formula.backward.source("bf16[8192,4096]", "bf16[128256,4096]", "i64[8192]")
    assert dots_in(source) == [1, 1, 1] and source.count("(rows, N), tile.bfloat16)") == 1


def test_a_cut_has_its_reason():
    formula = tile.formula(lambda x, w: tile.materialize(x @ w).sum(-1, keepdims=True) * 2 + tile.materialize(x * x))
    assert "since it is materialized" in formula.explain("bf16[512,512]", "bf16[512,512]")


def test_a_finite_mask_gets_advice():
    formula = tile.formula(lambda q, k, keep: tile.softmax(tile.where(keep, q @ k.mT, -1e9)) @ k)
    assert "use -math.inf" in formula.explain(HEADS, HEADS, "bool[4096,4096]")


def test_a_sum_of_a_dot_leaves_no_gemm():
    formula = tile.formula(lambda x, w, b: (b - x @ w * 2).mean(-1))
    x, w, b = normal(2, 20, 30), normal(30, 40), normal(40)
    assert not dots_in(formula.backward.source(x, w, b))
    np.testing.assert_allclose(formula(x, w, b), (b - x @ w * 2).mean(-1), atol=1e-5)


def test_a_reversed_cumsum_is_one_kernel():
    formula, x = tile.formula(lambda x: tile.flip(tile.flip(x, 1).cumsum(1), 1)), normal(3, 5000)
    assert formula.source(x).count("@tile.kernel") == 1
    np.testing.assert_allclose(formula(x), x[:, ::-1].astype(float).cumsum(1)[:, ::-1], atol=1e-3)


def test_log1p_of_every_float16_is_within_an_ulp():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    found = tile.formula(lambda x: tile.log1p(x), backend="emulator")(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.log1p(x.astype(float)).astype(np.float16), rtol=2**-10)


def test_a_wrong_correction_is_not_proved():
    x, old, new = (unknown(name, tile.float32) for name in ("x", "old", "new"))

    def holds(factor):
        claim = apply("exp", x - new), apply("exp", x - old) * factor
        return proves((claim,), frozenset(), ((x - old, factor.args[0]),))

    assert holds(correction("max", old, new, const(1, tile.float32)))
    assert not holds(correction("min", old, new, const(1, tile.float32)))


@pytest.mark.parametrize("where", ["interpreter", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_document_masks_skip_and_unmask_only_what_they_may(order, where):
    formula = tile.formula(lambda q, k, v, doc: tile.softmax(tile.where(doc[:, None] == doc, q @ k.mT, -math.inf)) @ v)
    q, k, v = (normal(3, 8, 520, 16) / 2).astype(ml_dtypes.bfloat16)
    doc = np.repeat(np.int32([3, 1, 2] if order == "sorted" else [1, 2, 1]), [270, 10, 240])
    expected = softmax(np.where(doc[:, None] == doc, q.astype(float) @ k.astype(float).mT, -np.inf)) @ v.astype(float)
    assert "an earlier kernel finds their range" in formula.explain(q, k, v, doc)
    if where == "gpu":
        found = formula(*map(tile.to_device, (q, k, v, doc))).numpy()
    else:
        found = formula.with_options(backend=where)(q, k, v, doc)
    np.testing.assert_allclose(found.astype(float), expected, atol=4e-3)


@pytest.mark.parametrize("where", ["interpreter", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"), [("bfloat16", 2.0**40, 0.1), ("bfloat16", 1, 70.0), ("float16", 2000, 9.0)]
)
def test_lazy_rescaling_gives_the_sums_of_the_true_max(dtype, size, scale, where):
    """The scores are exact in float32, and rise from tile to tile."""

    def function(xp, q, k, v, scale):
        scores = q @ k.T * scale
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        return weights @ v, weights.sum(-1)

    formula = tile.formula(lambda *x: function(tile, *x), backend="interpreter" if where == "gpu" else where)
    q, k = np.zeros((2, 400, 16))
    q[:, 0], k[:, 0] = np.resize([size, -size, 1 / 256], 400), np.arange(400) // 2 * (size if size < 1e3 else 1) + 3
    arrays = [x.astype(getattr(ml_dtypes, dtype, dtype)) for x in (q, k, normal(400, 16))]
    assert "catch_up" in formula.source(*arrays, scale)
    found = formula(*(map(tile.to_device, arrays) if where == "gpu" else arrays), scale)
    for x, expected in zip(found, function(np, *(x.astype(float) for x in arrays), scale), strict=True):
        np.testing.assert_allclose((x.numpy() if where == "gpu" else x).astype(float), expected, rtol=0.01, atol=0.1)


def test_blocks_with_a_document_mask_take_one_head_at_a_time():
    formula = tile.formula(lambda q, k, doc: tile.softmax(tile.where(doc[:, None] == doc, q @ k.mT, -math.inf)) @ k)
    assert "grid axes [0, 1, 2]" in str(formula.compile(HEADS, HEADS, "i32[4096]")[-1].plan)


def test_padding_does_not_make_a_nan_of_an_infinite_operand():
    q, k, v = normal(3, 37, 16, dtype=np.float16)
    k[5, 3] = np.inf
    formula = tile.formula(lambda q, k, v: tile.tanh(q @ k.T).T @ v)
    assert dots_in(formula.source(q, k, v)) == [2]
    np.testing.assert_allclose(formula(q, k, v), np.tanh(q.astype(float) @ k.T).T @ v, atol=0.02)


def test_a_masked_sum_does_not_bound_a_later_loop(monkeypatch):
    def function(xp, x):
        total = xp.where(xp.arange(x.shape[1]) < 3, x, 0).sum(1, keepdims=True)
        return xp.tanh(x * total).sum(1)

    roles_of = tiling._roles_of
    monkeypatch.setattr(tiling, "_roles_of", lambda *args: roles_of(*args)[:1])
    x = normal(2, 9000)
    np.testing.assert_allclose(tile.formula(lambda x: function(tile, x))(x), function(np, x), rtol=1e-4)


def test_a_long_rows_backward_pass_is_shared_by_a_cluster():
    assert "@tile.kernel(split=4, warps=8)" in normalize.backward.source("bf16[4096,32768]", "bf16[32768]")


def test_trips_within_one_document_take_no_mask():
    @tile.formula
    def documents(q, k, v, owner):
        return tile.softmax(tile.where(owner[:, None] == owner, q @ k.mT, -math.inf)) @ v

    compute = documents.compile(HEADS, HEADS, HEADS, "i32[4096]")[-1].scheduled_ir.split("role compute")[1]
    assert [" eq(" in loop.split("yield")[0] for loop in compute.split(" for ")[1:]] == [True, False, True]


@pytest.mark.parametrize(("ahead", "is_hidden"), [(0, True), (-2, True), (1, False)])
def test_a_mask_that_hides_the_padding_needs_no_other(ahead, is_hidden):
    @tile.formula
    def counts(x):
        at = tile.arange(x.shape[0])
        return tile.where(at <= at[:, None] + ahead, tile.exp(x @ x.T), 0).sum(-1)

    x = normal(150, 16) / 4
    assert (" < M" not in counts.source(x)) == is_hidden
    np.testing.assert_allclose(counts(x), np.tril(np.exp(x @ x.T), ahead).sum(-1), rtol=1e-4)


def test_sums_of_one_shape_stay_apart_over_chunks(monkeypatch):
    for module in backward, chunks, stages:
        monkeypatch.setattr(module, "HUGE", 2**16)
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 64)
    formula = tile.formula(lambda x, gate, up: tile.materialize((x @ gate) * (x @ up)).sum(-1))
    x, gate, up, slope = normal(512, 300), normal(300, 300) / 8, normal(1, 300, 300)[0] / 4, normal(512)
    assert "for start in range" in formula.backward.source(x, gate, up)
    _, dgate, dup = tile.vjp(formula, x, gate, up)[1](slope)
    np.testing.assert_allclose(dgate, x.T @ (slope[:, None] * (x @ up)), atol=0.02)
    np.testing.assert_allclose(dup, x.T @ (slope[:, None] * (x @ gate)), atol=0.02)


@pytest.mark.parametrize("normalized", [tile.softmax, lambda x: tile.exp(tile.log_softmax(x))])
def test_a_wholly_hidden_row_makes_a_later_sum_nan(normalized):
    @tile.formula
    def expected_keys(q, k):
        is_seen = tile.arange(k.shape[0]) < tile.arange(q.shape[0])[:, None] - 300
        return tile.sqrt(normalized(tile.where(is_seen, q @ k.T, -math.inf))).sum(-1)

    keys = normal(9000, 16)
    found = expected_keys(normal(600, 16), keys)
    assert np.isnan(found[:301]).all() and np.isfinite(found[301:]).all()


def test_a_backward_pass_loops_over_rows_that_would_crowd_the_largest_cluster():
    source = normalize.backward.source("bf16[512,250000]", "bf16[250000]")
    assert "for k in tile.tiles(K, BK)" in source[source.index("def normalize_backward_0") :]


def test_three_warpgroups_take_turns_to_search_a_dot():
    @tile.formula
    def best_match(x, y):
        return (x @ y.T).argmax(-1)

    assert "overlap=False, warps=12" in best_match.source("bf16[500000,64]", "bf16[3000,64]")
    assert "warps=12" not in best_match.source("bf16[500000,1024]", "bf16[3000,1024]")


def gated_mlp(x, gain, gate, up, down):
    normed = x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5 * gain
    return x + ((normed @ gate.T) ** 2 * (normed @ up.T)) @ down.T


@pytest.mark.parametrize(
    ("rows", "width", "inner", "launches"),
    [(1, 2048, 8192, "one"), (1, 512, 1024, None), (1, 2049, 8192, None), (64, 2048, 8192, None)],
)
def test_large_matrix_vector_products_share_one_launch(rows, width, inner, launches):
    shapes = (rows, width), (width,), (inner, width), (inner, width), (width, inner)
    compiled = tile.formula(gated_mlp).compile(*(np.zeros(each, ml_dtypes.bfloat16) for each in shapes))
    assert {each.plan.launches for each in compiled} == {launches}


@pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("width", "inner"), [(256, 2048), (264, 696)])
def test_a_formula_in_one_launch_is_right(monkeypatch, backend, width, inner):
    for name in "_BEYOND_L2", "_WORTH_ONE_LAUNCH", "_AMPLIFIED":
        monkeypatch.setattr(stages, name, 0)
    formula = tile.formula(gated_mlp)
    args = normal(1, width), normal(width), *normal(2, inner, width) / 16, normal(width, inner) / 32
    assert "phases of one launch" in formula.explain(*args) and 'launches="one"' in formula.source(*args)
    if backend == "gpu":
        found = formula(*map(tile.to_device, args)).numpy()
    else:
        found = formula.with_options(backend=backend)(*args)
    np.testing.assert_allclose(found, gated_mlp(*args), atol=1e-3)
