"""One description for each GPU architecture: its limits, and the rates that the scheduler plans with."""

import functools
from dataclasses import dataclass, fields, replace

from tiledsl.diagnostics import Code, error

WARP = 32
WARPGROUP = 4
"""Warps that issue a wgmma together, and that `setmaxnreg` moves registers between."""
VECTOR_BYTES = 16
"""The widest access of one thread, and the alignment that TMA and `cp.async` need."""
_TEGRA = ((8, 7), (10, 1))


@dataclass(frozen=True)
class Rates:
    """Work that one SM finishes in a cycle."""

    tensor_flop: int = 4096
    """On 16-bit operands; it scales inversely with their width."""
    alu_lanes: int = 128
    special_results: int = 16
    conversions: int = 64
    shared_bytes: int = 128
    copy_bytes: int = 64


@dataclass(frozen=True)
class Latencies:
    """In cycles. These are the model's assumptions, not measurements."""

    dot_issue: int = 16
    dot: int = 64
    barrier: int = 32
    handover: int = 256
    """From one warp's write of a slot until all may read it, given that warps drift apart."""
    copy_issue: int = 16
    copy: int = 1024
    load: int = 600


@dataclass(frozen=True)
class Coefficients:
    """Nanoseconds for each unit of an SM's work in the outer model, as `python -m benchmarks calibrate` fits them."""

    interval: float = 0.567
    waiting: float = 0.18
    """A cycle of the bound on a loop's interval, and one that the solved interval adds to it."""
    alone: float = 0.501
    own: float = 0.269
    dot: float = 7.8
    """A cycle of a trip as one warpgroup alone would run it, a cycle of its arithmetic, and a dot that it issues."""
    tensor: float = 0.513
    vector: float = 0.406
    copy: float = 6e-05
    """A cycle of the tensor cores, a cycle of arithmetic, and a byte from L2. They add, since they share power."""
    copy_limit: float = 0.0111
    """The same byte, when nothing else limits the rate. One in a row of less than a cache line counts for more."""
    straight: float = 0.951
    """A cycle outside the steady state of a loop."""
    ragged: float = 0.14
    """A byte of a tile that TMA cannot load."""
    tile: float = 73
    """An iteration of the grid."""
    block: float = 781
    launch: float = 1560
    memory_byte: float = 0.00034
    """A byte from or to global memory, for the whole card."""


@dataclass(frozen=True)
class Features:
    """What a GPU has beyond Ampere's `mma.sync`, `ldmatrix`, `cp.async` and mbarriers. Passes ask here, not by name."""

    wgmma: bool = False
    """wgmma, which reads shared memory and runs in the background."""
    tma: bool = False
    """With the mbarriers that count bytes, and the fences of the asynchronous proxy."""
    clusters: bool = False
    """With multicast."""
    setmaxnreg: bool = False
    """`setmaxnreg`."""
    try_wait: bool = False
    """`mbarrier.try_wait`."""
    stmatrix: bool = False
    fp8: bool = False
    """Products and conversions."""
    bf16_arithmetic: bool = False
    """Other than `fma`, and atomic addition too."""
    vector_atomics: bool = False
    """Adding up to 16 bytes of floats with one `red`."""
    pdl: bool = False
    """`griddepcontrol`."""


@dataclass(frozen=True)
class Target:
    name: str
    ptx_arch: str
    """With `a` it runs on that architecture alone, and with `f` on the later ones of its family too."""
    ptx_version: int
    compute_capability: tuple[int, int]
    sm_count: int
    """Of the usual card. Plans assume it; launches ask the device."""
    shared_bytes: int
    """The most that one block may use."""
    l2_bytes: int
    features: Features = Features()
    registers: int = 65536
    max_thread_registers: int = 255
    register_overhead: int = 16
    """Registers that a thread spends on addresses and counters rather than on tiles."""
    max_warps: int = 32
    named_barriers: int = 16
    rates: Rates = Rates()
    latencies: Latencies = Latencies()
    prices: Coefficients = Coefficients()

    def runs_as_ptx(self, capability: tuple[int, int]) -> bool:
        """PTX runs on later cards too, unless it is for one architecture (`sm_90a`) or one family (`sm_100f`)."""
        own, shared = self.compute_capability, {"a": 2, "f": 1}.get(self.ptx_arch[-1], 0)
        return own <= capability and own[:shared] == capability[:shared]

    def runs_as_cubin(self, capability: tuple[int, int]) -> bool:
        """A cubin runs only within its generation, and not on that generation's Tegra chips."""
        is_compatible = self.compute_capability[0] == capability[0] and capability not in _TEGRA
        return is_compatible and self.runs_as_ptx(capability)

    def sms_for(self, cluster: int, sm_count: int | None = None) -> int:
        """The SMs that clusters of this size can count on filling.

        Each lies within a group of SMs, and the groups differ between cards. Some H100s fill only 112 of 132.
        """
        count = sm_count or self.sm_count
        return max((count if cluster <= 2 else count * 6 // 7) // cluster, 1) * cluster

    def shared_bytes_for(self, blocks: int) -> int:
        """What each of `blocks` blocks on one SM may use. The driver keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks - 1024


_HOPPER = Features(**{feature.name: True for feature in fields(Features)})
_BLACKWELL = replace(_HOPPER, wgmma=False)
_CONSUMER_RATES = Rates(tensor_flop=512, copy_bytes=32)
"""GeForce cards add in float32 at half the rate of the workstation cards that share their chips."""

# The usual cards are the A100, RTX 3090, RTX 4090, H100 SXM, B200 and RTX 5090. Their figures are NVIDIA's, except that
# `mma.sync` is taken to reach the A100's rate for each cycle on the B200.
SM_80 = Target("sm_80", "sm_80", 83, (8, 0), 108, 163 << 10, 40 << 20, rates=Rates(2048, alu_lanes=64))
SM_86 = Target("sm_86", "sm_86", 83, (8, 6), 82, 99 << 10, 6 << 20, rates=_CONSUMER_RATES)
SM_89 = Target("sm_89", "sm_89", 84, (8, 9), 128, 99 << 10, 72 << 20, Features(fp8=True), rates=_CONSUMER_RATES)
SM_90 = Target("sm_90", "sm_90a", 86, (9, 0), 132, 227 << 10, 50 << 20, _HOPPER)
SM_100 = Target("sm_100", "sm_100f", 88, (10, 0), 148, 227 << 10, 126 << 20, _BLACKWELL, rates=Rates(2048))
SM_120 = Target(
    "sm_120",
    "sm_120f",
    88,
    (12, 0),
    170,
    99 << 10,
    96 << 20,
    replace(_BLACKWELL, clusters=False),
    rates=_CONSUMER_RATES,
)
TARGETS = {target.name: target for target in (SM_80, SM_86, SM_89, SM_90, SM_100, SM_120)}
DEFAULT_ARCH = SM_90.name


@functools.cache
def target_for_card(arch: str) -> Target | None:
    """The newest target whose code runs on a card, such as an `sm_103`."""
    capability = divmod(int(arch.removeprefix("sm_")), 10)
    running = [target for target in TARGETS.values() if target.runs_as_ptx(capability)]
    return max(running, key=lambda target: target.compute_capability, default=None)


def find_target(arch: str) -> Target:
    """The target called `arch`, which may also be spelled as ptxas spells it."""
    for target in TARGETS.values():
        if arch in (target.name, target.ptx_arch, target.ptx_arch.replace("f", "a")):
            return target
    raise error(Code.ARCHITECTURE, f"cannot compile for architecture {arch!r}", help=f"use {', '.join(TARGETS)}")
