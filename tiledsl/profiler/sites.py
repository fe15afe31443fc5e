"""Cutting each role's code into sites, and putting a timestamp at the start of each.

A site is one wait, or the work between two. It lasts until the role's next timestamp, so the sites account for all of
its time. A matmul's loop has three:

    timestamp(log, site=7)
    slot = wait(a_b)
    timestamp(log, site=8)
    next = dot_async(slot.a, slot.b, acc)
    timestamp(log, site=9)
    retire(acc)
    release(a_b)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tiledsl.diagnostics import Location
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array
from tiledsl.ir.table import Effect, effect_of, is_elementwise, is_loop, writes_global
from tiledsl.ir.timestamps import END, FIRST_SITE, HEADER_WORDS, START, tracks_in_block
from tiledsl.ir.types import ArrayType, PipelineType, TokenType
from tiledsl.passes.analysis.references import View, access_target
from tiledsl.passes.rewrite import Rewriter

WAITS = ("acquire", "wait", "await", "retire", "take_turn")
_MOST_WORDS = 4


@dataclass(frozen=True, eq=False)
class Loop:
    kind: str
    """`grid`, `for` or `while`."""
    location: Location | None

    @property
    def label(self) -> str:
        return "grid iteration" if self.kind == "grid" else f"iteration of `{self.kind}`"


@dataclass(frozen=True)
class Site:
    role: str
    kind: str
    """One of `WAITS`, or `load`, `store` or `work`."""
    label: str
    location: Location | None
    loops: tuple[Loop, ...]
    """The enclosing loops, outermost first."""
    starts_iteration: bool
    """Whether it is the first site of an iteration of the innermost loop."""


@dataclass(frozen=True)
class Instrumented:
    kernel: KernelIR
    """Its last parameter is the log."""
    sites: dict[int, Site]
    log_shape: tuple[int, int, int]
    """Blocks, tracks in each, and words in each track."""


def instrument(scheduled: KernelIR, blocks: int, records: int) -> Instrumented:
    """A kernel that does the same, and keeps the first `records` timestamps of each role in `blocks` blocks."""
    name, tracks, words = "log", tracks_in_block(scheduled), HEADER_WORDS + records
    while name in scheduled.sizes or any(param.name == name for param in scheduled.params):
        name += "_"
    log = Value(ArrayType(dtypes.uint64, (blocks * tracks * words,), unit_axis=0), name)
    stamper = _Stamper(scheduled, log, blocks)
    return Instrumented(replace(stamper.run(), params=[*scheduled.params, log]), stamper.sites, (blocks, tracks, words))


def _kind(op: Op) -> str | None:
    """None for what is too cheap to be worth a timestamp. `nested` holds sites of its own."""
    if op.regions:
        own = (*WAITS, "load", "store", "nested")
        inner = (inner for region in op.regions for inner in region.ops)
        return "nested" if op.name == "grid" or any(_kind(each) in own for each in inner) else "work"
    if op.name in WAITS:
        return op.name
    if (target := access_target(op)) and op.name != "copy_async":
        return "store" if writes_global(op) else "load" if target.shape else "work"
    if op.name in ("broadcast", "iota", "reshape", "pass_turn", "skip"):
        return None
    return "work" if effect_of(op) is Effect.WRITES or any(value.is_tile for value in op.results) else None


@dataclass
class _Run:
    """Neighbouring operations that share a site."""

    kind: str | None = None
    ops: list[Op] = field(default_factory=list)
    in_flight: set[Value] = field(default_factory=set)
    """Loaded tiles that nothing has used yet. A thread stalls at the first use, so that belongs to the load."""

    def takes(self, op: Op, kind: str | None) -> bool:
        if self.kind is None:
            return True
        if self.kind in (*WAITS, "nested"):
            # After a timestamp's store, ptxas would delay a release until after the arithmetic that follows it.
            return op.name == "release" and self.kind != "nested"
        arrives = is_elementwise(op) and not self.in_flight.isdisjoint(op.operands)
        return kind in (None, self.kind) or arrives

    def add(self, op: Op, kind: str | None) -> None:
        self.kind = self.kind or kind
        self.ops.append(op)
        self.in_flight = self.in_flight.difference(op.operands).union(op.results if kind == "load" else ())


def _runs(block: Block) -> Iterator[_Run]:
    run = _Run()
    for op in block.ops:
        if not run.takes(op, kind := _kind(op)):
            yield run
            run = _Run()
        run.add(op, kind)
    yield run


def _name(value: Value) -> str:
    """The author's name for a value, or else for what it was made from."""
    op = value.op
    if isinstance(value.type, PipelineType | TokenType):
        return value.type.name if isinstance(value.type, PipelineType) else "store"
    if op and op.name == "field":
        storage = View.of(value).storage
        assert isinstance(storage, tuple)
        return storage[0] if storage[1] == "tile" else storage[1]
    if value.name or not op or not op.operands or op.regions:
        return value.name or ""
    return " @ ".join(map(_name, op.operands[: 2 if op.name == "dot_async" else 1]))


def _phrase(op: Op) -> str:
    """What the source would call an operation, if it has a word for it."""
    if target := access_target(op):
        verb = op.name if op.name != "copy_async" else "copy to" if writes_global(op) else "copy"
        return f"{verb} {root_array(target).name or 'scratch'}"
    if op.name == "dot_async":
        return f"issue {_name(op.result)}"
    if effect_of(op) is Effect.WRITES and not op.regions:
        return " ".join([op.name, *map(_name, op.operands[:1])]).strip()
    return next((value.name for value in op.results if value.is_tile and value.name), "")


def _label(kind: str, ops: Sequence[Op]) -> str:
    own = [op for op in ops if _kind(op) == kind or (kind in WAITS and _kind(op))]
    words = list(dict.fromkeys(filter(None, map(_phrase, own)))) or list(dict.fromkeys(op.name for op in own))
    if len(words) > _MOST_WORDS:
        words[_MOST_WORDS - 1 : -1] = ["..."]
    return ", ".join(words) or "set-up"


class _Stamper(Rewriter):
    def __init__(self, kernel: KernelIR, log: Value, blocks: int) -> None:
        super().__init__(kernel)
        self.sites: dict[int, Site] = {}
        self._log, self._blocks = log, blocks
        self._around: list[tuple[Op, Loop | None]] = []
        """The role, and then the loops and branches that are being cut into sites."""

    def visit(self, op: Op) -> None:
        if op.name == "role" or _kind(op) == "nested":
            self._around.append((op, Loop(op.name, op.location) if is_loop(op) else None))
            self.copy(op)
            self._around.pop()
        else:
            self.copy(op)

    def inline(self, block: Block) -> list[Value]:
        if not self._around or block not in (owner := self._around[-1][0]).regions:
            return super().inline(block)
        if owner.name == "role":
            self._stamp(START)
        for number, run in enumerate(_runs(block)):
            kind = "work" if run.kind in (None, "nested") else str(run.kind)
            where = next((op.location for op in [*run.ops, owner] if op is owner or _kind(op) == kind), None)
            starts_iteration = number == 0 and is_loop(owner) and block is owner.regions[-1]
            self._site(kind, _label(kind, run.ops), where, starts_iteration)
            super().inline(Block(ops=run.ops))
        if owner.name == "grid":
            self._site("work", "find the next iteration", owner.location, False)
        if owner.name == "role":
            self._stamp(END)
        return [self.get(value) for value in block.yields]

    def _site(self, kind: str, label: str, location: Location | None, starts_iteration: bool) -> None:
        loops, number = tuple(loop for _, loop in self._around if loop), FIRST_SITE + len(self.sites)
        self.sites[number] = Site(self._around[0][0].attrs["name"], kind, label, location, loops, starts_iteration)
        self._stamp(number)

    def _stamp(self, site: int) -> None:
        self.builder.op("timestamp", [self._log], {"site": site, "blocks": self._blocks})
