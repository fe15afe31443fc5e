"""`ffi_call`: the handler, the keys of functions, and what happens across threads and processes."""

import _thread
import ctypes
import functools
import gc
import operator
import shutil
import signal
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiledsl as tile
from tests.jit.jax_devices import each_platform, jax, run_script
from tests.jit.xla_frames import FakeXla
from tests.runtime.rehearsal import rehearse
from tiledsl.integrations.arrays import empty
from tiledsl.jit.jax_op import c_api, ffi_call, registry
from tiledsl.jit.jax_op.handler import Handler, run_on_host

equal = np.testing.assert_array_equal
X = np.arange(300, dtype=np.float32)


@tile.kernel
def add(x, by, out):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        out[n] = x[n] + by


def add_three(inputs, outputs):
    (x,) = inputs
    for _ in range(2):
        add(x, 1, x := empty(x))
    add(x, 1, outputs[0])


@each_platform
def test_a_function_launches_and_allocates(platform):
    function = jax.jit(lambda x: ffi_call(add_three, [x], 2 * x)[0] * 2)
    equal(function(X), 4 * X + 6)
    device = jax.devices(platform)[0]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: np.asarray(function(jax.device_put(X + n, device))), range(12))
    equal(list(results), [4 * (X + n) + 6 for n in range(12)])


@each_platform
def test_an_exception_becomes_an_error_of_xlas(platform):
    def fail(inputs, outputs):
        raise SystemExit("no \0 luck \udc80")

    for function, message in (fail, "SystemExit: no .* luck"), (lambda i, o: add(o[0], 1, i[0]), "is read-only"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.block_until_ready(ffi_call(function, [X], X))
    equal(ffi_call(add_three, [X], X)[0], X + 3)


@pytest.mark.parametrize("aliases", [{0: 1}, {2: 0}, {0: 2}, {0: 0, 1: 0}])
def test_an_alias_must_fit(aliases):
    with pytest.raises(tile.Error, match="cannot be an alias"):
        ffi_call(add_three, [X, X[1:]], X, X, aliases=aliases)


@each_platform
def test_a_function_lives_as_long_as_something_can_call_it(platform, monkeypatch):
    def compiled(by):
        def function(inputs, outputs):
            add(inputs[0], by, outputs[0])

        return weakref.ref(function), jax.jit(lambda x: ffi_call(function, [x], x)[0]).lower(X).compile()

    monkeypatch.setattr(registry, "SWEEP_AFTER", 0)
    monkeypatch.setattr(registry, "_survivors", 0)
    (dropped, _), (kept, program), (bare, other) = map(compiled, (1, 2, 3))
    executable = other.runtime_executable()  # as `jit`'s C++ cache holds it
    del _, other
    jax.clear_caches()
    gc.collect()
    compiled(4)
    gc.collect()
    assert dropped() is None and kept() and bare()
    equal(program(X), X + 2)
    equal(executable.execute([jax.numpy.asarray(X)])[0], X + 3)


def test_a_program_cannot_be_carried_to_another_process():
    from jax.experimental.serialize_executable import serialize

    function = jax.jit(lambda x: ffi_call(add_three, [x], x)[0])
    with pytest.raises(tile.Error, match="cannot be serialized"):
        serialize(function.lower(X).compile())
    with pytest.raises(NotImplementedError):
        jax.export.export(function)(X)


PRELUDE = """
import sys, time
import jax, numpy as np
import tiledsl as tile
from tiledsl.jit.jax_op import ffi_call

@tile.kernel
def add(x, by, out):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        out[n] = x[n] + by

added = add.jax_op(outputs={"out": lambda x: x})
"""


@each_platform
def test_a_hit_in_the_persistent_cache_calls_this_processs_function(platform, tmp_path):
    script = """
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("/cache_hits") and print("hit"))
print(np.asarray(jax.jit(lambda x: added(x, int(sys.argv[1])))(np.ones(1, np.int32))))
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert run_script(tmp_path, PRELUDE + script, platform, "1", **cache) == "[2]\n"
    assert run_script(tmp_path, PRELUDE + script, platform, "5", **cache).startswith("hit\n[6]\n")


def test_sharded_arrays(tmp_path):
    script = """
x = np.arange(24, dtype=np.float32)
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.make_mesh((2,), ("i",), (kind,))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    local = lambda x: added(x, x.shape[0])
    mapped = jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    for function, size in (mapped, 12), (jax.jit(mapped), 12), (local, 24), (jax.jit(local), 24):
        np.testing.assert_array_equal(function(sharded), x + size)
    summed = jax.shard_map(lambda x: jax.lax.psum(local(x), "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    np.testing.assert_array_equal(jax.jit(summed)(sharded), x[:12] + x[12:] + 24)
    try:
        jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())(sharded)
    except ValueError:
        print("varies")
"""
    assert run_script(tmp_path, PRELUDE + script, "cpu", JAX_NUM_CPU_DEVICES="2") == "varies\n" * 2


@each_platform
def test_a_process_exits_with_calls_still_queued(platform, tmp_path):
    script = """
def slow(inputs, outputs):
    time.sleep(0.2)
    sys.stdout.write("ran\\n")

program = jax.jit(lambda x: ffi_call(slow, [x], x @ x.T)[0])
x = np.ones((512, 512), np.float32)
program(program(x))
if jax.default_backend() == "cpu":
    program(jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P())))
"""
    printed = run_script(tmp_path, PRELUDE + script, platform, JAX_NUM_CPU_DEVICES="2")
    assert printed == "ran\n" * (4 if platform == "cpu" else 2)


def test_the_structures_are_those_of_jaxlibs_header():
    if not shutil.which("c++"):
        pytest.skip("it needs a C++ compiler")
    lines = ['#include "xla/ffi/api/c_api.h"', f"static_assert(XLA_FFI_API_MAJOR == {c_api.MAJOR});"]
    is_older = jax.__version_info__ < (0, 11, 2)
    for kind in vars(c_api).values():
        if hasattr(kind, "_fields_") and kind not in (c_api.Extension, *[c_api.ErrorDetails] * is_older):
            for field, _ in kind._fields_:
                name = f"XLA_FFI_{field}" if field[0].isupper() else field
                if not (is_older and field in ("Error_GetDetails", "InvokeContext_Get")):
                    lines.append(f"static_assert(offsetof({kind.__name__}, {name}) == {getattr(kind, field).offset});")
    lines.append(f"static_assert(offsetof(XLA_FFI_Metadata_Extension, metadata) == {c_api.Extension.metadata.offset});")
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        "-fpermissive",
        "-I",
        jax.ffi.include_dir(),
        "-x",
        "c++",
        "-",
    ]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("minor, answer", [(1, 1), (9, c_api.MINOR)])
def test_the_metadata_claims_no_newer_version_and_no_command_buffers(minor, answer):
    metadata = FakeXla(Handler(run_on_host), minor).metadata
    assert (metadata.api_version.major_version, metadata.api_version.minor_version, metadata.traits) == (0, answer, 0)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda xla, frame: setattr(frame, "struct_size", 48), "`XLA_FFI_CallFrame` has 48 bytes"),
        (lambda xla, frame: setattr(xla.api, "struct_size", 64), "`XLA_FFI_Api` has 64 bytes"),
        (lambda xla, frame: setattr(xla.api.api_version, "major_version", 1), "version 1"),
        (lambda xla, frame: setattr(frame, "stage", 0), "stage 0"),
        (lambda xla, frame: setattr(frame.attrs, "size", 0), "names no function"),
        (lambda xla, frame: registry._functions.pop(xla.key), "has no function"),
    ],
)
def test_a_frame_that_is_not_understood_is_refused(damage, message):
    xla, calls = FakeXla(Handler(run_on_host)), []
    damage(xla, frame := xla.frame(lambda *buffers: calls.append(buffers), [], []))
    assert message in xla.call(frame) and not calls


def test_an_interrupt_that_is_pending_on_entry_becomes_an_error(request):
    # A job that a shell starts in the background ignores interrupts.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    xla, calls = FakeXla(handler := Handler(run_on_host)), []
    frame = xla.frame(lambda *buffers: calls.append(buffers), [], [])
    # No Python runs between these two, as none does while XLA has the thread.
    steps = [_thread.interrupt_main, functools.partial(handler.pointer, ctypes.byref(frame))]
    _, fault = map(operator.call, steps)
    assert "KeyboardInterrupt" in xla.errors[fault] and not calls
    assert xla.call(frame) is None and len(calls) == 1


def test_the_handler_can_be_entered_again():
    xla, calls = FakeXla(Handler(run_on_host)), []
    inner = xla.frame(lambda *_: calls.append("inner"), [], [])
    assert xla.call(xla.frame(lambda *_: calls.append(xla.call(inner)), [], [])) is None
    assert calls == ["inner", None]


def test_the_gpu_handler_on_the_fake_driver():
    rehearse("jit/xla_calls.py")
