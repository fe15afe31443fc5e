"""`kernel.tune`. It loads only when a kernel is tuned; `jit/autotune_cache.py` keeps what it finds."""

from tiledsl.jit.autotune.measurement import measure
from tiledsl.jit.autotune.report import Trial, Tuning, settings_of

__all__ = ["Trial", "Tuning", "measure", "settings_of"]
