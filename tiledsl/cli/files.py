"""Reading and writing a command's files, where a failure is wrong usage."""

from __future__ import annotations

from pathlib import Path

from tiledsl.cli.reporting import Misuse, as_misuse
from tiledsl.diagnostics import Code, Location, error
from tiledsl.files import write_file

MAX_BYTES = 64 << 20


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as fault:
        raise Misuse(error(Code.TARGET, f"cannot read `{path}`: {fault.strerror}")) from None
    if len(data) > MAX_BYTES:
        raise error(Code.LIMIT, f"`{path}` is longer than {MAX_BYTES} bytes")
    return data


def read_text(path: Path) -> str:
    """A file's text, with its byte-order mark and line endings as they are."""
    data = read(path)
    try:
        return data.decode()
    except UnicodeDecodeError as fault:
        line = data.count(b"\n", 0, fault.start) + 1
        raise error(Code.SYNTAX, "the file is not UTF-8 text", Location(str(path), line)) from None


write = as_misuse()(write_file)
