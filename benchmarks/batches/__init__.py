"""Three batches of 20 kernels, written from the manual alone as a new user would, each beside its best peer."""

import importlib

from benchmarks.harness import Baseline


def twins_of(module):
    """Gives `twin(name, *constants)`: a function of that module's `_triton` sibling, imported at its first call."""

    def twin(name, *constants):
        def call(*arrays):
            return getattr(importlib.import_module(f"{module}_triton"), name)(*arrays, *constants)

        return Baseline("Triton", call)

    return twin
