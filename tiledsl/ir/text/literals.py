"""Reading the parts of a statement that generate no code: numbers, types, attributes, layouts and facts."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.ir.dtypes import BY_SHORT_NAME, DType
from tiledsl.ir.layouts import LEVELS, Layout, Mode, SharedLayout
from tiledsl.ir.limits import MAX_TILE_RANK
from tiledsl.ir.nodes import Number
from tiledsl.ir.table import Attribute
from tiledsl.ir.text import spelling
from tiledsl.ir.text.grammar import Node
from tiledsl.ir.types import ArrayType, Field, TileType, described_array

T = TypeVar("T")
Layouts = Mapping[str, Layout | SharedLayout | None]
"""By name. None stands for a declaration that had a mistake."""

_SUFFIXED = re.compile(rf"([!-~]{{1,100}}?)(?:_({'|'.join(BY_SHORT_NAME)}))?")


class AlreadyReported(Exception):
    """A statement needs something whose definition had a mistake."""


@dataclass(frozen=True)
class Numeral:
    """A number in the text. Without a suffix it has no dtype until it is used."""

    value: Number
    dtype: DType | None
    location: Location


@dataclass(frozen=True)
class SpelledType:
    text: str
    """As `str` spells the type."""
    tile: TileType | None
    """Its dtype and shape, where it has them."""
    location: Location


def unknown(noun: str, node: Node, known: Collection[str], help: str | None = None) -> Error:
    if help is None and 0 < len(known) <= 16:
        help = f"choose from {', '.join(known)}"
    message = f"there is no {noun} `{node.text}`"
    return error(Code.UNKNOWN_NAME, message, node.location, spelling.suggestion(node.text, known) or help)


def expected(what: str, node: Node) -> Error:
    return error(Code.SYNTAX, f"expected {what}", node.location)


def read_numeral(node: Node) -> Numeral | None:
    """The number that `node` is, if it is one."""
    negative = node.kind == "prefix" and node.parts[0].text == "-"
    token = node.parts[1] if negative else node
    if token.kind != "NUMBER" or (negative and token.text in ("true", "false")):
        return None
    try:
        if not (parts := _SUFFIXED.fullmatch(token.text)) or "_" in parts[1]:
            raise ValueError(token.text)
        value = spelling.read_number(parts[1])
    except ValueError:
        help = "numbers look like 3, -2.5e-3, inf or 1.5_f16, and fit in 64 bits"
        raise error(Code.SYNTAX, f"cannot read the number `{token.text[:40]}`", token.location, help) from None
    return Numeral(-value if negative else value, BY_SHORT_NAME.get(parts[2]), node.location)


def read_int(node: Node) -> int:
    numeral = read_numeral(node)
    if not numeral or type(numeral.value) is not int or abs(numeral.value) >= 1 << 63:
        raise expected("a whole number that fits in 64 bits", node)
    return numeral.value


def read_list(node: Node) -> tuple[Node, ...]:
    if node.kind != "list":
        raise expected("a list in square brackets", node)
    return node.parts


def read_ints(node: Node) -> tuple[int, ...]:
    return tuple(map(read_int, read_list(node)))


def read_bool(node: Node) -> bool:
    if node.kind != "NUMBER" or node.text not in ("true", "false"):
        raise expected("`true` or `false`", node)
    return node.text == "true"


def read_word(node: Node) -> str:
    if node.kind not in ("NAME", "STRING"):
        raise expected("a name", node)
    return node.text


def read_dtype(node: Node) -> DType:
    if read_word(node) not in spelling.DTYPE_NAMES:
        raise unknown("dtype", node, BY_SHORT_NAME)
    return spelling.DTYPE_NAMES[node.text]


def _read_sizes(node: Node) -> tuple[int | str, ...]:
    if len(node.parts) > MAX_TILE_RANK:
        raise error(Code.LIMIT, f"this has {len(node.parts)} axes, and the limit is {MAX_TILE_RANK}", node.location)
    return tuple(read_int(size) if size.kind == "NUMBER" else size.text for size in node.parts)


def read_type(node: Node) -> SpelledType:
    if node.kind == "pipeline_type":
        return SpelledType(f"pipeline {node.parts[0].text}", None, node.location)
    first, second, sizes = node.parts
    if second and first.text not in (kinds := ("future", "ref", "shared", "slot", "tensor")):
        raise unknown("kind of type", first, kinds)
    shape = _read_sizes(sizes)
    prefix, suffix = f"{first.text} " if second else "", f"[{', '.join(map(str, shape))}]" if sizes else ""
    if first.text in ("slot", "span", "token"):
        return SpelledType(prefix + (second or first).text + suffix, None, node.location)
    dtype, constants = read_dtype(second or first), tuple(size for size in shape if isinstance(size, int))
    tile = TileType(dtype, constants) if constants == shape else None
    return SpelledType(prefix + dtype.short + suffix, tile, node.location)


def find_layout(node: Node, layouts: Layouts, kind: type[T]) -> T:
    if read_word(node) not in layouts:
        raise unknown("layout", node, layouts, "declare it above the kernel")
    if (layout := layouts[node.text]) is None:
        raise AlreadyReported
    if not isinstance(layout, kind):
        wanted = "registers" if kind is Layout else "shared memory"
        raise error(Code.LAYOUT, f"`{node.text}` is not a layout of {wanted}", node.location)
    return layout


def read_field(node: Node, layouts: Layouts) -> Field:
    if node.kind == "typed" and node.parts[0].kind == "NAME":
        name, spelled, layout = node.parts
        if tile := (found := read_type(spelled)).tile:
            shared = find_layout(layout, layouts, SharedLayout) if layout else None
            return Field(
                name.text, tile.dtype, tile.shape, shared, "tensor" if found.text.startswith("tensor ") else "shared"
            )
    raise expected("a field with a constant shape, such as `a: bf16[128, 64]`", node)


def read_attribute(attribute: Attribute, node: Node, layouts: Layouts) -> Any:
    match attribute.kind:
        case "int":
            return read_int(node)
        case "ints":
            return read_ints(node)
        case "bool":
            return read_bool(node)
        case "dtype":
            return read_dtype(node)
        case "fields":
            return tuple(read_field(part, layouts) for part in read_list(node))
        case "shared_layout":
            return find_layout(node, layouts, SharedLayout)
        case "word":
            if attribute.choices and read_word(node) not in attribute.choices:
                raise unknown(attribute.name, node, attribute.choices)
            return read_word(node)
        case "string":
            if node.kind != "STRING":
                raise expected("text in double quotes", node)
            return node.text
        case _:
            if not (numeral := read_numeral(node)):
                raise expected("a number", node)
            return numeral.value


def split_arguments(arguments: Node, noun: str, names: Collection[str]) -> tuple[list[Node], dict[str, Node]]:
    """The arguments given by position, and those given by one of `names`."""
    keywords: dict[str, Node] = {}
    for name, value in (part.parts for part in arguments.parts if part.kind == "keyword"):
        if name.text not in names:
            raise unknown(noun, name, names)
        if name.text in keywords:
            raise error(Code.OPERANDS, f"`{name.text}` is given twice", name.location)
        keywords[name.text] = value
    return [part for part in arguments.parts if part.kind != "keyword"], keywords


def _keywords_only(arguments: Node, noun: str, names: Collection[str]) -> dict[str, Node]:
    positional, keywords = split_arguments(arguments, noun, names)
    if positional:
        raise expected(f"`name=value`, with one of the names {', '.join(names)}", positional[0])
    return keywords


def read_record(kind: type[T], arguments: Node, noun: str) -> T:
    """A dataclass of truth values, integers and tuples of integers, from keyword arguments."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    keywords = _keywords_only(arguments, f"{noun} attribute", fields)
    for name, field in fields.items():
        if name not in keywords and field.default is dataclasses.MISSING:
            raise error(Code.OPERANDS, f"a {noun} needs `{name}`", arguments.location)
    readers = {name: read_ints if str(field.type).startswith("tuple") else read_int for name, field in fields.items()}
    readers |= {name: read_bool for name, field in fields.items() if field.type == "bool"}
    return kind(**{name: readers[name](node) for name, node in keywords.items()})


def _read_mode(node: Node) -> Mode:
    parts = read_list(node)
    if len(parts) not in (1, 3) or (size := read_int(parts[0])) < 1:
        raise expected("`[size, dimension, stride]`, or `[size]` for replication, with a positive size", node)
    if len(parts) == 1:
        return Mode(size)
    return Mode(size, None if parts[1].text == "none" else read_int(parts[1]), read_int(parts[2]))


def read_layout(arguments: Node) -> Layout | SharedLayout:
    if not any(part.kind == "keyword" and part.parts[0].text in LEVELS for part in arguments.parts):
        return read_record(SharedLayout, arguments, "shared layout")
    keywords = _keywords_only(arguments, "register layout attribute", LEVELS)
    levels = [read_list(keywords[level]) if level in keywords else () for level in LEVELS]
    if sum(map(len, levels)) > 4 * MAX_TILE_RANK:
        raise error(Code.LIMIT, f"a layout has at most {4 * MAX_TILE_RANK} modes", arguments.location)
    return Layout(*(tuple(map(_read_mode, level)) for level in levels))


def read_parameter_type(dtype: Node, sizes: Node, facts: Node) -> ArrayType | TileType:
    if not sizes:
        if facts:
            raise error(Code.SYNTAX, "only an array has facts", facts.location)
        return TileType(read_dtype(dtype))
    for size in sizes.parts:
        if size.kind == "UNKNOWN":
            raise expected("a name or a number", size)
    if not facts:
        return described_array(read_dtype(dtype), _read_sizes(sizes))
    fields = {f.name: str(f.type) for f in dataclasses.fields(ArrayType) if f.default is not dataclasses.MISSING}
    flags, keywords = split_arguments(facts, "fact", fields)
    readers = {"bool": read_bool, "int | None": read_int, "str | None": read_word}
    values: dict[str, Any] = {name: readers[fields[name]](node) for name, node in keywords.items()}
    for flag in flags:
        if read_word(flag) not in fields:
            raise unknown("fact", flag, fields)
        if fields[flag.text] != "bool":
            raise expected(f"`{flag.text}=` and a value", flag)
        values[flag.text] = True
    return ArrayType(read_dtype(dtype), _read_sizes(sizes), **values)
