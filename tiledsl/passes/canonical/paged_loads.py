"""Split a gather of a few whole pages, as from a paged KV cache, into one plain load for each, which TMA can make.

k[table[b, n]].reshape(rows, head_dim)    =>    concatenate([k[table[b, n.start + i]] for i in range(n.size)])
"""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op, Value, root_array, splat
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter

_MAX_PAGES = 16
_ROW_MULTIPLE = 8
"""A swizzle repeats every 8 rows, and each page must start where it does."""


def split_paged_loads(kernel: KernelIR) -> KernelIR:
    rewriter = _SplitPagedLoads(kernel)
    return clean_up(rewriter.run()) if rewriter.found else kernel


class _SplitPagedLoads(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        reshapes = (op for op in kernel.body.walk() if op.name == "reshape")
        self.found = {op for op in reshapes if self._feeds_only_dots(op) and self._qualifies(op)}

    def _feeds_only_dots(self, op: Op) -> bool:
        return all(
            (user.name == "dot" and op.result not in user.operands[2:])
            or (user.name == "transpose" and self._feeds_only_dots(user))
            for user in self.uses.users[op.result]
        )

    def _plain_load(self, value: Value) -> Op | None:
        load = value.made_by("load")
        plain = load and load.operands[0].made_by("at") and splat(load.operands[1]) is True
        return load if load and plain and root_array(load.operands[0]) not in self.written else None

    def _qualifies(self, reshape: Op) -> bool:
        (tile,) = reshape.operands
        if not (load := self._plain_load(tile)) or len(self.uses.users[tile]) > 1 or len(tile.shape) != 3:
            return False
        (pages, rows, columns), gathers = tile.shape, Reference.of(load.operands[0]).gathers
        if reshape.result.shape != (pages * rows, columns) or pages > _MAX_PAGES or rows % _ROW_MULTIPLE:
            return False
        table = self._plain_load(gathers[0].value) if [index.dims for index in gathers] == [(0,)] else None
        if not table or Reference.of(table.operands[0]).gathers:
            return False
        return splat(load.operands[2]) == 0 and splat(table.operands[2]) is not None

    def _page_number(self, table: Op, number: int) -> Value:
        builder, reference = self.builder, Reference.of(table.operands[0])
        index = next(index for index in reference.indices if index.span)
        place = builder.emit("add", self.get(index.start), builder.constant(number))
        valid = builder.emit("lt", place, self.get(index.stop)) if index.stop else self.get(table.operands[1])
        indices = (place if each is index else self.get(each.value) for each in reference.indices)
        fill = builder.constant(splat(table.operands[2]) or 0, table.result.dtype)
        mask = valid if valid.is_scalar else builder.constant(True, valid.dtype)
        return builder.emit("load", builder.emit("at", self.get(reference.array), *indices), mask, fill)

    def visit(self, op: Op) -> None:
        if op not in self.found:
            self.copy(op)
            return
        load = op.operands[0].op
        assert load
        reference = Reference.of(load.operands[0])
        (gather,) = reference.gathers
        assert gather.value.op
        self.builder.location = load.location
        numbers = [self._page_number(gather.value.op, number) for number in range(reference.shape[0])]
        pages = []
        for number in numbers:
            indices = (number if index is gather else self.get(index.value) for index in reference.indices)
            pages.append(self.builder.emit("load", self.builder.emit("at", self.get(reference.array), *indices)))
        self.substitute(op.result, self.builder.emit("concatenate", *pages, axis=0))
