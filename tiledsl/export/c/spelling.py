"""Users' names and strings in C, where they must stay text whatever they hold."""

from __future__ import annotations

import re
import string

from tiledsl.ir.dtypes import DType

_PLAIN = frozenset((string.ascii_letters + string.digits + " !#$%&'()+,-.:;<=>@[]^_`{|}~").encode())
"""`?` could start a trigraph, and `*` and `/` could open or close a comment."""


def escaped(text: str) -> str:
    """For a string or a comment. An octal escape ends after three digits, where a hexadecimal one would run on."""
    return "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="backslashreplace"))


def quoted(text: str) -> str:
    return f'"{escaped(text)}"'


def stem(name: str, fallback: str) -> str:
    """The start of an identifier. The caller adds a suffix that no keyword or standard macro has."""
    words = "_".join(re.findall("[A-Za-z0-9]+", name))
    return words if words[:1].isalpha() else f"{fallback}{words}"


def scalar_type(dtype: DType) -> str:
    """C has no small floats, so they are passed as a `float` and rounded."""
    if dtype.is_float:
        return "double" if dtype.bits == 64 else "float"
    return f"{dtype.name}_t" if dtype.is_integer else "bool"
