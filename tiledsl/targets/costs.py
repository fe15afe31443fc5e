"""What the scheduler assumes of a target's speed. The defaults are the H100's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Work that one SM finishes in a cycle."""

    tensor_flop: int = 4096
    """On 16-bit operands; it scales inversely with their width."""
    alu_lanes: int = 128
    special_results: int = 16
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
    """Nanoseconds per unit of an SM's work in the cost model, fitted by `python -m benchmarks calibrate`."""

    interval: float = 0.567
    waiting: float = 0.18
    """A cycle of the bound on a loop's initiation interval, and one that the solved interval adds to it."""
    alone: float = 0.501
    own: float = 0.269
    dot: float = 7.8
    """A cycle of a loop as one warpgroup alone would run it, a cycle of its arithmetic, and a dot that it issues."""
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
    """A byte from or to global memory, for the whole GPU."""
