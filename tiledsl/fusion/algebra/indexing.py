"""Indexing a computed tensor would have it stored. These rewrites index what it is computed from instead.

logits[m, y[m]]    =>    sum over n of where(n == y[m], logits[m, n], 0)
cumsum(x)[N - 1 - n]  =>  the reversed cumsum of x[N - 1 - n]
(x @ w)[m, n + H]  =>    dot over k of x[m, k] * w[k, n + H]
"""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.fusion.graph.nodes import (
    Expr,
    Tensor,
    apply,
    axis,
    flipped,
    reads,
    ref,
    substitute,
    tensor,
    upstream,
    walk,
    where,
)
from tiledsl.fusion.graph.reductions import Scan, reduced
from tiledsl.fusion.graph.rewriting import Notes, transformed

_MOST_SLICES = 4
"""They may overlap, and each is computed by itself."""


def _is_slice(x: Expr) -> bool:
    indices = [each.args[0] if each.op == "slice" and not each.args[1].axes else each for each in x.args]
    return indices != list(x.args) and all(each.op in ("axis", "const") for each in indices)


def _are_disjoint(uses: list[Expr]) -> bool:
    """Going by their sizes, the parts of a split."""
    sizes = {tuple(each.size for each in x.axes) for x in uses}
    return len(uses) == 1 or any(y.op == "floordiv" for size in sizes for each in size for y in walk(each))


def index_operands(results: Sequence[Tensor], notes: Notes) -> list[Tensor]:
    uses: dict[Tensor, dict[tuple[Expr, ...], Expr]] = {}
    for x in walk(*(each.body for each in upstream(results))):
        if x.op == "ref" and x.attr.kind == "dot":
            starts = tuple(each.args[1] if each.op == "slice" else each.size for each in x.args if _is_plain(each))
            uses.setdefault(x.attr, {})[starts if _is_slice(x) else (x,)] = x
    sliced = {
        source
        for source, found in uses.items()
        if all(map(_is_slice, found.values())) and len(found) <= _MOST_SLICES and _are_disjoint(list(found.values()))
    }
    rebuilt: set[Tensor] = set()

    def on_tensor(old: Tensor, body: Expr) -> Expr | None:
        if old not in sliced:
            return None
        new = reduced(old.kind, body, old.over, old.attr, old.axes)
        rebuilt.update(reads(new))
        return new

    def on_expr(x: Expr) -> Expr | None:
        if x.op != "ref" or (source := x.attr).kind == "input":
            return None
        if source.kind == "cumsum" and (index := x.args[at := source.attr.at]).axes and index is flipped(index.axes[0]):
            body, scan = substitute(source.body, {(own := source.axes[at]): flipped(own)}), Scan(at, not source.attr[1])
            sums = tensor("cumsum", source.axes, (), body, source.dtype, scan)
            notes.derive(new := ref(sums, (*x.args[:at], index.axes[0], *x.args[at + 1 :])), source)
            return new if index.axes[0].size is own.size else None
        if source in rebuilt and _is_slice(x):
            over = [axis(each.size) for each in source.over]
            body = substitute(source.body, dict(zip((*source.axes, *source.over), (*x.args, *over), strict=True)))
            notes.note(source, "each slice of this dot is a dot of slices")
            notes.derive(new := reduced(source.kind, body, over, source.attr, x.axes), source)
            return new
        picked = [at for at, each in enumerate(x.args) if each.op != "axis"]
        if len(picked) != 1 or not reads(index := x.args[picked[0]]) or not all(at in x.args for at in index.axes):
            return None
        along = axis(source.shape[picked[0]])
        element = ref(source, [along if each is index else each for each in x.args])
        return reduced("sum", where(apply("eq", along, index), element, 0), [along]) if x.dtype.bits >= 32 else None

    done = transformed(results, notes, on_expr, on_tensor)
    return [done[each].attr for each in results]


def _is_plain(index: Expr) -> bool:
    return index.op in ("slice", "axis")
