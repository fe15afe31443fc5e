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
    """Nanoseconds per unit of work in the cost model, fitted by `python -m benchmarks.cost_model --fit`.

    Work is that of the busiest SM, in cycles unless a comment names another unit. Loops and kernels without dots have
    terms of their own, which start with `plain_`.
    """

    # A loop's initiation interval: its resource bound, and what the solved schedule adds.
    interval: float = 0.241
    waiting: float = 0.172
    plain_interval: float = 0.302

    # A warpgroup's critical path, with and without its dots, and when another block shares the SM.
    alone: float = 0.054
    own: float = 0.697
    crowded: float = 0.0373
    plain_alone: float = 0.202
    plain_own: float = 0.0923

    # Instruction issue. Dots by FMA count the elements that they read from shared memory.
    alu: float = 0.245
    special: float = 0.698
    fma_read: float = 0.911

    # The tensor cores, and what delays them: arithmetic, each dot's start, operand reads, and bytes copied.
    tensor: float = 0.46
    vector: float = 0.024
    exposed: float = 0.0898
    dot: float = 1.09
    shared: float = 0.102
    copy: float = 0.000355

    # Load latency, per iteration or per byte of one, divided by the slots that run ahead.
    latency: float = 293
    multicast_latency: float = 293
    byte_latency: float = 0.00732

    # Bytes into the SM by TMA and by threads, each with what poor alignment adds, and rows of a box out of bounds.
    ingress: float = 0.00122
    misaligned: float = 0.0124
    thread_copy: float = 0.0134
    unvectorized: float = 0.00979
    outside: float = 1.97

    # Prologues and epilogues: cycles of work and of stalls, and counts of tiles, blocks, masked elements and loops.
    straight: float = 0.00774
    stall: float = 0.964
    drain: float = 0.373
    tile: float = 68
    block: float = 52
    mask: float = 0.0107
    loop: float = 33.1
    awaited_byte: float = 0.0226
    plain_straight: float = 0.709
    plain_stall: float = 0.389
    plain_tile: float = 28
    plain_block: float = 44.5

    # Bytes of the whole GPU: of cache lines from L2, of stores, and of compulsory and capacity misses.
    line: float = 6.07e-05
    written_byte: float = 0.000191
    memory_byte: float = 0.000316
    reread: float = 3.85e-05

    # Once for a launch: itself, blocks that keep the next launch off the SMs, clusters, and the first and last tile.
    launch: float = 1630
    exclusive: float = 327
    multicast: float = 547
    ramp: float = 0.702
    tail: float = 0.393
    plain_launch: float = 303
    plain_tail: float = 0.196

    # Split-K within a cluster and through a workspace: once, and per byte of partial sums.
    reduction: float = 545
    remote_byte: float = 0.0873
    workspace: float = 2560
    workspace_byte: float = 0.0155
