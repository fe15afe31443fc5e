"""Hopper. The figures are NVIDIA's, for the H100 SXM."""

from tiledsl.targets.records import WARPGROUP, CopyAtom, Features, MemorySpace, MmaAtom, ProducerRole, Roles, Target

WGMMA = MmaAtom(
    "wgmma",
    ("float16", "bfloat16", "float32", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"),
    WARPGROUP,
    max_columns=256,
    column_share=64,  # A share must start at a swizzled panel of `b`, whichever way that lies.
    integer_columns=16,  # Every multiple of 8 exists only up to 32.
    is_async=True,
    reads_shared=True,
    takes_sparse=True,
)
TMA = CopyAtom("TMA", is_bulk=True, samples=True, adds=("float16", "bfloat16", "float32", "int32", "uint32", "uint64"))
ROLES = Roles(bulk_loader=ProducerRole("loader", 1, 24, 40), ragged_loader=ProducerRole("loader", 1, 40, 56))
FEATURES = Features(
    clusters=True,
    setmaxnreg=True,
    try_wait=True,
    stmatrix=True,
    fp8=True,
    bf16_arithmetic=True,
    vector_atomics=True,
    pdl=True,
)

GPCS = (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2)
"""As the driver's cluster occupancy shows them on one card: it runs 30 clusters of 4, 15 of 8 or 7 of 16 at once."""

SM_90 = Target("sm_90", "sm_90a", 86, (9, 0), 132, 50 << 20, MemorySpace(227 << 10), WGMMA, TMA, ROLES, FEATURES, GPCS)
