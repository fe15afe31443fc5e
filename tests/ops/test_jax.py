"""Every operation under `jax.jit` and `jax.grad` gives what it does for torch's tensors."""

import os

import numpy as np
import pytest

import tiledsl as tile
from tiledsl import ops

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
from tests.jit.jax_devices import run_script  # noqa: E402
from tests.ops.pytorch.cases import CASES, as_tuple, outcome  # noqa: E402

jnp = jax.numpy


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield


def as_jax(x):
    if not x.is_floating_point():
        return jnp.asarray(x.int().numpy())
    return jnp.asarray(x.detach().float().numpy()).astype(str(x.dtype).removeprefix("torch."))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_and_gradients(case, platform):
    def loss(*arrays):
        results = as_tuple(case.function(*arrays))
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in results), results

    arrays = list(map(as_jax, case.arguments()))
    found = as_tuple(jax.jit(case.function)(*arrays))
    if case.varying:
        gradients, found = jax.jit(jax.grad(loss, tuple(range(case.varying)), has_aux=True))(*arrays)
        found += gradients
    for each, expected in zip(found, outcome(case.function, case.arguments()), strict=True):
        assert each.dtype == as_jax(expected).dtype
        tolerance = 1e-2 if arrays[0].itemsize < 4 or case.varying == 0 else 1e-4
        np.testing.assert_allclose(each, as_jax(expected), rtol=tolerance, atol=tolerance)


X = np.random.default_rng(0).normal(size=(3, 2, 8)).astype(np.float32)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint, lambda f: jax.vmap(jax.jit(f))])
def test_a_gradient_through_other_transforms(transform, platform):
    def gradient(softmax):
        return jax.grad(lambda x: transform(lambda x: softmax(x) * ops.rms_norm(x, 8, X[0, 0]))(x).sum())(X)

    np.testing.assert_allclose(gradient(ops.softmax), gradient(jax.nn.softmax), rtol=1e-4, atol=1e-5)


def test_sharded_arrays(tmp_path):
    script = """
import jax, numpy as np
from tiledsl import ops

x, weight = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,))):
        rows = jax.device_put(x, jax.P("i"))
        np.testing.assert_allclose(ops.linear(rows, weight), x @ weight.T, atol=1e-5)
        whole = lambda x, weight: (ops.linear(x, weight) ** 2).sum() / 2
        summed = lambda x, weight: jax.lax.psum(whole(x, weight), "i")
        for loss in whole, jax.shard_map(summed, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P()):
            found = jax.jit(jax.grad(loss, (0, 1)))(rows, weight)
            np.testing.assert_allclose(found, (x @ weight.T @ weight, weight @ x.T @ x), atol=1e-4)
            print("same")
"""
    assert run_script(tmp_path, script, "cpu", JAX_NUM_CPU_DEVICES="2") == "same\n" * 4


def test_an_unused_result_has_a_gradient_of_zeros():
    angles = jnp.ones((3, 4))
    gradient = jax.grad(lambda x: ops.rope_qkv(x, angles, angles)[2].sum())(jnp.ones((3, 3, 8)))
    np.testing.assert_array_equal(gradient, np.broadcast_to(np.array([0, 0, 1.0])[:, None], (3, 3, 8)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax.jit(lambda x: ops.rms_norm(x, 8, x[0]))(X), "`weight` must have shape"),
        (lambda: jax.grad(lambda cos: ops.rope(X, cos, X[:, 0, :4]).sum())(X[:, 0, :4]), "no gradient .* `cos`"),
        (lambda: jax.grad(lambda x: jax.grad(lambda x: ops.softmax(x)[0])(x).sum())(X[0, 0]), "no second derivative"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tile.Error, match=message) as caught:
        call()
    assert caught.value.diagnostics[0].file == __file__
