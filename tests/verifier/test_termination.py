"""Which `while` loops are proved to end, and what each proof says that it assumes."""

import json
import subprocess
import sys

import pytest

from tests.sim.interpreter.test_races import ALLOWED, SERIAL, SPINS
from tests.verifier.kernels import changed, check
from tests.verifier.test_ownership import assert_replays
from tiledsl.diagnostics import Code
from tiledsl.verifier import verify_protocol

SEARCH = "while {} carry n = 0 {{; yield n + {}; }}"
LOOPS = {
    "a search with a bound": (SEARCH.format("(n < N) & (load(y[n]) > 0)", 1), "proved"),
    "a bound that was loaded": ("stop = cast(load(y[0]), dtype=i64); " + SEARCH.format("stop >= n", 2), "proved"),
    "a bound in a branch": (
        "while more carry n = 0, more = true {; on = if n < N {; yield load(y[n]) > 0; } else {; yield false; }; "
        "yield n + 1, on; }",
        "proved",
    ),
    "a spin with a timeout": (SEARCH.format("(atomic(flags[0], 0, kind=or) == 0) & (n < 99)", 1), "proved"),
    "a search without a bound": (SEARCH.format("load(y[n]) > 0", 1), "unknown"),
    "either of two": (SEARCH.format("(n < N) | (load(y[n]) > 0)", 1), "unknown"),
    "counting away from the bound": (SEARCH.format("(n < N) & (load(y[0]) > 0)", -1), "unknown"),
    "a bound that moves": (SEARCH.format("n < cast(atomic(flags[0], 0, kind=add), dtype=i64)", 1), "unknown"),
    "a step from memory": (SEARCH.format("n < N", "cast(load(y[0]), dtype=i64)"), "unknown"),
    "a chain of pointers": ("while n >= 0 carry n = 0 {; yield cast(load(y[n]), dtype=i64); }", "unknown"),
    "permits that the caller gives": (SPINS["taking and giving back"].replace("flags", "x"), "unknown"),
    **{name: (ALLOWED[name][0], "unknown") for name in ("a lock", "a retried swap", "a wait for an earlier ticket")},
    **{name: (SPINS[name], "refuted") for name in ("on a later iteration", "on an earlier one", "counting its tries")},
    "on a flag of the caller's": (SPINS["on a later iteration"].replace("flags", "x"), "refuted"),
    "on all, through the caller's counter": (
        "atomic(x[0], 1, kind=add); while cast(atomic(x[0], 0, kind=add), dtype=i64) < G {; }",
        "refuted",
    ),
}


def text_of(body):
    return SERIAL.format(body.replace("; ", "\n"))


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    body, verdict = LOOPS[name]
    kernel, report = check(text_of(body))
    assert report["termination"].verdict == verdict
    if verdict == "refuted":
        assert_replays(kernel, report["termination"], Code.DEADLOCK)
    compiled = verify_protocol(kernel)
    assert (compiled.verdict, compiled.diagnostics) == ("proved", ())


@pytest.mark.parametrize(
    ("body", "name", "words"),
    [
        ("while n > 1 carry n = N {; yield n // 2; }", "termination", "loop of line 6 ends"),
        ("while n < N carry n = 0 {; yield n + 1; }", "protocol between roles", "every `while` loop ends"),
        ("store(x[i], load(y[i + 1]))", "ownership", "`same_as`"),
        ("store(restride(x, N, 1, dtype=u32)[i], 1)", "ownership", "`restride`"),
        ('store(x[i], inline_ptx(one, text="mov.b32 $0, $1;", dtype=i32))', "ownership", "inline PTX"),
    ],
)
def test_a_proof_lists_what_it_assumes(body, name, words):
    found = check(SERIAL.format(body.replace("; }", "\n}").replace("{; ", "{\n")))[1][name]
    assert found.verdict == "proved" and any(words in each for each in found.assumptions)


def test_check_prints_every_assumption(tmp_path):
    (path := tmp_path / "k.tile").write_text(text := changed("ragged"))
    command = [sys.executable, "-m", "tiledsl", "check", str(path)]
    printed, data = (subprocess.run(command + more, capture_output=True, text=True).stdout for more in ([], ["--json"]))
    expected = [list(each.assumptions) for each in check(text)[1].properties]
    assert [each["assumptions"] for each in json.loads(data)["properties"]] == expected
    assert printed.count("assuming ") == sum(map(len, expected)) > 4
