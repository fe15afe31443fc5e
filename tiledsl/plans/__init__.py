"""Plans as files, and as pictures. `docs/plans.md` describes both."""

from tiledsl.passes.schedule.plan import Plan
from tiledsl.plans.files import dumps, load, loads

__all__ = ["Plan", "dumps", "load", "loads"]
