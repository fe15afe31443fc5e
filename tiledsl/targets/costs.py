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

    interval: float = 0.176
    waiting: float = 0.273
    plain_interval: float = 0.271
    alone: float = 0.214
    own: float = 0.566
    dot: float = 3.04
    plain_alone: float = 0.128
    tensor: float = 0.504
    vector: float = 0.0529
    copy: float = 0.00112
    latency: float = 217
    multicast_latency: float = 288
    byte_latency: float = 0.0094
    ingress: float = 0.000827
    thread_copy: float = 0.0157
    misaligned: float = 0.0193
    outside: float = 0.302
    straight: float = 0.00533
    stall: float = 0.492
    alu: float = 0.344
    special: float = 0.588
    exposed: float = 0.0928
    shared: float = 0.0877
    plain_own: float = 0.0903
    fma_read: float = 0.786
    drain: float = 0.584
    loop: float = 231
    awaited_byte: float = 0.0223
    mask: float = 0.014
    plain_straight: float = 0.826
    plain_stall: float = 0.273
    plain_tile: float = 28.5
    plain_block: float = 45.9
    plain_launch: float = 502
    plain_tail: float = 0.173
    written_byte: float = 0.000217
    tile: float = 22.9
    block: float = 85
    line: float = 8.29e-05
    memory_byte: float = 0.000345
    reread: float = 0.000184
    launch: float = 2130
    exclusive: float = 67.7
    multicast: float = 585
    tail: float = 0.891
    reduction: float = 421
    remote_byte: float = 0.0846
    workspace: float = 2720
    workspace_byte: float = 0.0163
