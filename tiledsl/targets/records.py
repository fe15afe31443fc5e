"""The records that describe a GPU. Passes query these, and never a target's name."""

from __future__ import annotations

from dataclasses import dataclass, field

from tiledsl.targets.costs import Coefficients, Latencies, Rates

WARP = 32
WARPGROUP = 4
"""Warps, one on each of an SM's four schedulers. `setmaxnreg` moves registers between warpgroups."""
LINE_BYTES = 128
"""Of a cache line."""
SECTOR_BYTES = 32
"""The part of one that L2 moves."""
VECTOR_BYTES = 16
"""The widest access of one thread, and the alignment that TMA and `cp.async` need."""
_GPC_SMS = 16
_TEGRA = ((8, 7), (10, 1))


@dataclass(frozen=True)
class MmaAtom:
    """A tensor-core instruction. A team of `warps` issues it, on `rows` rows and `k_bytes` of K."""

    name: str
    """Selects its lowering in `codegen_ptx/dot.py`."""
    dtypes: tuple[str, ...]
    """Of its operands. float32 stands for tf32."""
    warps: int
    max_columns: int
    column_share: int
    """Where teams divide a dot's columns, each takes a multiple of this."""
    integer_columns: int = 8
    columns: int = 8
    """Its N is a multiple of this, or of `integer_columns` for integer operands."""
    warp_rows: int = 16
    k_bytes: int = 32
    transposed_bits: int = 16
    """Only operands of this width may be MN-major in shared memory. Others must be K-major."""
    promotion_steps: int = 4
    """fp8 dots accumulate with fewer bits than float32 has, so sums move to registers after this many steps."""
    is_async: bool = False
    reads_shared: bool = False
    """It reads operands from shared memory itself. Otherwise each warp loads its own with `ldmatrix`."""
    takes_scales: bool = False
    """It has block-scaled forms."""
    takes_sparse: bool = False
    """It has forms whose `a` has 2:4 sparsity."""
    teams: int = 1
    """So many teams' rows make one instruction, which takes as long with fewer."""
    runs_layouts_of: MmaAtom | None = None
    """Another atom whose accumulator layouts it can take, so that IR scheduled for that one still compiles."""

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows


@dataclass(frozen=True)
class CopyAtom:
    """An asynchronous copy between global and shared memory.

    The limits default to TMA's, so that buffers are laid out alike on every target.
    """

    name: str
    is_bulk: bool = False
    """One thread copies a whole box through a tensor map, in the async proxy, and an mbarrier counts its bytes."""
    adds: tuple[str, ...] = ()
    """The dtypes that it can add to global memory atomically."""
    samples: bool = False
    """It has traversal strides and an im2col mode."""
    max_box: int = 256
    max_rank: int = 5


@dataclass(frozen=True)
class MemorySpace:
    """On-chip memory, which the blocks on an SM divide among them."""

    bytes: int
    """The most that one block may use."""
    reserved: int = 1024
    """What the driver keeps for each block."""
    swizzles: tuple[int, ...] = (128, 64, 32)
    """The widths in bytes of the swizzles that copies and MMAs understand, best first."""

    def bytes_for(self, blocks: int) -> int:
        """What each of `blocks` blocks on one SM may use."""
        return (self.bytes + self.reserved) // blocks - self.reserved


@dataclass(frozen=True)
class TensorMemory:
    """Memory for accumulators, of `lanes` by `columns` words, and the MMA that one thread issues into it."""

    mma: MmaAtom
    """Its teams are the warpgroups that read the accumulators."""
    tensor_flop: int
    """As in `Rates`."""
    lanes: int = 128
    columns: int = 512
    least_columns: int = 32
    """An allocation is a power of two from this on."""


@dataclass(frozen=True)
class RegisterFile:
    """Counted in 32-bit registers."""

    size: int = 65536
    per_thread: int = 255
    least: int = 24
    step: int = 8
    """A thread's budget is at least `least`, and a multiple of this."""
    overhead: int = 16
    """What a thread spends on addresses and counters rather than on tiles."""


@dataclass(frozen=True)
class ProducerRole:
    """Warps that fill pipelines for the consumers, which get the registers that producers leave."""

    name: str
    warps: int
    registers: int
    cautious_registers: int
    """The budget of a second attempt, after ptxas has spilled."""


@dataclass(frozen=True)
class Roles:
    """The producers that warp specialization may use."""

    thread_loader: ProducerRole = ProducerRole("loader", WARPGROUP, 56, 88)
    """Its threads copy tiles with `cp.async`."""
    helper: ProducerRole = ProducerRole("helper", WARPGROUP, 104, 104)
    """It computes operands from loads, as in dequantization."""
    bulk_loader: ProducerRole | None = None
    """One of its threads issues bulk copies."""
    issuer: ProducerRole = ProducerRole("issuer", 1, 56, 88)
    """One of its threads issues the dots into tensor memory."""
    ragged_loader: ProducerRole | None = None
    """The same, with a fallback for the tiles that no tensor map describes."""


@dataclass(frozen=True)
class Features:
    """Instructions beyond Ampere's. Each is off unless a target names it."""

    clusters: bool = False
    """With multicast and distributed shared memory."""
    setmaxnreg: bool = False
    try_wait: bool = False
    """`mbarrier.try_wait`, which suspends a thread instead of spinning."""
    stmatrix: bool = False
    fp8: bool = False
    """Conversions to and from it."""
    bf16_arithmetic: bool = False
    """Other than `fma`, and atomic addition too."""
    vector_atomics: bool = False
    """Adding up to 16 bytes of floats with one `red`."""
    pdl: bool = False
    """Programmatic dependent launch: `griddepcontrol`."""


@dataclass(frozen=True)
class Target:
    name: str
    ptx_arch: str
    """With `a` it runs on that architecture alone, and with `f` on the later ones of its family too."""
    ptx_version: int
    compute_capability: tuple[int, int]
    sm_count: int
    """Of the usual GPU. Plans assume it; launches ask the device."""
    l2_bytes: int
    shared: MemorySpace
    mma: MmaAtom
    copy: CopyAtom
    roles: Roles = Roles()
    features: Features = Features()
    gpcs: tuple[int, ...] = ()
    """The SMs that clusters can use in each GPC of the usual GPU. They differ from card to card."""
    registers: RegisterFile = RegisterFile()
    max_warps: int = 32
    named_barriers: int = 16
    rates: Rates = field(default_factory=Rates)
    latencies: Latencies = field(default_factory=Latencies)
    coefficients: Coefficients = field(default_factory=Coefficients)
    tensor_memory: TensorMemory | None = None

    def runs_as_ptx(self, capability: tuple[int, int]) -> bool:
        """PTX runs on later GPUs too, unless it is for one architecture (`sm_90a`) or one family (`sm_100f`)."""
        own, shared = self.compute_capability, {"a": 2, "f": 1}.get(self.ptx_arch[-1], 0)
        return own <= capability and own[:shared] == capability[:shared]

    def runs_as_cubin(self, capability: tuple[int, int]) -> bool:
        """A cubin runs only within its generation, and not on that generation's Tegra chips."""
        is_compatible = self.compute_capability[0] == capability[0] and capability not in _TEGRA
        return is_compatible and self.runs_as_ptx(capability)

    def cluster_sms(self, sm_count: int | None = None) -> tuple[int, ...]:
        """The SMs that clusters of 1, 2, ... blocks fill, with one block on each. A cluster lies within a GPC."""
        count = sm_count or self.sm_count
        gpcs = self.gpcs if count == sum(self.gpcs) else (_GPC_SMS,) * (count // _GPC_SMS) + (count % _GPC_SMS,)
        return tuple(max(sum(each // blocks for each in gpcs), 1) * blocks for blocks in range(1, _GPC_SMS + 1))
