"""`tiledsl check`, `plan`, `test` and `bench`."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from examples.scheduled.attention import attention
from examples.scheduled.matmul import ping_pong
from tiledsl.cli import manual
from tiledsl.ir.text import grammar
from tiledsl.testing import comparison

MATMUL = "matmul.py --signature 'bf16[M,K], bf16[K,N], bf16[M,N]' --const BM=64 --const BN=64"
SCALE = """import tiledsl as tile
print("noise")

@tile.kernel
def scale(x: tile.Array["f32[N]"], by, y: tile.Array["f32[N]"]):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        y[n] = abs(x[n]) * by

def reference(x, by):
    return x * by

def positive(rng, sizes):
    return rng.random(sizes["N"])
"""
SCALED = "scale.py --signature 'f32[N], f32'"


@pytest.fixture(autouse=True)
def files(tiledsl, monkeypatch):
    monkeypatch.setattr(comparison, "has_gpu", lambda: False)
    Path("scale.py").write_text(SCALE)
    Path("broken.tile").write_text("tile 1\nkernel k(x: f32[N]) {\n  a = b\n  c = d\n}")
    diff = manual.explanations()["E0401"][1].split("```diff tile\n")[1].removesuffix("```")
    Path("early.tile").write_text("".join(line[1:] for line in diff.splitlines(True) if line[0] != "+"))


def answer(result, status=0):
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_a_serial_kernel_is_checked_as_written_and_as_scheduled(tiledsl):
    for flag, forms in ("", {"as written", "as scheduled"}), ("--serial", {"as written"}):
        report = answer(tiledsl(f"check {SCALED} --json {flag}"))
        assert report["verdict"] == "proved" and {each["form"] for each in report["properties"]} == forms
    assert answer(tiledsl(f"check {SCALED} --json --option warps=99"), 1)["diagnostics"][0]["code"] == "E0305"


@pytest.mark.parametrize("file, lines", [("broken.tile", [3, 4]), ("early.tile", [10])])
def test_a_refuted_kernel(tiledsl, file, lines):
    report = answer(tiledsl(f"check {file} --json"), 1)
    assert report["verdict"] == "refuted" and [each["line"] for each in report["diagnostics"]] == lines
    shown = tiledsl(f"check {file}")
    assert f"{file}:{lines[0]}" in shown.stderr and shown.stdout.endswith("verdict: refuted\n")


def test_checking_a_schedule_loads_no_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "tiledsl", "check", "matmul.tile"]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    assert child.stdout.endswith("verdict: proved\n")
    assert not any(name in child.stderr for name in ("llvmlite", "tiledsl.frontend", "tiledsl.compiler", "typer"))


def test_a_plan_is_shown_drawn_saved_and_pinned(tiledsl):
    shown = answer(tiledsl(f"plan {MATMUL} --option stages=3 --size M=512,K=1024 --json --svg p.svg --save p.json"))
    (loop,), prediction = shown["loops"], shown["prediction"]
    assert loop["initiation_interval"] >= loop["bound"] and shown["pipelines"][0]["depth"] == 3
    assert (prediction["flop"], prediction["assumed"]) == (2 * 512 * 1024 * 4096, ["N"])
    assert "tensor cores" in "".join(ElementTree.parse("p.svg").getroot().itertext())
    text = tiledsl(f"plan {MATMUL} --plan p.json").stdout
    assert ": 3 x " in text and f"every {loop['initiation_interval']} cycles" in text and "N assumed" in text
    assert answer(tiledsl(f"plan {SCALED} --plan p.json --json"), 1)["diagnostics"][0]["code"] == "E0305"


def test_a_prediction_takes_the_sizes_of_real_arrays():
    kernel, x = tile.from_source(SCALE), np.zeros(1 << 12, np.float32)
    compiled = kernel.compile(x, 2.0, x.copy())
    assert (compiled.predict().bytes, compiled.predict(N=1 << 20).bytes) == (2 * x.nbytes, 8 << 20)
    with pytest.raises(tile.Error, match="needs the sizes N"):
        kernel.compile(by="f32").predict()


@pytest.mark.parametrize("command", ["test", "bench"])
def test_the_reference_and_inputs_come_from_the_file(tiledsl, command):
    assert not answer(tiledsl(f"{command} {SCALED} --json"), 1)["passed"]
    assert answer(tiledsl(f"{command} {SCALED} --json --input x=positive --input by=-2"))["passed"]


def test_without_a_reference_the_answer_says_so(tiledsl):
    Path("scale.py").write_text(SCALE.replace("def reference", "def other"))
    result = tiledsl(f"test {SCALED} --size N=130")
    assert result.exit_code == 0 and "there is no reference" in result.stdout and "scheduled" in result.stdout
    assert tiledsl(f"test {SCALED} --reference other").exit_code == 1


@pytest.mark.parametrize(
    "line, words",
    [
        ("check missing.tile", "cannot read"),
        ("check matmul.tile --arch sm_1", "architecture"),
        (f"check {SCALED} --plan missing.json", "cannot read the plan"),
        (f"plan {SCALED} --plan scale.py", "is not a plan"),
        (f"plan {SCALED} --size M=1", "no size `M`"),
        (f"plan {SCALED} --size N=1.5", "must be an integer"),
        (f"plan {SCALED} --save scale.py", "the file being compiled"),
        (f"test {SCALED} --reference nothing", "no function or kernel `nothing`"),
        (f"test {SCALED} --input x=nothing", "not defined"),
        (f"test {SCALED} --backend cpu", "back end"),
        (f"bench {SCALED} --precision high", "float type"),
    ],
)
def test_wrong_usage_is_answered_in_json_too(tiledsl, line, words):
    (diagnostic,) = answer(tiledsl(f"{line} --json"), 2)["diagnostics"]
    assert words in diagnostic["message"] and Path("scale.py").read_text() == SCALE


@pytest.mark.parametrize("damage", ["cut short", "a folder", "no folder"])
def test_the_parser_survives_a_damaged_cache(tiledsl, monkeypatch, damage):
    monkeypatch.setenv("TILEDSL_CACHE_DIR", "scale.py/cache" if damage == "no folder" else "cache")
    monkeypatch.setattr(grammar, "_parser", functools.cache(grammar._parser.__wrapped__))
    tables = Path("cache/parser-tables")
    if damage == "cut short":
        grammar._parser.__wrapped__()
        tables.write_bytes(tables.read_bytes()[:1000])
    elif damage == "a folder":
        tables.mkdir(parents=True)
    # Read back from a whole cache, too, the parser still finds and locates mistakes.
    for _ in range(2):
        grammar._parser.cache_clear()
        Path("k.tile").write_text("tile 1\nkernel k() {\n  a = (1 2)\n}")
        (found,) = answer(tiledsl("check k.tile --json"), 1)["diagnostics"]
        assert (found["line"], found["column"]) == (3, 10) and "expected `)`" in found["message"]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_prediction_counts_the_dots_of_every_replica(replicas):
    compiled = attention.compile(replicas=replicas, **dict.fromkeys(("q", "k", "v", "out"), "bf16[B,H,S,128]"))
    assert compiled.predict(B=1, H=1, S=4096).flop == 4 * 4096**2 * 128


def test_a_prediction_counts_once_the_tiles_that_replicas_take_in_turn():
    for kernel in ping_pong, matmul.with_options(warps=4, replicas=2):
        tiles = {} if kernel is ping_pong else {"BM": 128, "BN": 128}
        compiled = kernel.compile(a="bf16[M,K]", b="bf16[K,N]", c="bf16[M,N]", **tiles)
        assert compiled.predict(M=4096, N=4096, K=4096).flop == 2 * 4096**3
