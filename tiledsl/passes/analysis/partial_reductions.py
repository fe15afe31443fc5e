"""Reductions whose exchange between threads can wait, so that it happens once.

    for n in ...:                                   Each thread adds up its own elements in the loop, and the
        total = total * rescale + reduce(x)         shuffles and barriers follow it.
    any = reduce(reduce(flags, axis=1), axis=0)     One exchange serves both axes.

Until then a value is *partial*: the threads that hold an element each have a share of it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.layouts import Layout, Mode, weights
from tiledsl.ir.nodes import Block, Op, Value, splat
from tiledsl.ir.table import is_mma, is_serial_loop
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.float_signs import is_scaled_at_most_zero
from tiledsl.passes.analysis.layout_conversion import moves_of, route

Chain = list[Op]
"""Reductions of one kind and the reshapes among them, first to last, each of which serves only the next."""


@dataclass(eq=False)
class Accumulation:
    """A value that a loop carries and does nothing with but add reductions to, or take their minimum or maximum."""

    loop: Op
    result: Value
    kind: str
    chains: list[Chain] = field(default_factory=list)
    steps: set[Op] = field(default_factory=set)
    """The operations between those and the loop's end."""


def chain_before(value: Value, kind: str, uses: Uses) -> Chain:
    chain: Chain = []
    while (op := value.made_by("reshape", "reduce")) and op.attrs.get("kind", kind) == kind:
        if len(uses.users[value]) > 1:
            break
        value, chain = op.operands[0], [op, *chain]
    while chain and chain[0].name != "reduce":
        del chain[0]
    return chain


def accumulations(body: Block, uses: Uses) -> list[Accumulation]:
    """Each at the outermost loop that carries it."""
    found: list[Accumulation] = []
    for loop in filter(is_serial_loop, body.walk()):
        kinds = {op.attrs["kind"] for op in loop.walk() if op.name == "reduce"} - {"mul"}
        for (first, last), (result, *args) in joins(loop):
            for kind in sorted(kinds - ({"add"} if splat(first) != 0 else set())):
                each = Accumulation(loop, result, kind)
                if _only_accumulates(each, args, last, uses) and not any(each.steps & other.steps for other in found):
                    found.append(each)
    return found


def _only_accumulates(each: Accumulation, args: list[Value], last: Value, uses: Uses) -> bool:
    partial, pending, needed = set(args), list(args), {last}
    for value in pending:
        for user in uses.users[value]:
            if user.name == "if" or is_serial_loop(user):
                joined = [pair for pair in joins(user) if value in pair[0]]
                if (
                    len(joined) != 1
                    or value in controls(user)
                    or (user is each.loop and each.result not in joined[0][1])
                ):
                    return False
                sources, following = ([], []) if user is each.loop else joined[0]
                needed.update(sources)
            elif user.name in (each.kind, "mul") and user.result.type == value.type and user not in each.steps:
                other, following = user.operands[user.operands[0] is value], [user.result]
                if user.name == each.kind:
                    each.chains.append(chain_before(other, each.kind, uses) if other.type == value.type else [])
                elif each.kind != "add" or not _is_at_most_one(other):
                    return False
                each.steps.add(user)
            else:
                return False
            pending += [new for new in following if new not in partial]
            partial.update(following)
    return needed <= partial and bool(each.chains) and all(each.chains)


def _is_at_most_one(factor: Value) -> bool:
    """As in an online softmax. Any other factor may be infinite, and would turn a share of zero into NaN."""
    op = factor.made_by("reshape", "exp", "exp2")
    return op is not None and (_is_at_most_one if op.name == "reshape" else is_scaled_at_most_zero)(op.operands[0])


def threads_of(chain: Chain) -> Layout | None:
    """The threads that the chain reduces over, as dimension 0, if its values stay in their threads until then."""
    sources = [(op.operands[0].layout, op.attrs["axis"]) for op in chain if op.name == "reduce"]
    layouts = [(layout, axis) for layout, axis in sources if layout]
    if len(layouts) < len(sources) or (warps := layouts[0][0].warp_count).bit_count() > 1:
        return None
    if any(route(move).reach != "registers" for op in chain if op.name == "reshape" for move in moves_of(op, warps)):
        return None

    def bit(level: str, weight: int) -> Mode:
        holders = (
            (mode, axis)
            for layout, axis in layouts
            for mode, least in weights(getattr(layout, level))
            if least <= weight < least * mode.size
        )
        dims = [None if mode.dim is None else int(mode.dim != axis) for mode, axis in holders]
        return Mode(2, 0, weight) if 0 in dims else Mode(2) if dims[0] is None else Mode(2, 1, weight)

    lanes = tuple(bit("lanes", 1 << number) for number in range(5))
    return Layout((), lanes, tuple(bit("warps", 1 << number) for number in range(warps.bit_length() - 1)))


class PartialReductions:
    """Of a kernel that has layouts."""

    def __init__(self, body: Block, uses: Uses) -> None:
        self.deferred: set[Op] = set()
        self.threads: dict[Op, Layout] = {}
        """For a reduction that also ends earlier ones, all of their threads."""
        self.addends: dict[Op, tuple[Op, Value]] = {}
        """For a lone reduction in a deferred sum: the addition that follows, and its own term there."""
        self.after_loops: list[tuple[Accumulation, Layout]] = []
        for each in accumulations(body, uses):
            threads, *others = map(threads_of, each.chains)
            if not threads or any(other != threads for other in others):
                continue
            # Beside dots, shuffles hide under the tensor cores, and only barriers are worth saving.
            if any(mode.dim == 0 for mode in threads.warps) or not any(map(is_mma, each.loop.walk())):
                self.deferred.update(op for chain in each.chains for op in chain)
                self.after_loops.append((each, threads))
                for chain in each.chains if each.kind == "add" else ():
                    first, term = chain[0], chain[-1].result
                    if [op for op in chain if op.name == "reduce"] == [first] and uses.block[first] is uses.block[
                        step := uses.users[term][0]
                    ]:
                        self.addends[first] = step, term
        for op in reversed([op for op in body.walk() if op.name == "reduce"]):
            chain = [] if op in self.deferred else chain_before(op.operands[0], op.attrs["kind"], uses)
            if chain and (threads := threads_of([*chain, op])):
                self.deferred.update(chain)
                self.threads[op] = threads
