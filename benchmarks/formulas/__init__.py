"""Formulas beside hand-written operations and torch: `python -m benchmarks.operations --formulas`."""
