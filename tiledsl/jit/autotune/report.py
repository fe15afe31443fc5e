"""What `kernel.tune` tells of its measurements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tiledsl.jit.choices import Candidate


@dataclass
class Trial:
    constants: dict[str, Any]
    """The value of each `tile.choice`."""
    options: dict[str, Any]
    """Constraints on the plan, as `with_options` takes them."""
    seconds: float | None = None
    problem: str | None = None
    """Why it was not timed."""

    def __str__(self) -> str:
        outcome = self.problem or (f"{1e6 * self.seconds:.1f} µs" if self.seconds is not None else "not measured")
        return f"{spell_settings(self)}: {outcome}"


def spell_settings(trial: Trial) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in (trial.constants | trial.options).items())
    return settings or "the default plan"


@dataclass
class Tuning:
    """What `kernel.tune` returns. `trials` is empty after a hit in the autotune cache, and for host arrays."""

    constants: dict[str, Any]
    options: dict[str, Any]
    seconds: float | None = None
    trials: Sequence[Trial] = ()

    def __str__(self) -> str:
        return "\n".join([f"best: {Trial(self.constants, self.options, self.seconds)}", *map(str, self.trials)])


def settings_of(candidate: Candidate) -> tuple[dict[str, Any], dict[str, Any]]:
    return {name: candidate.specialization.constants[name] for name in candidate.picks}, dict(candidate.changes)
