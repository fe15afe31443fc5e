"""Runs IR on NumPy arrays: serial kernels, which are the specification, and scheduled ones, which must agree."""

from tiledsl.sim.interpreter.launch import dry_run, run, run_all_at_once

__all__ = ["dry_run", "run", "run_all_at_once"]
