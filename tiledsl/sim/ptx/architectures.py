"""The instructions that a module's `.target` rules out, from the "Target ISA notes" of the PTX manual."""

import re
from functools import cache

from .errors import EmulationError

_LEAST = {
    r"\b(e4m3|e5m2)": 89,
    r"^(cp\.async\.bulk|cp\.reduce|stmatrix|elect|griddepcontrol|mapa|fence\.proxy\.async|fence\.mbarrier_init)": 90,
    r"^mbarrier.*\.(try_wait|expect_tx|complete_tx|relaxed)": 90,
    r"\bcluster\b": 90,
    r"^(add|sub|mul|setp|set|ex2|tanh|atom|red)\..*\bbf16": 90,
    r"^(atom|red)\..*\.v\d": 90,
    r"^(add|sub|fma)\..*f32\.b?f16": 100,
    r"^clusterlaunchcontrol|\bf32x2|\bcta_group": 100,
}
"""Opcodes, and the first architecture that has them."""
_SPECIFIC = {
    r"^wgmma": ("sm_90a",),
    r"^setmaxnreg": ("sm_90a", "sm_100a", "sm_100f", "sm_120a", "sm_120f"),
    r"^tcgen05": ("sm_100a", "sm_100f"),
    r"^tcgen05.*kind::i8": ("sm_100a",),
    r"^mma.*block_scale": ("sm_120a", "sm_120f"),
}


@cache
def check_instruction(opcode: str, target: str) -> None:
    number = int(re.sub(r"\D", "", target))
    too_new = any(number < least and re.search(pattern, opcode) for pattern, least in _LEAST.items())
    if too_new or any(target not in only and re.search(pattern, opcode) for pattern, only in _SPECIFIC.items()):
        raise EmulationError("invalid", f"{target} has no `{opcode}`")
