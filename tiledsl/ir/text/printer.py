"""IR as text.

Constants are written where they are used, and so are `at` and `field` operations that have no name. Every other
operation takes one line, in order.
"""

from __future__ import annotations

import dataclasses
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tiledsl.ir import dtypes
from tiledsl.ir.layouts import LEVELS, Layout, Mode, SharedLayout
from tiledsl.ir.nodes import Block, KernelIR, Number, Op, Value, carried, carried_args
from tiledsl.ir.table import OPERATIONS, Attribute
from tiledsl.ir.text import spelling
from tiledsl.ir.text.spelling import spell_name, spell_number
from tiledsl.ir.types import ArrayType, Field, FutureType, TileType, described_array

_INDENT = "  "
_WIDTH = 120


def print_kernel(kernel: KernelIR) -> str:
    return _Printer({value for op in kernel.body.ops for value in op.uses()}).kernel(kernel)


def _list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _record(record: Any) -> str:
    """The fields of a dataclass of integers that differ from their defaults, as keyword arguments."""
    pairs = [(field, getattr(record, field.name)) for field in dataclasses.fields(record)]
    changed = ((field.name, value) for field, value in pairs if value != field.default)
    return ", ".join(f"{name}={_list(v) if isinstance(v, tuple) else spell_number(v)}" for name, v in changed)


def _mode(mode: Mode) -> str:
    if mode.dim is None:
        return _list([mode.size, "none", mode.stride] if mode.stride else [mode.size])
    return _list(mode)


def _layout_declaration(name: str, layout: Layout | SharedLayout) -> str:
    if isinstance(layout, SharedLayout):
        return f"layout {name}({_record(layout)})"
    return f"layout {name}({', '.join(f'{level}={_list(map(_mode, getattr(layout, level)))}' for level in LEVELS)})"


def _facts(array: ArrayType) -> str:
    if array == described_array(array.dtype, tuple(size for size in array.shape if size is not None)):
        return ""
    facts = []
    for field in dataclasses.fields(array):
        value = getattr(array, field.name)
        if field.default is not dataclasses.MISSING and value is not field.default:
            spelled = spell_name(value) if isinstance(value, str) else value
            facts.append(field.name if value is True else f"{field.name}={spelled}")
    return f" facts({', '.join(facts)})"


def _is_inline(op: Op) -> bool:
    return op.name == "constant" or (op.name in ("at", "field") and not op.result.name)


def _literal(value: Number, dtype: dtypes.DType, implied: dtypes.DType | None) -> str:
    value = bool(value) if dtype.kind == "bool" else float(value) if dtype.is_float else int(value)
    return spell_number(value) + ("" if spelling.bare_dtype(value, implied) == dtype else f"_{dtype.short}")


class _Printer:
    def __init__(self, used: set[Value]) -> None:
        self.used = used
        self.names: dict[Value, str] = {}
        self.visible: ChainMap[str, None] = ChainMap()
        self.suffixes: ChainMap[str, int] = ChainMap()
        self.layouts: dict[Layout | SharedLayout, str] = {}
        self.layout_counts = {"regs": 0, "smem": 0}

    # Names

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.visible, self.suffixes = self.visible.new_child(), self.suffixes.new_child()
        yield
        self.visible, self.suffixes = self.visible.parents, self.suffixes.parents

    def claim(self, value: Value, name: str) -> str:
        """Give `value` this very name if it is free, and otherwise its own."""
        if name in self.visible:
            return self.name(value)
        self.visible[name] = None
        self.names[value] = spell_name(name)
        return self.names[value]

    def name(self, value: Value) -> str:
        name = re.sub(r"\W+", "_", value.name or "")
        if name[:1].isdecimal():
            name = "_" + name
        stem = name + "_" if name else "v"
        while not spelling.is_plain(name) or name in self.visible:
            self.suffixes[stem] = self.suffixes.get(stem, 0) + 1
            name = f"{stem}{self.suffixes[stem]}"
        return self.claim(value, name)

    def layout(self, layout: Layout | SharedLayout) -> str:
        if layout not in self.layouts:
            stem = "regs" if isinstance(layout, Layout) else "smem"
            self.layout_counts[stem] += 1
            self.layouts[layout] = f"{stem}{self.layout_counts[stem]}"
        return self.layouts[layout]

    def define(self, value: Value, typed: bool = False) -> str:
        text = self.name(value)
        if typed or value.is_tile or isinstance(value.type, FutureType):
            text += f": {value.type}"
        return f"{text} @{self.layout(value.layout)}" if value.layout else text

    # Operands and attributes

    def use(self, value: Value, implied: dtypes.DType | None = None) -> str:
        if value.constant is not None:
            return _literal(value.constant, value.dtype, implied)
        if value.op and _is_inline(value.op):
            return self.expression(value.op)
        return self.names.get(value) or spell_name(f"undefined {value!r}")

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.use, values))

    def field(self, field: Field) -> str:
        text = f"{spell_name(field.name)}: {'tensor ' * (field.space == 'tensor')}{TileType(field.dtype, field.shape)}"
        return f"{text} @{self.layout(field.layout)}" if field.layout else text

    def attribute(self, attribute: Attribute, value: Any) -> str:
        match attribute.kind:
            case "ints":
                return _list(value)
            case "string":
                return spelling.spell_string(value)
            case "word":
                return spell_name(value)
            case "dtype":
                return str(value.short)
            case "fields":
                return _list(map(self.field, value))
            case "shared_layout":
                return self.layout(value)
            case "bool":
                return spell_number(bool(value))
            case "int":
                return str(int(value))
            case _:
                return spell_number(value)

    def attributes(self, op: Op, *written: str) -> list[str]:
        return [
            f"{spell_name(attribute.name)}={self.attribute(attribute, op.attrs[attribute.name])}"
            for attribute in OPERATIONS[op.name].attributes
            if attribute.kind != "python"
            and attribute.name not in written
            and repr(op.attrs[attribute.name]) != repr(attribute.default)
        ]

    def expression(self, op: Op) -> str:
        if op.name == "at":
            return f"{self.use(op.operands[0])}[{self.uses(op.operands[1:])}]"
        if op.name == "field":
            return f"{self.use(op.operands[0])}.{spell_name(op.attrs['name'])}"
        declaration = OPERATIONS[op.name]
        implied = spelling.implied_dtype(declaration, [v.type if v.constant is None else None for v in op.operands])
        arguments = []
        for position, value in enumerate(op.operands):
            text = self.use(value, implied)
            operand = declaration.operands[position] if position < len(declaration.operands) else None
            if operand is None or operand.default is None:
                arguments.append(text)
            elif value.constant != operand.default or text.startswith("-0.0"):
                arguments.append(f"{spell_name(operand.name)}={text}")
        return f"{op.name}({', '.join(arguments + self.attributes(op))})"

    # Statements

    def block(self, block: Block) -> list[str]:
        lines = [line for op in block.ops if not _is_inline(op) for line in self.statement(op)]
        if block.yields:
            lines.append(f"yield {self.uses(block.yields)}")
        return [_INDENT + line for line in lines]

    def statement(self, op: Op) -> list[str]:
        if op.name == "pipeline":
            return [self.pipeline(op)]
        first, *rest = self.regions(op) if op.regions else [self.expression(op)]
        if sync := [f"{name}={value}" for name, value in op.sync._asdict().items() if value is not None]:
            first += f"  # after {', '.join(sync)}"
        if any(result.name or result.layout or result in self.used for result in op.results):
            first = f"{', '.join(map(self.define, op.results))} = {first}"
        return [first, *rest]

    def pipeline(self, op: Op) -> str:
        name, variable = spell_name(op.attrs["name"]), self.claim(op.result, op.attrs["name"])
        arguments = [*map(self.field, op.attrs["fields"]), *self.attributes(op, "name", "depth", "fields")]
        text = f"pipeline {name}[{op.attrs['depth']}]({', '.join(arguments)})"
        return text if variable == name else f"{variable} = {text}"

    def regions(self, op: Op) -> list[str]:
        lines = []
        for number, region in enumerate(op.regions):
            with self.scope():
                if number == 0:
                    head = self.head(op, region)
                else:
                    head = "} else" if op.name == "if" else f"}} do {self.arguments(op, region.args)}".rstrip()
                body = self.block(region)
            if body or head != "} else":
                lines += [head + " {", *body]
        return [*lines, "}"]

    def head(self, op: Op, region: Block) -> str:
        match op.name:
            case "role":
                return f"role {spell_name(op.attrs['name'])}({', '.join(self.attributes(op, 'name'))})"
            case "if":
                return f"if {self.uses(op.operands)}"
            case "while":
                head = "while"
            case "for":
                head = f"for {self.define(region.args[0])} in range({self.uses(op.operands[:3])})"
            case "grid":
                axes = zip(region.args[: len(region.args) - len(op.results)], op.operands, strict=False)
                head = "grid " + ", ".join(f"{self.define(index)} in {self.use(count)}" for index, count in axes)
            case _:
                return self.expression(op) + (f" with {self.arguments(op, region.args)}" if region.args else "")
        pairs = zip(carried_args(op, region), carried(op), strict=False)
        carry = ", ".join(f"{self.define(argument)} = {self.use(initial)}" for argument, initial in pairs)
        return f"{head} carry {carry}" if carry else head

    def arguments(self, op: Op, values: Sequence[Value]) -> str:
        types = [operand.type for operand in op.operands]
        return ", ".join(
            self.define(value, typed=op.name != "while" and value.type != spelling.implied_argument(types, position))
            for position, value in enumerate(values)
        )

    # The kernel

    def parameter(self, kernel: KernelIR, param: Value) -> str:
        if not isinstance(param.type, ArrayType):
            return f"{self.names[param]}: {param.type}"
        sizes = (self.names[kernel.sizes[size]] if isinstance(size, str) else size for size in param.type.shape)
        return f"{self.names[param]}: {param.dtype.short}{_list(sizes)}{_facts(param.type)}"

    def kernel(self, kernel: KernelIR) -> str:
        for param in kernel.params:
            self.claim(param, param.name or "parameter")
        shapes = (param.type.shape for param in kernel.params if isinstance(param.type, ArrayType))
        for size in dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)):
            self.claim(kernel.sizes[size], size)
        params = [self.parameter(kernel, param) for param in kernel.params]
        opening = f"kernel {spell_name(kernel.name)}("
        lines = [f"{opening}{', '.join(params)}) {{"]
        if len(lines[0]) > _WIDTH:
            lines = [opening, *(f"{_INDENT}{param}," for param in params), ") {"]
        if kernel.traversal:
            lines.append(f"{_INDENT}traversal({_record(kernel.traversal)})")
        lines += self.block(kernel.body)
        layouts = [_layout_declaration(name, layout) for layout, name in self.layouts.items()]
        return "\n".join([f"tile {spelling.VERSION}", *layouts, *lines, "}", ""])
