"""Runs IR on NumPy arrays: serial kernels, which are the specification, and scheduled ones, which must agree."""

from tiledsl.sim.interpreter.launch import run_all_at_once
from tiledsl.sim.interpreter.phases import dry_run, run

__all__ = ["dry_run", "run", "run_all_at_once"]
