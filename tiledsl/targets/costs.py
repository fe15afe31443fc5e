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
    interval: float = 0.231
    waiting: float = 0.166
    plain_interval: float = 0.25

    # A warpgroup's critical path, with and without its dots.
    alone: float = 0.0923
    own: float = 0.68
    plain_alone: float = 0.183
    plain_own: float = 0.0909

    # Instruction issue. Dots by FMA count the elements that they read from shared memory.
    alu: float = 0.201
    special: float = 0.722
    fma_read: float = 0.925

    # The tensor cores, and what delays them: a second block, arithmetic, each dot's start, reads and copies.
    tensor: float = 0.436
    crowded: float = 0.131
    crowded_cluster: float = 0.0951
    vector: float = 0.0428
    exposed: float = 0.0914
    dot: float = 1.1
    shared: float = 0.1
    copy: float = 0.00114

    # Load latency, per iteration or per byte of one, divided by the slots that run ahead.
    latency: float = 125
    multicast_latency: float = 323
    byte_latency: float = 0.00973

    # Bytes that TMA and threads request, each with what poor alignment adds, and rows of a box out of bounds.
    tma_copy: float = 0.00346
    misaligned: float = 0.00498
    thread_copy: float = 0.0137
    unvectorized: float = 0.0109
    cut_row: float = 2.12
    outside: float = 1.67

    # Prologues and epilogues: cycles of work and of stalls, and counts of tiles, blocks, masked elements and loops.
    straight: float = 0.00794
    stall: float = 1.02
    drain: float = 0.41
    tile: float = 50.8
    block: float = 48.9
    mask: float = 0.0129
    loop: float = 20.5
    awaited_byte: float = 0.0219
    unstaged_byte: float = 0.0138
    plain_straight: float = 0.761
    plain_stall: float = 0.391
    plain_tile: float = 27.7
    plain_block: float = 43.8

    # Bytes of the whole GPU: L2's cache lines, misaligned rows, stores, and compulsory and capacity misses.
    line: float = 4.98e-05
    partial_sector: float = 4.52e-05
    written_byte: float = 0.000196
    memory_byte: float = 0.000316
    reread: float = 0.000504

    # Once for a launch: itself, blocks that keep the next launch off the SMs, clusters, and the first and last tile.
    launch: float = 1510
    exclusive: float = 404
    multicast: float = 692
    ramp: float = 0.716
    tail: float = 0.365
    plain_launch: float = 269
    plain_tail: float = 0.199

    # Split-K within a cluster and through a workspace: once, and per byte of partial sums.
    reduction: float = 611
    remote_byte: float = 0.0864
    workspace: float = 2460
    workspace_byte: float = 0.0155
