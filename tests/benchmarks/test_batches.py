"""The batches of users' kernels are compiled at tiny sizes, and their PTX must give the reference's results."""

import importlib
from dataclasses import replace

import pytest

from tiledsl.integrations.launching import intercepted

pytest.importorskip("torch", reason="torch is not installed")
definitions, measuring = (importlib.import_module(f"benchmarks.operations.{n}") for n in ("definitions", "measuring"))
ROWS = definitions.find_rows(
    definitions.Bench("cpu", None, tuple(f"batches.batch{n}" for n in (1, 2, 3))), [""]
).values()


def emulated(kernel, /, *args, **constants):
    kernel.with_options(backend="emulator")(*args, **constants)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.title)
def test_a_kernel_is_right_in_the_emulator(row):
    with intercepted(emulated):
        figures = measuring.measure(replace(row, baseline=None), "cpu", 1)
    assert figures.get("failure") is None and figures["error"] <= row.tolerance
