"""The cost model's benchmark, with made-up timings in place of a GPU's."""

import dataclasses

import pytest

from tiledsl import ops
from tiledsl.passes.scheduler.cost_model import formula
from tiledsl.targets.costs import Coefficients

torch = pytest.importorskip("torch", reason="torch is not installed")


def test_a_fit_recovers_a_changed_coefficient():
    from benchmarks.cost_model import fit

    true = dataclasses.replace(Coefficients(), tensor=2 * Coefficients().tensor)
    works = [{"launch": 1, "tensor": 500 * count, "memory_byte": 1e5} for count in range(1, 200)]
    variants = [{"work": work, "ms": 1e3 * formula.seconds(work, true), "spilled": 0} for work in works]
    fitted = fit([{"launches": [{"variants": variants}]}], Coefficients())
    assert fitted.tensor == pytest.approx(true.tensor, rel=0.02) and fitted.line == pytest.approx(true.line)


def test_each_launch_is_timed_with_its_pick_and_other_variants(monkeypatch, capsys):
    from benchmarks import cost_model, harness
    from benchmarks.operations.definitions import Row

    def race(calls, sets, rounds, burst_ms):
        assert all(call(*sets[0]) == () for call in calls.values())
        return None, {number: 1 + (number == 0) for number in calls}

    monkeypatch.setattr(harness, "array_sets", lambda make, _: [make()])
    monkeypatch.setattr(harness, "race", race)
    arrays = torch.ones(2, 64, 64, dtype=torch.bfloat16).unbind()
    row = Row(title="", group="GEMM", make_arrays=lambda: arrays, call=ops.matmul, reference=torch.matmul)
    (launch,) = cost_model.measure(row, 2, 1)
    assert [("BM" in each, each["ms"]) for each in launch["variants"]] == [(False, 2), (True, 1), (True, 1)]
    cost_model.summarise([{"group": "GEMM", "launches": [launch]}])
    assert "picks take 2.000 times the best" in capsys.readouterr().out
