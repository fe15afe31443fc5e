"""Benchmarks that check every result that they time. Run `python -m benchmarks --help`.

A suite for the GPU is a module whose `cases()` lists `harness.Case`s. It may also have `summarise(records)`, which
prints what its cases show together.
"""
