"""A model's operations, written as serial kernels: `ops.softmax(x, -1)`, `ops.matmul(a, b)`.

They follow torch's names and arguments, and return their result in the caller's kind of array. Each family is imported
when one of its names is first looked for.
"""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tiledsl.integrations.launching import options as options

if TYPE_CHECKING:
    from tiledsl.ops.attention import *  # noqa: F403
    from tiledsl.ops.gemm import *  # noqa: F403
    from tiledsl.ops.rows import *  # noqa: F403
else:

    def _families():
        return (importlib.import_module(f"{__name__}.{family}") for family in ("rows", "gemm", "attention"))

    def __getattr__(name):
        if name == "__all__":
            return ["options", *(public for family in _families() for public in family.__all__)]
        # `from tiledsl.ops import arrays` asks for the attribute before it imports the submodule.
        if name[0] != "_" and not find_spec(f"{__name__}.{name}"):
            for family in _families():
                if name in family.__all__:
                    globals()[name] = getattr(family, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted(__getattr__("__all__"))
