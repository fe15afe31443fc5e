"""The GPU architectures, as data: `records.py` has the fields, and each generation a file."""

import functools

from tiledsl.diagnostics import Code, error
from tiledsl.targets import ampere, blackwell, hopper
from tiledsl.targets.records import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, WARPGROUP, Target

__all__ = [
    "DEFAULT_ARCH",
    "LINE_BYTES",
    "SECTOR_BYTES",
    "TARGETS",
    "VECTOR_BYTES",
    "WARP",
    "WARPGROUP",
    "Target",
    "find_target",
    "target_for_gpu",
]

TARGETS = {
    each.name: each
    for each in (ampere.SM_80, ampere.SM_86, ampere.SM_89, hopper.SM_90, blackwell.SM_100, blackwell.SM_120)
}
DEFAULT_ARCH = hopper.SM_90.name


@functools.cache
def target_for_gpu(arch: str) -> Target | None:
    """The newest target whose code runs on a GPU, such as an `sm_103`."""
    capability = divmod(int(arch.removeprefix("sm_")), 10)
    running = [target for target in TARGETS.values() if target.runs_as_ptx(capability)]
    return max(running, key=lambda target: target.compute_capability, default=None)


def find_target(arch: str) -> Target:
    """The target called `arch`, which may also be spelled as ptxas spells it."""
    for target in TARGETS.values():
        if arch in (target.name, target.ptx_arch, target.ptx_arch.replace("f", "a")):
            return target
    raise error(Code.ARCHITECTURE, f"cannot compile for architecture {arch!r}", help=f"use {', '.join(TARGETS)}")
