"""A scheduled kernel as one LLVM function: set up shared memory, then branch each warp to its role.

From `sm_90` on, kernels use programmatic dependent launch (PDL): a block initialises its mbarriers and prefetches its
tensor maps, and only then waits for the kernel before it. Loads therefore avoid the non-coherent cache.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tiledsl.codegen_ptx import (  # noqa: F401 (they register their lowerings)
    atomics,
    control,
    copies,
    dot,
    elementwise,
    flags,
    futures,
    layout_conversion,
    output,
    scans,
    tensor_memory,
    timestamps,
)
from tiledsl.codegen_ptx.context import Context, RoleContext
from tiledsl.codegen_ptx.dsmem import initialise_dsmem_barriers, start_rounds
from tiledsl.codegen_ptx.dynamic_tile_scheduler import initialise_tile_scheduler
from tiledsl.codegen_ptx.emitter import Emitter, Reg
from tiledsl.codegen_ptx.llvm_module import module_text
from tiledsl.codegen_ptx.mbarrier import await_dots, await_releases, initialise_barriers, start_cursors
from tiledsl.diagnostics import Code, error
from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import Launch, TensorMapParameter, combine, constant_expression
from tiledsl.ir.nodes import Block, KernelIR, Op
from tiledsl.ir.table import is_issuer, uses_flags, written_buffer
from tiledsl.passes.allocation.shared_memory import Allocation
from tiledsl.passes.allocation.tensor_memory import allocate_tensor_memory, check_lanes
from tiledsl.passes.allocation.warps import launch_registers, warp_ranges
from tiledsl.passes.analysis.pairs import halved_fields, pair_obstacle
from tiledsl.passes.analysis.references import View, shared_layouts
from tiledsl.passes.phases.waits import accesses
from tiledsl.targets import VECTOR_BYTES, WARP, WARPGROUP, Target


@dataclass(frozen=True)
class Module:
    llvm: str
    launch: Launch


def lower(
    kernel: KernelIR, allocation: Allocation, target: Target, debug: bool = False, jitter: bool = False
) -> Module:
    check_lanes(kernel, target)
    _check_pair(kernel, target)
    context, warps_of = Context(kernel, allocation, target, debug, jitter), warp_ranges(kernel)
    code, warps = context.code, max((warps.stop for warps in warps_of.values()), default=1)
    code.locate(kernel.location or next((op.location for op in kernel.body.walk() if op.location), None))
    thread, warp = thread_and_warp(code, warps)
    prepare_shared_memory([context], thread, warps * WARP)
    prefetch_maps, barrier = prefetch_maps_here(context, thread.equals(0)), 1
    if not kernel.is_phase:
        _wait_for_previous_kernel(code)
    groups: list[list[tuple[Op, range, int]]] = []
    for role, own in warps_of.items():
        groups += [[]] * (own.start % WARPGROUP == 0)
        groups[-1].append((role, own, barrier))
        barrier += role.attrs["replicas"] * (role.attrs["warps"] > 1)
    for group in groups:
        mine = code.true if len(groups) == 1 else (warp >= group[0][1].start) & (warp < group[-1][1].stop)
        code.branch(mine, partial(_warpgroups, context, group, thread, warp))
    prefetch_maps()
    grid = next((op for op in kernel.body.walk() if op.name == "grid"), None)
    counts = controls(grid) if grid else []
    resident = kernel.traversal.resident if kernel.traversal else 0
    symbol = symbol_of(kernel.name)
    expressions = list(map(context.expressions.of, counts))
    for axis, blocks in kernel.traversal.cluster_shape.items() if kernel.traversal else ():
        size = constant_expression(blocks)
        expressions[axis] = combine("mul", combine("cdiv", expressions[axis], size), size)
    block = (warps * WARP, _shared_bytes(context), context.cluster, target.features.pdl)
    launch = Launch(symbol, tuple(context.parameters), tuple(expressions), resident, *block)
    return Module(module_text(context, launch), launch)


def _check_pair(kernel: KernelIR, target: Target) -> None:
    loads = (op for op in kernel.body.walk() if op.name == "copy_async" and not op.attrs["multicast"])
    own = {View.of(buffer).storage for op in loads if (buffer := written_buffer(op))}
    if kernel.traversal and kernel.traversal.pair:
        allocate_tensor_memory(kernel, target)
        if found := pair_obstacle(kernel, target, halved_fields(kernel).keys() - own):
            op, obstacle = found
            raise error(Code.STRUCTURE, f"the blocks cannot be a pair: {obstacle.cause}", op.location, obstacle.remedy)
    elif any(layout.halved >= 0 for layout in shared_layouts(kernel).values()):
        raise error(Code.LAYOUT, "a layout with `halved` needs a traversal with `pair`", kernel.location)


def _shared_bytes(context: Context) -> int:
    """Enough to keep off an SM a block that would wait there for tensor memory, while its cluster waits for it."""
    target, columns = context.code.target, context.tensor.total
    if not (columns and target.tensor_memory):
        return context.allocation.total
    return max(context.allocation.total, target.shared.bytes_for(target.tensor_memory.columns // columns + 1) + 1)


def thread_and_warp(code: Emitter, warps: int) -> tuple[Reg, Reg]:
    thread = code.special("tid.x")
    # A shuffle tells ptxas that the number is the same in every lane, so what follows from it takes uniform registers.
    warp = code.call(
        "i32", "llvm.nvvm.shfl.sync.idx.i32", code.integer(-1), thread // WARP, code.integer(0), code.integer(31)
    )
    return thread, warp & (1 << (warps - 1).bit_length()) - 1


def symbol_of(name: str) -> str:
    symbol = re.sub(r"\W", "_", name, flags=re.ASCII)
    return symbol if re.match("[A-Za-z]", symbol) and symbol not in _RESERVED else f"kernel_{symbol}"


_CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
_RESERVED = ("shared_memory", "vprintf", "WARP_SZ", "function_name", "inlined_at")


def prepare_shared_memory(contexts: Sequence[Context], thread: Reg, threads: int) -> None:
    """For a kernel, or for all the phases of one launch, which have no clusters."""
    contexts, done = [each for each in contexts if each.allocation.spare_barrier], set[int]()
    if not contexts:
        return
    context, code = contexts[0], contexts[0].code

    def initialise_all() -> None:
        for each in contexts:
            initialise_barriers(each, done)

    # The DSMEM barriers come first, so that the fence after the other mbarriers shows them to the cluster too.
    code.branch(thread.equals(0), partial(initialise_dsmem_barriers, context))
    code.branch(thread.equals(0), initialise_all)
    if context.kernel.traversal and context.kernel.traversal.dynamic:
        code.branch(thread.equals(0), partial(initialise_tile_scheduler, context))
    padded = [extent for each in contexts for extent in each.allocation.buffers.values() if extent.padded]
    for extent in padded:
        with code.loop(thread * VECTOR_BYTES, extent.size * extent.count, threads * VECTOR_BYTES) as offset:
            code.ptx("st.shared.v4.b32 [$0], {$1, $1, $1, $1};", context.shared_address(extent.offset) + offset, 0)
    if padded and code.target.copy.is_bulk:
        code.ptx("fence.proxy.async.shared::cta;")
    is_shared = context.selected.multicasts or context.selected.is_pair
    if not (context.tensor.total or (padded and is_shared)):
        code.ptx("bar.sync 0;")
    if is_shared:  # The mbarriers have their own fence, so only zeroed padding needs a release.
        code.ptx(_CLUSTER_BARRIER if padded else "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
    if context.allocation.dsmem_buffers:  # The wait comes just before the first store to another block.
        code.ptx("barrier.cluster.arrive.relaxed;")
    if context.tensor.total:  # Both blocks of a pair are running by now, as they must be.
        code.branch(thread < WARP, partial(tensor_memory.allocate, context))
        code.ptx("bar.sync 0;")
        tensor_memory.read_base(context)


def _wait_for_previous_kernel(code: Emitter) -> None:
    """PDL: all that comes before this wait overlaps the previous kernel in the stream."""
    if code.features.pdl:
        code.ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;")


def _may_start_early(kernel: KernelIR, role: Op) -> bool:
    """A producer of a separate launch need not wait for the phase before, if it reads nothing that any phase writes.

    The last role always waits, so that no launch ends before an earlier one.
    """
    is_dynamic = kernel.traversal and kernel.traversal.dynamic
    seen = (op for op in kernel.body.ops if op is role or op.name != "role")
    is_ordered = any(map(uses_flags, role.walk()))
    return role is not kernel.roles[-1] and not (is_dynamic or is_ordered or any(accesses(kernel, *seen)))


def prefetch_maps_here(context: Context, is_first: Reg) -> Callable[[], None]:
    """Tensor maps are known only once the roles are lowered, so it gives a function to insert their prefetches."""
    code, place = context.code, len(context.code.lines)

    def prefetch_maps() -> None:
        code.lines, later = code.lines[:place], code.lines[place:]
        for parameter, address in context.parameters.items():
            if isinstance(parameter, TensorMapParameter):
                code.ptx("prefetch.tensormap [$0];", address, when=is_first)
        code.lines += later

    return prefetch_maps


def _is_passed(context: Context, op: Op) -> bool:
    """The sizes and strides of a reshaped array take many divisions, so the launcher computes them."""
    uses = (user for result in op.results if context.ranges.is_uniform(result) for user in context.uses.users[result])
    return any(user.name == "restride" for user in uses)


def declarations(context: Context) -> Block:
    return Block(ops=[op for op in context.kernel.body.ops if op.name != "role" and not _is_passed(context, op)])


def set_registers(kernel: KernelIR, role: Op, code: Emitter) -> None:
    launched = launch_registers(kernel, code.target)
    if (registers := role.attrs["registers"]) and registers != launched and code.features.setmaxnreg:
        code.ptx(f"setmaxnreg.{'inc' if registers > launched else 'dec'}.sync.aligned.u32 {registers};")


def _warpgroups(context: Context, roles: Sequence[tuple[Op, range, int]], thread: Reg, warp: Reg) -> None:
    """Those of one role, or one that two share. Each role comes with its warps and its first named barrier.

    They end by exiting, since ptxas honours `setmaxnreg` only between branches that never join.
    """
    code, selected = context.code, context.selected
    set_registers(context.kernel, roles[0][0], code)
    for role, own, barrier in roles:
        mine = code.true if len(roles) == 1 else (warp >= own.start) & (warp < own.stop)
        code.branch(mine, partial(_role, context, role, thread - own.start * WARP, warp - own.start, barrier))
    # A block must outlive the other blocks' arrivals on its mbarriers. This barrier's fence makes it the slower way.
    if selected.is_pair or (selected.multicasts and not selected.releases_in_step):
        code.ptx(_CLUSTER_BARRIER)
    elif context.tensor.total:
        code.ptx("barrier.sync 0;")
    if context.tensor.total and roles[0][1].start == 0:
        code.branch(warp.equals(0), partial(tensor_memory.deallocate, context))
    code.leave()


def _role(context: Context, op: Op, thread: Reg, warp: Reg, first_barrier: int) -> None:
    code, warps, replicas = context.code, op.attrs["warps"], op.attrs["replicas"]
    if context.kernel.is_phase and not _may_start_early(context.kernel, op):
        _wait_for_previous_kernel(code)
    active = warp < warps * replicas if len(warp_ranges(context.kernel)[op]) > warps * replicas else code.true
    replica = warp // warps if replicas > 1 else code.integer(0)
    thread, warp = thread - replica * (warps * WARP), warp - replica * warps
    role = context.role = RoleContext(op, thread, warp, thread.equals(0), replica, replica + first_barrier, code.true)
    if context.selected.needs_one_thread(op):
        active, role.leader = active & role.leader, code.true
    if context.selected.is_pair and is_issuer(op):
        active &= context.cluster_rank.equals(0)

    def work() -> None:
        start_cursors(context)
        start_rounds(context)
        atomics.open_tables(context)
        context.lower(declarations(context))
        context.lower(op.regions[0])
        if context.selected.releases_in_step:
            await_releases(context)
        await_dots(context)

    code.branch(active, work)
