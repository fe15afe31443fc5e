"""Instruction selection: which copies TMA makes and which dots the tensor cores do, and so what each mbarrier counts.

    loader, 1 warp                    compute, 8 warps
    slot = acquire(p)                 slot = wait(p)
    copy_async(x[m], slot.x)          tile = read(slot.x)
    commit(p)                         release(p)

If TMA makes the copy, the loader runs on one thread, and a slot's full mbarrier expects its one arrival. The empty
mbarrier expects 8, one for each consumer warp.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from tiledsl.diagnostics import Code, error
from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_await, is_issuer, is_shared_access, writes_global
from tiledsl.ir.types import Shape, SharedType
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.def_use import Uses, varying_along
from tiledsl.passes.analysis.mma import TensorCores, TiledMma, buffer_obstacle, scales_obstacle
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, Storage, View, access_target, shared_layouts
from tiledsl.passes.analysis.tensor_memory import TensorMatrix
from tiledsl.targets import WARP, Target


@dataclass(eq=False)
class MbarrierRing:
    """How a pipeline is written and read, and so what its mbarriers must count."""

    name: str
    depth: int
    commits: int = 0
    releases: int = 0
    """The arrival counts of a slot's full mbarrier and of its empty one."""
    by_leader: set[Op] = field(default_factory=set)
    """Roles that write it by TMA alone, so that one thread can acquire and commit for them."""
    cp_async_writes: bool = False
    """`cp.async` may write it, and land after the commit."""
    tma_writes: bool = False
    async_reads: bool = False
    plain_reads: bool = False
    multicast: bool = False
    by_dots: set[tuple[Op, str]] = field(default_factory=set)
    """The issuers and their steps, `commit` or `release`, that arrive only once their dots have finished."""
    paired_step: str | None = None
    """In a pair, the step for which the issuer waits. Both blocks make it on the even block's mbarrier."""


@dataclass(frozen=True)
class WarpBox:
    """Each warp writes its own box of a buffer and stores it by TMA, so it needs no barrier with other warps."""

    shape: Shape
    warps: Layout
    """Where each warp's box starts."""


class InstructionSelection:
    def __init__(self, kernel: KernelIR, ranges: RangeAnalysis, uses: Uses, target: Target) -> None:
        self._target, self._copy = target, target.copy
        self.shared_layouts, self.written, self._ranges = shared_layouts(kernel), written_arrays(kernel), ranges
        pipelines = (op.attrs for op in kernel.body.ops if op.name == "pipeline")
        self.rings = {attrs["name"]: MbarrierRing(attrs["name"], attrs["depth"]) for attrs in pipelines}
        self.warp_boxes: dict[Storage, WarpBox] = {}
        self.boxes: dict[Op, tma.Boxes | Obstacle] = {}
        """For each copy, its TMA boxes, or why TMA cannot make it."""
        self.tilings: dict[Op, TiledMma | Obstacle] = {}
        """For each dot, its tiling, or why it cannot use the tensor cores."""
        self.asynchronous: set[Op] = set()
        """The copies and dots that go through the async proxy."""
        self.multicasts: dict[Op, int] = {}
        """The blocks that share each multicast. Where TMA cannot do one, each block copies the tile for itself."""
        self._kernel, self._uses, self._traversal = kernel, uses, kernel.traversal
        self.plain_reads: set[Op] = set()
        """The operations whose threads read a slot themselves."""
        self.unordered = unordered_writes(kernel, ranges, uses)
        self.is_pair = bool(kernel.traversal and kernel.traversal.pair)
        for role in kernel.roles:
            self._analyse_dots(role)
        for role in kernel.roles:
            self._analyse(role)
        self.stores_must_land = any(writes_global(op) and op not in self.unordered for op in self.boxes)

    def ring(self, op: Op) -> MbarrierRing:
        return self.rings[pipeline_of(op)]

    @cached_property
    def releases_in_step(self) -> bool:
        """Whether one team in each block of a cluster releases the multicast slots, and as often as the others."""
        ops, uses = list(self._kernel.body.walk()), self._uses
        releases = [op for op in ops if op.name == "release" and self.ring(op).multicast]
        outers = {outer for op in releases for outer in uses.ancestors(op)}
        axes = self._traversal.cluster_shape if self._traversal else ()
        differs = varying_along(self._kernel, uses, axes)
        return sum(op.attrs["replicas"] for op in outers if op.name == "role") == 1 and all(
            op.name == "role" or (op.name != "while" and differs.isdisjoint(controls(op))) for op in outers
        )

    def needs_one_thread(self, role: Op) -> bool:
        """Whether a role does nothing but compute scalars and issue TMA loads."""
        for op in role.walk():
            if op.name == "copy_async" and (ref := access_target(op)) and not writes_global(op):
                if isinstance(self.boxes[op], Obstacle) or not tma.always_applies(
                    Reference.of(ref), self._copy, self._ranges
                ):
                    return False
            elif (
                writes_global(op)
                or op.name in ("wait", "write", "take_turn", "signal_flag", "barrier")
                or any(result.layout for result in op.results)
            ):
                return False
        return True

    def _analyse_dots(self, role: Op) -> None:
        """Those into tensor memory, which have no slower way."""
        for dot in (op for op in role.walk() if op.name == "dot_into"):
            if obstacle := self._dot_obstacle(dot):
                raise error(Code.LAYOUT, f"this dot cannot run: {obstacle.cause}", dot.location, obstacle.remedy)
            for value in (value for value in dot.operands if isinstance(value.type, SharedType)):
                ring = self.rings[View.of(value).storage[0]]  # type: ignore[index]
                ring.async_reads |= not value.in_tensor_memory
                ring.by_dots |= {(role, "release"), *[(role, "commit")] * value.in_tensor_memory}
        for op in role.walk() if self.is_pair and is_issuer(role) else ():
            if op.name in ("acquire", "wait"):
                self.ring(op).paired_step = "commit" if op.name == "wait" else "release"

    def _dot_obstacle(self, dot: Op) -> Obstacle | None:
        if not self._target.tensor_memory:
            return Obstacle(f"{self._target.name} has no tensor memory", "compile for sm_100")
        atom, acc = self._target.tensor_memory.mma, dot.operands[2]
        for side, extent in enumerate(TensorMatrix(acc.dtype, acc.shape).padded_shape):
            if not dot.operands[side].in_tensor_memory:
                layout = self.shared_layouts[(view := View.of(dot.operands[side])).storage]
                if obstacle := buffer_obstacle(atom, view, layout, 1 - side, extent // (1 + (layout.halved >= 0))):
                    return obstacle
        return scales_obstacle(dot, self.shared_layouts)

    def _analyse(self, role: Op) -> None:
        cores = TensorCores.of(role, self._target)
        accesses: dict[Storage, list[tuple[Op, View]]] = defaultdict(list)
        for op in role.walk():
            for operand in op.operands if is_shared_access(op) and op.name != "dot_into" else ():
                if isinstance(operand.type, SharedType) and not operand.in_tensor_memory:
                    accesses[View.of(operand).storage].append((op, View.of(operand)))
            if op.name == "dot_async":
                self.tilings[op] = cores.plan(op, self.shared_layouts)
        for storage, found in accesses.items():
            if self._copy.is_bulk and (warp_box := self._warp_box(found)):
                self.warp_boxes[storage] = warp_box
            self.boxes.update({op: self._boxes(op, view) for op, view in found if op.name == "copy_async"})
        ways = self.boxes | (self.tilings if cores.atom.is_async else {})
        self.asynchronous |= {op for op, way in ways.items() if not isinstance(way, Obstacle)}
        self._count_arrivals(role, accesses)

    def _warp_box(self, accesses: list[tuple[Op, View]]) -> WarpBox | None:
        view, layout = accesses[0][1], self.shared_layouts[accesses[0][1].storage]
        writes = [op.operands[1] for op, _ in accesses if op.name == "write"]
        stores = [op for op, _ in accesses if op.name == "copy_async" and writes_global(op)]
        alike = len({each for _, each in accesses}) == len({(tile.shape, tile.layout) for tile in writes}) == 1
        if not alike or view.slot or len(writes) + len(stores) < len(accesses) or len(view.shape) != 2:
            return None
        held, shapes = writes[0].layout, {op.operands[1].shape for op in stores} | {writes[0].shape}
        if not held or shapes != {view.shape} or any(mode.dim is None for mode in held.warps):
            return None
        own = Layout(held.registers, held.lanes, ())
        shape = (own.extent(0), own.extent(1))
        if own.fault(shape, 1) or (held.extent(0), held.extent(1)) != view.shape:
            return None
        for store in stores:
            boxes = tma.plan_boxes(
                Reference.of(store.operands[1]), view, layout, self._copy, shape[1 - view.axes.index(layout.axis)]
            )
            if isinstance(boxes, Obstacle) or any(size % box for size, box in zip(shape, boxes.shape, strict=True)):
                return None
        return WarpBox(shape, Layout((), (Mode(WARP),), held.warps))

    def _boxes(self, copy: Op, view: View) -> tma.Boxes | Obstacle:
        ref, warp_box = access_target(copy), self.warp_boxes.get(view.storage)
        assert ref
        if not self._copy.is_bulk:
            return Obstacle(f"{self._target.name} has none", "")
        if not writes_global(copy) and not view.slot:
            return Obstacle("its target is not a slot of a pipeline", "copy into a slot")
        if copy.attrs["add"] and ref.dtype.name not in self._copy.adds:
            return Obstacle(f"TMA cannot add {ref.dtype}", "add in float32")
        reference, layout = Reference.of(ref), self.shared_layouts[view.storage]
        if obstacle := tma.start_obstacle(reference, self._ranges, self._uses):
            return obstacle
        counts = im2col.operands[1:] if (im2col := reference.array.made_by("im2col")) else []
        if not all(self._ranges.is_uniform(n) for numbers in (*(reference.restrided or ()), counts) for n in numbers):
            return Obstacle(
                "its array's sizes or strides vary within a launch", "compute them from the arguments alone"
            )
        if warp_box:
            return tma.plan_boxes(reference, view, layout, self._copy, warp_box.shape[1 - view.axes.index(layout.axis)])
        blocks = self._traversal.sharers(copy.attrs["along"]) if self._traversal and copy.attrs["multicast"] else 1
        # A `tcgen05.commit` releases a slot in its own block, or in its pair.
        is_issued = isinstance(view.storage, tuple) and self.rings[view.storage[0]].by_dots
        if (
            blocks > 1
            and not is_issued
            and (boxes := tma.share_boxes(reference, view, layout, self._copy, blocks, self._ranges))
        ):
            self.multicasts[copy] = blocks
            return boxes
        return tma.plan_boxes(reference, view, layout, self._copy)

    def _count_arrivals(self, role: Op, accesses: dict[Storage, list[tuple[Op, View]]]) -> None:
        written = (
            op for op in role.walk() if op.name in ("read", "write", "rescale") and op.operands[0].in_tensor_memory
        )
        by_threads = {View.of(op.operands[0]).storage[0] for op in written}  # type: ignore[index]
        for storage, found in accesses.items():
            for op, _ in found if isinstance(storage, tuple) else ():
                ring = self.rings[storage[0]]  # type: ignore[index]
                if op.name in ("read", "dot_async") or writes_global(op):
                    ring.async_reads |= op in self.asynchronous
                    if op.name != "dot_async" or op not in self.asynchronous:
                        ring.plain_reads = True
                        self.plain_reads.add(op)
                elif op in self.asynchronous:
                    ring.tma_writes = True
                    ring.multicast |= op in self.multicasts
                else:
                    by_threads.add(ring.name)
                    ring.cp_async_writes |= op.name == "copy_async"
        for name, ring in {(op.name, self.ring(op)) for op in role.walk() if op.name in ("acquire", "wait")}:
            if name == "wait":
                skips = any(op.name == "skip" and self.ring(op) is ring for op in role.walk())
                ring.releases += role.attrs["warps"] * (1 if skips else role.attrs["replicas"])
            elif ring.name in by_threads:
                ring.commits += role.attrs["warps"] * role.attrs["replicas"]
            else:
                ring.commits += role.attrs["replicas"]
                ring.by_leader.add(role)


def is_awaited_in_its_block(dot: Op, uses: Uses) -> bool:
    """Whether the dot is awaited in its own block. If not, LLVM could reuse its operand's registers while it runs."""
    users = [user for user in uses.users[dot.result] if uses.block[user] is uses.block[dot]]
    return any(is_await(u) or (u.name == "dot_async" and is_awaited_in_its_block(u, uses)) for u in users)
