import pytest

from benchmarks.operations import __main__ as command
from benchmarks.operations import table


def record(case, group="GEMM", baseline="cuBLAS", **figures):
    return {"suite": "gemm", "case": case, "group": group, "baseline": baseline, **figures}


def test_a_mean_is_geometric_and_counts_only_right_results_beside_other_libraries():
    counted = [record("slow", ratio=0.5), record("fast", ratio=8), record("alone", group="Softmax", ratio=3)]
    others = [record("wrong", ratio=9, failure="wrong result"), record("own", baseline=table.PLAIN, ratio=9)]
    assert table.summary([*counted, *others, record("untimed")])[2:] == [
        "- GEMM: 2.00 (0.50)",
        "- Softmax: 3.00 (3.00)",
    ]


def test_a_wrong_result_fails_the_run_and_is_marked(tmp_path, monkeypatch):
    stored, page = tmp_path / "records.json", tmp_path / "table.md"
    command.save(stored, "a GPU", [record("right", ratio=1), record("wrong", ratio=2, failure="wrong result")])
    monkeypatch.setattr("sys.argv", ["operations", "--load", str(stored), "--table", str(page)])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match=r"^FAILED: wrong$"):
        command.main()
    assert "| right |" in page.read_text() and "| wrong (failed) |" in page.read_text()
