import json

from tiledsl.diagnostics import Code, Diagnostic, Location, Related
from tiledsl.diagnostics.render import as_json, remember_source, render


def underlined(source, column, end_column):
    remember_source("<line>", [source])
    return render(Diagnostic(Code.SYNTAX, "wrong", Location("<line>", 1, column, end_column))).split("\n")[2:]


def test_spans_callers_and_help(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text("pending = dot(a, b)\n\nrelease(ab)\n")
    remember_source("<caller>", [""] * 99 + ["    helper(x)"])
    diagnostic = Diagnostic(
        Code.PROTOCOL,
        "released too early",
        Location(str(path), 3, 1, 12, caller=Location("<caller>", 100)),
        "await it first",
        (Related(Location(str(path), 1, 11, 20), "still reads it"), Related(Location("gone.py", 7), "declared here")),
    )
    assert render(diagnostic).split("\n") == [
        "error[E0401]: released too early",
        f"   --> {path}:3:1",
        "  1 | pending = dot(a, b)",
        "    |           --------- still reads it",
        "  3 | release(ab)",
        "    | ^^^^^^^^^^^",
        "   ::: gone.py:7:1",
        "    = note: gone.py:7:1: declared here",
        "   ::: <caller>:100:1",
        "100 |     helper(x)",
        "    |     --------- called from here",
        "    = help: await it first",
    ]
    record = json.loads(json.dumps(as_json(diagnostic)))
    assert [record[key] for key in ("code", "severity", "line", "end_column")] == ["E0401", "error", 3, 12]
    assert [caller["line"] for caller in record["callers"]] == [100]
    assert [(r["message"], r["line"]) for r in record["related"]] == [("still reads it", 1), ("declared here", 7)]


def test_without_a_location():
    diagnostic = Diagnostic(Code.SPILL, "it spills", severity="advice")
    assert render(diagnostic) == "advice[A0704]: it spills"
    assert as_json(diagnostic)["file"] is None


def test_underlines_allow_for_tabs_and_wide_characters():
    assert underlined("\t行 = 列 + x", 6, 7) == [" 1 |     行 = 列 + x", "   |          ^^"]


def test_a_span_past_the_end_of_the_line_still_shows():
    assert underlined("f(x", 4, 5) == [" 1 | f(x", "   |    ^"]


def test_a_long_line_is_cut_around_the_span():
    source, marks = underlined("a" * 5000 + "HERE" + "b" * 5000, 5001, 5005)
    assert len(source) < 200 and marks.index("^^^^") == source.index("HERE")


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in "".join(underlined("x = \x1b[2J", 1, 2))
