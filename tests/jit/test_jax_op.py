"""`kernel.jax_op`, and direct calls on JAX's mutable arrays."""

import inspect
import time
import types

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.jit.jax_devices import each_platform, jax
from tiledsl.ir import dtypes
from tiledsl.semantics import numpy_dtype

jnp = jax.numpy
equal = np.testing.assert_array_equal


@tile.kernel
def scale(x, by, out, *, B: tile.Const[int] = 128):
    assert x.shape == out.shape
    for n in tile.grid(tile.tiles(x.shape[0], B)):
        out[n] = x[n] * by


@tile.kernel
def copy(x, out):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        out[n] = x[n]


@tile.kernel
def add_reversed(x, total):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        total[n] = total[n] + x[x.shape[0] - 1 - n.index]


scaled = scale.jax_op(outputs={"out": lambda x: x})
multiplied = {"c": lambda a, b: jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), np.float32)}
X = np.arange(300, dtype=np.float32)


@each_platform
def test_it_runs_eagerly_and_in_jit(platform):
    assert list(inspect.signature(scaled).parameters) == ["x", "by", "B"]
    equal(result := scaled(X, 2.0), 2 * X)
    assert result.devices() == {jax.devices(platform)[0]}
    equal(jax.jit(lambda x: scaled(x + 1, by=3, B=64) - 1)(X), 3 * X + 2)
    with jax.disable_jit():
        equal(scaled(X, np.float32(4)), 4 * X)


@each_platform
def test_calls_that_differ_in_a_number_are_not_mixed_up(platform):
    results = jax.jit(lambda x: [scaled(x, by) for by in (0.0, -0.0, 1, 2)])(X + 1)
    assert [float(each[0]) for each in results] == [0, 0, 1, 2]
    assert [bool(np.signbit(each[0])) for each in results[:2]] == [False, True]


def test_an_eager_call_is_compiled_once(caplog):
    scaled(x := jnp.asarray(X), 7.0)
    with jax.log_compiles():
        scaled(x, 7.0)
        assert "Compiling" not in caplog.text
        scaled(x, 8.0)
        assert "Compiling" in caplog.text


@each_platform
@pytest.mark.parametrize("name", sorted({each.name for each in dtypes.BY_NAME.values()}))
def test_every_dtype(platform, name):
    x = (np.arange(200) % 7).astype(numpy_dtype(dtypes.BY_NAME[name]))
    with jax.enable_x64():
        result = np.asarray(jax.jit(copy.jax_op(outputs={"out": lambda x: x}))(x))
    assert result.dtype == x.dtype and result.tobytes() == x.tobytes()


@each_platform
def test_empty_and_0d_arrays(platform):
    @tile.kernel
    def count(x, by, out, rest):
        for _ in tile.grid(1):
            out[()] = by[()] + x.shape[0]
            rest[tile.span(0, 32)] = x[tile.span(0, 32)]

    counted = jax.jit(count.jax_op(outputs={"out": lambda by: by, "rest": lambda x: x}))
    out, rest = counted(X[:0], 2.5)
    assert out.shape == () and out == 2.5 and rest.shape == (0,)
    assert counted(X[:3], 1.5)[0] == 4.5
    assert scaled(X[:0], 2.0).shape == (0,)


@each_platform
def test_a_written_argument_is_updated_functionally(platform):
    added, total = add_reversed.jax_op(), jnp.ones(300)
    equal(added(X, total), X[::-1] + 1)
    equal(total, 1)
    equal(jax.jit(lambda x: added(*[x + 1] * 2))(X), 301)
    equal(jax.jit(lambda x: added(x, x), donate_argnums=0)(jnp.array(X)), 299)


@each_platform
def test_tuples_none_and_the_order_of_results(platform):
    @tile.kernel
    def spread(pair, bias, outs, spare, function: tile.Const):
        for n in tile.grid(tile.tiles(pair[0].shape[0], 128)):
            x = function(pair[0][n]) if bias is None else pair[0][n] + bias[n]
            pair[1][n], outs[0][n], outs[1][n] = x, x + 1, x + 2
            if spare is not None:
                spare[n] = x

    op = spread.jax_op(outputs={"spare": lambda bias: bias, "outs": lambda pair: pair})
    spare, outs, pair = jax.jit(lambda x: op((x, 0 * x), None, tile.abs))(-X)
    assert spare is None
    equal([*outs, *pair], [X + 1, X + 2, -X, X])
    equal(op((X, X), X, tile.abs)[0], 2 * X)


@each_platform
@pytest.mark.parametrize("options", [{}, {"split": 4, "cluster": 1}])
def test_auto_tiles_options_and_transposed_operands(platform, options):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in ((72, 1024), (40, 1024)))
    op = matmul.with_options(**options).jax_op(outputs=multiplied)
    equal(jax.jit(lambda a, b: op(a, b.T).T)(a, b), b.astype(np.float32) @ a.T.astype(np.float32))


def test_the_options_reach_the_launch():
    with jax.default_device(jax.devices("cpu")[0]):
        equal(scale.with_options(backend="emulator").jax_op(outputs={"out": lambda x: x})(X, 2.0), 2 * X)
        unfit = matmul.with_options(backend="emulator", stages=1000).jax_op(outputs=multiplied)
        with pytest.raises(jax.errors.JaxRuntimeError, match="E030"):
            unfit(*[np.ones((256, 256), np.float16)] * 2, 128, 128, 64).block_until_ready()


@each_platform
def test_vmap_and_control_flow(platform):
    batch, added = X.reshape(2, 3, 50), add_reversed.jax_op()
    equal(jax.vmap(jax.vmap(lambda x: scaled(x, 2.0)), 1, 1)(batch), 2 * batch)
    equal(jax.jit(jax.vmap(added, (0, None)))(batch[0], X[:50]), batch[0, :, ::-1] + X[:50])
    total, rows = jax.lax.scan(lambda total, x: (added(x, total), scaled(x, 2.0)), jnp.zeros(50), batch[0])
    equal(total, batch[0].sum(0)[::-1])
    equal(rows, 2 * batch[0])
    equal(jax.lax.while_loop(lambda x: x[1] < 8, lambda x: scaled(x, 2.0), X), 8 * X)
    either = jax.jit(lambda p, x: jax.lax.cond(p, lambda: scaled(x, 2.0), lambda: scaled(x, 3.0)))
    equal([either(True, X), either(False, X)], [2 * X, 3 * X])


@each_platform
def test_gradients_come_from_custom_vjp(platform):
    for function in (lambda x: scaled(x, 2.0).sum(), jax.jit(lambda x: scaled(x, 2.0).sum())):
        with pytest.raises(tile.Error, match=r"(?s)`scale` has no derivative.*jax\.custom_vjp"):
            jax.grad(function)(X)
    equal(jax.grad(lambda x: (x * scaled(jax.lax.stop_gradient(x), 2.0)).sum())(X), 2 * X)
    doubled = jax.custom_vjp(lambda x: scaled(x, 2.0))
    doubled.defvjp(lambda x: (scaled(x, 2.0), None), lambda _, gradient: (scaled(gradient, 2.0),))
    equal(jax.jit(jax.grad(jax.checkpoint(lambda x: (doubled(x) ** 2).sum())))(X), 8 * X)


@each_platform
def test_a_direct_call_writes_refs(platform):
    total = jax.new_ref(jnp.ones(300))
    add_reversed(X, total)
    jax.jit(lambda x, total: add_reversed(x, total=total))(X, total)
    equal(total[...], 2 * X[::-1] + 1)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: scale(x, 2.0, x), "(?s)`x` is a JAX tracer.*jax_op"),
        (lambda x: scale(jax.new_ref(x), 2.0, x), "`out` is written, but is not a mutable array"),
        (lambda x: add_reversed(*[jax.new_ref(x)] * 2), "the same ref as `x`"),
        (lambda x: scaled(x, x[0]), "`by` is a JAX array, but the kernel takes it as a number"),
        (lambda x: scaled(x, 2.0, B=x[0]), "`B` is a constant, but was given a JAX tracer"),
        (lambda x: scaled(x), "was given nothing for `by`"),
        (lambda x: scaled([x], 2.0), "found list"),
        (lambda x: scaled(x.astype("complex64"), 2.0), "`x` has the unsupported dtype complex64"),
        (lambda x: scaled(jax.random.key(0), 2.0), "`x` has the unsupported dtype key"),
        (lambda x: scale.jax_op(outputs={"out": lambda x: x[1:]})(x, 2.0), "E0505|E0202"),
        (lambda x: scale.jax_op(outputs={"out": lambda x: x.size})(x, 2.0), "needs a shape and a dtype"),
        (lambda x: scale.jax_op(outputs={"out": lambda: np.zeros(300)})(x, 2.0), "jax_enable_x64"),
        (lambda x: scale.jax_op(outputs={"x": lambda out: out})(2.0, x), "never writes the output `x`"),
        (lambda x: scale.jax_op(outputs={"B": lambda x: x}), "no array parameter `B`"),
        (lambda x: scale.jax_op(outputs={"out": lambda y: y}), "asks for `y`"),
        (lambda x: scale.jax_op(outputs={"out": x}), "needs a function"),
        (lambda x: scale.jax_op(outputs=["out"]), "maps names"),
    ],
)
def test_mistakes_are_reported_while_tracing(call, message):
    with pytest.raises(tile.Error, match=message) as caught:
        jax.eval_shape(call, X)
    assert caught.value.diagnostics[0].location.file == __file__


@each_platform
def test_a_value_that_changes_after_tracing_is_not_picked_up_silently(platform):
    settings = types.SimpleNamespace(by=2)

    @tile.kernel
    def times(x, out):
        for n in tile.grid(tile.tiles(x.shape[0], 128)):
            out[n] = x[n] * settings.by

    op = times.jax_op(outputs={"out": lambda x: x})
    equal((jitted := jax.jit(op))(X), 2 * X)
    settings.by = 3
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="has changed since JAX traced"):
        jitted(X).block_until_ready()
    equal(op(X), 3 * X)


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_a_call_does_not_wait_and_is_ordered_between_xlas_kernels(platform):
    @tile.kernel
    def through_scratch(x, out):
        spare = tile.scratch((x.shape[0],), tile.float32, zero=True)
        for n in tile.grid(tile.tiles(x.shape[0], 1024)):
            spare[n] = spare[n] + x[n]
            out[n] = 2 * spare[n]

    doubled, size = through_scratch.jax_op(outputs={"out": lambda x: x}), 8192

    @jax.jit
    def program(x, mean):
        for _ in range(16):  # Each takes milliseconds, and leaves the value as it is.
            x = jnp.dot(x, mean, precision="highest")
        return doubled(doubled((x + 1).ravel()) + 1) + 1

    mean = jnp.full((size, size), 1 / size, jnp.float32)
    for value in (1.0, 2.0, 3.0):
        x = jnp.full((size, size), value, jnp.float32).block_until_ready()
        result = program(x, mean)
        # The first run loads the kernel. Had a later one waited for it, only microseconds of work would be left.
        time.sleep(0.005)
        assert value == 1 or not result.is_ready()
        assert bool((result == 4 * value + 7).all())
