"""Keys. Each covers the compiler's source and its libraries, so that neither an upgrade nor an edit finds old code."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path

from tiledsl.cache.records import encode

_PACKAGE = Path(__file__).parents[1]
_UNRELATED = (
    "cli",
    "distributed",
    "export",
    "frontend",
    "integrations",
    "ops",
    "plans",
    "profiler",
    "runtime",
    "testing",
    "sim/ptx",
)
"""Folders that play no part between the traced IR and the cubin."""
_LIBRARIES = {"llvmlite": "llvmlite", "z3": "z3_solver"}


def key_of(*parts: object, outside: Sequence[object] = ()) -> str:
    """A key for numbers, strings, tuples, lists, dictionaries, and the compiler's records, such as a kernel's IR."""
    return hashlib.sha256(json.dumps([_compiler(), encode(parts, outside)]).encode()).hexdigest()


@functools.cache
def _compiler() -> list[str]:
    return [_SOURCE, *(library_version(module, distribution) for module, distribution in _LIBRARIES.items())]


def source_digest(package: Path) -> str:
    """A hash of the files' relative names and contents alone, so that two copies of a tree agree."""
    digest, unrelated = hashlib.sha256(), {os.path.join(package, name) for name in _UNRELATED}
    found = False
    for parent, folders, files in os.walk(package):
        folders[:] = sorted(f for f in folders if f != "__pycache__" and os.path.join(parent, f) not in unrelated)
        for path in (os.path.join(parent, name) for name in sorted(files) if name.endswith((".py", ".pyc"))):
            try:
                with open(path, "rb") as file:
                    data, found = file.read(), True
            except OSError:
                continue
            digest.update(os.fsencode(f"{path[len(str(package)) :]}:{len(data)}:") + data)
    # A package that is not in files, such as one in a zip archive, cannot be told from another version of itself.
    return digest.hexdigest() if found else os.urandom(32).hex()


def library_version(module: str, distribution: str) -> str:
    """A library's version, without importing it, and where possible without the slow `importlib.metadata`."""
    spec = importlib.util.find_spec(module)
    records = list(Path(spec.origin).parents[1].glob(f"{distribution}-*.dist-info")) if spec and spec.origin else []
    if len(records) == 1:
        return records[0].stem.removeprefix(f"{distribution}-")
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"


_SOURCE = source_digest(_PACKAGE)
"""Taken as the package loads, since a process that outlives an edit goes on running the code from before it."""
