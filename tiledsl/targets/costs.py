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
    interval: float = 0.229
    waiting: float = 0.173
    plain_interval: float = 0.302

    # A warpgroup's critical path, with and without its dots, and when another block shares the SM.
    alone: float = 0.0982
    own: float = 0.669
    crowded: float = 0.035
    plain_alone: float = 0.203
    plain_own: float = 0.0924

    # Instruction issue. Dots by FMA count the elements that they read from shared memory.
    alu: float = 0.261
    special: float = 0.692
    fma_read: float = 0.903

    # The tensor cores, and what delays them: arithmetic, each dot's start, operand reads, and bytes copied.
    tensor: float = 0.46
    vector: float = 0.0259
    exposed: float = 0.0879
    dot: float = 1.87
    shared: float = 0.102
    copy: float = 0.000319

    # Load latency, per iteration or per byte of one, divided by the slots that run ahead.
    latency: float = 265
    multicast_latency: float = 333
    byte_latency: float = 0.00752

    # Bytes that TMA and threads request, each with what poor alignment adds, and rows of a box out of bounds.
    tma_copy: float = 0.00462
    misaligned: float = 0.00836
    thread_copy: float = 0.0145
    unvectorized: float = 0.00869
    outside: float = 1.39

    # Prologues and epilogues: cycles of work and of stalls, and counts of tiles, blocks, masked elements and loops.
    straight: float = 0.00783
    stall: float = 0.999
    drain: float = 0.368
    tile: float = 60.5
    block: float = 34.3
    mask: float = 0.0111
    loop: float = 28
    awaited_byte: float = 0.0227
    unstaged_byte: float = 0.0129
    plain_straight: float = 0.685
    plain_stall: float = 0.395
    plain_tile: float = 27.8
    plain_block: float = 44

    # Bytes of the whole GPU: of cache lines from L2, of stores, and of compulsory and capacity misses.
    line: float = 5.75e-05
    written_byte: float = 0.000185
    memory_byte: float = 0.000315
    reread: float = 5.28e-05

    # Once for a launch: itself, blocks that keep the next launch off the SMs, clusters, and the first and last tile.
    launch: float = 1500
    exclusive: float = 323
    multicast: float = 679
    ramp: float = 0.773
    tail: float = 0.356
    plain_launch: float = 267
    plain_tail: float = 0.196

    # Split-K within a cluster and through a workspace: once, and per byte of partial sums.
    reduction: float = 642
    remote_byte: float = 0.0858
    workspace: float = 2600
    workspace_byte: float = 0.0156
