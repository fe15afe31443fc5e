"""Plans as files, and as pictures. `docs/plans.md` describes both."""

from tiledsl.passes.plan import Plan
from tiledsl.plans.files import dumps, load, loads
from tiledsl.plans.svg import draw
from tiledsl.plans.terminal import describe

__all__ = ["Plan", "describe", "draw", "dumps", "load", "loads"]
