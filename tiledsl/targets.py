"""One description for each GPU architecture: its limits, and the rates that the scheduler plans with."""

from dataclasses import dataclass

from tiledsl.diagnostics import Code, error

WARP = 32
WARPGROUP = 4
"""Warps that issue a wgmma together, and that `setmaxnreg` moves registers between."""
VECTOR_BYTES = 16
"""The widest access of one thread, and the alignment that TMA and `cp.async` need."""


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
class Prices:
    """Nanoseconds for each unit of an SM's work in the outer model, as `python -m benchmarks calibrate` fits them."""

    interval: float = 0.567
    """A cycle of a loop's interval."""
    alone: float = 0.501
    own: float = 0.269
    dot: float = 7.8
    """A cycle of a trip as one warpgroup alone would run it, a cycle of its arithmetic, and a dot that it issues."""
    tensor: float = 0.513
    vector: float = 0.406
    copy: float = 6e-05
    """A cycle of the tensor cores, a cycle of arithmetic, and a byte from L2. They add, since they share power."""
    copy_limit: float = 0.0111
    """The same byte, when nothing else limits the rate."""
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
class Target:
    name: str
    ptx_arch: str
    ptx_version: int
    compute_capability: tuple[int, int]
    sm_count: int
    """Of the usual card. Plans assume it; launches ask the device."""
    shared_bytes: int
    """The most that one block may use."""
    l2_bytes: int
    registers: int = 65536
    max_thread_registers: int = 255
    register_overhead: int = 16
    """Registers that a thread spends on addresses and counters rather than on tiles."""
    max_warps: int = 32
    named_barriers: int = 16
    rates: Rates = Rates()
    latencies: Latencies = Latencies()
    prices: Prices = Prices()

    def shared_bytes_for(self, blocks: int) -> int:
        """What each of `blocks` blocks on one SM may use. The driver keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks - 1024


SM_90 = Target("sm_90", "sm_90a", 83, (9, 0), sm_count=132, shared_bytes=232448, l2_bytes=50 << 20)
TARGETS = {SM_90.name: SM_90}
DEFAULT_ARCH = SM_90.name


def find_target(arch: str) -> Target:
    """The target called `arch`, which may also be spelled as ptxas spells it."""
    for target in TARGETS.values():
        if arch in (target.name, target.ptx_arch):
            return target
    raise error(Code.ARCHITECTURE, f"cannot compile for architecture {arch!r}", help=f"use {', '.join(TARGETS)}")
