"""C launchers, on a stub of the driver and on a GPU."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from examples.attention import attention
from examples.matmul import matmul
from tests.codegen_ptx.test_fast_paths import viewed_gemm
from tests.export import stub_driver
from tests.export.stub_driver import STRICT, CLauncher, Stub, View, cc, stub_source
from tests.passes.canonical.test_raise_im2col import by_patches, gathered
from tests.runtime.fake_driver import INVALID_CONTEXT, INVALID_VALUE, OUT_OF_MEMORY, read
from tiledsl.export import c
from tiledsl.ir import launch as descriptions
from tiledsl.ir.launch import AddressParameter, TensorMapParameter
from tiledsl.ir.types import ArrayType
from tiledsl.runtime import driver, host
from tiledsl.runtime.interop import read_array
from tiledsl.sim import ptx

ROOT = Path(__file__).parents[2]
MATRICES = "bf16[M,K]", "bf16[K,N]", "bf16[M,N]"
STREAM = 100


def aligned(*shape, dtype=ml_dtypes.bfloat16):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 256, np.uint8)
    return buffer[-buffer.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


@pytest.fixture(scope="module")
def gemm():
    return matmul.compile(*MATRICES)


def python_launches(description, text, values):
    """What the Python launcher hands to the emulator."""
    names = [argument.name for argument in description.interface.arguments]
    arguments = {name: read_array(value, name) or value for name, value in zip(names, values, strict=True)}
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ptx, "run", lambda _, words, __, **sizes: found.append((list(words), sizes)))
        host.emulate(description, text, arguments, seed=0)
    return [(words, sizes["blocks"], sizes["threads"], sizes["shared_bytes"]) for words, sizes in found]


def assert_same_launches(folder, compiled, calls, description=None):
    description, stub = description or compiled._description, Stub(compiled)
    launch = CLauncher.on_stub(folder, description, stub, compiled.cubin)
    workspaces = {workspace.name for workspace in description.interface.workspaces}
    for values in calls:
        stub.launches.clear()
        assert launch(*values, stream=STREAM) == (0, "")
        wanted = python_launches(description, compiled.ptx, values)
        found = [(each.values, each.blocks, each.threads, each.shared_bytes) for each in stub.launches]
        arrays = dict(zip((argument.name for argument in description.interface.arguments), values, strict=True))
        for (words, *_), kernel in zip(found + wanted, description.launches * 2, strict=False):
            # Each launcher has its own memory for workspaces, and for empty arrays.
            for number, parameter in enumerate(kernel.parameters):
                if getattr(parameter, "array", None) in workspaces:
                    words[number] = None
                elif isinstance(parameter, TensorMapParameter) and not arrays[parameter.array].size:
                    words[number] = replace(words[number], address=256)
                elif isinstance(parameter, AddressParameter) and not arrays[parameter.array].size:
                    words[number] = None
        assert found == wanted
        assert [each.dependent for each in stub.launches] == [k.dependent for k in description.launches][: len(found)]
    return stub


def matrices(M, N, K):
    return aligned(M, 1024)[:, :K], aligned(K, 2048)[:, 8 : 8 + N], aligned(M, -(-N // 8) * 8)[:, :N]


@pytest.mark.parametrize("options", [{}, {"cluster": 2, "persistent": False}], ids=str)
def test_matmul_gets_what_python_gives_it(tmp_path, options):
    compiled = matmul.with_options(**options).compile(*MATRICES)
    assert any(isinstance(each, TensorMapParameter) for each in compiled._description.launches[0].parameters)
    sizes = [(1000, 1500, 200), (129, 7, 9), (1, 1, 1), (8, 8, 0), (0, 8, 8)]
    assert_same_launches(tmp_path, compiled, [matrices(*each) for each in sizes])


def test_maps_of_views_get_what_python_gives_them(tmp_path):
    compiled = viewed_gemm.compile("bf16[A,B]", "u32[N,W]", "f32[C,D]", 64)
    calls = [
        (aligned(4, 20 * K), aligned(72, 24, dtype=np.uint32), aligned(4, 1440, dtype=np.float32), K) for K in (48, 20)
    ]
    assert_same_launches(tmp_path, compiled, calls)


@pytest.mark.parametrize(("kernel", "rest"), [(gathered, (1, 1)), (by_patches, ())], ids=["im2col", "strided"])
def test_maps_of_convolutions_get_what_python_gives_them(tmp_path, kernel, rest):
    constants = {"STEP": 2} | ({} if rest else {"BW": 32})
    compiled = kernel.compile("bf16[N,H,W,C]", "bf16[R,S,D,K]", "bf16[M,P,Q,L]", *rest, **constants)
    shapes = [((2, 9, 11, 32), (2, 5, 6, 32)), ((2, 0, 500, 32), (2, 1, 1, 32)), ((1, 1, 1, 8), (1, 300, 2, 32))]
    assert_same_launches(
        tmp_path, compiled, [(aligned(*x), aligned(3, 3, 32, 32), aligned(*y), *rest) for x, y in shapes]
    )


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_on_blackwell_the_map_of_a_small_array_promises_no_more_memory(tmp_path, gemm, arch):
    stub, flags = Stub(gemm), []
    maps = [n for n, p in enumerate(gemm._description.launches[0].parameters) if isinstance(p, TensorMapParameter)]
    stub.on_launch = lambda table: flags.append({read(read(table + 8 * n, 1)[0], 2)[1] >> 21 & 1 for n in maps})
    launch = CLauncher.on_stub(tmp_path, replace(gemm._description, arch=arch), stub, gemm.cubin)
    for size in 64, 256:
        assert launch(*(aligned(size, size) for _ in range(3)), stream=STREAM) == (0, "")
    assert flags == [{arch == "sm_90"}, {1}]


def test_attention_on_packed_heads_gets_what_python_gives_it(tmp_path):
    compiled, calls = attention.compile(*["bf16[B,H,S,128]"] * 4, causal=True), []
    for B, H, S in (2, 3, 300), (1, 1, 5):
        calls.append(tuple(aligned(B, S, 4, H, 128).transpose(2, 0, 3, 1, 4)))
    assert_same_launches(tmp_path, compiled, calls)


@pytest.mark.parametrize("dependent", [False, True])
def test_a_dependent_launch_and_a_map_with_an_offset(tmp_path, gemm, dependent):
    (kernel,) = gemm._description.launches
    parameters = tuple(replace(p, offset=True) if isinstance(p, TensorMapParameter) else p for p in kernel.parameters)
    description = replace(gemm._description, launches=(replace(kernel, parameters=parameters, dependent=dependent),))
    assert_same_launches(tmp_path, gemm, [matrices(100, 150, 20), matrices(1, 8, 1)], description)


def test_wrong_arguments_give_a_code_and_never_reach_the_driver(tmp_path, gemm):
    stub = Stub(gemm)
    launch = CLauncher.on_stub(tmp_path, gemm._description, stub, gemm.cubin)
    a, b, out = (View(number << 40, (64, 64), (64, 1)) for number in (1, 2, 3))
    mistakes = {
        "`a` must have its address and strides aligned to 16 bytes": (replace(a, address=a.address + 2), b, out),
        "`b` must have its address and strides aligned": (a, replace(b, strides=(65, 1)), out),
        "`a` is not aligned to 2 bytes": (replace(a, address=a.address + 1), b, out),
        "`c` is a null pointer": (a, b, replace(out, address=0)),
        "`a` must have stride 1 along axis 1": (replace(a, strides=(1, 64)), b, out),
        "`a` must have positive strides": (replace(a, strides=(-64, 1)), b, out),
        "`b` must have positive strides": (a, replace(b, strides=(1 << 39, 1)), out),
        "sizes below 2^31": (replace(a, shape=(1 << 31, 64)), b, out),
        "`b.shape[0]` is 32, but must be 64, as `a.shape[1]` is": (a, replace(b, shape=(32, 64)), out),
        "`a.shape[0]` is negative": (replace(a, shape=(-1, 64)), b, out),
        "`a` is larger than any memory": (replace(a, strides=(-(1 << 63), 1)), b, out),
        "`c` is written, but overlaps itself": (a, b, replace(out, strides=(8, 1))),
        "`c` is written, but overlaps `b`": (a, b, replace(b, address=b.address + 16)),
        "`c` is written, but overlaps `a`": (a, b, a),
    }
    for words, arguments in mistakes.items():
        status, message = launch(*arguments, stream=STREAM)
        assert status == INVALID_VALUE and words in message
    assert not stub.calls
    assert launch(a, a, out, stream=STREAM) == (0, "") and len(stub.launches) == 1


def test_every_fact_about_an_array_is_checked():
    """A new fact, or a new field of a launch, needs its C too."""
    known = {
        ArrayType: "dtype shape unit_axis aligned whole mappable same_as even",
        descriptions.Launch: "symbol parameters grid resident threads shared_bytes cluster dependent cooperative",
        TensorMapParameter: "array axes extents box swizzle adds offset view strides steps corners",
        descriptions.Argument: "name type written alignment",
        descriptions.Workspace: "name dtype sizes zero",
    }
    assert {kind: " ".join(kind.__dataclass_fields__) for kind in known} == known


@tile.kernel
def tally(x, y, count, scale):
    assert count % -3 != -1 and scale > 0, "counts like 2 */ are ??/ not %s allowed: é\n\\"
    spare = tile.scratch((count, 32), tile.float32, zero=True)
    for i in tile.grid(count):
        row = tile.span(0, 32)
        spare[i, row] += x[i, row] * scale
        y[i, row] = spare[i, row] + x.shape[1] // -5


def test_facts_of_real_arrays(tmp_path):
    x = aligned(4, 32, dtype=np.float32)
    compiled = tally.compile(x, x, 3, 2.0)
    launch = CLauncher.on_stub(tmp_path, compiled._description, Stub(compiled), compiled.cubin)
    assert launch(x, x, 3, 2.0, stream=STREAM) == (0, "")
    assert "`y` must be the same array as `x`" in launch(x, aligned(4, 32, dtype=np.float32), 3, 2.0)[1]
    assert "rows that are a multiple of 16 bytes" in launch(x[:, :31], x[:, :31], 3, 2.0)[1]


def test_even_rows(tmp_path):
    x, odd = aligned(4, 38, dtype=np.float32), aligned(4, 39, dtype=np.float32)
    compiled = tally.compile(x, x, 3, 2.0)
    launch = CLauncher.on_stub(tmp_path, compiled._description, Stub(compiled), compiled.cubin)
    for y in x, x[:, 2:36], aligned(4, 32, dtype=np.float32):
        assert launch(y, y, 3, 2.0, stream=STREAM) == (0, "")
    for y in x[:, 1:37], x[:, :37], odd[:, :38]:
        assert "multiples of two elements" in launch(y, y, 3, 2.0)[1]


def test_an_array_that_is_read_as_wider_elements_is_aligned_for_them(tmp_path):
    @tile.kernel
    def increment(x):
        words = x.view(tile.int32)
        for i in tile.grid(tile.tiles(words.shape[0], 32)):
            words[i] += 1

    x = aligned(128, dtype=np.uint8)
    compiled = increment.compile(x[4:40])
    launch = CLauncher.on_stub(tmp_path, compiled._description, Stub(compiled), compiled.cubin)
    assert [launch(x[at : at + 36], stream=STREAM)[1] for at in (8, 2)] == ["", "`x` is not aligned to 4 bytes"]


@pytest.fixture
def tallying(tmp_path):
    compiled = tally.compile("f32[M,N]", "f32[M,N]", "i64", "f32")
    stub = Stub(compiled, emulate=True)
    stub.arrays = x, y = aligned(4, 32, dtype=np.float32), aligned(4, 32, dtype=np.float32)
    x[...] = np.arange(32)
    launch = CLauncher.on_stub(tmp_path, compiled._description, stub, compiled.cubin)
    return stub, lambda count=3, scale=2.0, stream=STREAM: launch(x, y, count, scale, stream=stream)


def test_scalars_asserts_and_a_workspace_for_each_call(tallying):
    stub, launch = tallying
    x, y = stub.arrays
    for count, scale in (2, 1.0), (3, 0.0), (3, float("nan")):
        status, message = launch(count, scale)
        assert status == INVALID_VALUE and "counts like 2 */ are ??/ not %s allowed: é\n\\ (test_c.py:" in message
    assert launch(0) == (0, "") and not stub.launches
    assert launch() == launch() == (0, "")
    np.testing.assert_array_equal(y, (2 * x - 7) * (np.arange(4) < 3)[:, None])
    assert launch(3 << 30)[0] == OUT_OF_MEMORY and "larger than any memory" in launch(3 << 60)[1]
    assert len(stub.allocations) == 1 and len(stub.launches) == 2


def test_each_stream_runs_in_its_own_context(tallying):
    stub, launch = tallying
    assert launch(stream=0) == (INVALID_CONTEXT, "cuStreamGetCtx failed: A_STATUS")
    stub.stack.append(1)
    assert [launch(stream=stream)[0] for stream in (0, 200, 101, 201)] == [0] * 4 and stub.stack == [1]
    assert [(each.context, each.stream) for each in stub.launches] == [(1, 0), (2, 200), (1, 101), (2, 201)]
    assert stub.calls.count("cuModuleLoadData") == 2
    # A context is destroyed, and a new one gets its handle.
    stub.ids[1] = 13
    assert launch() == (0, "") and stub.calls.count("cuModuleLoadData") == 3


def test_the_first_calls_come_from_many_threads_during_a_capture(tallying):
    stub, launch = tallying
    stub.capturing, stub.emulate, barrier, answers = True, False, threading.Barrier(4), []

    def work(count):
        barrier.wait()
        answers.append((count, *launch(count), getattr(stub.thread, "mode", 0)))

    threads = [threading.Thread(target=work, args=(count,)) for count in (3, 3, 3, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(answers)[1:] == [(3, 0, "", 0)] * 3 and sorted(answers)[0][1] == INVALID_VALUE
    assert stub.calls.count("cuModuleLoadData") == 1 and len(stub.launches) == 3


def test_a_failure_of_the_driver_is_reported_and_leaks_nothing(tallying):
    stub, launch = tallying
    loading = "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuMemAlloc", "cuMemPoolSetAttribute"
    for function in *loading, "cuMemAllocFromPoolAsync", "cuMemsetD8Async", "cuLaunchKernelEx":
        stub.failing = {function: 77}
        assert launch() == (77, f"{function} failed: A_STATUS")
        assert not stub.stack and not stub.launches and len(stub.allocations) == (function not in loading)
    stub.failing = {}
    assert launch() == (0, "")


def test_any_name_stays_text(tmp_path):
    names = ["int", "class", "stream", "a*/b", "a/*b", "??/", "é", "1st", "__LINE__", "a_b", "a b", "x\\", "NULL", "%n"]
    scalar = tile.parse("tile 1\nkernel k(x: f32[N], y: f32[], n: i64) {\n}").compile()._description
    kinds = [argument.type for argument in scalar.interface.arguments]
    arguments = tuple(descriptions.Argument(name, kinds[number % 3]) for number, name in enumerate(names))
    for number, title in enumerate(["main", "3 */ ??/\n", "exp"]):
        description = replace(scalar, interface=replace(scalar.interface, name=title, arguments=arguments))
        for path, text in zip(c.paths_for(tmp_path / f"k{number}"), c.generate(description, b"1"), strict=True):
            assert text.isascii()
            path.write_text(text)
    (tmp_path / "user.c").write_text("".join(f'#include "k{number}.h"\n' for number in (0, 1, 2, 0)))
    stub_driver.load(tmp_path, sorted(tmp_path.glob("*.c")), Stub())
    if shutil.which("c++"):
        cc(*STRICT[1:], "-fsyntax-only", "-x", "c++", tmp_path / "user.c", compiler="c++")


def export_example(folder):
    """The kernels of the example, and its C files."""
    kernels = [matmul.compile(*MATRICES), attention.compile(*["bf16[B,H,S,128]"] * 4, causal=True)]
    for kernel in kernels:
        kernel.save(folder / f"{kernel.name}.c")
    return kernels, [ROOT / "examples/c/check.c", folder / "matmul.c", folder / "attention.c"]


def test_the_example_links_with_the_driver_alone(tmp_path):
    cc("-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1", text=stub_source())
    settings = [f"BUILD={tmp_path}", f"PYTHON={sys.executable}", f"LDFLAGS=-L{tmp_path}"]
    command = ["make", "-C", ROOT / "examples/c", *settings, "CFLAGS=-O2 -Wall -Wextra -Werror", "run"]
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    # Nothing stands behind this stub, so the program gets as far as its first call.
    assert done.stderr.startswith("cuInit(0): "), done.stderr


def test_the_example_is_right_in_the_emulator(tmp_path):
    kernels, sources = export_example(tmp_path)
    library = stub_driver.load(tmp_path, sources, stub := Stub(*kernels, emulate=True))
    assert library.main(2, (ctypes.c_char_p * 2)(b"check", b"20")) == 0 and len(stub.launches) == 2


def real_libcuda():
    """Wherever this process found it."""
    driver.gpu(0)
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    found = [Path(path) for path in paths if Path(path).name.startswith("libcuda.so") and Path(path).exists()]
    return found[0] if found else pytest.skip("the driver is not a file that can be linked")


@pytest.mark.gpu
def test_the_example_on_a_gpu(tmp_path):
    libcuda, program = real_libcuda(), tmp_path / "check"
    linking = [libcuda, f"-Wl,-rpath,{libcuda.parent}", "-lm"]
    cc("-std=c11", "-O2", "-I", tmp_path, *export_example(tmp_path)[1], *linking, "-o", program)
    for size in "700", "1":
        done = subprocess.run([program, size], capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout.count(": 0 of ") == 2, done.stdout + done.stderr


@pytest.mark.gpu
def test_the_first_call_is_captured_in_a_graph_on_a_gpu(tmp_path):
    libcuda, cu = real_libcuda(), driver.api()
    values = np.arange(128, dtype=np.float32).reshape(4, 32)
    x, y = tile.to_device(values), tile.to_device(0 * values)
    compiled = tally.compile(x, y, 4, 2.0)
    compiled.save(tmp_path / "k.c", name="k")
    cc("-O2", "-shared", "-fPIC", tmp_path / "k.c", libcuda, "-lm", "-o", tmp_path / "k.so")
    launch = CLauncher(ctypes.CDLL(str(tmp_path / "k.so")), compiled._description)
    with driver.gpu(0).current():
        stream = driver.call("cuStreamCreate", 0)
        driver.call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        answer = launch(*(View(z._array.address, (4, 32), (32, 1)) for z in (x, y)), 4, 2.0, stream=int(stream))
        graph = driver.call("cuStreamEndCapture", stream)
        assert answer == (0, "") and not y.numpy().any()
        runnable = driver.call("cuGraphInstantiate", graph, 0)
        for _ in range(2):
            driver.call("cuGraphLaunch", runnable, stream)
        driver.call("cuStreamSynchronize", stream)
    np.testing.assert_array_equal(y.numpy(), 2 * values - 7)
