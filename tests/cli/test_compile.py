"""`tiledsl compile`."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tiledsl as tile
from tiledsl.cli.commands import app
from tiledsl.ir.nodes import Traversal
from tiledsl.passes import pipeline

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = {
    "two.py": """import tiledsl as tile
print("noise")

def twice(x):
    return 2 * x

@tile.kernel
def copy(x: tile.Array["f32[N]"], out: tile.Array["f32[N]"]):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        out[n] = x[n]

@tile.kernel
def apply(x, bias, out, /, fn: tile.Const[object], via: tile.Const[object] = None, negate: tile.Const[bool] = False):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        value = fn(x[n].astype(via)) + (0 if bias is None else bias[n])
        out[n] = -value if negate else value
""",
    "raises.py": "import math\nmath.sqrt(-1)\n",
    "exits.py": "raise SystemExit(0)\n",
    "broken.py": "x = 1\ndef f(:\n",
    "empty.py": "",
    "broken.tile": "tile 1\nkernel k(x: f32[N]) {\n  grid i in {\n  }\n}\n",
    "matmul.py": (EXAMPLES / "matmul.py").read_text(),
}
MATMUL = "matmul.py --signature 'bf16[M,K], bf16[K,N], bf16[M,N]'"


@pytest.fixture
def compile_(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "binary.tile").write_bytes(b"tile 1\n\xff\xfe")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: CliRunner().invoke(app, ["compile", *shlex.split(line)], catch_exceptions=False)


def test_the_version():
    child = subprocess.run([sys.executable, "-m", "tiledsl", "--version"], capture_output=True, text=True, check=True)
    assert child.stdout == f"tiledsl {version('tiledsl')}\n"


def test_constants_of_every_kind_reach_the_kernel(compile_):
    constants = " ".join(f"--const {each}" for each in ("fn=twice", "via=int32", "negate=true", "bias=None"))
    result = compile_(f"two.py:apply --signature 'f32[N], f32[N]' {constants} --emit ir")
    x, out = np.linspace(0, 9, 20, dtype=np.float32), np.zeros(20, np.float32)
    tile.parse(result.stdout)(x, out)
    np.testing.assert_array_equal(out, -2 * np.trunc(x))


@pytest.mark.parametrize("form, mark", [("ptx", ".target sm_90a"), ("llvm", "define"), ("scheduled", "role ")])
def test_text_goes_to_stdout_or_a_file(compile_, form, mark):
    printed = compile_(f"two.py:copy --arch sm_90 --emit {form}")
    assert printed.exit_code == 0 and mark in printed.stdout and "noise" not in printed.stdout
    assert compile_(f"two.py:copy --emit {form} -o out").stdout == ""
    assert Path("out").read_text().strip() == printed.stdout.strip()


def passes_in(text):
    """The name of each pass that `--emit passes` shows, and the IR after it, which is empty if it does not apply."""
    heading, *parts = re.split(r"^# pass (\w+): (\d+\.\d ms|does not apply)\n", text, flags=re.MULTILINE)
    names, times, kernels = parts[::3], parts[1::3], [part.strip() for part in parts[2::3]]
    assert heading == "" and [time.endswith("ms") for time in times] == [bool(kernel) for kernel in kernels]
    return names, kernels


def names_of(*lists):
    return [each.name for passes in lists for each in passes]


BEFORE_LOWERING = (pipeline.PREPARE, pipeline.SIMPLIFY, pipeline.PAGE, pipeline.SPLIT)
SERIAL = names_of(*BEFORE_LOWERING, pipeline.LOWER, pipeline.SPECIALIZE, pipeline.FINISH)
BY_HAND = names_of(pipeline.PREPARE, pipeline.SIMPLIFY, pipeline.COMPLETE, pipeline.FINISH)


@pytest.mark.parametrize(
    "target, expected, applies, idle",
    [
        ("two.py:copy", SERIAL, "wrap_in_role", "warp_specialize"),
        (f"{MATMUL} --const BM=64 --const BN=64 --const BK=64", SERIAL, "warp_specialize", "split_k"),
        (shlex.quote(str(EXAMPLES / "matmul.tile")), BY_HAND, "budget_registers", "wrap_in_role"),
    ],
    ids=["copy", "gemm", "by_hand"],
)
def test_passes_shows_each_pass_once_in_order_up_to_the_scheduled_ir(compile_, target, expected, applies, idle):
    result = compile_(f"{target} --emit passes")
    names, kernels = passes_in(result.stdout)
    assert result.exit_code == 0 and names == expected
    assert kernels[names.index(applies)] and not kernels[names.index(idle)]
    printed = list(filter(None, kernels))
    for text in set(printed):
        tile.parse(text)
    assert printed[-2] == compile_(f"{target} --emit scheduled").stdout.strip()


def test_passes_go_to_a_file(compile_):
    result = compile_("two.py:copy --emit passes -o out")
    assert (result.exit_code, result.stdout) == (0, "")
    assert passes_in(Path("out").read_text()) == passes_in(compile_("two.py:copy --emit passes").stdout)


def test_a_pass_that_leaves_invalid_ir_is_named_after_the_passes_up_to_it(compile_, monkeypatch):
    at = [each.name for each in pipeline.SIMPLIFY].index("canonicalize")
    before, (chosen, *rest) = pipeline.SIMPLIFY[:at], pipeline.SIMPLIFY[at:]
    broken = chosen._replace(run=lambda kernel, _: replace(kernel, traversal=Traversal((0, 1, 2))))
    monkeypatch.setattr(pipeline, "SIMPLIFY", (*before, broken, *rest))
    result = compile_("two.py:copy --emit passes -o out")
    assert (result.exit_code, result.stdout, Path("out").exists()) == (1, "", False)
    shown, message = result.stderr.removeprefix("noise\n").split("error[", 1)
    names, kernels = passes_in(shown)
    assert names == names_of(pipeline.PREPARE, (*before, broken)) and "traversal(order=[0, 1, 2])" in kernels[-1]
    assert f"the pass `{broken.name}` left invalid IR" in message


def test_python_to_ir_text_to_a_cubin(compile_):
    assert compile_(f"{MATMUL} --const BN=128 -o matmul.tile").exit_code == 0
    assert compile_("matmul.tile --option stages=2").exit_code == 0
    assert Path("matmul.cubin").read_bytes().startswith(b"\x7fELF")


def test_the_extension_may_be_in_capitals(compile_):
    Path("MATMUL.TILE").write_text((EXAMPLES / "matmul.tile").read_text())
    assert compile_("MATMUL.TILE --emit ir").stdout.startswith("tile 1")


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("missing.py", 2, "cannot read `missing.py`"),
        ("matmul.cu", 2, "is not a target"),
        ("empty.py", 2, "has no kernel"),
        ("two.py", 2, "several kernels"),
        ("two.py:cpy", 2, "its kernels are copy, apply"),
        ("two.py:twice", 2, "is not a kernel"),
        ("matmul.py", 2, "there is no `--signature`"),
        ("matmul.py --signature 'bf16[M,K], bf16[K,N]'", 2, "takes 3 arguments (a, b, c), but `--signature` lists 2"),
        ("two.py:copy --signature 'f32[N], f32[N], i64'", 2, "lists 3"),
        ("matmul.py --signature 'bf17[M,K]'", 2, "no dtype `bf17`"),
        (f"{MATMUL} --arch sm_13", 2, "architecture 'sm_13'"),
        (f"{MATMUL} --const BN", 2, "takes NAME=VALUE"),
        (f"{MATMUL} --const BX=1", 2, "its constants are BM, BN, BK"),
        (f"{MATMUL} --const BN=big", 2, "takes a value like 128"),
        (f"{MATMUL} --const BN=64 --const BN=32", 2, "twice"),
        (f"{MATMUL} --option stages=many", 2, "must be an integer"),
        ("two.py:apply --signature 'f32[N], f32[N], f32[N]'", 2, "`fn` has no default"),
        ("two.py:copy --name k", 2, "needs `--emit c`"),
        ("two.py:copy --emit c --name 1st", 2, "must be an identifier"),
        ("raises.py", 1, "raises.py:2"),
        ("exits.py", 1, "SystemExit"),
        ("broken.py", 1, "broken.py:2"),
        ("broken.tile", 1, "broken.tile:3"),
        ("binary.tile", 1, "not UTF-8"),
        ("matmul.py --signature 'bf16[M,K], f16[K,N], bf16[M,N]'", 1, "a[m, k] @ b[k, n]"),
        ("matmul.py --signature 'bf16[M], bf16[K,N], bf16[M,N]'", 1, "(M, K), N = a.shape"),
        ("matmul.py --signature 'bf16[8,16], bf16[32,8], bf16[8,8]'", 1, "assert b.shape[0] == K"),
        (f"{MATMUL} --const BN=0", 1, "tile.tiles(N, BN)"),
    ],
)
def test_a_mistake_gives_one_message_and_keeps_the_old_output(compile_, line, status, message):
    Path("out").write_text("earlier")
    result = compile_(f"{line} -o out")
    assert (result.exit_code, result.stdout, result.stderr.count("error[")) == (status, "", 1)
    assert message in result.stderr and Path("out").read_text() == "earlier"


@pytest.mark.parametrize("output", ["nowhere/out", ".", "two.py", "two.py/out"])
def test_an_unwritable_output(compile_, output):
    before = set(Path().iterdir())
    result = compile_(f"two.py:copy --emit ir -o {output}")
    assert (result.exit_code, result.stderr.count("error[")) == (2, 1)
    assert set(Path().iterdir()) == before and Path("two.py").read_text() == FILES["two.py"]


def test_a_cubin_holds_its_launch_description(compile_):
    assert compile_("two.py:copy -o k.cubin").exit_code == 0
    assert repr(tile.load_compiled("k.cubin")) == "<kernel copy(x: f32[N], out: f32[N]) compiled for sm_90>"


def test_sass_names_the_lines_of_the_python_source(compile_):
    line = FILES["two.py"].splitlines().index("        out[n] = x[n]") + 1
    listing = compile_("two.py:copy --emit sass").stdout
    assert any("STG" in part for part in listing.split("//## File ") if part.startswith(f'"two.py", line {line}\n'))


@pytest.mark.parametrize("output", ["k.c", "k.h", "k --emit c"])
def test_c_is_a_header_and_a_source(compile_, output):
    assert compile_(f"two.py:copy --name fast_copy -o {output}").exit_code == 0
    header, source = Path("k.h").read_text(), Path("k.c").read_text()
    assert "CUresult fast_copy_launch(CUstream stream, tiledsl_array1 x_, tiledsl_array1 out_);" in header
    assert source.startswith(header) and source == compile_("two.py:copy --name fast_copy --emit c").stdout
