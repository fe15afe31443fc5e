"""What a second `tile.kernel` of one function finds is what a second process would."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tiledsl import compiler
from tiledsl.cache import keys
from tiledsl.cache.records import Unstorable, decode
from tiledsl.jit import stored
from tiledsl.passes.scheduler import ranking

ROOT = Path(__file__).parents[2]
VECTORS = "f32[N]", "f32[N]"


def double(x, out, B: tile.Const[int] = 64):
    for i in tile.grid(tile.tiles(x.shape[0], B)):
        out[i] = x[i] * 2


def result_of(kernel, **constants):
    out = np.zeros(100, np.float32)
    kernel.with_options(backend="emulator")(np.arange(100, dtype=np.float32), out, **constants)
    return out


@pytest.fixture
def compiles(monkeypatch):
    found, original = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: found.append(args) or original(*args))
    return found


def test_an_entry_gives_every_field(compiles):
    first, second = (
        tile.kernel(matmul.__wrapped__).compile("bf16[M,K]", "bf16[K,N]", "bf16[M,N]", BM=64, BN=64, BK=64)
        for _ in range(2)
    )
    names = {name for name in dir(first) if name[0] != "_"} - {"predict", "save", "sass"} | {"_description"}
    assert {"cubin", "plan", "advice", "resources", "scheduled_ir"} <= names
    assert {name: getattr(second, name) for name in names} == {name: getattr(first, name) for name in names}
    assert second.predict(M=999, N=4096, K=512) == first.predict(M=999, N=4096, K=512)
    assert [op.location for op in second._scheduled.body.walk()] == [op.location for op in first._scheduled.body.walk()]
    assert len(compiles) == 1


def row_sums(x, out):
    for m in tile.grid(x.shape[0]):
        total = 0.0
        for n in tile.tiles(x.shape[1], 512):
            total += x[m, n].sum()
        out[m] = total


@pytest.mark.parametrize("rows", [100, 20_000], ids=["more warps", "its own warps"])
def test_judging_a_stored_kernel_at_a_call_s_sizes_compiles_nothing(compiles, rows):
    args = np.broadcast_to(np.zeros(1 << 16, np.float32), (rows, 1 << 16)), np.zeros(rows, np.float32)
    first = tile.kernel(row_sums).compile(*args)
    advice = first.advice
    compiles.clear()
    second = tile.kernel(row_sums).compile(*args)
    assert (second.cubin, second.advice, compiles) == (first.cubin, advice, [])


def test_whatever_shapes_the_code_is_in_the_key(compiles, monkeypatch):
    changes = [
        lambda: tile.kernel(double).compile(*VECTORS),
        lambda: tile.kernel(double).compile(*VECTORS, B=32),
        lambda: tile.kernel(double).compile("f32[N]", "f16[N]"),
        lambda: tile.kernel(double, debug=True).compile(*VECTORS),
        lambda: tile.kernel(double, warps=2).compile(*VECTORS),
    ]
    for _ in range(2):
        for change in changes:
            change()
        assert len(compiles) == len(changes)
    for module, name in (stored, "assembler_version"), (keys, "_compiler"):
        monkeypatch.setattr(module, name, lambda: "another version")
        compiles.clear()
        changes[0]()
        assert len(compiles) == 1


def test_moved_source_gets_its_own_line_information():
    text = tile.kernel(double).trace(*VECTORS)
    places = [("a.tile", ""), ("b.tile", ""), ("a.tile", "\n")]
    assert len({tile.parse(gap + text, file).compile().cubin for file, gap in places}) == 3


def test_a_stored_kernel_calls_todays_twin(compiles):
    def with_twin(twin):
        def kernel(x, out):
            for i in tile.grid(tile.tiles(x.shape[0], 64)):
                out[i] = tile.inline_ptx("neg.f32 $0, $1;", x[i], dtype=tile.float32, twin=twin)

        out = np.zeros(4, np.float32)
        tile.kernel(kernel, backend="scheduled")(np.ones(4, np.float32), out)
        return out[0]

    assert [with_twin(lambda x: -x), with_twin(lambda x: 7 * x), len(compiles)] == [-1, 7, 1]


def test_an_entry_that_is_cut_short_is_compiled_again(entries, compiles):
    result_of(tile.kernel(double))
    (path,) = entries.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    for _ in range(2):
        np.testing.assert_array_equal(result_of(tile.kernel(double)), 2 * np.arange(100))
    assert len(compiles) == 2


def test_an_entry_names_only_records_of_the_compiler():
    for tag in "os:system", "tiledsl.cli.files:Path", "tiledsl.ir.launch:interface_of", "tiledsl.irx:Kernel":
        with pytest.raises(Unstorable):
            decode([tag, "argument"])


def test_a_second_process_needs_neither_z3_nor_llvm():
    script = (
        "import sys, numpy as np, tiledsl as tile\nfrom examples.matmul import matmul\n"
        "a, c = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float32)\n"
        "matmul.with_options(backend='emulator')(a, a, c, BM=64, BN=tile.choice(32, 64), BK=64)\n"
        "print(set(c.ravel().tolist()), [m for m in ('z3', 'llvmlite', 'tiledsl.compiler') if m in sys.modules])"
    )
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT) for _ in range(2)]
    assert [run.stdout for run in runs] == ["{64.0} ['z3', 'llvmlite', 'tiledsl.compiler']\n", "{64.0} []\n"]


def test_a_choice_is_made_once_for_each_class_of_sizes(monkeypatch):
    made, original = [], ranking.fastest_kernel
    monkeypatch.setattr(ranking, "fastest_kernel", lambda *args: made.append(args[1]) or original(*args))
    for kernel in tile.kernel(double), tile.kernel(double):
        for size in 1028, 1056, 1060, 1028:
            kernel.compile(np.zeros(size, np.float32), np.zeros(size, np.float32), B=tile.choice(64, 256))
    assert [set(call.sizes.values()) for call in made] == [{1056}, {1088}]


def test_a_remembered_choice_still_obeys_asserts():
    @tile.kernel
    def whole(x, B: tile.Const[int] = tile.choice(4, 1024)):
        assert x.shape[0] % B == 0
        for i in tile.grid(tile.tiles(x.shape[0], B)):
            x[i] = 1

    sizes = 1 << 20, (1 << 20) - 4
    assert [whole.compile(np.empty(size, np.float32)).constants["B"] for size in sizes] == [1024, 4]


def test_the_digest_covers_all_that_the_compiler_loads():
    script = "import sys, tiledsl.compiler; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT).stdout.split()
    left_out = {f"tiledsl.{folder.replace('/', '.')}" for folder in keys._UNRELATED}
    assert "tiledsl.passes" in loaded and not left_out & set(loaded)
