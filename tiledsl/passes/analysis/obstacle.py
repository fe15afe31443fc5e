"""Why something misses a fast path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str
