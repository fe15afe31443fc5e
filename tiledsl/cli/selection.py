"""What the user typed to name a kernel and one specialization of it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Selection(NamedTuple):
    target: str
    arch: str | None = None
    signature: str | None = None
    const: list[str] | None = None
    option: list[str] | None = None
    plan: Path | None = None
