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
    tensor_memory_bytes: int = 512
    """Between registers and tensor memory. No trustworthy figure is published, so this assumes a word for each lane."""


@dataclass(frozen=True)
class Latencies:
    """In cycles. Unless one says otherwise, these are the model's assumptions."""

    dot_issue: int = 16
    dot: int = 64
    commit: int = 136
    """From issuing a dot into tensor memory until a wait for it ends, beyond its own time. Measured on a B200."""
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
    interval: float = 0.255
    waiting: float = 0.195
    plain_interval: float = 0.262

    # A warpgroup's critical path, with and without its dots, and a wait for each dot of a loop that has several.
    alone: float = 0.221
    own: float = 0.398
    chained_dot: float = 58.7
    plain_alone: float = 0.18
    plain_own: float = 0.0907

    # Instruction issue. Dots by FMA count the elements that they read from shared memory.
    alu: float = 0.494
    special: float = 0.494
    fma_read: float = 0.826

    # The tensor cores, and what delays them: a second block, arithmetic, each dot's start, reads and copies.
    tensor: float = 0.451
    crowded: float = 0.064
    crowded_cluster: float = 0.178
    vector: float = 0.0261
    half_rate: float = 0.924
    exposed: float = 0.0502
    dot: float = 2.1
    shared: float = 0.125
    copy: float = 0.000252

    # Load latency, per iteration or per byte of one, divided by the slots that run ahead.
    latency: float = 16.2
    multicast_latency: float = 465
    byte_latency: float = 0.00997
    # Each scalar load in the chain that a loader must finish before an iteration's first copy.
    lookup: float = 450

    # Bytes that TMA and threads request, each with what poor alignment adds, and rows of a box out of bounds.
    tma_copy: float = 0.00425
    misaligned: float = 0.00551
    thread_copy: float = 0.0145
    unvectorized: float = 0.0106
    cut_row: float = 1.71
    outside: float = 1.55

    # Prologues and epilogues: cycles of work and of stalls, and counts of tiles, blocks, masked elements and loops.
    straight: float = 0.00412
    stall: float = 0.0495
    drain: float = 0.402
    tile: float = 239
    block: float = 12.9
    mask: float = 0.0283
    loop: float = 53.2
    awaited_byte: float = 0.0111
    unstaged_byte: float = 0.0159
    plain_straight: float = 0.645
    plain_stall: float = 0.35
    plain_tile: float = 26.4
    plain_block: float = 40.4

    # Bytes of the whole GPU: L2's cache lines, misaligned rows, stores, and compulsory and capacity misses.
    line: float = 5.18e-05
    partial_sector: float = 3.56e-05
    written_byte: float = 0.000143
    memory_byte: float = 0.000316
    reread: float = 0.000433
    # Compulsory misses that several blocks share without multicast, so that both halves of L2 take a copy.
    common_byte: float = 3.2e-05

    # Once for a launch: itself, blocks that keep the next launch off the SMs, clusters, and the first and last tile.
    launch: float = 1580
    exclusive: float = 349
    multicast: float = 564
    ramp: float = 0.695
    tail: float = 0.364
    plain_launch: float = 359
    plain_tail: float = 0.191

    # Split-K within a cluster and through a workspace: once, and per byte of partial sums.
    reduction: float = 540
    remote_byte: float = 0.0923
    workspace: float = 2630
    workspace_byte: float = 0.0155
