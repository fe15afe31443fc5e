"""Ampere and Ada. The figures are NVIDIA's, for the A100, the RTX 3090 and the RTX 4090."""

from dataclasses import replace

from tiledsl.targets.costs import Rates
from tiledsl.targets.hopper import WGMMA
from tiledsl.targets.records import CopyAtom, Features, MemorySpace, MmaAtom, Target

MMA_SYNC = MmaAtom("mma.sync", ("float16", "bfloat16", "float32", "int8", "uint8"), 1, 8, 16, runs_layouts_of=WGMMA)
MMA_SYNC_FP8 = replace(MMA_SYNC, dtypes=(*MMA_SYNC.dtypes, "float8_e4m3fn", "float8_e5m2"))
CP_ASYNC = CopyAtom("cp.async")
GEFORCE_SHARED = MemorySpace(99 << 10)
GEFORCE_RATES = Rates(tensor_flop=512, copy_bytes=32)
"""GeForce GPUs accumulate in float32 at half the rate of the workstation GPUs that share their chips."""

SM_80 = Target(
    "sm_80", "sm_80", 83, (8, 0), 108, 40 << 20, MemorySpace(163 << 10), MMA_SYNC, CP_ASYNC, rates=Rates(2048, 64)
)
SM_86 = Target("sm_86", "sm_86", 83, (8, 6), 82, 6 << 20, GEFORCE_SHARED, MMA_SYNC, CP_ASYNC, rates=GEFORCE_RATES)
SM_89 = Target(
    "sm_89",
    "sm_89",
    84,
    (8, 9),
    128,
    72 << 20,
    GEFORCE_SHARED,
    MMA_SYNC_FP8,
    CP_ASYNC,
    features=Features(fp8=True),
    rates=GEFORCE_RATES,
)
