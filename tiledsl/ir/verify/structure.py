"""Checks that each operation stands where it may, and that the roles, grids and pipelines fit together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from tiledsl.diagnostics import Code, Diagnostic, Related
from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import Expressions, written_arrays
from tiledsl.ir.limits import MAX_CLUSTER
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, owns_members, root_array
from tiledsl.ir.ranks import MAX_RANKS, pads_of, peer_arrays
from tiledsl.ir.table import (
    Effect,
    effect_of,
    is_buffer_view,
    is_elementwise,
    is_issuer,
    is_reference,
    is_scheduled,
    is_turn,
    uses_flags,
    writes_global,
)
from tiledsl.ir.types import ArrayType, FutureType, PipelineType, RefType, SharedType, SpanType, TokenType
from tiledsl.targets import WARPGROUP

IN_A_TURN = ("wait", "await", "retire", "timestamp", "dot_async")
"""What a warpgroup may do in its turn, besides computing."""
_LAUNCH_TIME = ("require", "scratch")
_OWN_PARAMETERS = "each array of a peer array must be an argument of its own, which is not passed again"
LAUNCH_HELP = "compute it from sizes, scalar parameters and constants only"


def fault(op: Op, message: str, help: str | None = None, other: Op | None = None, label: str = "") -> Diagnostic:
    related = (Related(other.location, label),) if other and other.location else ()
    return Diagnostic(Code.STRUCTURE, message, op.location, help, related)


def _placed(block: Block, outer: tuple[str, ...] = ()) -> Iterator[tuple[Op, tuple[str, ...]]]:
    """Each operation, with the names of those around it, outermost first."""
    for op in block.ops:
        yield op, outer
        for region in op.regions:
            yield from _placed(region, (*outer, op.name))


def _grids(block: Block) -> list[Op]:
    return [op for op in block.ops if op.name == "grid"]


def check_structure(kernel: KernelIR, malformed: Container[Op]) -> Iterator[Diagnostic]:
    placed = [(op, outer) for op, outer in _placed(kernel.body) if op not in malformed]
    has_roles, ops = bool(kernel.roles), [op for op, _ in placed]
    for op, outer in placed:
        if found := _misplaced(op, outer, has_roles):
            yield found
        elif not kernel.is_phase and (op.name in ("signal", "wait_for") or op.attrs.get("ring")):
            yield fault(op, f"`{'ring' if op.name == 'pipeline' else op.name}` belongs to a `phase`")
    yield from _check_order(kernel)
    yield from _check_names(ops)
    yield from () if malformed else _check_subsamples(kernel, ops)
    yield from () if malformed else _check_stacks(kernel, ops)
    yield from () if malformed else _check_peers(kernel, placed)
    yield from _check_pipelines(ops)
    for role in (role for role in kernel.roles if role not in malformed):
        yield from _check_replicas(role, [op for op in role.walk() if op not in malformed])
        yield from _check_warpgroup_turns(role, malformed)
    yield from _check_dots_into(ops)
    grids = [op for op in ops if op.name == "grid"]
    yield from [*_check_traversal(kernel, grids)] or _check_cluster_reductions(kernel, placed, grids)


def _is_in_slot(buffer: Value) -> bool:
    while op := buffer.made_by(*is_buffer_view):
        buffer = op.operands[0]
    return buffer.made_by("field") is not None


def suits_every_role(op: Op) -> bool:
    """Every thread runs the code outside the roles, so it has no warps to spread a tile over."""
    if is_scheduled(op):
        return op.name in ("role", "pipeline")
    return all(value.is_scalar or isinstance(value.type, SpanType | ArrayType | RefType) for value in op.results)


def _misplaced(op: Op, outer: tuple[str, ...], has_roles: bool) -> Diagnostic | None:
    if "fold" in outer or "scan" in outer:
        pure = op.name == "constant" or is_elementwise(op)
        if not (pure and op.result.is_scalar):
            return fault(op, "the region of a `fold` or `scan` may hold only elementwise operations on scalars")
    if op.name in ("role", "pipeline", *_LAUNCH_TIME) and outer:
        help = "use `assert` for a check at run time" if op.name == "require" else None
        return fault(op, f"`{op.name}` must stand directly in the kernel, not inside `{outer[-1]}`", help)
    if op.name == "phase":
        return fault(op, "a `phase` cannot stand inside a phase or a grid, or beside a role")
    if op.name == "grid" and "grid" in outer:
        return fault(op, "a grid cannot be inside another", "give one grid several axes")
    if op.name in ("grid", "shared") and outer != (("role",) if has_roles else ()):
        return fault(op, f"`{op.name}` must stand directly in {'a role' if has_roles else 'the kernel'}")
    if op.name in ("replica", *is_turn, "skip", "signal", "wait_for") and "role" not in outer:
        return fault(op, f"`{op.name}` must stand inside a role")
    if op.name == "copy_async" and op.attrs["multicast"] and not ("grid" in outer and _is_in_slot(op.operands[1])):
        return fault(op, "a multicast copy must stand inside the grid, and fill a slot of a pipeline")
    if writes_global(op) and "grid" not in outer:
        help = "code outside the grid runs once in every block; move this into the grid"
        return fault(op, f"`{op.name}` writes global memory outside the grid", help)
    if has_roles and "role" not in outer and not suits_every_role(op):
        message = "outside its roles a kernel holds only scalars, spans, arrays and pipelines"
        return fault(op, message, f"move this `{op.name}` into a role")
    if op.name == "grid" and not has_roles:
        for value in carried(op):
            if not isinstance(value.type, TokenType | FutureType):
                help = "its iterations are unordered; use a `for` loop, or atomics"
                return fault(op, f"the grid may carry only tokens and futures, found {value.type}", help)
    return None


def _check_order(kernel: KernelIR) -> Iterator[Diagnostic]:
    roles = kernel.roles
    following = kernel.body.ops[kernel.body.ops.index(roles[0]) :] if roles else []
    # A statement's constants are reported only where there is nothing else to point at.
    strays = [op for op in following if op.name != "role"]
    for op in [op for op in strays if op.name != "constant"] or strays:
        yield fault(op, "only roles may follow a role", "move this above the first role", roles[0], "the first role")
    for body in (kernel.body, *(region for role in roles for region in role.regions)):
        grids = _grids(body)
        for grid in grids[1:]:
            yield fault(grid, "there can be only one grid here", None, grids[0], "the first grid")


def _check_names(ops: Sequence[Op]) -> Iterator[Diagnostic]:
    first: dict[tuple[str, str], Op] = {}
    for op in ops:
        if op.name in ("role", "pipeline") and (other := first.setdefault((op.name, op.attrs["name"]), op)) is not op:
            yield fault(op, f"there is already a {op.name} called `{op.attrs['name']}`", None, other, "declared here")


def _check_subsamples(kernel: KernelIR, ops: Sequence[Op]) -> Iterator[Diagnostic]:
    """Neither the verifier nor the alias analysis follows their positions."""
    for op in (op for op in ops if any(value.made_by("subsample", "im2col") for value in op.operands)):
        if op.name not in ("at", "im2col") or any(index.is_tile for index in op.operands[1:]):
            yield fault(op, "a `subsample` or `im2col` can only be indexed by spans and scalars")
        elif _identity(root_array(op.operands[0])) in map(_identity, written_arrays(kernel)):
            yield fault(op, "a `subsample` needs an array that the kernel does not write")


def _check_stacks(kernel: KernelIR, ops: Sequence[Op]) -> Iterator[Diagnostic]:
    """Alias analysis does not see through one, and no stride leads from one of its arrays to the next."""
    stacks = [op for op in ops if op.name == "stack"]
    written = {*map(_identity, written_arrays(kernel)), *kernel.volatile} if stacks else set()
    for op in (op for op in stacks if not owns_members(op)):
        if any(each.op or _identity(each) in written for each in op.operands) or _identity(op.result) in written:
            yield fault(op, "a `stack` needs parameters that the kernel does not write", "use masks or branches")
    owners = {member: op for op in stacks if op.attrs["chunk"] for member in op.operands}
    names = (
        Counter(map(_identity, (x for x in kernel.params if isinstance(x.type, ArrayType)))) if owners else Counter()
    )
    for op in dict.fromkeys(owners.values()):
        if any(x.op or names[_identity(x)] > 1 for x in op.operands) or len({*op.operands}) < len(op.operands):
            yield fault(op, "arrays that are cut into chunks must be distinct parameters", "pass each array once")
    for op in ops if owners else ():
        if shared := next((x for x in op.operands if owners.get(x, op) is not op and op.name != "stride"), None):
            yield fault(op, f"`{shared.name}` is cut into chunks", "reach it only through those")
    for op in (op for op in ops if op.operands and stacks and root_array(op.operands[0]).made_by("stack")):
        is_indexed = op.name in is_reference and op.operands[1].is_scalar
        if (
            op.name != "flags"
            and isinstance(op.operands[0].type, ArrayType)
            and not (is_indexed or (op.name == "window" and op.attrs["axis"]))
        ):
            yield fault(op, "a `stack` can only be indexed, by a scalar on its first axis")


def _check_peers(kernel: KernelIR, placed: Sequence[tuple[Op, tuple[str, ...]]]) -> Iterator[Diagnostic]:
    """A peer array is the only way to its members, so that it can stand for them in every analysis."""
    owners = {member: op for op in peer_arrays(kernel) for member in op.operands}
    twins, flags = (
        {getattr(x.type, "same_as", None) for x in kernel.params},
        [op for op, _ in placed if op.name == "flags"],
    )
    for op in dict.fromkeys(owners.values()):
        if odd := next((x for x in op.operands if x.op or x.name in twins or _identity(x) != x.name), None):
            same = " and ".join(f"`{x.name}`" for x in kernel.params if _identity(x) == _identity(odd))
            yield fault(
                op, f"{same} are one array" if same else "a peer array cannot be made of views", _OWN_PARAMETERS
            )
        elif len({*op.operands}) < len(op.operands):
            yield fault(op, "this peer array names one array twice", _OWN_PARAMETERS)
        elif len(op.operands) > MAX_RANKS or (flags and len(op.operands) != len(pads_of(flags[0]))):
            yield fault(op, f"every peer array needs one array for each rank, and there may be {MAX_RANKS} ranks")
    for op, outer in placed:
        first = op.operands[0] if op.operands else None
        if shared := next((x for x in op.operands if owners.get(x, op) is not op and op.name != "stride"), None):
            yield fault(op, f"`{shared.name}` belongs to a peer array", "reach it through that, by its rank")
        elif op.name == "flags" and (outer or op is not flags[0] or op.operands[1] not in kernel.params):
            yield fault(op, "a kernel has one `flags`, outside its grids, whose rank is a parameter")
        elif op.name in ("signal_flag", "barrier") and "grid" not in outer:
            yield fault(op, f"`{op.name}` must stand inside a grid")
        elif first and not uses_flags(op) and any(x.made_by("flags") for x in op.operands):
            yield fault(op, "flags can only be signalled and waited for")
        elif first and op not in flags and any(x.operands[0] is first for x in flags):
            yield fault(op, "the pads belong to the flags")


def _identity(array: Value) -> object:
    return getattr(array.type, "same_as", None) or array.name or array


def _check_pipelines(ops: Sequence[Op]) -> Iterator[Diagnostic]:
    users: dict[Value, dict[str, Op]] = {}
    for op in ops:
        for operand in op.operands:
            if isinstance(operand.type, PipelineType):
                users.setdefault(operand, {}).setdefault(op.name, op)
    for pipeline, uses in users.items():
        for needed, party in ("acquire", "writer"), ("wait", "reader"):
            if needed not in uses:
                use = next(iter(uses.values()))
                message = f"{pipeline.type} is used, but has no {party}"
                yield fault(pipeline.op or use, message, f"some role must `{needed}` its slots", use, "used here")


def _check_replicas(role: Op, ops: Sequence[Op]) -> Iterator[Diagnostic]:
    name, replicas, first = role.attrs["name"], role.attrs["replicas"], {op.name: op for op in reversed(ops)}
    for present, needed in ("take_turn", "pass_turn"), ("pass_turn", "take_turn"):
        if present in first and needed not in first:
            yield fault(first[present], f"role `{name}` has a `{present}`, but no `{needed}`")
    awaited = {op.operands[0] for op in ops if op.name == "wait"}
    for op in ops:
        if op.name == "skip" and replicas == 1:
            message = f"`skip` leaves slots to another replica, but role `{name}` has only one"
            yield fault(op, message, "to ignore a slot, `wait` for it and `release` it")
        elif op.name == "skip" and op.operands[0] not in awaited:
            yield fault(op, f"role `{name}` skips slots of {op.operands[0].type}, but never waits for any")
        elif op.name == "skip" and "take_turn" not in first:
            help = "wait for slots between `take_turn` and `pass_turn`"
            yield fault(op, "replicas that skip slots must take turns", help)
        elif op.name == "view" and op.operands[1:]:
            part = op.operands[1]
            last = replicas - 1 if part.made_by("replica") else part.constant or 0
            box = zip(op.attrs["starts"], op.attrs["steps"], op.attrs["shape"], op.operands[0].shape, strict=True)
            if not all(0 <= start + last * step <= whole - size for start, step, size, whole in box):
                yield fault(op, f"part {last} of this view lies outside its buffer, of shape {op.operands[0].shape}")


def _check_warpgroup_turns(role: Op, malformed: Container[Op]) -> Iterator[Diagnostic]:
    """A role's barriers need all its warpgroups, so one that reached a barrier while holding the turn would hang."""
    for block in (region for op in role.walk() for region in op.regions):
        take = None
        for op in (op for op in block.ops if op not in malformed):
            if op.name == "take_turn" and op.attrs["among"] == "warpgroups":
                take = op
                if role.attrs["replicas"] > 1 or role.attrs["warps"] % WARPGROUP:
                    yield fault(op, "only whole warpgroups of a role without replicas can take turns")
            elif op.name == "pass_turn":
                take = None
            elif take and op.name not in IN_A_TURN and (effect_of(op) is not Effect.NONE or op.regions):
                message = f"`{op.name}` may wait for a warpgroup that is waiting for its turn"
                yield fault(op, message, "pass the turn first", take, "the turn is taken here")
        if take:
            yield fault(take, "a warpgroup must pass its turn in the block where it takes it")


def _check_dots_into(ops: Sequence[Op]) -> Iterator[Diagnostic]:
    for op in (op for op in ops if op.name == "dot_into"):
        if not all(_is_in_slot(value) for value in op.operands if isinstance(value.type, SharedType)):
            yield fault(op, "the operands of a dot into tensor memory must be in slots of pipelines")


def _check_traversal(kernel: KernelIR, grids: Sequence[Op]) -> Iterator[Diagnostic]:
    if not (traversal := kernel.traversal):
        return
    axes, faults = list(range(len(controls(grids[0])) if grids else 0)), []
    if sorted(traversal.order) != axes:
        faults.append(f"`order` must name each of the grid's {len(axes)} axes once, found {list(traversal.order)}")
    if len(set(traversal.reverse).intersection(axes)) != len(traversal.reverse):
        faults.append(f"`reverse` must name axes of the grid, each at most once, found {list(traversal.reverse)}")
    if traversal.dynamic and (not traversal.resident or traversal.cluster > 1):
        faults.append("`dynamic` needs resident blocks, and no clusters")
    if traversal.pair and (traversal.cluster != 2 or sum(map(is_issuer, kernel.roles)) != 1):
        faults.append("`pair` needs `cluster=2`, and one role that issues dots into tensor memory")
    if traversal.band < 1 or traversal.resident < 0:
        faults.append("`band` must be at least 1, and `resident` at least 0")
    if not 1 <= traversal.cluster <= MAX_CLUSTER:
        faults.append(f"`cluster` must be from 1 to {MAX_CLUSTER}, found {traversal.cluster}")
    elif traversal.cluster > 1 and not axes:
        faults.append("`cluster` needs a grid axis to lie along")
    elif traversal.across < 1 or traversal.cluster % traversal.across or (traversal.across > 1 and len(axes) < 2):
        faults.append(f"`across` must divide `cluster`, and needs a second grid axis, found {traversal.across}")
    elif traversal.band > 1 and traversal.band % (along := traversal.cluster // traversal.across):
        faults.append(f"`band` must hold whole clusters of {along}, found {traversal.band}")
    location = grids[0].location if grids else kernel.location
    yield from (Diagnostic(Code.STRUCTURE, f"the traversal's {each}", location) for each in faults)


def _check_cluster_reductions(
    kernel: KernelIR, placed: Sequence[tuple[Op, tuple[str, ...]]], grids: Sequence[Op]
) -> Iterator[Diagnostic]:
    """One role of each block waits for the others, and nothing else ties blocks together, so no cycle can form."""
    traversal, ops = kernel.traversal, [op for op, _ in placed]
    roles = [role for role in kernel.roles if any(op.name == "cluster_reduce" for op in role.walk())]
    multicast = next((op for op in ops if op.attrs.get("multicast")), None)
    for op, outer in (each for each in placed if each[0].name == "cluster_reduce"):
        if "grid" not in outer or not grids or not traversal or traversal.cluster == 1:
            yield fault(op, "`cluster_reduce` must stand inside a grid whose traversal has clusters")
        elif (
            controls(grids[0])[traversal.fastest].constant != traversal.cluster
            or traversal.fastest in traversal.reverse
            or traversal.across > 1
        ):
            message = f"`cluster_reduce` needs axis {traversal.fastest} of the grid to count up to {traversal.cluster}"
            yield fault(op, message, "clusters lie along the fastest axis; give it one iteration for each block")
        elif op.attrs["parts"] not in (1, traversal.cluster):
            yield fault(op, f"`parts` must be 1, or the {traversal.cluster} blocks of the cluster")
        elif len(roles) > 1 or any(role.attrs["replicas"] > 1 for role in roles):
            yield fault(op, "only one role can use `cluster_reduce`, and it cannot have replicas")
        elif multicast:
            yield fault(op, "a kernel that uses `cluster_reduce` cannot multicast", None, multicast, "it does here")


def check_launch(kernel: KernelIR) -> Iterator[Diagnostic]:
    """What the launcher computes must depend on the arguments alone. The kernel must be well typed."""
    expressions, fixed = Expressions(kernel, kernel.indices), Expressions(kernel)
    for op in kernel.body.ops:
        is_fact = op.name == "require" and any(index in kernel.params for index in kernel.indices)
        if op.name in _LAUNCH_TIME and not all(map((expressions if is_fact else fixed).knows, op.operands)):
            yield fault(op, f"the operands of `{op.name}` must be known at launch", LAUNCH_HELP)
    grids = {role: _grids(role.regions[0]) for role in kernel.roles}
    known = []
    for grid in (grid for found in (_grids(kernel.body), *grids.values()) for grid in found[:1]):
        if all(map(expressions.knows, controls(grid))):
            known.append(grid)
        else:
            yield fault(grid, "the counts of a grid must be known at launch", LAUNCH_HELP)
    if any(grids.values()):
        for role in (role for role, found in grids.items() if not found):
            yield fault(role, f"role `{role.attrs['name']}` has no grid, but another role has one")
    if len(known) > 1:
        expression = {count: expressions.of(count) for count in {count for grid in known for count in controls(grid)}}
        for grid in known[1:]:
            if [expression[count] for count in controls(grid)] != [expression[count] for count in controls(known[0])]:
                help = "compute the counts once, above the roles"
                yield fault(grid, "every role's grid must have the same counts", help, known[0], "it differs from this")
