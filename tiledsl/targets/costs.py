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
    plain_interval: float = 0.567
    alone: float = 0.501
    own: float = 0.269
    dot: float = 30
    plain_alone: float = 0.3
    tensor: float = 0.513
    vector: float = 0.406
    copy: float = 6e-05
    latency: float = 177
    multicast_latency: float = 263
    byte_latency: float = 0.0126
    ingress: float = 0.007
    thread_copy: float = 0.011
    misaligned: float = 0.005
    atomic_byte: float = 0.0002
    outside: float = 4.5
    straight: float = 0.951
    stall: float = 0.951
    ragged: float = 0.14
    tile: float = 73
    block: float = 500
    line: float = 1.1e-4
    memory_byte: float = 0.00033
    reread: float = 0.00033
    launch: float = 1500
    exclusive: float = 320
    multicast: float = 600
    tail: float = 0.1
    reduction: float = 600
    remote_byte: float = 0.05
    workspace: float = 3000
    workspace_byte: float = 0.02
