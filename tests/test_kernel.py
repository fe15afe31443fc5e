"""Calling, compiling and caching kernels."""

import gc
import inspect
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import tiledsl as tile
from tiledsl import frontend
from tiledsl.diagnostics import Code
from tiledsl.jit.arguments import constant_key

OFFSET = 0

SCALE = """tile 1
kernel scale(x: f32[N, 4], by: f32, `out[0]`: f32[N, 4]) {
  grid n in tiles(N, 8), c in tiles(4, 4) {
    store(`out[0]`[n, c], mul(load(x[n, c]), by))
  }
}
"""


def shift(x, out, by=0.0, *, B: tile.Const[int] = 8):
    """Adds to a vector."""
    for n in tile.grid(tile.tiles(x.shape[0], B)):
        out[n] = x[n] + by + OFFSET


def annotated(x: tile.Array["f32[N]"], out: tile.Array["f32[N]"]):  # noqa: F821
    for n in tile.grid(tile.tiles(x.shape[0], 8)):
        out[n] = x[n]


def vectors(size=16):
    return np.arange(size, dtype=np.float32), np.zeros(size, np.float32)


def counting(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.fixture
def traces(monkeypatch):
    return counting(monkeypatch, frontend, "trace")


def test_a_kernel_looks_like_its_function():
    kernel = tile.kernel(stages=2)(shift).with_options(seed=1)
    assert (kernel.__name__, kernel.__doc__) == ("shift", shift.__doc__)
    assert inspect.signature(kernel) == inspect.signature(shift)


def test_sizes_scalars_and_forms_of_call_share_a_specialization(traces):
    kernel = tile.kernel(shift)
    calls = [
        (16, 0.0, lambda x, out: kernel(x, out)),
        (16, 1.5, lambda x, out: kernel(x, out, 1.5)),
        (16, 2.5, lambda x, out: kernel(x, out, 2.5)),
        (40, 3.0, lambda x, out: kernel(by=3.0, out=out, x=x, B=8)),
        (400, 0.0, lambda x, out: kernel.with_options(seed=3)(x, out)),
    ]
    for size, by, call in calls:
        call(*(arrays := vectors(size)))
        np.testing.assert_array_equal(arrays[1], arrays[0] + by)
    assert len(traces) == 1


def test_each_fact_has_its_specialization(traces):
    kernel, (x, out) = tile.kernel(shift), vectors(32)
    for _ in range(2):
        for source in (x[:16], x[1:17], x[::2], out[:16]):
            kernel(source, out[:16])
    types = [arguments["x"].type for _, arguments in traces]
    assert [(t.unit_axis, t.aligned) for t in types] == [(0, True), (0, False), (None, False), (0, True)]
    assert [arguments["out"].type.same_as for _, arguments in traces] == [None, None, None, "x"]


def test_a_size_that_tracing_needs_is_specialised_on(traces):
    @tile.kernel
    def row_sums(x, out):
        for i in tile.grid(x.shape[0]):
            out[i] = tile.sum(x[i, :])

    for shape in [(4, 8), (8, 8), (4, 12), (12, 8)]:
        row_sums(np.ones(shape, np.float32), out := np.zeros(shape[0], np.float32))
        np.testing.assert_array_equal(out, shape[1])
    assert len(traces) == 2


def test_a_changed_global_is_noticed(monkeypatch):
    kernel, (x, out) = tile.kernel(shift), vectors()
    for offset in (0, 5, 0):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        kernel(x, out)
        np.testing.assert_array_equal(out, x + offset)


@dataclass(frozen=True)
class Config:
    value: object


def test_constants_that_compare_equal_are_told_apart():
    def values():
        plain = [1, 1.0, True, np.float32(1), np.int8(1), 0.0, -0.0, float("nan"), "1", None, shift, tile.float32]
        return [wrap(value) for value in plain for wrap in (lambda v: v, lambda v: (v,), Config)]

    first, second = ([constant_key(value, "c") for value in values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_none_and_choices_are_constants():
    @tile.kernel
    def add(x, bias, out, B: tile.Const[int] = tile.choice(4, 8)):
        for n in tile.grid(tile.tiles(x.shape[0], B)):
            out[n] = x[n] if bias is None else x[n] + bias[n]

    x, out = vectors()
    for bias, factor in [(None, 1), (x, 2), (None, 1)]:
        add(x, bias, out)
        np.testing.assert_array_equal(out, factor * x)


def test_threads_that_make_the_first_call_together_trace_once(traces):
    kernel, start = tile.kernel(shift), threading.Barrier(4)

    def call(by):
        x, out = vectors()
        start.wait()
        kernel(x, out, by)
        return out - x

    with ThreadPoolExecutor(4) as pool:
        assert [set(found) for found in pool.map(call, [1.0, 2.0, 3.0, 4.0])] == [{1}, {2}, {3}, {4}]
    assert len(traces) == 1


def test_a_kernel_does_not_keep_its_arguments_alive():
    kernel, (x, out) = tile.kernel(shift), vectors()
    kernel(x, out)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


X, OUT = vectors()
MISUSES = [
    (lambda k: k(X), "given nothing for `out`"),
    (lambda k: k(X, OUT, 1.0, 8), "takes at most 3 arguments, found 4"),
    (lambda k: k(X, OUT, stages=2), "has no parameter `stages`"),
    (lambda k: k(X, OUT, x=X), "multiple values for argument 'x'"),
    (lambda k: k([1.0], OUT), "`x` must be an array.*found list"),
    (lambda k: k("f32[N]", OUT), "only in `kernel.compile`"),
    (lambda k: k(X, OUT, 1j), "`by` must be"),
    (lambda k: k(X, OUT, 2**63), "does not fit int64"),
    (lambda k: k(X, OUT, B=[8]), "holds a list"),
    (lambda k: k(X, OUT, B=X), "is a constant, but was given an array"),
    (lambda k: k(np.zeros(65, np.uint8)[1:].view(np.float32), OUT), "not aligned to the 4 bytes"),
    (lambda k: k.compile("f32[N", "f32[N]"), "`x`"),
    (lambda k: k.compile("f32[N], f32[N]", "f32[N]"), "takes one description, found 2"),
    (lambda k: k.compile(), "given nothing for `x`, `out`"),
    (lambda k: k.with_options(stage=2), "did you mean `stages`"),
    (lambda k: k.with_options(stages=0), "`stages` must be an integer of at least 1"),
    (lambda k: k.with_options(warps=True), "`warps` must be an integer"),
    (lambda k: k.with_options(persistent=1), "`persistent` must be True or False"),
    (lambda k: k.with_options(backend="cpu"), "`backend` must be one of"),
    (lambda k: k.with_options(stream="main"), "`stream` must be a CUDA stream"),
    (lambda k: k.with_options(arch="sm_13"), "cannot compile for architecture"),
    (lambda k: tile.kernel(k), "takes a Python function"),
    (lambda k: tile.kernel(lambda *arrays: None), r"`\*arrays` is not allowed"),
    (lambda k: tile.kernel(lambda xs, xs_0: None)((X,), OUT), "`xs_0` names both"),
    (lambda k: tile.kernel(annotated)(X, OUT[:3]), r"`x.shape\[0\]` is 16 and `out.shape\[0\]` is 3"),
    (lambda k: tile.kernel(annotated)(X.astype(int), OUT), r"`x` must be f32\[N\], found i64\[16\]"),
    (lambda k: tile.parse(b"tile 1"), "takes a string"),
    (lambda k: tile.parse(SCALE)(X.reshape(2, 8), 1, OUT), r"`x` must be f32\[N, 4\], found f32\[2, 8\]"),
    (lambda k: tile.parse(SCALE)(X.reshape(4, 4), X, OUT), "`by` must be f32, found"),
    (lambda k: tile.parse(SCALE)(None, 1, OUT.reshape(4, 4)), "`x` must be .*found NoneType"),
]


@pytest.mark.parametrize("misuse, message", MISUSES, ids=[message for _, message in MISUSES])
def test_misuse_is_reported_at_the_callers_line(misuse, message):
    with pytest.raises(tile.Error) as caught:
        misuse(tile.kernel(shift))
    (diagnostic,) = caught.value.diagnostics
    assert (diagnostic.file, diagnostic.line) == (__file__, misuse.__code__.co_firstlineno)
    assert re.search(message, f"{diagnostic.message}; {diagnostic.help}")


def test_options_merge_and_none_resets():
    first = tile.kernel(shift, stages=3, arch="sm_90a", backend="emulator")
    second = first.with_options(warps=np.int64(4), backend=None)._options
    assert (second.constraints.stages, second.constraints.warps, second.arch) == (3, 4, "sm_90")
    assert (second.backend, first._options.backend, first._options.constraints.warps) == (
        "interpreter",
        "emulator",
        None,
    )


def test_source_text_keeps_its_options():
    kernel = tile.from_source("@tile.kernel(stages=2)\ndef ones(x):\n  for i in tile.grid(3):\n    x[i] = 1", seed=4)
    kernel(x := np.zeros(4))
    assert (list(x), kernel._options.constraints.stages, kernel._options.seed) == ([1, 1, 1, 0], 2, 4)


def test_ir_text_takes_on_the_facts_of_its_arrays(backend):
    kernel, x = tile.parse(SCALE), np.arange(200, dtype=np.float32).reshape(20, 10)
    for view in (x[:, :4].copy(), x[:, 1:9:2], x[:4].T):
        backend.run(kernel, view, 3, out := np.zeros(view.shape, np.float32))
        np.testing.assert_array_equal(out, 3 * view)


def test_errors_in_ir_text_name_its_file():
    with pytest.raises(tile.Error) as caught:
        tile.parse(SCALE.replace("mul", "mull"), file="scale.tile")
    assert [(d.code, d.file, d.line) for d in caught.value.diagnostics] == [(Code.UNKNOWN_NAME, "scale.tile", 4)]


def test_compiling_gives_every_form():
    compiled = tile.kernel(shift).compile("f32[N]", "f32[N]", "f32", B=128)
    assert compiled.constants == {"B": 128} and compiled.cubin.startswith(b"\x7fELF")
    assert ".entry" in compiled.ptx and "define" in compiled.llvm and compiled.resources.registers > 0
    for text in (compiled.ir, compiled.scheduled_ir):
        x, out = vectors(300)
        tile.parse(text)(x, out, 2.0)
        np.testing.assert_array_equal(out, x + 2)


def test_declared_types_stand_in_for_arguments():
    kernel = tile.kernel(annotated)
    assert kernel.trace() == kernel.trace("f32[N]", "f32[N]") == tile.parse(kernel.trace()).trace()


def test_back_ends_share_one_compilation(monkeypatch):
    from tiledsl import compiler

    compilations, kernel = counting(monkeypatch, compiler, "compile_kernel"), tile.kernel(shift)
    for options in [{"backend": "scheduled"}, {"backend": "emulator", "seed": 2, "arch": "sm_90"}]:
        kernel.with_options(**options)(*vectors())
    kernel.compile(*vectors())
    assert len(compilations) == 1
    kernel.with_options(debug=True).compile(*vectors())
    assert len(compilations) == 2


def test_interpreting_loads_no_heavy_library():
    script = (
        "import sys, numpy, tiledsl as tile\n"
        "tile.from_source('def k(x):\\n for i in tile.grid(1): x[i] = 1')(numpy.zeros(1))\n"
        "print([name for name in ('torch', 'z3', 'llvmlite', 'cuda.bindings', 'typer') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_a_grid_in_brackets_is_refused_at_the_callers_line():
    kernel = tile.parse("tile 1\nkernel k(x: f32[N]) {\n}")
    with pytest.raises(tile.Error, match=r"kernel\[\(2,\)\]") as caught:
        kernel[(2,)]
    assert "tile.grid" in caught.value.diagnostics[0].help and caught.value.diagnostics[0].file == __file__
    with pytest.raises(TypeError, match="not iterable"):
        iter(kernel)


def test_an_option_given_as_an_argument_gets_help():
    kernel = tile.from_source("def k(x):\n    for i in tile.grid(1):\n        x[i] = 1")
    with pytest.raises(tile.Error, match=r"k.with_options\(warps=\.\.\.\)"):
        kernel(np.zeros(1), num_warps=4)
    with pytest.raises(AttributeError, match=r"@tile\.kernel"):
        _ = tile.jit


@pytest.mark.parametrize("backend", ["interpreter", "emulator"])
def test_a_first_call_leaves_its_arrays_to_reference_counting(backend):
    @tile.kernel(backend=backend)
    def double(x):
        for n in tile.grid(tile.tiles(x.shape[0], 64)):
            x[n] *= 2

    def caller():
        mine = np.ones(8)
        double(np.ones(64, np.float32))
        return weakref.ref(mine)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
