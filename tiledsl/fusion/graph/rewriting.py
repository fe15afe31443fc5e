"""Applying rules to a whole graph, and keeping what `explain` will say about it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from tiledsl.diagnostics import Location
from tiledsl.fusion.graph.nodes import Expr, Tensor, reads, ref, rewritten, substitute, tensor, upstream


@dataclass
class Notes:
    places: dict[Tensor, Location | None] = field(default_factory=dict)
    """The user's line that each tensor comes from."""
    rewrites: list[tuple[Location | None, str]] = field(default_factory=list)

    def copy(self) -> Notes:
        return Notes(dict(self.places), list(self.rewrites))

    def derive(self, new: Expr, old: Tensor) -> None:
        for each in upstream(reads(new), self.places.__contains__):
            self.places.setdefault(each, self.places.get(old))

    def note(self, subject: Tensor, text: str) -> None:
        if (entry := (self.places.get(subject), text)) not in self.rewrites:
            self.rewrites.append(entry)


def redefined(old: Tensor, body: Expr) -> Expr:
    return ref(tensor(old.kind, old.axes, old.over, body, old.dtype, old.attr), old.axes)


def transformed(
    roots: Iterable[Tensor],
    notes: Notes,
    on_expr: Callable[[Expr], Expr | None] = lambda _: None,
    on_tensor: Callable[[Tensor, Expr], Expr | None] = lambda *_: None,
    fixed: Collection[Tensor] = (),
) -> dict[Tensor, Expr]:
    """What replaces each tensor, in terms of its axes. `on_tensor` gets the old tensor with its new body."""
    done: dict[Tensor, Expr] = {}

    def rule(x: Expr) -> Expr | None:
        if x.op == "ref" and x.attr in done:
            x = substitute(done[x.attr], dict(zip(x.attr.axes, x.args, strict=True)))
        return on_expr(x) or x

    for old in upstream(roots, fixed.__contains__):
        if old.kind != "input" and old not in fixed:
            body = rewritten(old.body, rule)
            done[old] = on_tensor(old, body) or redefined(old, body)
            notes.derive(done[old], old)
    return done
