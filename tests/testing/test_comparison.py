"""`compare` passes right kernels, and says what is wrong with the others."""

import json
from pathlib import Path

import numpy as np
import pytest

import tiledsl as tile
from benchmarks import mutants
from examples.attention import attention
from examples.attention_backward import backward
from examples.matmul import matmul
from tiledsl.diagnostics import Code
from tiledsl.testing import assert_matches, compare, comparison

PAIR = "f32[M,N], f32[M,N]"
SMALL = {"BM": 16, "BN": 16}


@pytest.fixture(autouse=True)
def small_cases_on_the_cpu(monkeypatch):
    monkeypatch.setattr(comparison, "has_gpu", lambda: False)
    monkeypatch.setitem(comparison.BUDGETS, "interpreter", 2000)


def rows(body, parameters="x, y"):
    """A kernel whose grid is over tiles `m` and `n` of `x`."""
    loop = "for m, n in tile.grid(tile.tiles(x.shape[0], 4), tile.tiles(x.shape[1], 8)):"
    return tile.from_source(f"import tiledsl as tile\ndef k({parameters}):\n  {loop}\n    {body}")


def test_a_sample_of_mutants(monkeypatch):
    monkeypatch.setitem(comparison.BUDGETS, "interpreter", 20_000)
    outcomes = list(mutants.outcomes(12, seed=1))
    assert [outcome for outcome in outcomes if outcome.test != outcome.wrong] == []
    assert any(outcome.wrong and not outcome.allclose for outcome in outcomes)


def test_the_smallest_sizes_and_the_wrong_tiles_are_found():
    result = compare(rows("y[m, n] = x[m, n] + (m.start == 4) * (n.start == 16)"), lambda x: x, PAIR)
    failure = result.failure
    assert (failure.kind, failure.array, failure.case.sizes) == ("mismatch", "y", {"M": 5, "N": 17})
    assert (failure.tiles.shape, failure.tiles.wrong) == ((4, 8), ((1, 2),)) and ". . X" in str(result)
    assert not result and json.loads(json.dumps(result.as_json()))["failure"]["case"]["sizes"] == {"M": 5, "N": 17}


@pytest.mark.parametrize(
    "body, reference, array",
    [
        ("y[m, n] += x[m, n]", lambda x: x, "y"),
        ("tile.store(y.at[m, n], x[m, n], mask=x[m, n] != 0)", lambda x: x, "y"),
        ("y[m, n] = x[m, n]; x[m, n] = 0", lambda x: x, "x"),
        ("y[m, n] = tile.clip(x[m, n], -100, 100)", lambda x: x, "y"),
        ("y[m, n] = x[m, n].astype(tile.float16)", lambda x: x, "y"),
        ("y[m, n] = x[m, n] * 1.0001", lambda x: x, "y"),
        ("y[m, n] = tile.rsqrt(x[m, n] * x[m, n] + 2e-6)", lambda x: (x * x + 1e-6) ** -0.5, "y"),
        ("pass", lambda x: np.full_like(x, np.nan), "y"),
    ],
)
def test_mistakes_that_a_plain_test_misses(body, reference, array):
    assert compare(rows(body), reference, PAIR, shrink=False).failure.array == array


def test_strides_are_varied():
    text = "tile 1\nkernel k(x: f32[N], y: f32[N]) {\ngrid i in N {\nstore(y[i], load(x[i * stride(x, axis=0)]))\n}\n}"
    assert compare(tile.parse(text), lambda x: x).failure.case.layout == "stepped"


@pytest.mark.parametrize("serial", [False, True])
def test_a_narrow_accumulator_fails_where_a_wide_one_passes(serial):
    source = Path(matmul._source.location.file).read_text()
    narrow = tile.from_source(
        source.replace("acc += a[m, k] @ b[k, n]", "acc = (acc + a[m, k] @ b[k, n]).astype(c.dtype) + 0 * acc")
    )
    arguments = tile.from_source(source) if serial else np.matmul, "bf16[M,K], bf16[K,N], bf16[M,N]"
    assert_matches(matmul, *arguments, constants=SMALL | {"BK": 8}, random_cases=0)
    with pytest.raises(AssertionError, match="errors are slight"):
        assert_matches(narrow, *arguments, constants=SMALL | {"BK": 8}, shrink=False)


def test_float16_arithmetic_may_underflow_on_the_way():
    kernel, inputs = rows("y[m, n] = x[m, n] * tile.sigmoid(x[m, n])"), {"x": -17.2}
    assert compare(kernel, lambda x: x / (1 + np.exp(-x)), "f16[M,N], f16[M,N]", inputs=inputs, sizes={"M": 1, "N": 1})


def test_a_stated_precision_is_allowed():
    kernel = rows("y[m, n] = 3 * x[m, n].astype(tile.float16).astype(tile.float32)")
    assert compare(kernel, lambda x: 3 * x, PAIR, precision="f16")
    assert not compare(kernel, lambda x: 3.02 * x, PAIR, precision="f16")


def test_only_a_stated_float16_may_underflow():
    kernel = rows("y[m, n] = x[m, n].astype(tile.float16).astype(tile.float32)")
    inputs = {"x": lambda rng, sizes: rng.uniform(1e-7, 2e-7, (sizes["M"], sizes["N"]))}
    assert compare(kernel, lambda x: x, PAIR, inputs=inputs, precision="f16")
    assert not compare(kernel, lambda x: x + 3e-7, PAIR, inputs=inputs, precision="f16")
    assert not compare(kernel, lambda x: x, PAIR, inputs=inputs, precision="tf32")


def test_constants_reach_the_reference():
    def reference(q, k, v, causal):
        scores = np.where(np.tri(q.shape[2], dtype=bool) | (not causal), q @ k.mT / 4, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    constants = SMALL | {"causal": True}
    assert_matches(attention, reference, ["bf16[1,1,S,16]"] * 4, constants=constants, random_cases=0)


def test_a_serial_reference_may_have_other_tiles_and_its_own_roundings():
    other = tile.from_source(
        Path(backward._source.location.file)
        .read_text()
        .partition("@tile.kernel\ndef postprocess")[0]
        .replace("= 128", "= 32")
    )
    narrow, rows_ = ["bf16[1,1,S,16]"], ["f32[1,1,S]"]
    signature = narrow * 4 + rows_ * 2 + ["f32[1,1,S,16]"] + narrow * 2
    assert_matches(backward, other, signature, constants={"BM": 16}, sizes={"S": 40}, random_cases=0)


def test_bits_survive_widening():
    body = "y[m, n] = (x[m, n].view(tile.int32) & 0x7FFFFFFF).view(tile.float32)"
    assert compare(rows("y[m, n] = abs(x[m, n])"), rows(body), PAIR) and not compare(
        rows("y[m, n] = x[m, n]"), rows(body), PAIR
    )


def test_sizes_are_drawn_to_meet_assertions():
    seen = set()

    @tile.kernel
    def pairs(x, y):
        assert x.shape[0] == 2 * y.shape[0] and y.shape[0] % 3 == 0
        for n in tile.grid(tile.tiles(y.shape[0], 8)):
            y[n] = x[2 * n.index] + x[2 * n.index + 1]

    def reference(x):
        seen.add(len(x))
        return x[::2] + x[1::2]

    assert compare(pairs, reference, "i32[N], i32[H]") and len(seen) > 5 and not any(size % 6 for size in seen)


def test_tuples_scalars_inputs_and_outputs_in_place():
    def reference(x, pair, scale, shift):
        assert shift == 3 and (pair[1] > 0).all()
        x[...] = scale * pair[0] + np.log(pair[1]) + shift * x

    kernel = rows(
        "x[m, n] = scale * pair[0][m, n] + tile.log(pair[1][m, n]) + shift * x[m, n]", "x, pair, scale, shift"
    )
    inputs = {"pair_1": lambda rng, sizes: rng.uniform(1, 2, (sizes["M"], sizes["N"]))}
    assert_matches(kernel, reference, ["f32[M,N]", ("f32[M,N]", "f32[M,N]"), "f32", 3], inputs=inputs)


def test_atomics_start_from_zero_and_scatters_get_distinct_positions():
    assert compare(rows("tile.atomic_add(y.at[n], tile.sum(x[m, n], axis=0))"), lambda x: x.sum(0), "f32[M,N], f32[N]")

    def scatter(x, ids, y):
        y[ids] = x

    kernel = rows("tile.store(y, (ids[m], n), x[m, n], mask=m.valid[:, None])", "x, ids, y")
    assert compare(kernel, scatter, "f32[M,N], i32[M], f32[R,N]")


def test_a_deadlock_is_reported_with_its_smallest_sizes():
    text = """tile 1
    kernel k(x: f32[N], y: f32[N]) {
      pipeline queue[3](x: f32[8])
      role only(warps=1) {
        grid i in 1 {
          for n in tiles(N, 8) {
            copy_async(x[n], acquire(queue).x)
            commit(queue)
          }
          for n in tiles(N, 8) {
            store(y[n], read(wait(queue).x))
            release(queue)
          }
        }
      }
    }"""
    failure = compare(tile.parse(text), lambda x: x).failure
    assert (failure.kind, failure.diagnostics[0].code, failure.case.sizes) == ("error", Code.DEADLOCK, {"N": 25})


@pytest.mark.parametrize(
    "keywords, words",
    [
        ({"reference": 3}, "a function or a kernel"),
        ({"reference": lambda a, b, c: a}, "takes 3 arguments"),
        ({"reference": lambda x: None}, "returns nothing"),
        ({"reference": lambda x: x[0]}, "whose shape is"),
        ({"reference": lambda x: (x, x, x)}, "returns 3 arrays"),
        ({"reference": lambda x: 1 / 0}, "raised ZeroDivisionError"),
        ({"reference": matmul}, "does not take the kernel's arguments"),
        ({"signature": "f32[M,N]"}, "nothing for `y`"),
        ({"signature": [np.ones((2, 2), np.float32)] * 2}, "sizes are to be varied"),
        ({"sizes": {"K": 1}}, "its sizes are M, N"),
        ({"sizes": {"M": -1}}, "from 0"),
        ({"sizes": {"M": 1 << 40}}, "too large"),
        ({"inputs": {"z": 1}}, "no argument `z`"),
        ({"inputs": {"x": lambda rng, sizes: np.ones(1000)}}, "making the input `x`"),
        ({"precision": "i8"}, "float type"),
        ({"backend": "cpu"}, "back end"),
        ({"seed": -1}, "at least 0"),
        ({"kernel": rows("y[m, n] = x[m, n]\n  assert x.shape[0] < 0")}, "could not be tested"),
    ],
)
def test_misuse_is_an_error_and_never_a_pass(keywords, words):
    with pytest.raises(tile.Error, match=words):
        compare(**{"kernel": rows("y[m, n] = x[m, n]"), "reference": lambda x: x, "signature": PAIR} | keywords)
