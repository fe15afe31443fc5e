"""The scheduled form of a kernel of several grids: its text, its plan, and what the verifier and the CPU make of it."""

import collections
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.phases.checks import emulated_sms, judge_mutants
from tests.phases.programs import product
from tiledsl.codegen_ptx import mbarrier
from tiledsl.ir.text import parse_kernel
from tiledsl.runtime import host
from tiledsl.runtime.interop import read_array
from tiledsl.targets import TARGETS, find_target
from tiledsl.verifier import verify


@tile.kernel
def chain(x, w, u):
    hidden = tile.scratch(w.shape[1], tile.float32)
    for layer in range(w.shape[0]):
        product(x, w.sub[layer], hidden, 8)
        product(hidden, u.sub[layer], x, 16)


def arguments():
    draw = np.random.default_rng(0).integers
    return draw(0, 9, 256).astype(np.float32), *(draw(0, 4, (3, *x)).astype(bfloat16) for x in ((128, 256), (256, 128)))


def compiled(launches="one", **options):
    return chain.with_options(launches=launches, **options).compile(*arguments())


def assert_right(kernel):
    x, w, u = arguments()
    expected = x.copy()
    for first, second in zip(w.astype(np.float32), u.astype(np.float32), strict=True):
        expected = second @ (first @ expected % 9) % 9
    kernel(x, w, u)
    np.testing.assert_array_equal(x, expected)


def instructions(ptx):
    return [line for line in ptx.splitlines() if not re.match(r"\s*(\.loc|\.file|//|\$L__tmp|$)", line)]


@pytest.mark.parametrize("launches", ["separate", "one"])
def test_text_and_plan_give_the_same_code(launches):
    first = compiled(launches)
    assert tile.parse(first.ir, launches=launches).compile(*arguments()).plan.phases == first.plan.phases
    assert instructions(tile.parse(first.scheduled_ir).compile(*arguments()).ptx) == instructions(first.ptx)
    assert compiled(None, plan=tile.plans.loads(tile.plans.dumps(first.plan))).cubin == first.cubin


def test_the_loader_never_waits_and_the_plan_says_why_the_others_do():
    plan = compiled().plan
    assert [[each.ring for each in phase.pipelines] for phase in plan.phases] == [[True], [True]]
    assert {(each.phase, each.role, each.awaited) for each in plan.waits} == {
        (a, "compute", b) for a in (0, 1) for b in (0, 1)
    }
    assert re.search(r"compute waits at programs.py:\d+ for phase 1, at programs.py:\d+", str(plan))


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("launches", ["separate", "one"])
def test_every_target(arch, launches):
    assert compiled(launches, arch=arch).cubin
    assert_right(chain.with_options(launches=launches, arch=arch, backend="emulator"))


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_a_loader_that_waits_for_earlier_slots_to_land(monkeypatch, slots):
    monkeypatch.setattr(mbarrier, "_BYTES_IN_FLIGHT", 4096 * slots)
    with emulated_sms(slots):
        assert_right(tile.kernel(chain.__wrapped__, launches="one", stages=5, backend="emulator"))


@pytest.mark.parametrize("seed", [0, 5])
def test_no_mutant_that_breaks_a_run_is_proved(seed):
    assert collections.Counter(judge_mutants(seed))["broken, and refused"] > 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"wait_for\(phases=\[0, 1\]\)", "wait_for(phases=[0])", "does not wait for phase 1"),
        (r"signal\(\)", "", "phase 0 does not signal"),
        (r"wait_for\(phases=\[0, 1\]\)", "wait_for(phases=[2])", "numbered from 0 to 1"),
        (r"w\[12\]", "w[3]", "`depth` must be the same in every phase"),
        (r"(commit\((\w+)\)\n *\})", r"\1\nacquire(\2)\ncommit(\2)", "slot"),
        (r"(commit\((\w+)\)\n *\})", r"\1\nacquire(\2)", "slot"),
        (r"(?s)(commit\((\w+)\)\n *\})(.*?)signal", r"\1\nacquire(\2)\ncommit(\2)\3wait(\2)\nsignal", "slot"),
    ],
)
def test_a_broken_schedule_is_neither_proved_nor_compiled(old, new, message):
    text, count = re.subn(old, new, compiled().scheduled_ir, count=1)
    assert count and verify(parse_kernel(text), find_target("sm_90")).verdict != "proved"
    with pytest.raises(tile.Error, match=message):
        tile.parse(text).compile(*arguments())
    with pytest.raises(tile.Error):
        tile.parse(text)(*arguments())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ld.acquire.gpu", "ld.relaxed.gpu", "E0403"),
        ("red.release.gpu", "red.relaxed.gpu", "E0403"),
        (r"(red.release.gpu.global.add.u64 \S+) 1;", r"\1 0;", "no thread can go on"),
    ],
)
def test_the_emulator_finds_races_between_blocks_and_deadlocks(old, new, message):
    built, arrays = compiled(), {name: read_array(x, name) for name, x in zip("xwu", arguments(), strict=True)}
    broken, count = re.subn(old, new, built.ptx)
    with pytest.raises(tile.Error, match=message):
        host.emulate(built._description, broken, arrays, seed=0)
    assert count
