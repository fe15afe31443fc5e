"""The state of a running kernel: a launch has clusters, a cluster has blocks, and a block has warpgroups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

import numpy as np

from .barriers import BarrierPhase, MBarrier, WarpBarrier
from .errors import EmulationError
from .host_memory import Memory
from .in_flight import InFlight
from .lanes import LANE, THREAD, WARP_BITS, WIDTH, Array, Lanes, whole_warps
from .operands import UNSIGNED
from .program import Program, Registers
from .ranks import ClusterView, Rank
from .spaces import OFFSET_MASK, RANK_SHIFT, WINDOW_SHIFT, WINDOWS, Buffer, GlobalMemory, SharedMemory, Space
from .tensor_map import TensorMap
from .tensor_memory import TensorMemory, TensorOrder
from .vector_clocks import Accessor, Clocks, CommitGroups, Entry, site_of
from .waivers import Waiver

_SPACE_IN_WINDOW = {window: space for space, window in WINDOWS.items() if space != "const"}
_MULTIPROCESSORS = 132
_REGISTERS_PER_BLOCK = 65536


@dataclass
class Launch:
    program: Program
    memory: Memory
    parameters: Buffer
    tensor_maps: dict[int, TensorMap]  # by offset among the parameters
    data: Array  # the module's variables
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    random: Random
    eagerness: float  # the chance, at each turn, that a copy in flight completes
    cooperative: bool = False
    waivers: Waiver = Waiver.NONE
    rank: Rank | None = None  # if other ranks run beside it
    cta_group: int = 0  # of its tcgen05 instructions, once one has run
    unstarted: list[int] = field(default_factory=list)  # clusters, the next one last
    progress: int = 0  # grows when any thread moves on; stalled threads try again then
    changes: int = 0  # grows when memory or a barrier changes; spinning threads try again then
    time: int = 0

    def initial_registers(self, rank: int) -> Registers:
        registers = self.program.registers.copy()
        shared = rank << RANK_SHIFT
        bases = {"global": self.data.ctypes.data, "shared": shared, "dynamic": shared + self.program.dynamic_start}
        for (space, offset, width), register in self.program.addresses.items():
            registers[register] = np.full(WIDTH, (bases.get(space, 0) + offset) % (1 << 8 * width), UNSIGNED[width])
        return registers


class Cluster:
    def __init__(self, launch: Launch, index: int) -> None:
        self.launch, self.index = launch, index
        self.clocks = Clocks(launch.cluster, -(-launch.threads // 32))
        self.running = self.clocks.warps
        self.barrier = WarpBarrier("the cluster's barrier", self.clocks)
        self.completions: list[tuple[int, Callable[[], None]]] = []  # copies in flight, with the steps that began them
        self.published: dict[tuple[Space, int], Array] = {}  # the clocks that atomic writes have released
        self.ranks = ClusterView(launch.rank, index, self.clocks, launch.program) if launch.rank else None
        self.global_memory = self.new_view_of_memory() if launch.cooperative else None
        self.blocks = [Block(self, rank) for rank in range(launch.cluster)]

    def new_view_of_memory(self) -> GlobalMemory:
        return GlobalMemory(self.launch.memory, self.clocks, self.launch.program, self.ranks)

    @cached_property
    def salt(self) -> int:
        return self.launch.random.getrandbits(16)

    def block(self, rank: int) -> "Block":
        if not 0 <= rank < len(self.blocks):
            raise EmulationError("bounds", f"there is no block of rank {rank} in a cluster of {len(self.blocks)}")
        if not self.blocks[rank].running:
            raise EmulationError("race", f"an access to the shared memory of block rank {rank}, which has exited")
        return self.blocks[rank]


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        launch, clocks = cluster.launch, cluster.clocks
        self.cluster, self.rank = cluster, rank
        self.index = cluster.index * launch.cluster + rank
        self.running = clocks.warps_per_block
        self.shared = SharedMemory(launch.program.dynamic_start + launch.shared_bytes, clocks, launch.program)
        self.shared.shadow.fences_reads = Waiver.PROXY_FENCE_AFTER_READS not in launch.waivers
        self.global_memory = cluster.global_memory or cluster.new_view_of_memory()
        self.barriers: dict[int, WarpBarrier] = {}
        self.mbarriers: dict[int, MBarrier] = {}
        self.visitors: dict[int, int] = {}  # by agent, the stamp of its last DSMEM access to this block
        self.copies_in_flight: list[int] = []  # the steps that began copies into this block
        self.spare_registers = 0  # for each thread of a warpgroup
        self.warpgroups = [Warpgroup(self, index) for index in range(-(-launch.threads // WIDTH))]

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.cluster.clocks, self.cluster.launch.program, self.cluster.salt)

    def outlive(self, agent: int, stamp: int) -> None:
        self.visitors[agent] = max(stamp, self.visitors.get(agent, 0))

    def warp_exited(self, warp: int) -> None:
        cluster, clocks = self.cluster, self.cluster.clocks
        self.running -= 1
        cluster.running -= 1
        cluster.barrier.leave(warp, cluster.running)
        for barrier in self.barriers.values():
            barrier.leave(warp, self.running)
        if self.running:
            return
        known = clocks.table[self.rank * clocks.warps_per_block :][: clocks.warps_per_block].max(axis=0)
        unfinished = [site_of(stamp) for agent, stamp in self.visitors.items() if stamp > known[agent]]
        for site in self.copies_in_flight + unfinished:
            message = f"block {self.index} may exit before this access to its shared memory is complete"
            raise cluster.launch.program.located(EmulationError("race", message), site)
        for site in self.tensor_memory.allocations.values() if cluster.launch.cta_group else ():
            message = f"block {self.index} exits without freeing this tensor memory"
            raise cluster.launch.program.located(EmulationError("invalid", message), site)


@dataclass(slots=True)
class Strand:
    """A warp split: the threads of a warpgroup that are at the same step."""

    step: int
    bits: int
    rank: int
    stalled_at: int = -1  # the launch's `progress` when it last failed to move
    spinning_at: int = -1  # the launch's `changes` when it was found in a loop that changes nothing
    reason: object = ""  # what it waits for, to be printed


class Warpgroup:
    """Up to 128 threads with one register file. They run together wherever they can, with a clock for each warp."""

    def __init__(self, block: Block, index: int) -> None:
        self.block, self.cluster, self.launch = block, block.cluster, block.cluster.launch
        self.index, self.clocks = index, block.cluster.clocks
        program = self.launch.program
        self.first_warp = block.rank * self.clocks.warps_per_block + 4 * index
        self.alive = (1 << min(WIDTH, self.launch.threads - WIDTH * index)) - 1
        self.strands = [Strand(0, self.alive, program.ranks[0])]
        self.site = 0  # the step being run
        self.reason: object = ""  # left by an instruction that stalls
        self.iterations = 0
        self.snapshot: tuple[tuple[int, int, int], Registers] | None = None
        self.registers = self.launch.initial_registers(block.rank)
        for name, register in program.specials.items():
            self.registers[register] = np.full(WIDTH, self._special(name)).astype(np.uint32)
        self.local = Buffer("local", 0, WIDTH * program.local_bytes)
        self.in_flight = InFlight(program)
        self.copies = {entry: CommitGroups() for entry in (Entry.COPY, Entry.BULK_READ, Entry.BULK_WRITE)}
        self.phases: dict[tuple[str, int], tuple[WarpBarrier, BarrierPhase]] = {}  # by kind of barrier and warp
        self.fenced: dict[int, Array] = {}  # by warp: its clock at its last fence, for relaxed writes to release
        self.observed: dict[int, Array] = {}  # by warp: what relaxed reads saw, for its next fence to acquire
        self._tensor_orders: dict[int, TensorOrder] = {}
        most = _REGISTERS_PER_BLOCK // (-(-self.launch.threads // WIDTH) * WIDTH) // 8 * 8
        self.register_budget = min(256, *program.directives.get("maxnreg", []), most)

    def _special(self, name: str) -> Array | int:
        launch, block = self.launch, self.block
        thread = WIDTH * self.index + THREAD
        if name.endswith((".y", ".z")):
            return int(name.startswith(("%n", "%cluster_n")))
        values: dict[str, Array | int] = {
            "%tid": thread,
            "%ntid": launch.threads,
            "%ctaid": block.index,
            "%nctaid": launch.blocks,
            "%clusterid": self.cluster.index,
            "%nclusterid": launch.blocks // launch.cluster,
            "%cluster_ctaid": block.rank,
            "%cluster_ctarank": block.rank,
            "%cluster_nctaid": launch.cluster,
            "%cluster_nctarank": launch.cluster,
            "%laneid": LANE,
            "%warpid": thread // 32,
            "%nwarpid": 64,
            "%smid": block.index % _MULTIPROCESSORS,
            "%nsmid": _MULTIPROCESSORS,
            "%dynamic_smem_size": launch.shared_bytes,
            "%lanemask_eq": 1 << LANE,
            "%lanemask_lt": (1 << LANE) - 1,
            "%lanemask_le": (2 << LANE) - 1,
            "%lanemask_ge": -1 << LANE,
            "%lanemask_gt": -2 << LANE,
        }
        return values[name.removesuffix(".x")]

    def tensor_order(self, warp: int) -> TensorOrder:
        if warp not in self._tensor_orders:
            self._tensor_orders[warp] = TensorOrder(self.clocks, self.first_warp + warp, self.launch.waivers)
        return self._tensor_orders[warp]

    def exit(self, bits: int) -> None:
        self.alive &= ~bits
        self.launch.changes += 1
        for warp, threads in enumerate(WARP_BITS):
            if bits & threads and not self.alive & threads:
                self.block.warp_exited(self.first_warp + warp)

    def incomplete_warps(self, lanes: Lanes) -> int:
        """The warps that must stall at an `.aligned` instruction, because some of their threads are elsewhere."""
        if lanes.bits == self.alive:
            return 0
        self.reason = "the other threads of its warp"
        return whole_warps(self.alive & ~lanes.bits) & whole_warps(lanes.bits)

    def accessor(self, threads: Array) -> Accessor:
        """For ordinary accesses by these threads of the warpgroup."""
        warps = (threads[:, None] >> 5) + self.first_warp
        agents = warps + 1
        return Accessor(self.clocks.table, warps, agents, self.clocks.table[warps, agents] - self.site)

    def async_accessor(self, warps: Array, entry: Entry, time: int) -> Accessor:
        warps = warps + self.first_warp
        stamp = np.full(warps.shape, time - self.site)
        return Accessor(self.clocks.table, warps, warps + self.clocks.first(entry), stamp, entry != Entry.COPY)

    def shared_address(self, space: str, address: int) -> tuple[Block, int]:
        """The block and offset that an address in the space "shared", "cluster" or "generic" names."""
        if space == "generic" and address >> WINDOW_SHIFT != WINDOWS["shared"]:
            raise EmulationError("bounds", f"the generic address {address % 2**64:#x} is not in shared memory")
        rank, offset = divmod(address & 0xFFFFFFFF, 1 << RANK_SHIFT)
        if space == "shared" and rank != self.block.rank:
            raise EmulationError("bounds", f"{address:#x} is outside the block's own shared memory")
        return self.cluster.block(rank), offset

    def resolve(self, space: str, addresses: Array, threads: Array) -> Iterator[tuple[Space, Array, Array]]:
        """Splits an access by the memory that it reaches: that memory, the addresses in it, and the threads."""
        if space in ("global", "const"):
            yield self.block.global_memory, addresses, threads
        elif space == "param":
            yield self.launch.parameters, addresses, threads
        elif space == "local":
            size = self.launch.program.local_bytes
            if addresses.min() < 0 or addresses.max() >= size:
                raise EmulationError("bounds", f"an access outside the thread's {size} bytes of local memory")
            yield self.local, addresses + threads * size, threads
        elif space == "generic":
            windows = addresses >> WINDOW_SHIFT
            for window in set(windows.tolist()):
                chosen, name = windows == window, _SPACE_IN_WINDOW.get(window, "global")
                offsets = addresses[chosen] - (WINDOWS[name] << WINDOW_SHIFT)
                yield from self.resolve("cluster" if name == "shared" else name, offsets, threads[chosen])
        elif space == "shared":
            yield self.block.shared, (addresses & 0xFFFFFFFF) - (self.block.rank << RANK_SHIFT), threads
        else:
            ranks = (addresses & 0xFFFFFFFF) >> RANK_SHIFT
            for rank in set(ranks.tolist()):
                chosen, block = ranks == rank, self.cluster.block(rank)
                if block is not self.block:
                    for warp in set((threads[chosen] // 32).tolist()):
                        self.visit(block, warp)
                yield block.shared, addresses[chosen] & OFFSET_MASK, threads[chosen]

    def visit(self, block: Block, warp: int) -> None:
        """Notes that a warp touches the shared memory of another block."""
        warp += self.first_warp
        block.outlive(1 + warp, self.clocks.table.item(warp, 1 + warp) - self.site)
