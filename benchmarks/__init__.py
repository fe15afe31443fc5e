"""Benchmarks that check every result that they time. Run `python -m benchmarks --help`.

A suite is a module whose `run(variants, only)` yields a record for each measurement. `variants` holds dictionaries of
kernel options and constants, the first of which is empty, and `only` is text that a case's title must hold.
"""
