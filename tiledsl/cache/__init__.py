"""The disk cache: JSON values under keys that cover the compiler's own version. `docs/cache.md` describes it.

    key = key_of(kernel, "NVIDIA H100", {"M": 4096})
    if (winner := read("tuning", key)) is None:
        write("tuning", key, winner := {"BM": 128})

Neither `read` nor `write` ever fails: whatever goes wrong is a miss. Around a miss, `making` keeps other processes
from doing the same work.
"""

from tiledsl.cache.keys import key_of
from tiledsl.cache.locks import making
from tiledsl.cache.store import is_enabled, read, write

__all__ = ["is_enabled", "key_of", "making", "read", "write"]
