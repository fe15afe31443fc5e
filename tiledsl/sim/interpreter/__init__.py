"""Runs IR on NumPy arrays: serial kernels, which are the specification, and scheduled ones, which must agree."""

from tiledsl.sim.interpreter.launch import run

__all__ = ["run"]
