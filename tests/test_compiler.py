"""What the stages promise together: fast paths, a complete scheduled IR, one plan everywhere, and quick refusals."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tiledsl as tile
from examples.attention import attention
from examples.fused_matmul import gated, linear
from examples.matmul import matmul
from tiledsl import compiler
from tiledsl.diagnostics import Code
from tiledsl.ir import limits

A, B, C, HEADS = "bf16[M,K]", "bf16[K,N]", "bf16[M,N]", ["bf16[B,H,S,128]"] * 4
FAST_PATHS = {
    "TMA loads": r"cp\.async\.bulk\.tensor\.\dd\.shared::cluster\.global",
    "wgmma": r"wgmma\.mma_async",
    "stmatrix": r"stmatrix",
    "TMA stores": r"cp\.async\.bulk\.tensor\.\dd\.global\.shared",
    "setmaxnreg": r"setmaxnreg\.inc",
}


@pytest.mark.parametrize(
    ("kernel", "arguments"), [(linear, (A, B, "f32[N]", C)), (gated, (A, B, B, C))], ids=["linear", "gated"]
)
def test_fused_products_take_every_fast_path(kernel, arguments):
    compiled = kernel.compile(*arguments)
    assert [name for name, pattern in FAST_PATHS.items() if not re.search(pattern, compiled.ptx)] == []
    assert compiled.advice == []


def instructions(ptx):
    """Without comments, line information, and the labels and sections that only it uses."""
    ptx = re.sub(r"//.*", "", re.split(r"^\s*\.section\s+\.debug", ptx, flags=re.MULTILINE)[0])
    lines = (line.strip() for line in ptx.splitlines())
    return [line for line in lines if line and not re.match(r"\.(loc|file)\s|\$L__(tmp|func_)", line)]


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [(matmul, (A, B, C)), (attention, (*HEADS, False)), (attention, (*HEADS, True))],
    ids=["matmul", "attention", "causal"],
)
def test_scheduled_text_compiles_to_the_same_ptx(kernel, arguments):
    compiled = kernel.compile(*arguments)
    expected = instructions(compiled.ptx)
    assert any("wgmma.mma_async" in line for line in expected)
    assert instructions(tile.parse(compiled.scheduled_ir).compile().ptx) == expected


def test_every_process_finds_the_same_plan(tmp_path):
    script = f"from examples.attention import attention\nprint(repr(attention.compile(*{HEADS}, True).plan))"
    printed = [
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed, "TILEDSL_CACHE_DIR": str(tmp_path / seed)},
            text=True,
        )
        for seed in ("1", "2")
    ]
    assert "StepPlan" in printed[0]
    assert printed[0] == printed[1]


PAST_LIMITS = {
    "MAX_TILE_ELEMENTS": f"tile.zeros(({limits.MAX_TILE_ELEMENTS + 1},), tile.float32)",
    "MAX_TILE_RANK": f"tile.zeros((1,) * {limits.MAX_TILE_RANK + 1}, tile.float32)",
    "MAX_NESTING": "".join(f"if x[{n}] > 0:\n{' ' * (9 + n)}" for n in range(limits.MAX_NESTING)) + "x[0] = 1",
    "MAX_OPERATIONS": f"sum([x[0]] * {limits.MAX_OPERATIONS})",
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_tracing_stops_at_a_limit_and_names_it(limit):
    source = f"import tiledsl as tile\ndef large(x):\n    for _ in tile.grid(1):\n        {PAST_LIMITS[limit]}\n"
    with pytest.raises(tile.Error) as raised:
        tile.from_source(source).trace("f32[N]")
    first = raised.value.diagnostics[0]
    assert first.code == Code.LIMIT and first.line >= 4
    assert re.search(rf"\b{getattr(limits, limit)}\b", first.message)


def test_one_stage_is_the_last_resort_when_nothing_deeper_is_proved(monkeypatch):
    prove = compiler.proved_schedule
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "0")
    monkeypatch.setattr(
        compiler, "proved_schedule", lambda each, *rest: prove(each, *rest) if each.constraints.stages == 1 else None
    )
    compiled = matmul.with_options(warps=4).compile(A, B, C, BM=64, BN=192, BK=32)
    assert [advice.code for advice in compiled.advice] == [Code.NOT_PIPELINED]
    assert {pipeline.depth for pipeline in compiled.plan.pipelines} == {1}
