"""Entries on disk.

An entry is one file, `KEY.KIND`: a checksum of its name and contents, and then compressed JSON. It is written under
another name and renamed, so readers see all of it or none. The checksum catches what a power cut or a full disk leaves.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from tiledsl.diagnostics import Code, error
from tiledsl.integers import cdiv

FOLDER_VARIABLE, LIMIT_VARIABLE = "TILEDSL_CACHE_DIR", "TILEDSL_CACHE_SIZE"
DEFAULT_LIMIT = 1 << 30
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_NAME = re.compile(r"[0-9a-f]{64}\.([a-z]+)")
"""Only files with such names are ever deleted, so the folder may be one that holds others."""
_ENTRIES, _PARTIAL, LOCK = "entries", "partial", "lock"
_ABANDONED_SECONDS = 600
_BLOCK = 4096
"""The least that a file takes of a disk."""
_SLACK = 16
"""Trimming frees this fraction of the limit, and a process trims again once it has written as much."""

_room: dict[tuple[Path, int], int] = {}
"""What this process may still write to a folder before it looks at the total again."""


class Entry(NamedTuple):
    used: float
    path: Path
    kind: str
    size: int


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tiledsl")


def parse_size(text: str, what: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])i?)?b?", text.strip().lower(), re.ASCII)):
        raise error(Code.OPTION, f"{what} must be a size such as 500M or 2G, found {text!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def spell_size(size: int) -> str:
    unit = max((unit for unit in _UNITS if _UNITS[unit] <= size), key=_UNITS.__getitem__, default="")
    return f"{size / _UNITS[unit]:.4g} {unit.upper()}{'i' * bool(unit)}B"


def limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE)
    return parse_size(text, LIMIT_VARIABLE) if text else DEFAULT_LIMIT


def is_enabled() -> bool:
    return limit() > 0


def prepare() -> Path:
    """Make the folder of entries. They hold code for the GPU, so other users must not be able to plant one."""
    folder().mkdir(0o700, parents=True, exist_ok=True)
    (inner := folder() / _ENTRIES).mkdir(0o755, exist_ok=True)
    return inner


def path_of(kind: str, key: str) -> Path:
    name = f"{key}.{kind}"
    assert _NAME.fullmatch(name), "a kind is a lower-case word, and a key comes from `key_of`"
    return folder() / _ENTRIES / name


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def read(kind: str, key: str) -> Any:
    """The value that was written, or None."""
    if not is_enabled():
        return None
    path = path_of(kind, key)
    try:
        data = path.read_bytes()
        if data[:32] != _checksum(path, data[32:]):
            return None
        value = json.loads(zlib.decompress(data[32:]))
    except (OSError, ValueError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return value


def write(kind: str, key: str, value: object) -> bool:
    """Store a value that JSON can hold, and say whether that succeeded."""
    path, most = path_of(kind, key), limit()
    if not most or (size := _on_disk(32 + len(body := zlib.compress(json.dumps(value).encode(), 1)))) > most:
        return False
    partial = path_of(_PARTIAL, os.urandom(32).hex())
    try:
        prepare()
        if (room := _room.get((path.parent, most), 0)) < size:
            trim(most - (room := max(most // _SLACK, size)))
        _room[path.parent, most] = room - size
        partial.write_bytes(_checksum(path, body) + body)
        partial.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return True


def _on_disk(size: int) -> int:
    return max(cdiv(size, _BLOCK), 1) * _BLOCK


def entries() -> list[Entry]:
    """All entries, least recently used first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder() / _ENTRIES) as files:
        for file in files:
            # Another process may be trimming.
            with contextlib.suppress(OSError):
                if (match := _NAME.fullmatch(file.name)) and file.is_file():
                    status = file.stat()
                    found.append(Entry(status.st_mtime, Path(file.path), match[1], _on_disk(status.st_size)))
    return sorted(found, key=lambda entry: entry.used)


def trim(size: int) -> bool:
    """Delete what killed writers left, and the least recently used entries. Say whether the rest fit in `size`."""
    found, abandoned = entries(), time.time() - _ABANDONED_SECONDS
    total = sum(entry.size for entry in found)
    for entry in found:
        if total > size or (entry.kind in (_PARTIAL, LOCK) and entry.used < abandoned):
            with contextlib.suppress(OSError):
                entry.path.unlink(missing_ok=True)
                total -= entry.size
    return total <= size
