"""Blackwell, with Hopper's copies and Ada's `mma.sync`. The figures are NVIDIA's, for the B200 and the RTX 5090.

The rate and latency of `tcgen05` are from SemiAnalysis, "Dissecting Nvidia Blackwell".
"""

from dataclasses import replace

from tiledsl.targets.ampere import GEFORCE_RATES, GEFORCE_SHARED, MMA_SYNC_FP8
from tiledsl.targets.costs import Rates
from tiledsl.targets.hopper import ROLES, TMA
from tiledsl.targets.records import WARPGROUP, Features, MemorySpace, MmaAtom, Target, TensorMemory

_SM_120_FEATURES = Features(
    setmaxnreg=True, try_wait=True, stmatrix=True, fp8=True, bf16_arithmetic=True, vector_atomics=True, pdl=True
)
_SM_100_FEATURES = replace(_SM_120_FEATURES, clusters=True)

TCGEN05 = MmaAtom(
    "tcgen05",
    ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"),  # `sm_100f` has no `kind::i8`.
    WARPGROUP,
    max_columns=256,
    column_share=16,
    columns=16,
    is_async=True,
    reads_shared=True,
    takes_scales=True,
    teams=2,
)

# `mma.sync` is assumed to reach the A100's rate per cycle on the B200.
SM_100 = Target(
    "sm_100",
    "sm_100f",
    88,
    (10, 0),
    148,
    126 << 20,
    MemorySpace(227 << 10),
    MMA_SYNC_FP8,
    TMA,
    ROLES,
    _SM_100_FEATURES,
    rates=Rates(2048),
    tensor_memory=TensorMemory(TCGEN05, 8192),
)
SM_120 = Target(
    "sm_120",
    "sm_120f",
    88,
    (12, 0),
    170,
    96 << 20,
    GEFORCE_SHARED,
    replace(MMA_SYNC_FP8, takes_scales=True),
    TMA,
    ROLES,
    _SM_120_FEATURES,
    rates=GEFORCE_RATES,
)
