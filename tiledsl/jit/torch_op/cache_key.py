"""Keying torch's compile cache on this package's version. A cached graph holds our decompositions and lowerings."""

from __future__ import annotations

import functools
from typing import Any

import wrapt

from tiledsl.version import __version__


@functools.cache
def add_version_to_cache_key() -> None:
    def add(config: Any) -> None:
        # The values of this setting are part of the key, and no function has this name.
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, "tiledsl": __version__}

    wrapt.register_post_import_hook(add, "torch._inductor.config")
