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
    interval: float = 0.246
    waiting: float = 0.179
    plain_interval: float = 0.257

    # A warpgroup's critical path, with and without its dots, and a wait for each dot of a loop that has several.
    alone: float = 0.228
    own: float = 0.331
    chained_dot: float = 69.4
    plain_alone: float = 0.181
    plain_own: float = 0.0908

    # Instruction issue. Dots by FMA count the elements that they read from shared memory.
    alu: float = 0.462
    special: float = 0.431
    fma_read: float = 0.841

    # The tensor cores, and what delays them: a second block, arithmetic, each dot's start, reads and copies.
    tensor: float = 0.462
    crowded: float = 0.105
    crowded_cluster: float = 0.143
    vector: float = 0.0963
    half_rate: float = 0.692
    exposed: float = 0.0579
    dot: float = 3.86
    shared: float = 0.104
    copy: float = 0.00031

    # Load latency, per iteration or per byte of one, divided by the slots that run ahead.
    latency: float = 54.7
    multicast_latency: float = 390
    byte_latency: float = 0.011

    # Bytes that TMA and threads request, each with what poor alignment adds, and rows of a box out of bounds.
    tma_copy: float = 0.00429
    misaligned: float = 0.00532
    thread_copy: float = 0.0131
    unvectorized: float = 0.0121
    cut_row: float = 2.1
    outside: float = 1.54

    # Prologues and epilogues: cycles of work and of stalls, and counts of tiles, blocks, masked elements and loops.
    straight: float = 0.00661
    stall: float = 0.131
    drain: float = 0.529
    tile: float = 185
    block: float = 26.1
    mask: float = 0.0149
    loop: float = 15.9
    awaited_byte: float = 0.0163
    unstaged_byte: float = 0.0156
    plain_straight: float = 0.707
    plain_stall: float = 0.347
    plain_tile: float = 26.8
    plain_block: float = 41.3

    # Bytes of the whole GPU: L2's cache lines, misaligned rows, stores, and compulsory and capacity misses.
    line: float = 5.16e-05
    partial_sector: float = 3.53e-05
    written_byte: float = 0.000137
    memory_byte: float = 0.000316
    reread: float = 0.000435

    # Once for a launch: itself, blocks that keep the next launch off the SMs, clusters, and the first and last tile.
    launch: float = 1530
    exclusive: float = 404
    multicast: float = 590
    ramp: float = 0.752
    tail: float = 0.462
    plain_launch: float = 369
    plain_tail: float = 0.21

    # Split-K within a cluster and through a workspace: once, and per byte of partial sums.
    reduction: float = 619
    remote_byte: float = 0.0867
    workspace: float = 2580
    workspace_byte: float = 0.0156
