"""Autotuning, behind `kernel.tune`. It is imported on first use; `jit/autotune_cache.py` keeps what it finds."""

from tiledsl.jit.autotune.measurement import measure
from tiledsl.jit.autotune.report import Tuning, settings_of

__all__ = ["Tuning", "measure", "settings_of"]
