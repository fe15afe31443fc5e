"""Cubins that carry their launch description, and loading them in Python."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tiledsl.diagnostics import Code
from tiledsl.export import cubins, descriptions
from tiledsl.export.sass import disassemble
from tiledsl.ir import dtypes
from tiledsl.ir.launch import Check, Step

VERSION_1 = Path(__file__).with_name("version_1.json").read_text()


@tile.kernel
def scale(x, y, by, B: tile.Const[int] = 64):
    assert by < math.inf, "a finite factor"
    for i in tile.grid(tile.tiles(x.shape[0], B)):
        y[i] = x[i] * by


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "scale.cubin"
    scale.compile("f32[N]", "f32[N]", "f32").save(path)
    return path


def refusal(call, *args, **kwargs):
    with pytest.raises(tile.Error) as caught:
        call(*args, **kwargs)
    return caught.value.diagnostics[0]


def test_the_file_is_a_cubin_and_its_description(saved):
    compiled = scale.compile("f32[N]", "f32[N]", "f32")
    assert cubins.unpack(saved.read_bytes(), "") == (compiled.cubin, compiled._description)
    assert disassemble(saved.read_bytes()) == compiled.sass and f'"{__file__}", line' in compiled.sass


def test_tensor_maps_and_every_float_come_back():
    description = matmul.compile("bf16[M,K]", "bf16[K,N]", "bf16[M,N]")._description
    numbers = (Step("constant", dtypes.float64, (x,)) for x in (-0.0, 0.1, -math.inf, math.nan))
    checks = tuple(Check((x, Step("eq", dtypes.bool_, (0, 0))), "\ud800") for x in numbers)
    description = replace(description, interface=replace(description.interface, checks=checks))
    assert repr(descriptions.loads(descriptions.dumps(description), "")) == repr(description)


def test_version_1_is_read_and_written_as_ever():
    description = descriptions.loads(VERSION_1, "")
    assert json.loads(descriptions.dumps(description)) == json.loads(VERSION_1)
    assert description.launches[0].parameters[2].box == (64, 8) and description.interface.workspaces[0].zero


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


def test_any_change_to_a_description_is_refused_or_makes_a_whole_launcher():
    from tiledsl.export import c

    document, outcomes = json.loads(VERSION_1), []
    for number, (parent, key) in enumerate(list(places(document))):
        original, changes = parent[key], (None, -1, 7, "x", [], 1.5, True, {})
        for change in changes[number % 2 :: 2]:
            parent[key] = change
            try:
                outcomes.append(bool(c.generate(descriptions.loads(json.dumps(document), "f"), b"1")))
            except tile.Error as fault:
                outcomes.append(fault.diagnostics[0].code)
        parent[key] = original
    assert set(outcomes) <= {True, Code.SYNTAX, Code.FORMAT_VERSION} and 0 < outcomes.count(True) < len(outcomes) / 8


@pytest.mark.parametrize(
    "old, new, code, words",
    [
        ('"version": 1', '"version": 2', Code.FORMAT_VERSION, "version 2 of the format"),
        ('"threads"', '"novelty": 1, "threads"', Code.FORMAT_VERSION, "launches[0].novelty"),
        ('"threads": 128, ', "", Code.SYNTAX, "lacks `threads`"),
        ('"threads": 128', '"threads": true', Code.SYNTAX, "threads` cannot be true"),
        ('["cdiv", "i64", 0, 1]', '["cdiv", "i64", 0, 2]', Code.SYNTAX, "earlier steps"),
        ('["cdiv", "i64", 0, 1]', '["store", "i64", 0, 1]', Code.SYNTAX, "unknown step"),
        ('["cdiv", "i64", 0, 1]', '["cdiv", "f32", 0, 1]', Code.SYNTAX, "wrong `cdiv`"),
        ('"scale", "parameters"', '"a b", "parameters"', Code.SYNTAX, "symbol"),
        ("{", "[" * 100_000, Code.SYNTAX, "recursion"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_description(old, new, code, words):
    found = refusal(descriptions.loads, VERSION_1.replace(old, new, 1), "f")
    assert found.code == code and words in found.message


def test_a_file_that_cannot_be_loaded(saved, tmp_path):
    data = saved.read_bytes()
    mistakes = {
        "cannot read": tmp_path / "missing",
        "Is a directory": tmp_path,
        "takes a path or bytes": 3,
        "is not a cubin": b"",
        "cut short": data[:-1],
        "no launch description": cubins.unpack(data, "")[0],
        "damaged": data[:99] + bytes([data[99] ^ 1]) + data[100:],
        "checksum": b"\x7fELF\0tiledsl",
    }
    for words, given in mistakes.items():
        found = refusal(tile.load_compiled, given)
        assert words in found.message and found.file == __file__


def test_a_call_that_needs_another_specialization_is_refused(saved):
    kernel, x = tile.load_compiled(saved), np.zeros(400, np.float32)
    x = x[-x.ctypes.data % 16 // 4 :]
    a, b = x[:100], x[200:300]
    mistakes = {
        "nothing for `by`": (a, b),
        "`x` must be f32[N], found f16[100]": (a.astype(np.float16), b, 2),
        "`x` must be f32[N], found NoneType": (None, b, 2),
        "`x` must be f32[N], found i64": (1, b, 2),
        "`by` must be f32, found f64": (a, b, np.float64(2)),
        "`by` must be f32, found f32[100]": (a, b, a),
        "both must be N": (a, b[:50], 2),
        "aligned to 16 bytes": (x[1:101], b, 2),
        "contiguous": (x[:200:2], b, 2),
        "a finite factor": (a, b, math.inf),
        "overlaps part of `x`": (a, x[4:104], 2),
        "is the same array as `x`": (a, a, 2),
        "must be on a GPU": (a, b, 2),
    }
    for words, arguments in mistakes.items():
        assert words in refusal(kernel, *arguments).message
    assert refusal(kernel.with_options, stages=2).code == Code.OPTION


def test_saving_reports_mistakes(tmp_path):
    save = scale.compile("f32[N]", "f32[N]", "f32").save
    assert "cannot write" in refusal(save, tmp_path / "no" / "k.cubin").message
    assert "takes a path" in refusal(save, None).message
    assert "C launcher" in refusal(save, tmp_path / "k.cubin", name="k").message
    assert "identifier" in refusal(save, tmp_path / "k.c", name="a b").message and not list(tmp_path.iterdir())


def test_loading_needs_no_compiler(saved):
    heavy = "z3", "llvmlite", "lark", "tiledsl.compiler", "tiledsl.passes", "tiledsl.codegen_ptx"
    script = f"import sys, tiledsl; tiledsl.load_compiled(sys.argv[1]); print(set({heavy}) & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script, saved], capture_output=True, text=True).stdout == "set()\n"


@pytest.fixture
def load(tmp_path, request):
    def saved_and_loaded(compiled):
        compiled.save(tmp_path / "k.cubin")
        kernel = tile.load_compiled(tmp_path / "k.cubin")
        if fake := getattr(request.config, "fake_driver", None):
            fake.register(kernel._cubin, compiled.ptx)
        return kernel

    return saved_and_loaded


@pytest.mark.gpu
def test_a_loaded_kernel_runs_on_a_gpu(load):
    kernel = load(scale.compile("f32[N]", "f32[N]", "f32", B=32))
    for size in 1000, 0, 7:
        x, y = tile.to_device(np.arange(size, dtype=np.float32)), tile.to_device(np.zeros(size, np.float32))
        kernel.with_options(stream=0)(x, by=3, y=y)
        np.testing.assert_array_equal(y.numpy(), 3 * np.arange(size))
    for factor in range(4):
        kernel(x, y, factor)
        np.testing.assert_array_equal(y.numpy(), factor * np.arange(7))
    assert refusal(kernel, x, x, 3).code == Code.OVERLAP
    load(scale.compile(x, x, 2.0, B=16))(x, x, 2.0)
    np.testing.assert_array_equal(x.numpy(), 2 * np.arange(7))


@pytest.mark.gpu
def test_a_loaded_matmul_runs_on_a_gpu(load):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 136, 136)).astype(np.float16)
    c = tile.to_device(np.zeros((136, 136), np.float32))
    load(matmul.compile("f16[M,K]", "f16[K,N]", "f32[M,N]"))(tile.to_device(a), tile.to_device(b), c)
    np.testing.assert_array_equal(c.numpy(), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.gpu
def test_the_driver_takes_the_whole_file_for_a_cubin_on_a_gpu(saved, request):
    from tiledsl.runtime import driver

    if hasattr(request.config, "fake_driver"):
        pytest.skip("the fake driver reads no files")
    with driver.gpu(0).current():
        assert int(driver.call("cuModuleGetFunction", driver.call("cuModuleLoad", bytes(saved)), b"scale"))
