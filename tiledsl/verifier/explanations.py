"""A model checker's fault as a diagnostic: where it shows, the trace that led to it, and what to do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import Op
from tiledsl.ir.table import is_async, is_await, is_mma, is_turn, written_buffer
from tiledsl.ir.types import SharedType
from tiledsl.passes.analysis.references import View
from tiledsl.verifier.model_checker import ModelChecker
from tiledsl.verifier.programs import QUEUE_OPERATIONS, Agent, buffer_chain
from tiledsl.verifier.repairs import missing_wait
from tiledsl.verifier.report import related
from tiledsl.verifier.rules import CLOSER, OPENER, Fault, Kind, queue_name, storage_name

CODES = dict.fromkeys(Kind, Code.PROTOCOL) | {
    **dict.fromkeys((Kind.STILL_READ, Kind.STILL_WRITTEN, Kind.RELEASED_EARLY, Kind.TWO_WRITERS), Code.RACE),
    Kind.UNWRITTEN: Code.UNWRITTEN,
    Kind.OUTSIDE: Code.OUT_OF_BOUNDS,
    Kind.DEADLOCK: Code.DEADLOCK,
}
_MOST_NOTES = 10
Note = tuple[Op, str]


def explain(fault: Fault, checker: ModelChecker) -> Diagnostic:
    message, help, notes = _Explainer(fault, checker).describe()
    labels: dict[Op, str] = {}
    for op, label in notes:
        if op is not fault.op and len(labels) < _MOST_NOTES:
            labels.setdefault(op, label)
    edits = missing_wait(fault, checker.symbolic.uses)
    return Diagnostic(CODES[fault.kind], message, fault.op.location, help, related(*labels.items()), edits=edits)


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")


def _noun(op: Op | None) -> str:
    return "dot" if op and is_mma(op) else "copy"


def _what(name: str) -> str:
    return f"the turn of {name}" if name.startswith("`") else f"`{name}`"


class _Explainer:
    def __init__(self, fault: Fault, checker: ModelChecker) -> None:
        self._fault, self._agents, self._uses = fault, checker.agents, checker.symbolic.uses
        self._pipelines = {op.attrs["name"]: op for op in checker.symbolic.kernel.body.ops if op.name == "pipeline"}
        self._unit = "phase" if checker.symbolic.kernel.is_phase else "block"
        self._runs: Counter[tuple[int, Op, bool | None]] = Counter()
        self._recent: dict[int, list[Op]] = defaultdict(list)
        """What each agent has done, last first."""
        event = fault.history
        while event:
            self._runs[event.agent, event.op, event.outcome] += 1
            self._recent[event.agent] += [event.op] * (event.outcome is None)
            event = event.earlier

    def describe(self) -> tuple[str, str, list[Note]]:
        """The message, the help, and the related statements, those that matter most first."""
        fault = self._fault
        op, agent, name, other = fault.op, fault.agent, fault.subject, fault.other or fault.op
        queue = name.partition(".")[0] if name not in self._pipelines else name
        match fault.kind:
            case Kind.DEADLOCK:
                return self._deadlock()
            case Kind.NOT_HELD:
                opener = OPENER[op.name]
                message = f"`{op.name}` of {_what(name)} has no `{opener}` before it"
                help = f"on every path, each `{op.name}` needs an earlier `{opener}` of its own"
                return message, help, self._tally(agent, name, (op.name, opener))
            case Kind.WRONG_TIME:
                verb, opener = ("written", "acquire") if written_buffer(op) else ("read", "wait")
                help = f"a slot may be {verb} only between `{opener}` and `{CLOSER[opener]}`, which takes the oldest"
                notes = [(other, f"the slot's `{other.name}`"), *self._tally(agent, name, (opener, CLOSER[opener]))]
                verb = "used" if op.name == "dot_into" else verb
                return f"a slot of `{name}` is {verb} after `{other.name}`", help, notes
            case Kind.UNWRITTEN:
                return self._unwritten(queue)
            case Kind.STILL_READ | Kind.STILL_WRITTEN:
                does = "reads" if fault.kind is Kind.STILL_READ else "writes"
                message = f"`{name}` is used again while a {_noun(other)} still {does} it"
                if other is op:
                    message += ", which this statement started earlier"
                into_slot = does == "writes" and queue in self._pipelines
                help = "write each part of a slot once" if into_slot else f"await the {_noun(other)} first"
                help = "only dots of one shape and dtype keep their order" if other.name == "dot_into" else help
                notes = self._tally(agent, queue, ("acquire",)) if into_slot else self._waits_for(other)
                return message, help, [(other, f"{does} it until it is awaited"), *notes]
            case Kind.RELEASED_EARLY:
                message = f"a slot of `{name}` is released while a {_noun(other)} still reads it"
                help = f"move `release({name})` below the `await` of that {_noun(other)}; it frees the oldest slot held"
                notes = [*self._waits_for(other), *self._tally(agent, name, ("release",))]
                return message, help, [(other, "reads the slot until it is awaited"), *notes]
            case Kind.NEVER_AWAITED if name in self._pipelines:
                help = "commit every slot that is filled, and wait for every slot that is committed"
                message = f"the block can end while this {_noun(op)} still writes a slot of `{name}`"
                return f"{message}: {self._totals(name)}", help, self._imbalance(name)
            case Kind.NEVER_AWAITED:
                help = "await its token; a loop can carry the token out"
                return f"the block can end while this copy still uses `{name}`", help, self._waits_for(op)
            case Kind.UNBALANCED:
                help = "commit, wait for and release every slot that is acquired"
                message = f"the {self._unit} can end while a slot of `{name}` is in use: {self._totals(name)}"
                return message, help, self._imbalance(name)
            case Kind.TAKEN_TWICE:
                message = f"the future `{name}` is used after a dot has taken it as its accumulator"
                return message, "use that dot's future, or `retire` this one", [(other, "takes it here")]
            case Kind.OUTSIDE:
                message = f"this view can lie outside its buffer, which holds parts 0 to {name}"
                return message, "take the part modulo their number, or enlarge the buffer", [(other, "used here")]
            case Kind.SKIP_WHILE_HOLDING:
                notes = self._tally(agent, name, ("wait", "release"))
                return f"`skip` of `{name}` comes while a slot is still held", "release it first", notes
            case Kind.TWO_WRITERS:
                message = f"two roles or replicas write the same elements of `{name}`"
                return message, "give each its own `view` of the slot", [(other, "the other write")]
        notes = [note for each in self._agents for note in self._tally(each, name, ("skip", "wait"))]
        if fault.kind is Kind.NOT_ONE_READER:
            message = f"a transfer of `{name}` is not read by exactly one replica of `{agent.role.attrs['name']}`"
            help = "each replica must skip exactly the slots that the others read"
            return message, help, notes + self._imbalance(name)
        message = f"`{agent.name}` can wait for a transfer of `{name}` before another replica has the one before it"
        turns = [(each, "the turn orders the waits") for each in agent.ops if is_turn(each)]
        return message, "wait for slots between `take_turn` and `pass_turn`", turns + notes + self._imbalance(name)

    def _deadlock(self) -> tuple[str, str, list[Note]]:
        waits = self._fault.waits
        message = "deadlock: " + "; ".join(f"`{agent.name}` waits for {reason}" for agent, _, reason in waits)
        notes = [(op, f"`{agent.name}` waits here") for agent, op, _ in waits]
        names = list(dict.fromkeys(queue_name(agent, op) for agent, op, _ in waits))
        full = [queue_name(agent, op) for agent, op, _ in waits if op.name == "acquire"]
        notes += [(self._pipelines[n], f"holds {self._pipelines[n].attrs['depth']} at once") for n in full]
        # Blame the pipelines of which a slot is held. If there is none, producers and consumers disagree on the number
        # of transfers.
        held = [name for name in names if any(self._holding(agent, name) for agent in self._agents)]
        for name in held or names:
            notes += self._imbalance(name)
        help = "; ".join(self._totals(name) for name in held or names)
        if len(waits) < len(self._agents) and not held:
            return message, f"a role has ended, so make the counts agree: {help}", notes
        return message, f"give slots up sooner, or add depth: {help}", notes

    def _unwritten(self, queue: str) -> tuple[str, str, list[Note]]:
        name, notes = self._fault.subject, []
        for agent in self._agents:
            for op in agent.ops:
                if (target := written_buffer(op)) and storage_name(View.of(target).storage) == name:
                    notes += [(op, f"writes it, and has run {_times(self._count(agent, op))}")]
                    notes += [(view, "the part written") for view in buffer_chain(target) if view.name == "view"]
                    notes += self._guards(agent, [op], ("if",))
        others = [op for op in self._recent[self._fault.agent.number][1:2] if written_buffer(op)]
        notes += [(op, "writes something else") for op in others]
        for agent in self._agents if queue in self._pipelines else ():
            notes += self._tally(agent, queue, ("acquire", "commit"))
        help = "write all of it first" + (
            ", between each `acquire` and its `commit`" if queue in self._pipelines else ""
        )
        help = "give its first dot `accumulate=false`, or write it first" if self._fault.op.name == "dot_into" else help
        return f"`{name}` is read, but some of it has not been written", help, notes

    def _count(self, agent: Agent, op: Op) -> int:
        return self._runs[agent.number, op, None]

    def _sites(self, agent: Agent, name: str, steps: Collection[str]) -> list[Op]:
        return [op for op in agent.ops if op.name in steps and queue_name(agent, op) == name]

    def _total(self, agent: Agent, name: str, step: str) -> int:
        return sum(self._count(agent, op) for op in self._sites(agent, name, [step]))

    def _holding(self, agent: Agent, name: str) -> list[str]:
        pairs = CLOSER.items()
        return [
            step
            for pair in pairs
            if self._total(agent, name, pair[0]) > self._total(agent, name, pair[1])
            for step in pair
        ]

    def _totals(self, name: str) -> str:
        parts = []
        for agent in self._agents:
            steps = [step for step in (*QUEUE_OPERATIONS, "take_turn", "pass_turn") if self._sites(agent, name, [step])]
            if steps:
                counts = (f"`{step}` {_times(self._total(agent, name, step))}" for step in steps)
                parts.append(f"`{agent.name}` has run {' and '.join(counts)}")
        return f"on {_what(name)}, {', and '.join(parts)}"

    def _imbalance(self, name: str) -> list[Note]:
        notes: list[Note] = []
        for agent in self._agents:
            steps = self._holding(agent, name)
            notes += self._tally(agent, name, steps[::-1])
            for opener, closer in zip(steps[::2], steps[1::2], strict=True):
                users = [op for op in self._recent[agent.number] if self._uses_slot(op, name, opener)]
                notes += [(op, f"no `{closer}` has followed this") for op in users[:1]]
        sites = {agent: self._sites(agent, name, (*CLOSER, "skip")) for agent in self._agents}
        guards = [note for agent, ops in sites.items() for note in self._guards(agent, ops, ("if", "for", "while"))]
        return notes + guards + [note for agent, ops in sites.items() for note in self._counts(agent, ops)]

    def _uses_slot(self, op: Op, name: str, opener: str) -> bool:
        """Whether an operation uses a slot of the pipeline, or waits for a dot or copy that does."""
        if is_await(op):
            return any(self._uses_slot(work, name, opener) for work in self._awaited_by(op))
        views = (View.of(value) for value in op.operands if isinstance(value.type, SharedType))
        pipelines = [view.storage[0] for view in views if isinstance(view.storage, tuple)]
        return name in pipelines and (opener == "acquire") == bool(written_buffer(op))

    def _awaited_by(self, wait: Op) -> list[Op]:
        sources = self._uses.sources(wait.operands, stop=lambda value: bool(value.op and not value.op.regions))
        return [work for value in sources if (work := value.made_by(*is_async))]

    def _tally(self, agent: Agent, name: str, steps: Collection[str]) -> list[Note]:
        sites = [op for step in steps for op in self._sites(agent, name, [step])]
        return [*self._counts(agent, sites), *self._guards(agent, sites, ("if", "for", "while"))]

    def _counts(self, agent: Agent, ops: list[Op]) -> Iterator[Note]:
        """How often each statement ran. Of those in unreached blocks, only ones that give something up are listed."""
        for op in ops:
            holder = self._uses.parent[op]
            reached = not holder or holder.name == "role" or self._runs[agent.number, holder, True]
            if reached or op.name in (*OPENER, "skip"):
                yield op, f"has run {_times(self._count(agent, op))}" if self._count(agent, op) else "has not run yet"

    def _guards(self, agent: Agent, ops: list[Op], names: Collection[str]) -> Iterator[Note]:
        for guard in dict.fromkeys(outer for op in ops for outer in self._uses.ancestors(op) if outer.name in names):
            taken, passed = (self._runs[agent.number, guard, outcome] for outcome in (True, False))
            if guard.name != "if" and taken + passed:
                yield guard, f"has started {taken} iteration{'s' * (taken != 1)}"
            elif taken + passed:
                yield guard, f"has been true {_times(taken)}, and false {_times(passed)}"

    def _waits_for(self, work: Op) -> list[Note]:
        """The nearest waits for this kind of dot or copy, which were probably meant to cover it."""
        agent, kind = self._fault.agent, type(work.result.type)
        waits = [op for op in agent.ops if is_await(op) and type(op.operands[0].type) is kind]
        here = self._uses.position[self._fault.op]
        later = [op for op in waits if self._uses.position[op] > here][:1]
        earlier = [op for op in self._recent[agent.number] if op in waits][:1]
        own = [op for op in waits if work in self._awaited_by(op)]
        notes = [(op, "comes too late") for op in later] + [(op, "finishes only older work") for op in earlier]
        notes += [(op, "can await it, but has not") for op in own]
        return [*notes, *self._guards(agent, own, ("if",))]
