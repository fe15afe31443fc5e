"""What lowering an operation can see: the kernel's analyses, the role's threads, and the code for earlier values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.emitter import Emitter, Reg
from tiledsl.diagnostics import Code, error
from tiledsl.ir.launch import Expressions, Parameter, ScalarParameter, TensorMapParameter, memory_name, workspace_names
from tiledsl.ir.layouts import Layout, Mode, weights
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import is_mma, is_reduction, is_reference, product_of, writes_global
from tiledsl.ir.types import Shape
from tiledsl.passes.allocation.shared_memory import Allocation
from tiledsl.passes.allocation.tensor_memory import allocate_tensor_memory
from tiledsl.passes.analysis.alias import last_passes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.instruction_selection import InstructionSelection
from tiledsl.passes.analysis.layout_conversion import layout_of
from tiledsl.passes.analysis.partial_reductions import PartialReductions
from tiledsl.passes.analysis.ranges import RangeAnalysis, exactly
from tiledsl.passes.analysis.references import View
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.layout.choices import for_broadcast
from tiledsl.passes.phases.waits import accesses
from tiledsl.targets import WARP, Target

_THIN = 32
Rule = Callable[["Context", Op], None]
RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@dataclass
class RoleContext:
    """The role that is being lowered, and where this thread stands among the threads of its replica."""

    op: Op
    thread: Reg
    warp: Reg
    leader: Reg
    """Whether this is thread 0, which issues TMA copies and does whatever else one thread must do."""
    replica: Reg
    barrier: Reg
    """The number of the named barrier (`bar.sync`) that this replica uses."""
    is_real: Reg
    """False in a block that only pads a cluster at the grid's edge. It repeats an iteration, and must not write."""
    state: dict[Any, Any] = field(default_factory=dict)
    """Variables that live as long as the role, such as its place in each pipeline."""

    @property
    def warps(self) -> int:
        return int(self.op.attrs["warps"])

    @property
    def lane(self) -> Reg:
        return self.thread % WARP


class Context:
    role: RoleContext
    tensor_base: Reg
    """The address of the block's tensor memory."""

    def __init__(
        self,
        kernel: KernelIR,
        allocation: Allocation,
        target: Target,
        debug: bool,
        jitter: bool,
        outer: Context | None = None,
    ) -> None:
        """A phase of one launch adds its code and its parameters to those of the `outer` kernel."""
        self.kernel, self.allocation, self.debug, self.jitter = kernel, allocation, debug, jitter
        self.cluster = kernel.traversal.cluster if kernel.traversal else 1
        self.code: Emitter = outer.code if outer else Emitter(target)
        self.expressions = Expressions(kernel, kernel.indices)
        self.ranges, self.uses = RangeAnalysis(kernel), Uses(kernel)
        self.workspaces = workspace_names(kernel)
        self.has_dots = any(is_mma(op) for op in kernel.body.walk())
        copies = [op for op in kernel.body.walk() if op.name == "copy_async" and not writes_global(op)]
        # Each weight of a large matmul is read by many blocks, and comes mostly from L2.
        is_thin = all(min(product_of(op).shape) <= _THIN for op in kernel.body.walk() if is_mma(op))
        self.is_streaming = kernel.is_phase and is_thin and not any(accesses(kernel, *copies))
        """Whether it is a phase whose pipelines bring only weights from memory, each to be used once."""
        self.tensor = allocate_tensor_memory(kernel, target)
        self.selected = InstructionSelection(kernel, self.ranges, self.uses, target)
        self.cheap = rematerializable(kernel.body)
        self.parameters: dict[Parameter, Reg] = outer.parameters if outer else {}
        if outer:  # Within the launch, what another phase writes is no constant.
            arrays = (*kernel.params, *self.workspaces)
            self.selected.written |= {each for each in arrays if memory_name(kernel, each) in kernel.volatile}
        self.fragments: dict[Value, list[Reg]] = {}
        """For a future: the registers that its dot reads until it ends."""
        self.before: dict[Op, list[Callable[[], None]]] = defaultdict(list)
        self.after: dict[Op, list[Callable[[], None]]] = defaultdict(list)
        """Code to emit right before an operation is lowered, and right after."""
        self.loaded: dict[Hashable, list[Reg]] = {}
        """The vectors that loads have fetched since the last dot, reduction or region."""
        self.streamed = last_passes(kernel, self.uses)
        self.partial = PartialReductions(kernel.body, self.uses)
        self._values: dict[Value, list[Reg]] = {}

    def lower(self, block: Block) -> None:
        self.loaded = {}
        for op in block.ops:
            self.code.locate(op.location)
            for work in self.before.pop(op, ()):
                work()
            if op.sync.barrier:
                self.proxy_fence(op)
                self.synchronise(warp_only=op.sync.barrier == "warp")
            RULES[op.name](self, op)
            if op.regions or is_mma(op) or is_reduction(op):
                self.loaded = {}
            for work in self.after.pop(op, ()):
                work()

    # Values

    def __getitem__(self, value: Value) -> list[Reg]:
        """One element for each register of the value's layout."""
        if (number := value.constant) is not None:
            return [elements.constant(self.code, number, value.dtype)]
        if value in self._values:
            return self._values[value]
        passed = self.parameter(ScalarParameter(self.expressions.of(value)))
        scalar = elements.from_bits(passed, value.dtype)
        # Telling LLVM that a size is small lets it compute with it in 32 bits.
        return [scalar & (2**31 - 1) if scalar.ty == "i64" and self.ranges.of(value).inside(0, 2**31 - 1) else scalar]

    def is_deferred(self, value: Value) -> bool:
        """Whether it is a load whose registers are made only just before its first user."""
        return bool(value.made_by("load")) and value not in self._values

    def __setitem__(self, value: Value, registers: list[Reg]) -> None:
        self._values[value] = registers

    def scalar(self, value: Value) -> Reg:
        return self[value][0]

    def parameter(self, parameter: Parameter) -> Reg:
        ty = "ptr" if isinstance(parameter, TensorMapParameter) else "i64"
        if isinstance(parameter, ScalarParameter):
            ty = f"i{8 * parameter.value[-1].dtype.itemsize}"
        return self.parameters.setdefault(parameter, Reg(self.code, ty, f"%p{len(self.parameters)}"))

    def layout(self, value: Value) -> Layout:
        return layout_of(value, self.role.warps)

    def spread(self, value: Value, layout: Layout, shape: Shape, dims: Sequence[int] | None = None) -> list[Reg]:
        """For each register of a tile of `shape`, the element of `value` that broadcasts to it from `dims`."""
        registers = self[value]
        if not value.shape:
            return registers * layout.register_count
        if value.shape == shape and value.layout == layout and dims is None:
            return registers
        assert dims is not None or value.layout == for_broadcast(layout, shape, value.shape), f"{value} is misplaced"
        held = dict(zip(self.layout(value).offsets(len(value.shape)), registers, strict=True))
        pairs = list(zip(value.shape, range(len(shape)) if dims is None else dims, strict=True))
        keys = (tuple(offset[d] * (size == shape[d]) for size, d in pairs) for offset in layout.offsets(len(shape)))
        return [held[key] for key in keys]

    def check_inside(self, buffer: Value) -> None:
        view = View.of(buffer)
        for axis, size in enumerate(view.storage_shape):
            moves = (self.ranges.of(part) * exactly(steps[axis]) for part, steps in view.parts)
            if not sum(moves, exactly(view.starts[axis])).inside(0, size - view.extent(axis)):
                location = buffer.op.location if buffer.op else None
                raise error(Code.INDEX, "this view may leave its buffer", location, "bound its part, as with `% count`")

    # Threads

    def shared_address(self, offset: Reg | int) -> Reg:
        self.code.globals["@shared_memory = external addrspace(3) global [0 x i8], align 1024"] = None
        return self.code.pure("i32", "ptrtoint ptr addrspace(3) @shared_memory to i32") + offset

    def scratch_area(self) -> tuple[Reg, int]:
        """The address and size of this replica's scratch area in shared memory."""
        area = self.allocation.scratch[self.role.op]
        return self.shared_address(area.offset) + self.role.replica * area.size, area.size

    @property
    def cluster_rank(self) -> Reg:
        return self.code.special("ctaid.x") % self.cluster

    def place_in_cluster(self, along: int) -> tuple[Reg, int]:
        """This block's place among its cluster's blocks along a grid axis, and the step between their ranks."""
        assert self.kernel.traversal
        blocks = self.kernel.traversal.sharers(along)
        if blocks == self.cluster:
            return self.cluster_rank, 1
        step = 1 if along == self.kernel.traversal.fastest else self.cluster // blocks
        return self.cluster_rank // step % blocks, step

    def proxy_fence(self, op: Op) -> None:
        if op.sync.proxy_fence:
            self.code.ptx(f"fence.proxy.async{'.shared::cta' if op.sync.proxy_fence == 'shared' else ''};")

    @property
    def can_elect(self) -> bool:
        """Whether the role is one whole warp."""
        return self.role.warps == 1 and self.role.leader.number is None and self.code.target.copy.is_bulk

    def elected(self) -> Reg:
        """The one thread that issues TMA loads. After `elect`, ptxas keeps their operands in uniform registers."""
        return self.code.ptx("elect.sync _|$0, -1;", out=["i1"])[0] if self.can_elect else self.role.leader

    def synchronise(self, warp_only: bool = False) -> None:
        if warp_only or self.role.warps == 1:
            self.code.ptx("bar.warp.sync -1;")
        else:
            self.code.ptx(f"bar.sync $0, {self.role.warps * WARP};", self.role.barrier)

    def mode_values(self, layout: Layout) -> list[tuple[Mode, Reg]]:
        """This thread's value of each lane and warp mode."""
        levels = (layout.lanes, self.role.lane), (layout.warps, self.role.warp)
        return [(mode, number // weight % mode.size) for modes, number in levels for mode, weight in weights(modes)]

    def corner(self, layout: Layout, rank: int) -> list[Reg]:
        """The coordinates of this thread's first register."""
        coordinates = [self.code.integer(0)] * rank
        for mode, value in self.mode_values(layout):
            if mode.dim is not None:
                coordinates[mode.dim] += value * mode.stride
        return coordinates

    def owns(self, layout: Layout) -> Reg:
        """Whether this thread is the first of those that hold the same elements."""
        first = self.code.true
        for mode, value in self.mode_values(layout):
            if mode.dim is None:
                first &= value.equals(0)
        return first

    def inside(self, layout: Layout, shape: Shape, dims: Sequence[int] | None = None) -> list[Reg]:
        """For each register, whether it holds an element of the tile rather than padding, along `dims`."""
        padded = [d for d in (range(len(shape)) if dims is None else dims) if layout.extent(d) > shape[d]]
        if not padded:
            return [self.code.true] * layout.register_count
        corner, furthest, flags = self.corner(layout, len(shape)), layout.last_corner(len(shape)), []
        for offset in layout.offsets(len(shape)):
            flag = self.code.true
            for dim in padded:
                room = shape[dim] - offset[dim]
                flag &= self.code.true if furthest[dim] < room else self.code.false if room <= 0 else corner[dim] < room
            flags.append(flag)
        return flags


def shifted(corner: Sequence[Reg], offset: Shape) -> list[Reg]:
    return [first + step for first, step in zip(corner, offset, strict=True)]


def runs(layout: Layout, rank: int, dim: int | None, length: int) -> list[tuple[Shape, list[int]]]:
    """Group the registers into runs of `length` adjacent elements along `dim`: each run's offset, and its registers."""
    offsets = layout.offsets(rank)
    if dim is None or length == 1:
        return [(offset, [number]) for number, offset in enumerate(offsets)]
    numbers = {offset: number for number, offset in enumerate(offsets)}
    return [
        (offset, [numbers[(*offset[:dim], offset[dim] + step, *offset[dim + 1 :])] for step in range(length)])
        for offset in offsets
        if offset[dim] % length == 0
    ]


@lowers("constant", "span", *is_reference, "window", "restride", "subsample", "im2col", "scratch", "require")
@lowers("stack", "flags", "pipeline", "shared", "field", "view")
def _name_only(context: Context, op: Op) -> None:
    """These emit no code of their own. Their users look at the definition."""
