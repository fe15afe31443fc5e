"""What printer and parser agree on: how names, numbers and strings are spelled, and what a bare number means."""

from __future__ import annotations

import difflib
import json
import math
import re
import struct
from collections.abc import Iterable, Sequence

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Number
from tiledsl.ir.table import Declaration, is_elementwise
from tiledsl.ir.types import RefType, Shaped, SharedType, TileType, Type

VERSION = 1

KEYWORDS = ("carry", "do", "else", "for", "grid", "if", "in", "pipeline", "role", "while", "with", "yield")
NAME = r"[^\W\d]\w*"
QUOTED_NAME = r"`[^`\n]*`"
STRING = r'"(?:[^"\\\n]|\\.)*"'
WORD_NUMBER = rf"(?:true|false|(?:inf|nan(?:0x[0-9a-f]+)?)(?:_(?:{'|'.join(dtypes.BY_SHORT_NAME)}))?)(?!\w)"
"""The numbers that look like names."""

DTYPE_NAMES = dtypes.BY_SHORT_NAME | dtypes.BY_NAME

_PLAIN_NAME = re.compile(rf"(?!{WORD_NUMBER}|(?:{'|'.join(KEYWORDS)})\Z){NAME}")
_MANTISSA = (1 << 52) - 1
_QUIET = 1 << 51
_MOST_CANDIDATES = 300
"""Comparing names is slow, so in a long kernel only the latest are suggested."""


def is_plain(name: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(name))


def spell_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def spell_name(name: str) -> str:
    """A name that must not change, in backquotes unless it is a plain word."""
    return name if is_plain(name) else "`" + spell_string(name)[1:-1].replace("`", r"\u0060") + "`"


def read_quoted(text: str) -> str:
    """What a string or a quoted name holds. A bad escape is a `ValueError`."""
    return str(json.loads(f'"{text[1:-1]}"', strict=False))


def spell_number(value: Number) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return str(value)
    if math.isnan(value):
        bits = int.from_bytes(struct.pack("<d", value), "little")
        return "-" * (bits >> 63) + "nan" + ("" if bits & _MANTISSA == _QUIET else hex(bits & _MANTISSA))
    return repr(float(value))


def read_number(text: str) -> Number:
    """The value of a number without sign or suffix. Anything else is a `ValueError`."""
    if text in ("true", "false"):
        return text == "true"
    if text.startswith("nan"):
        mantissa = int(text[3:], 16) if text[3:] else _QUIET
        if not 0 < mantissa <= _MANTISSA:
            raise ValueError(text)
        return float(struct.unpack("<d", struct.pack("<Q", 0x7FF << 52 | mantissa))[0])
    if text.startswith("0x") or text.isdigit():
        return int(text, 16 if text.startswith("0x") else 10)
    if math.isinf(value := float(text)) and text != "inf":
        raise ValueError(text)
    return value


def shares_dtype(declaration: Declaration) -> bool:
    """Whether an operation's operands, a condition aside, all have one dtype."""
    return declaration.name in is_elementwise and all(attribute.kind != "dtype" for attribute in declaration.attributes)


def implied_dtype(declaration: Declaration, operands: Sequence[Type | None]) -> dtypes.DType | None:
    """The dtype that an operation gives to its bare numbers, which are the `None`s among `operands`."""
    if operands and isinstance(operands[0], RefType | SharedType) and declaration.name != "view":
        return operands[0].dtype
    if not shares_dtype(declaration):
        return None
    conditions = sum(operand.name == "condition" for operand in declaration.operands)
    return next((operand.dtype for operand in operands[conditions:] if isinstance(operand, Shaped)), None)


def bare_dtype(value: Number, implied: dtypes.DType | None) -> dtypes.DType:
    """The dtype of a number that has no suffix."""
    if isinstance(value, bool):
        return dtypes.bool_
    return implied or (dtypes.int64 if isinstance(value, int) else dtypes.float32)


def implied_argument(operands: Sequence[Type], position: int) -> TileType | None:
    """The type of a region's argument after `with`, unless it is spelled out: a scalar of each operand in turn."""
    operand = operands[position % len(operands)] if operands else None
    return TileType(operand.dtype) if isinstance(operand, Shaped) else None


def suggestion(name: str, known: Iterable[str]) -> str | None:
    """Help that offers the known name nearest to a misspelt one."""
    by_case = {candidate.lower()[:100]: candidate for candidate in list(known)[-_MOST_CANDIDATES:]}
    nearest = difflib.get_close_matches(name.lower()[:100], by_case, n=1)
    return f"did you mean `{by_case[nearest[0]]}`?" if nearest else None
