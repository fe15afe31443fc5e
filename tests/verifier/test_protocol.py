"""Right schedules are proved, and each kind of mistake is refuted at its line, with a counterexample that fails."""

import subprocess
import sys

import pytest

from tests.verifier.kernels import TEXTS, changed, check, line_of
from tiledsl.diagnostics import Code, Error
from tiledsl.diagnostics.render import as_json
from tiledsl.ir.text import parse_kernel
from tiledsl.targets.hopper import SM_90
from tiledsl.verifier import model_checker, verify
from tiledsl.verifier.counterexamples import replay

EARLY_RELEASE = ("product", "next = await(pending)\n        release(ab)", "release(ab)\n        next = await(pending)")
MISTAKES = {
    "released while read": (EARLY_RELEASE, Code.RACE, "release(ab)"),
    "never released": (("product", "release(ab)", ""), Code.DEADLOCK, "slot = acquire(ab)"),
    "released twice": (("product", "release(ab)", "release(ab)\nrelease(ab)"), Code.PROTOCOL, "release(ab)"),
    "half filled": (("product", "copy_async(b[k, n], slot.b)", ""), Code.UNWRITTEN, "pending = dot_async"),
    "filled late": (("product", "commit(ab)", "commit(ab)\ncopy_async(b[k, n], slot.b)"), Code.PROTOCOL, "copy_async"),
    "one iteration more": (("product", "tiles(K, 2) carry", "tiles(K + 1, 2) carry"), Code.DEADLOCK, "slot = wait(ab)"),
    "too shallow": (("overlapped", "ab[2]", "ab[1]"), Code.DEADLOCK, "slot = acquire(ab)"),
    "store outlives the block": (("overlapped", "await(final)", ""), Code.PROTOCOL, "stored = copy_async"),
    "staging overwritten": (("overlapped", "await(before)", ""), Code.RACE, "write(staging, sum)"),
    "prefetch past the end": (("prefetched", "k + 4 < K", "k + 3 < K"), Code.PROTOCOL, "copy_async"),
    "data decides differently": (("sparse", "> 2", "> 1"), Code.DEADLOCK, "row = wait(rows)"),
    "part outside": (("halves", "view(result.x, half,", "view(result.x, half + 1,"), Code.OUT_OF_BOUNDS, "write(view"),
    "replicas write one half": (
        ("halves", "view(result.x, half,", "view(result.x, half * 0,"),
        Code.RACE,
        "write(view",
    ),
    "turn kept": (("alternating", "pass_turn()", "if K > 2 {\npass_turn()\n}"), Code.DEADLOCK, "take_turn()"),
    "turn passed early": (
        ("alternating", "pass_turn()", "", "take_turn()", "take_turn()\npass_turn()"),
        Code.PROTOCOL,
        "slot = wait(rows)",
    ),
    "nothing skipped": (("alternating", "cdiv(K, 2)", "0"), Code.PROTOCOL, "slot = wait(rows)"),
    "cycle of waits": (
        ("round_trip", "commit(there)", "", "release(back)", "release(back)\ncommit(there)"),
        Code.DEADLOCK,
        "answer = wait",
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_right_schedules_are_proved(name):
    _, report = check(TEXTS[name])
    assert (report.verdict, report.diagnostics) == ("proved", ())
    assert report["protocol between roles"].assumptions


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_are_refuted_with_a_counterexample(name):
    change, code, statement = MISTAKES[name]
    text = changed(*change)
    kernel, report = check(text)
    first = report.diagnostics[0]
    assert (report.verdict, first.code) == ("refuted", code) and line_of(text, first).startswith(statement)
    counterexample = next(each.witness for each in report.properties if each.verdict == "refuted")
    with pytest.raises(Error) as failure:
        replay(kernel, counterexample)
    assert failure.value.diagnostics[0].code == code and bool(counterexample.waits) == (code == Code.DEADLOCK)


def test_a_fault_beyond_any_small_size_is_never_proved():
    _, report = check(changed("product", "release(ab)", "if k.start < 100000 {\nrelease(ab)\n}"))
    assert report.verdict == "unknown" and report.diagnostics[0].code == Code.UNPROVED


def test_roles_need_not_agree_on_a_bound_from_an_array_that_is_written():
    _, report = check(changed("ragged", "store(out[m, d], sum)", "store(lengths[m.start], 0)"))
    assert report["protocol between roles"].verdict != "proved"


def test_an_array_is_also_written_through_an_identical_parameter():
    twin = ("out: f32[M, 2]", "out: i64[M] facts(same_as=lengths)")
    _, report = check(changed("ragged", *twin, "store(out[m, d], sum)", "store(out[m.start], 0)"))
    assert report["protocol between roles"].verdict != "proved"


def test_a_split_range_must_lie_inside_the_whole():
    _, report = check(changed("causal", "minimum(stop, m.start - 1)", "m.start + 3"))
    assert report.verdict == "refuted"


def test_a_clamp_against_overflow_does_not_hide_a_split():
    text = changed("causal", "minimum(stop, m.start - 1)", f"minimum(maximum(stop, {-(2**61)}), m.start - 1)")
    assert check(text)[1].verdict == "proved"


def test_roles_that_drift_apart_end_the_search():
    assert check(changed("ping_pong", "range(2)", "range(1)"))[1].verdict == "refuted"


def test_skips_of_several_pipelines_go_side_by_side():
    text = changed(
        "alternating",
        *("  role loader", "  pipeline more[2](x: f32[2, 2])\n  role loader"),
        *("commit(rows)", "commit(rows)\ncopy_async(x[m, k], acquire(more).x)\ncommit(more)"),
        *("release(rows)", "release(rows)\nwait(more)\nrelease(more)"),
        *("skip(rows, cdiv(K, 2))", "skip(rows, cdiv(K, 2))\nskip(more, cdiv(K, 2))"),
    )
    assert check(text)[1].verdict == "proved"
    assert check(text.replace("skip(more, cdiv(K, 2))", "skip(more, K // 2)"))[1].verdict == "refuted"


def test_a_running_future_is_taken_once():
    _, report = check(changed("overlapped", "retire(previous)", "await(previous)"))
    assert report.verdict == "refuted" and "taken it as its accumulator" in report.diagnostics[0].message


def test_independent_mistakes_are_reported_together():
    _, report = check(changed(*EARLY_RELEASE, "await(stored)", "write(staging, sum)\nawait(stored)"))
    assert sorted("staging" in each.message for each in report.diagnostics) == [False, True]


@pytest.mark.parametrize("change", [EARLY_RELEASE, ("product", "await(stored)", "")])
def test_an_edit_repairs_the_kernel(change, tmp_path):
    path, lines = tmp_path / "broken.tile", changed(*change).splitlines(keepends=True)
    path.write_text("".join(lines))
    (edit,) = as_json(verify(parse_kernel(path.read_text(), str(path)), SM_90).diagnostics[0])["edits"]
    lines[edit["line"] - 1 : edit["end_line"] - 1] = [edit["text"]]
    assert check("".join(lines))[1].verdict == "proved"


def test_a_search_that_is_cut_short_proves_nothing(monkeypatch):
    monkeypatch.setattr(model_checker, "MOST_STEPS", 50)
    assert check(TEXTS["attention"])[1].verdict == "unknown"


def test_a_counterexample_is_not_sought_for_ever():
    forever = "while n >= 0 carry n = 0 {\nyield n + 1\n}\nzero = full(0.0)"
    assert check(changed("product", "release(ab)", "", "zero = full(0.0)", forever))[1].verdict == "unknown"


def test_malformed_ir_gets_a_report():
    kernel = parse_kernel(TEXTS["product"])
    next(op for op in kernel.body.walk() if op.name == "commit").operands.clear()
    assert verify(kernel, SM_90).verdict == "refuted"


def test_a_proof_loads_no_heavy_library():
    code = (
        "import sys; from tiledsl.ir.text import parse_kernel; from tiledsl.targets.hopper import SM_90\n"
        "from tiledsl.verifier import verify\n"
        "print(verify(parse_kernel(sys.stdin.read()), SM_90).verdict, {'z3', 'llvmlite'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], input=TEXTS["attention"], capture_output=True, text=True)
    assert done.stdout.strip() == "proved set()"
