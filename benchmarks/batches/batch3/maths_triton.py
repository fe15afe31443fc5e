"""Accurate functions for the twins. Triton's interpreter has no libdevice, and its own are accurate."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""The interpreter also needs constant bounds in `range`, so there a masked loop runs to its greatest length."""


@triton.jit
def exp(x):
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1 if INTERPRETED else libdevice.tanh(x)


def tuned(names, *choices, **options):
    """Autotunes over `choices`, each of which gives the constants in `names`, then the warps and the stages."""
    configs = [
        triton.Config(dict(zip(names.split(), sizes, strict=True)), num_warps=warps, num_stages=stages)
        for *sizes, warps, stages in choices
    ]
    return triton.autotune(configs, key=[], **options)
