"""Reading a command's files, and writing them so that a failure never leaves part of one or destroys an earlier one."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path

from tiledsl.cli.reporting import USAGE_ERROR, exits_with
from tiledsl.diagnostics import Code, Location, error

MAX_BYTES = 64 << 20


def read(path: Path) -> bytes:
    with exits_with(USAGE_ERROR):
        try:
            with path.open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
        except OSError as fault:
            raise error(Code.TARGET, f"cannot read `{path}`: {fault.strerror}") from None
    if len(data) > MAX_BYTES:
        raise error(Code.LIMIT, f"`{path}` is longer than {MAX_BYTES} bytes")
    return data


def read_text(path: Path) -> str:
    """With its byte-order mark and line endings as they are."""
    data = read(path)
    try:
        return data.decode()
    except UnicodeDecodeError as fault:
        line = data.count(b"\n", 0, fault.start) + 1
        raise error(Code.SYNTAX, "the file is not UTF-8 text", Location(str(path), line)) from None


def write(path: Path, data: bytes | str, source: Path | None = None) -> None:
    """`source` is a file that must not be replaced."""
    with exits_with(USAGE_ERROR):
        _write(path, data.encode() if isinstance(data, str) else data, source)


def _write(path: Path, data: bytes, source: Path | None) -> None:
    try:
        if not path.exists():
            _replace(path.resolve(), data)
        elif source and path.samefile(source):
            raise error(Code.TARGET, f"the output `{path}` is the file being compiled")
        elif not path.is_file():
            # A device or a pipe must not be renamed over.
            path.write_bytes(data)
        elif os.access(path, os.W_OK):
            _replace(path.resolve(), data)
        else:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as fault:
        raise error(Code.TARGET, f"cannot write `{path}`: {fault.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".tiledsl-{os.urandom(8).hex()}")
    try:
        partial.write_bytes(data)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
