"""The benchmarks' formulas give their references' results, at tiny sizes."""

import importlib
from dataclasses import replace

import pytest

pytest.importorskip("torch", reason="torch is not installed")
definitions, measuring = (importlib.import_module(f"benchmarks.operations.{n}") for n in ("definitions", "measuring"))
ROWS = definitions.find_rows(definitions.Bench("cpu", None, ("formulas",)), [""]).values()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.title)
def test_a_formula_is_right(row):
    figures = measuring.measure(replace(row, baseline=None), "cpu", 1)
    assert figures.get("failure") is None and figures["error"] <= row.tolerance
