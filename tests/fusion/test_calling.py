"""Calling a formula: its arguments, its source, and its errors."""

import copy
import math
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest

import tiledsl as tile
from tests.fusion.formulas import attention, attention_in, normal, normalize, softmax


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_one_trace_serves_every_size_and_scale():
    traces = []

    formula = tile.formula(lambda x, scale: tile.softmax(x * scale))
    for shape, scale in ((3, 5), 0.5), ((9, 70), 2.0), ((40, 2), 0.125):
        close(formula(x := normal(*shape), scale), softmax(x * scale))
        traces.append(formula._bind((x, scale), {}).specialization)
    assert len(set(traces)) == 1
    close(formula(x, -1.0), softmax(-x))


def test_its_source_runs_by_itself(tmp_path):
    q, k, v, upstream = normal(4, 2, 37, 16)
    (path := tmp_path / "kernels.py").write_text(attention.backward.source(q, k, v, 0.25))
    module = runpy.run_path(str(path))
    out, *saved = module["attention"](q, k, v, 0.25)
    result, pullback = tile.vjp(attention, q, k, v)
    close(out, attention_in(np, q, k, v))
    assert np.array_equal(out, result)
    close(module["attention_backward"](q, k, v, upstream, out, *saved, 0.25), pullback(upstream))


def test_a_copy_of_its_source_refuses_what_it_was_not_planned_for(tmp_path):
    def scaled(x, p):
        return tile.softmax(x / (1 - p) if p > 0 else x)

    (path := tmp_path / "kernels.py").write_text(tile.formula(scaled).source(normal(3, 9), 0.0))
    copied = runpy.run_path(str(path))["scaled"]
    close(copied(normal(7, 9), 0.0), softmax(normal(7, 9)))
    with pytest.raises(AssertionError):
        copied(normal(3, 9), 0.5)
    with pytest.raises(tile.Error, match="assertion"):
        copied(normal(3, 50), 0.0)


def test_a_result_of_integers_needs_no_gradient():
    _, pullback = tile.vjp(tile.formula(lambda x: (x.max(0), x.argmax(0))), x := normal(3, 4))
    close(pullback((np.ones(4, np.float32), None))[0], x == x.max(0))


def test_it_needs_no_torch():
    code = (
        "import sys, numpy, tiledsl as t; t.formula(lambda x: x.sum())(numpy.ones(3)); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_tuples_constants_and_several_results():
    @tile.formula
    def mixed(pair, bias=None, *, negate=False, kind="max"):
        total = sum(pair) if bias is None else sum(pair) + bias
        return -total if negate else total, getattr(total, f"arg{kind}")(-1)

    x, y = normal(2, 4, 6)
    total, best = mixed((x, y), negate=True, kind="min")
    close(total, -(x + y))
    assert np.array_equal(best, (x + y).argmin(-1))
    close(mixed((x, y, y), y[0])[0], x + 2 * y + y[0])


def test_a_python_value_that_it_reads_may_change():
    settings = {"factor": 2.0}
    formula, x = tile.formula(lambda x: x * settings["factor"]), normal(5)
    close(formula(x), 2 * x)
    settings["factor"] = 3.0
    close(formula(x), 3 * x)


def test_a_formula_may_call_another():
    x, weight = normal(3, 8), normal(8)
    close(tile.formula(lambda x, w: normalize(x, w).sum(0))(x, weight), normalize(x, weight).sum(0))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (1, 1)])
def test_empty_and_single_elements(shape):
    x, w = normal(*shape), normal(shape[1], 2)
    result, pullback = tile.vjp(tile.formula(lambda x, w: x @ w + x.sum()), x, w)
    close(result, x @ w + x.sum())
    close(pullback(np.ones_like(result))[1], x.T @ np.ones_like(result))


def test_it_pickles_and_copies():
    x, weight = normal(3, 8), normal(8)
    assert pickle.loads(pickle.dumps(normalize)) is copy.deepcopy(normalize) is normalize
    close(pickle.loads(pickle.dumps(normalize.with_options(backend="emulator")))(x, weight), normalize(x, weight))


def test_a_name_from_the_user_stays_a_name():
    def función(tile_, range, math, row_max, reversed):
        return (tile_ + range + math + row_max + reversed).max(0)

    función.__name__ = "x(); import os #"
    close(tile.formula(función)(*(x := normal(5, 3, 4))), x.sum(0).max(0))


def _branches(x):
    return x if x.sum() > 0 else -x


def _assigns(x):
    x[0] = 1


def _selects(x):
    return x[x > 0]


def _sorts(x):
    return tile.sort(x)


def _mismatches(x):
    return x @ x


def _captures(x):
    return x + np.ones(4)


def _spells_as_torch(x):
    return x.sum(dim=-1)


def _calls_a_method_of_torchs(x):
    return x.float()


def _uses_math(x):
    return math.exp(x)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (_branches, "tile.where"),
        (_assigns, "immutable"),
        (_selects, "shape cannot depend on values"),
        (_sorts, "`sort` does not work in a formula"),
        (_mismatches, r"\(3, 4\) and \(3, 4\) cannot be multiplied"),
        (_captures, "pass it as an argument"),
        (_spells_as_torch, "`sum` got an unexpected keyword argument 'dim'(?s:.*)use `axis=`"),
        (_calls_a_method_of_torchs, "astype"),
        (_uses_math, "tile.sqrt"),
    ],
)
def test_an_error_is_at_the_users_line(function, text):
    with pytest.raises(tile.Error, match=text) as raised:
        tile.formula(function)(normal(3, 4))
    place = raised.value.diagnostics[0].location
    assert (place.file, place.line) == (__file__, function.__code__.co_firstlineno + 1)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: normalize(normal(3, 4)), "weight"),
        (lambda: normalize(1.0, 2.0), "at least one array"),
        (lambda: normalize(normal(3, 4), [1, 2, 3, 4]), "weight"),
        (lambda: tile.softmax(normal(3)), "only inside a formula"),
        (lambda: tile.formula(np.exp), "a Python function"),
        (lambda: tile.vjp(np.exp, normal(3)), "takes a formula"),
        (lambda: tile.vjp(normalize, normal(3, 4), normal(4))[1](normal(4, 3)), "shape"),
    ],
)
def test_a_wrong_call(call, text):
    with pytest.raises(tile.Error, match=text):
        call()


@pytest.mark.gpu
def test_device_arrays_in_and_out():
    arrays = normal(3, 2, 300, 64, dtype=np.float16)
    found = attention(*map(tile.to_device, arrays))
    close(found.numpy(), attention_in(np, *arrays.astype(float)), 1e-2)
