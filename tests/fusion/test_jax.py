import functools

import numpy as np
import pytest

from tests.fusion.formulas import attention, attention_in, normal, normalize, normalize_rows

jax = pytest.importorskip("jax")
jnp = jax.numpy


def assert_same_gradients(ours, plain, *arrays):
    def both_ways(function):
        return jax.value_and_grad(lambda *x: jnp.sin(function(*x)).sum(), range(len(arrays)))

    with jax.default_matmul_precision("float32"):
        expected = jax.tree.leaves(both_ways(plain)(*arrays))
    for function in both_ways(ours), jax.jit(both_ways(ours)):
        for x, y in zip(jax.tree.leaves(function(*arrays)), expected, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-4)


def test_a_formula_under_grad_and_jit():
    assert_same_gradients(attention, functools.partial(attention_in, jnp), *jnp.asarray(normal(3, 2, 19, 8)))


def test_a_kernel_gets_its_gradients_from_its_definition():
    operation = normalize_rows.jax_op(outputs={"out": lambda x: x}, definition=normalize)

    def plain(x, weight):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * weight

    assert_same_gradients(lambda *x: operation(*x, 0.5), plain, jnp.asarray(normal(5, 8)), jnp.asarray(normal(8)))
