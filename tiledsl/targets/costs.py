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
    interval: float = 0.202
    waiting: float = 0.174
    plain_interval: float = 0.303

    # A warpgroup's critical path, with and without its dots, and when another block shares the SM.
    alone: float = 0.0613
    own: float = 0.711
    crowded: float = 0.0356
    plain_alone: float = 0.202
    plain_own: float = 0.0923

    # Instruction issue. Dots by FMA count the elements that they read from shared memory.
    alu: float = 0.239
    special: float = 0.702
    fma_read: float = 0.911

    # The tensor cores, and what delays them: arithmetic, each dot's start, operand reads, and bytes copied.
    tensor: float = 0.453
    vector: float = 0.0383
    exposed: float = 0.0915
    dot: float = 1.22
    shared: float = 0.105
    copy: float = 0.000296

    # Load latency, per iteration or per byte of one, divided by the slots that run ahead.
    latency: float = 251
    multicast_latency: float = 287
    byte_latency: float = 0.00793

    # Bytes that TMA and threads request, each with what poor alignment adds, and rows of a box out of bounds.
    tma_copy: float = 0.00483
    misaligned: float = 0.00814
    thread_copy: float = 0.0145
    unvectorized: float = 0.00863
    outside: float = 1.36

    # Prologues and epilogues: cycles of work and of stalls, and counts of tiles, blocks, masked elements and loops.
    straight: float = 0.00788
    stall: float = 1.01
    drain: float = 0.377
    tile: float = 57
    block: float = 33.8
    mask: float = 0.0114
    loop: float = 23.9
    awaited_byte: float = 0.023
    unstaged_byte: float = 0.0132
    plain_straight: float = 0.691
    plain_stall: float = 0.4
    plain_tile: float = 27.9
    plain_block: float = 44.4

    # Bytes of the whole GPU: of cache lines from L2, of stores, and of compulsory and capacity misses.
    line: float = 5.47e-05
    written_byte: float = 0.000197
    memory_byte: float = 0.000315
    reread: float = 0.000482

    # Once for a launch: itself, blocks that keep the next launch off the SMs, clusters, and the first and last tile.
    launch: float = 1520
    exclusive: float = 330
    multicast: float = 756
    ramp: float = 0.763
    tail: float = 0.378
    plain_launch: float = 257
    plain_tail: float = 0.194

    # Split-K within a cluster and through a workspace: once, and per byte of partial sums.
    reduction: float = 649
    remote_byte: float = 0.0848
    workspace: float = 2550
    workspace_byte: float = 0.0155
