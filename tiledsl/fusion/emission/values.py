"""Writing the expressions of one kernel. Each is written in the outermost block that has all that it reads."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence

from tiledsl.fusion.emission.names import Names, noun
from tiledsl.fusion.emission.text import Text, call, dtype_name, number, operation, tuple_of
from tiledsl.fusion.graph.nodes import EDGES, RANDOM, Expr, Tensor, apply, const, is_uniform, postorder, walk
from tiledsl.fusion.graph.reductions import POSITIONS, array_shape
from tiledsl.fusion.planning.groups import Group, Member, View
from tiledsl.fusion.planning.lowering import LOG2_E
from tiledsl.fusion.planning.masks import is_outer, is_span
from tiledsl.ir.dtypes import bool_, float32, int64

_LONGEST = 64
"""A longer expression gets a name."""
_NOUNS = {"exp": "weights", "exp2": "weights", "where": "masked", "sub": "diff"}
_GRID = 1
"""The depth of the grid's body."""


def _is_count(x: Expr) -> bool:
    """A size that is used as a float."""
    return x.op == "cast" and x.dtype == float32 and x.args[0].dtype == int64 and is_uniform(x)


class ValueWriter:
    """`widths` has the size of each tile axis, as text. Those in `exact` have no span, and are indexed by `:`."""

    def __init__(
        self,
        group: Group,
        names: Names,
        arrays: Mapping[Tensor, str],
        symbol: Callable[[Expr], str],
        hoists: bool,
    ) -> None:
        """With `hoists`, tiles that are the same throughout the grid are computed before it."""
        self._outermost = 0 if hoists else _GRID
        self.group, self.names, self._arrays, self._symbol = group, names, arrays, symbol
        self.widths: dict[Expr, str] = {}
        self.blocks: list[list[str]] = [[]]
        self.known: ChainMap[Expr, Text] = ChainMap()
        self.variables: ChainMap[Expr, Text] = ChainMap()
        """The span, or the position, of each axis that is bound."""
        self.overrun: set[Expr] = set()
        """The axes whose spans may reach past their end."""
        self.views: dict[tuple[Tensor, tuple[Expr, ...]], str] = {}
        self._orders = [x.axes for x in (*(each.ref for each in group.dots), *group.loads, *group.stores.values())]
        bodies = [each.body for each in group.members.values()]
        self._uses = Counter([*bodies, *(each for x in walk(*bodies) for each in x.args)])

    def enter(self) -> None:
        self.blocks.append([])
        self.known, self.variables = self.known.new_child(), self.variables.new_child()

    def leave(self, header: str) -> None:
        lines, self.known, self.variables = self.blocks.pop(), self.known.parents, self.variables.parents
        self.blocks[-1] += [header, *(f"    {line}" for line in lines)]

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    def named(self, text: Text, name: str, depth: int | None = None) -> Text:
        depth = text.depth if depth is None else depth
        self.blocks[depth].append(f"{(name := self.names.new(name))} = {text.code}")
        return Text(name, text.axes, depth)

    def assigned(self, x: Expr, name: str, depth: int | None = None) -> Text:
        return self.remember(x, self.named(self.value(x, True), name, depth))

    def remember(self, x: Expr, text: Text) -> Text:
        self.known.maps[self.depth - text.depth][x] = text
        return text

    def tile_axes(self, axes: Sequence[Expr]) -> tuple[Expr, ...]:
        """In the order of a dot's result or an array that has them, so that nothing is transposed in registers."""
        own = tuple(each for each in axes if each in self.widths)
        orders = (tuple(x for x in order if x in self.widths) for order in self._orders)
        return next((each for each in orders if {*each} == {*own}), own)

    def shape(self, axes: Sequence[Expr]) -> str:
        return tuple_of([self.widths[each] for each in axes])

    def expanded(self, text: Text, axes: Sequence[Expr]) -> Text:
        if {*axes} <= {*text.axes}:
            return text
        every = (*text.axes, *(each for each in axes if each not in text.axes))
        return call("tile.broadcast_to", text.along(every), axes=every, extra=f", {self.shape(every)}")

    def tile(self, x: Expr) -> Text:
        """As `value`, but never a Python number."""
        if x.op != "const":
            return self.value(x)
        return call("tile.asarray", number(x.attr), extra=f", {dtype_name(x.dtype)}")

    def _operands(self, x: Expr) -> Sequence[Expr]:
        if x in self.known or x.op in ("load", "valid", *EDGES):
            return ()
        if x.op == "ref":
            body = self.group.members[x.attr].body
            return body.args if body.op == "product" else (body,)
        if x.op == "exp" and x.attr and x.args[0].op == "scale":
            return (apply("scale", x.args[0].args[0], x.args[0].args[1] * LOG2_E),)
        return (*x.args, x.attr[1]) if x.op == "merge" else x.args

    def _reductions(self, root: Expr) -> list[Expr]:
        """Independent ones come together, so that a block or a cluster waits for all of them at once."""
        levels, found = dict[Expr, int](), []
        for x in postorder([root], self._operands):
            is_reduction = x.op == "ref" and x not in self.known and bool(self.group.members[x.attr].over)
            levels[x] = max((levels[each] for each in self._operands(x)), default=0) + is_reduction
            found += [x] * is_reduction
        return sorted(found, key=levels.__getitem__)

    def value(self, root: Expr, is_assigned: bool = False) -> Text:
        for x in postorder([*(() if self.group.dots else self._reductions(root)), root], self._operands):
            if x not in self.known:
                text = self._computed(x)
                is_shared = x.op == "ref" or (self._uses[x] > 1 and x.op not in ("const", "axis", "valid"))
                if (is_shared and not _is_count(x)) or (len(text.code) > _LONGEST and not (is_assigned and x is root)):
                    text = self._as_variable(x, text)
                self.remember(x, text)
        return self.known[root]

    def _as_variable(self, x: Expr, text: Text) -> Text:
        if text.code.isidentifier() or x.op == "const":
            return text
        element = x.args[0] if x.op == "cast" else x
        if element.op == "load":
            return self.named(text, f"{self._arrays[element.attr.source]}_tile")
        default = "mask" if x.dtype == bool_ else "factor" if is_uniform(x) and x.dtype.is_float else "values"
        return self.named(text, noun(x.attr) if x.op == "ref" else _NOUNS.get(x.op, default))

    def operands(self, args: Sequence[Expr]) -> list[Text]:
        """Any tile or loaded number that is invariant in the loop where they meet is computed before it."""
        texts = [self.value(each) for each in args]
        depth = max(each.depth for each in texts)
        for at, (x, text) in enumerate(zip(args, texts, strict=True)):
            is_loaded = (x.args[0] if x.op == "cast" else x).op == "load"
            if text.depth < depth and (text.axes or is_loaded) and x.op not in ("axis", "valid"):
                texts[at] = self.remember(x, self._as_variable(x, self.known[x]))
        return texts

    def _computed(self, x: Expr) -> Text:
        if x.op in ("const", "symbol"):
            return number(x.attr) if x.op == "const" else Text(self._symbol(x))
        if x.op in ("axis", "valid", *EDGES):
            return self._position(x.op, x.args[0] if x.args else x)
        if x.op == "load":
            return self._load(x)
        if x.op == "ref":
            member = self.group.members[x.attr]
            return self._running_sums(member) if member.along else self.reduced(member)
        operands, axes = self.operands(self._operands(x)), self.tile_axes(x.axes)
        if x.op == "slice" and x.args[1].number == 0:
            return operands[0]
        if x.op == "cast":
            if _is_count(x):  # It keeps double precision, as `astype` would not.
                return operation("mul", [number(1.0), operands[0]])
            if is_uniform(x):  # The size of a whole axis is a Python number.
                return call("tile.astype", operands[0], extra=f", {dtype_name(x.dtype)}")
            return operands[0].then(f".astype({dtype_name(x.dtype)})")
        if x.op in ("add", "sub", "mul", "div", "pow") and sum(map(_is_count, x.args)) == 1:
            operands = [self.value(y.args[0]) if _is_count(y) else z for y, z in zip(x.args, operands, strict=True)]
        axes = tuple(each for each in axes if any(each in text.axes for text in operands))
        operands = [each.along(axes) for each in operands]
        if x.op == "merge":
            return operation("add", [operation("mul", operands[::2]), operands[1]], axes)
        if x.op == "exp" and x.attr and x.args[0].op == "scale":
            return operation("exp2", operands, axes)
        if x.op == "where" and x.args[1].op == x.args[2].op == "const" and x.dtype not in (bool_, int64, float32):
            operands[1] = self.tile(x.args[1])
        text = operation(x.op, operands, axes, x.attr is True)
        return text._replace(depth=max(text.depth, _GRID)) if x.op in RANDOM else text

    def _position(self, op: str, along: Expr) -> Text:
        if along not in self.variables:  # It is whole, and exact.
            return Text(f"tile.arange({self.widths[along]})", (along,), self._outermost)
        span = self.variables[along]
        if along not in self.widths:
            return span
        if op == "end":
            return operation("add", [span.then(".start", ()), Text(self.widths[along])])
        if op == "valid" and along in self.overrun:
            return operation("lt", [span.then(".index"), self.value(along.size)], (along,))
        return span.then(f".{'index' if op == 'axis' else op}", (along,) if op in ("axis", "valid") else ())

    def array(self, view: View) -> tuple[str, list[bool]]:
        """Its name, and for each of that array's dimensions whether the view has it."""
        name, shape = self._arrays[view.source], array_shape(view.source)
        self.views.setdefault((view.source, shape), name)
        if tuple(size for size in shape if size.number != 1) == view.sizes:
            return name, [size.number != 1 for size in shape]
        if (key := (view.source, view.sizes)) not in self.views:
            sizes = ", ".join(self.value(size).code for size in view.sizes)
            self.views[key] = self.named(Text(f"{name}.reshape({sizes})"), f"{name}_view").code
        return self.views[key], [True] * len(view.sizes)

    def _index(self, index: Expr) -> Text:
        if not (along := is_span(index, self.widths)):
            text = self.value(index)
            return text if index.op != "const" or index.attr >= 0 else self.tile(index)
        if index is along:
            return self.variables.get(along) or Text(":", (along,), self._outermost)
        offset, width = self.value(index.args[1]), Text(self.widths[along], (), _GRID)
        if along not in self.variables:
            return call("tile.span", offset, width, axes=(along,))
        start = self.variables[along].then(".start")
        start = operation("add", [start, offset]) if index.args[1].number != 0 else start
        return call("tile.span", start, width, self.value(along.size + index.args[1]), axes=(along,))

    def place(self, x: Expr, indexed: Callable[[Expr], Text] | None = None) -> tuple[str, Text]:
        """The array of a load, and its index."""
        (name, kept), texts = self.array(x.attr), [(indexed or self._index)(each) for each in x.args]
        codes = iter(each.code for each in texts)
        code = ", ".join(next(codes) if each else "0" for each in kept) or "()"
        axes = tuple(dict.fromkeys(each for text in texts for each in text.axes))
        return name, Text(code, axes, max([self._outermost, *(each.depth for each in texts)]))

    def _load(self, x: Expr) -> Text:
        if is_outer(x, self.widths):
            name, index = self.place(x)
            return index._replace(code=f"{name}[{index.code}]")
        axes = self.tile_axes(x.axes)
        name, index = self.place(x, lambda each: self.tile(each).along(axes))
        return Text(f"tile.gather({name}, ({index.code},))", axes, index.depth)

    def term(self, member: Member) -> Text:
        """One tile of what it reduces."""
        return self.expanded(self.tile(member.body), self.tile_axes(member.over))

    def reduced(self, member: Member, term: Text | None = None, kind: str | None = None) -> Text:
        """Over the axes of one tile."""
        kind, axes = kind or member.kind, self.tile_axes(member.axes)
        if kind == "dot":
            (inner,), pair = self.tile_axes(member.over), self.operands(member.body.args)
            left, right = pair if axes[0] in member.body.args[0].axes else pair[::-1]
            shaped = [
                self.expanded(x, own).along(own) for x, own in ((left, (axes[0], inner)), (right, (inner, axes[1])))
            ]
            return operation("matmul", shaped, axes)
        term = term or self.term(member)
        places = [str(at) for at, each in enumerate(term.axes) if each in member.over]
        if not places:
            return self.tile(const(0)) if kind in POSITIONS else term
        method = {"max": "any", "min": "all"}[kind] if member.body.dtype == bool_ else kind
        chosen = "" if len(places) == len(term.axes) else f"axis={places[0] if len(places) == 1 else tuple_of(places)}"
        return term.then(f".{method}({chosen})", [each for each in term.axes if each not in member.over])

    def _running_sums(self, member: Member) -> Text:
        along, axes = member.along, self.tile_axes(member.axes)
        assert along
        term, others = self.expanded(self.tile(member.body), axes).along(axes), [x for x in axes if x is not along]
        is_looped = along in self.variables and self.variables[along].depth > _GRID
        direction = ", reverse=True" * member.is_reversed
        if not is_looped:
            return term.then(f".cumsum(axis={axes.index(along)}{direction})")
        depth = self.variables[along].depth
        term = self.named(term, "terms", depth)
        carry = self.named(
            Text(f"tile.zeros({self.shape(others)}, {dtype_name(member.body.dtype)})", tuple(others)),
            "carry",
            depth - 1,
        )
        sums, last = term, term
        if along in axes:
            at = axes.index(along)
            sums, last = term.then(f".cumsum(axis={at}{direction})"), term.then(f".sum(axis={at})")
        result = self.named(operation("add", [sums, carry.along(axes)], axes), "running", depth)
        self.blocks[depth].append(f"{carry.code} += {last.code}")
        return result
