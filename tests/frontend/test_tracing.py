"""The form of the IR that tracing gives, on which the passes rely."""

import gc
import math
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tiledsl as tile
from tests.frontend.described import array, ops, traced
from tiledsl.frontend import ScalarArgument, annotated_description, constant_parameters, function_from_source
from tiledsl.ir.launch import interface_of
from tiledsl.ir.nodes import carried


def test_only_the_sizes_that_python_needs_become_constants():
    def kernel(x, y):
        scale = math.sqrt(x.shape[2] // y.shape[0])
        for m in tile.grid(tile.tiles(x.shape[0], 8)):
            if x.shape[0] > 5:
                x[m, :, 0] = scale

    result = traced(kernel, x=array("a", "b", "c", sizes=(9, 3, 8)), y=array("d", "e", sizes=(2, 7))).kernel
    assert [param.type.shape for param in result.params] == [("a", 3, 8), (2, "e")]
    assert sorted(result.sizes) == ["a", "e"]
    assert len(ops(result, "if")) == 1
    assert ops(result, "store")[0].operands[1].constant == 2.0


def test_parameters_are_flattened_in_order_without_constants():
    def kernel(xs, mode, n, missing):
        assert mode == "fast" and missing is None and xs[1][0] is None

    result = traced(
        kernel, xs=(array("N"), (None, array("N"))), mode="fast", n=ScalarArgument(tile.int64), missing=None
    )
    assert [param.name for param in result.kernel.params] == ["xs_0", "xs_1_1", "n"]


def test_asserts_on_arguments_are_checked_at_launch():
    def kernel(x, y, n):
        for i in tile.grid(n if n > 2 else max(x.shape)):
            assert x.shape == y.shape and (n < 0 or n % 2 == 0)
            assert x[i, 0] > 0
            for _ in range(n):
                assert n > 3

    result = traced(kernel, x=array("A", "B"), y=array("C", "D"), n=ScalarArgument(tile.int64)).kernel
    checks = interface_of(result).checks
    assert [check.condition[-1].name for check in checks] == ["eq", "eq", "or"]
    assert all(check.message.startswith("x.shape == y.shape") for check in checks)
    assert [op.attrs["message"] for op in ops(result, "assert")] == ["x[i, 0] > 0", "n > 3"]
    assert result.body.ops[-1].name == "grid"


def test_loops_carry_only_what_changes_and_is_read():
    def kernel(x, flag):
        for i in tile.grid(1):
            acc, same, size, reused, dead = tile.zeros(4), x[0:4], 4, x[0:2], x[0]
            for k in tile.tiles(x.shape[0], 4):
                if flag:
                    same, size = same + 1, 8
                if k.start == 8:
                    continue
                reused = dead = x[k] + tile.ones(size)
                acc += reused * same + dead
            x[i] = acc.sum()

    result = traced(kernel, x=array("N"), flag=False).kernel
    (loop,), (branch,) = ops(result, "for"), ops(result, "if")
    assert [value.name for value in carried(loop)] == ["acc"] and len(branch.results) == 1
    assert not ops(result, "while")


def test_a_span_keeps_the_stop_of_its_range():
    def kernel(x):
        for m in tile.grid(tile.tiles(x.shape[0], 8)):
            x[m, :] = 0.1

    result = traced(kernel, x=array("M", 4, dtype=tile.bfloat16)).kernel
    rows, columns = ops(result, "span")
    assert rows.operands[1] is result.sizes["M"] and len(columns.operands) == 1
    assert ops(result, "store")[0].operands[1].constant == 205 / 2048


def test_a_long_chain_of_returns_does_not_nest():
    exits = "".join(f"    if v == {n}:\n        return {n * n}\n" for n in range(60))
    source = f"@tile.function\ndef square(v):\n{exits}    return -1\n"
    kernel = tile.from_source(
        f"{source}def kernel(x):\n    for i in tile.grid(x.shape[0]):\n        x[i] = square(x[i])"
    )
    x = np.array([0, 7, 59, 60])
    kernel(x)
    assert x.tolist() == [0, 49, 3481, -1]


def test_methods_can_be_helpers():
    class Base:
        def apply(self, value):
            return value + 1

    class Absolute(Base):
        @tile.function
        def apply(self, value):
            if value < 0:
                return super().apply(-value)
            return value

    @tile.kernel
    def kernel(x):
        for i in tile.grid(x.shape[0]):
            x[i] = Absolute().apply(x[i])

    x = np.array([-3, 2])
    kernel(x)
    assert x.tolist() == [4, 2]


def test_a_reshape_that_the_strides_do_not_allow_is_refused():
    @tile.kernel
    def kernel(x, rows, columns):
        for _ in tile.grid(1):
            x.reshape(rows, columns)[0, 0] = 1

    for x in np.zeros((4, 6, 2))[:, :3], np.zeros((4, 3, 4))[..., ::2], np.zeros((2, 3, 4)).T:
        for shape in (1, 24), (2, 12), (4, 6), (6, 4), (12, 2), (24, 1):
            if np.shares_memory(x, x.reshape(shape)):
                kernel(x, *shape)
            else:
                with pytest.raises(tile.Error, match="strides"):
                    kernel(x, *shape)
    with pytest.raises(tile.Error, match="number of elements"):
        kernel(np.zeros(6), 2, 2)


@pytest.mark.parametrize("header", ["", "from __future__ import annotations\n"])
def test_annotations(header):
    function = function_from_source(
        f"{header}def f(a: tile.Array['bf16[M,K]'], b: int, c: tile.Const[int] = tile.choice(1, 2), d: tile.Const = 0,"
        " e: tile.Const[int] | None = None): pass"
    )
    constants = constant_parameters(function)
    assert list(constants) == ["c", "d", "e"] and constants["c"].default.options == (1, 2)
    assert [annotated_description(function, name) for name in "ab"] == ["bf16[M,K]", None]


def test_importing_is_light_and_kernel_stays_the_decorator():
    script = """
import sys, tiledsl.ir.table
assert "numpy" not in sys.modules
import tiledsl.jit.kernel, tiledsl as tile
from tiledsl import *
assert tile.kernel is kernel and callable(kernel) and tile.random.uniform and "zeros" in dir(tile)
assert not {"z3", "llvmlite", "lark"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_dtype_converts_when_called_and_numpy_knows_its_limits():
    @tile.kernel
    def kernel(x, out):
        for i in tile.grid(1):
            out[i, 0], out[i, 1] = tile.bfloat16(257), tile.int32(x[0])
            out[i, 2], out[i, 3] = np.finfo(x.dtype).max, np.iinfo(tile.int8).min + np.finfo(np.float16).bits
            out[i, 4] = x.dtype(2049) + tile.float32(2)

    out = np.zeros((1, 5), np.float32)
    kernel(np.array([2.75], np.float16), out)
    assert out.tolist() == [[256, 2, 65504, -112, 2050]]


def test_collecting_garbage_is_not_a_change_in_place():
    def cycle():
        pass

    cycle.itself, watched = cycle, weakref.WeakSet([cycle])

    def kernel(x):
        for i in tile.grid(1):
            gc.collect()
            x[i] = len(watched)

    gc.disable()
    try:
        del cycle
        traced(kernel, x=array("n"))
    finally:
        gc.enable()
    assert not watched
