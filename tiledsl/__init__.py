"""A tile-based GPU kernel language whose compiler solves for the schedule.

What is public is named in `__all__`, here and in `distributed`, `ops`, `plans`, `profiler` and `testing`. Every other
module is the compiler's own, and may change in any release.

Names are imported when first used, so that a part such as `tiledsl.ir` can be loaded without the rest.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from tiledsl.version import __version__ as __version__

if TYPE_CHECKING:
    from tiledsl.api import from_source as from_source
    from tiledsl.api import kernel as kernel
    from tiledsl.api import parse as parse
    from tiledsl.diagnostics import Diagnostic as Diagnostic
    from tiledsl.diagnostics import Error as Error
    from tiledsl.frontend.library import *  # noqa: F403
    from tiledsl.frontend.rewrite import function as function
    from tiledsl.fusion.formula import Formula as Formula
    from tiledsl.fusion.formula import formula as formula
    from tiledsl.fusion.formula import vjp as vjp
    from tiledsl.fusion.tracing.composites import *  # noqa: F403
    from tiledsl.integrations.operation import empty as empty
    from tiledsl.ir.dtypes import *  # noqa: F403
    from tiledsl.jit.compiled import CompiledKernel as CompiledKernel
    from tiledsl.jit.exported import load_compiled as load_compiled
    from tiledsl.jit.kernel import Kernel as Kernel
    from tiledsl.runtime import DeviceArray as DeviceArray
    from tiledsl.runtime import device as device
    from tiledsl.runtime import to_device as to_device

_PACKAGES = ("distributed", "ops", "plans", "profiler", "testing")
_LIBRARY = "tiledsl.frontend.library"
_HOMES = {
    name: module
    for module, names in {
        "tiledsl.jit.compiled": "CompiledKernel",
        "tiledsl.jit.exported": "load_compiled",
        "tiledsl.api": "from_source kernel parse",
        "tiledsl.diagnostics": "Diagnostic Error",
        "tiledsl.frontend.rewrite": "function",
        "tiledsl.fusion.formula": "Formula formula vjp",
        "tiledsl.fusion.tracing.composites": "cross_entropy einsum layer_norm log_softmax logsumexp materialize "
        "rms_norm softmax std stop_gradient var",
        "tiledsl.integrations.operation": "empty",
        "tiledsl.ir.dtypes": "DType bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
        "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn",
        "tiledsl.jit.kernel": "Kernel",
        "tiledsl.runtime": "DeviceArray device to_device",
    }.items()
    for name in names.split()
}


def _public_names() -> list[str]:
    return [*_HOMES, *importlib.import_module(_LIBRARY).__all__]


class _Package(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name == "__all__":
            return _public_names()
        if name in _PACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        # `from tiledsl import ir` asks for the attribute before it imports the submodule.
        missing = AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name, obj=self)
        if name not in _HOMES and (name[0] == "_" or (name != "jit" and find_spec(f"{__name__}.{name}"))):
            raise missing
        if name not in _HOMES and name not in _public_names():
            if help := importlib.import_module("tiledsl.frontend.hints").help_for(missing):
                missing.add_note(help)
            raise missing
        value = vars(self)[name] = getattr(importlib.import_module(_HOMES.get(name, _LIBRARY)), name)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # Triton users write `@tile.jit`, which should get a hint and not the subpackage.
        if name != "jit":
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, ...]:
        """cloudpickle takes along the modules that a function names, and knows no subclass of them."""
        return importlib.import_module, (__name__,)

    def __dir__(self) -> list[str]:
        return sorted([*_public_names(), *_PACKAGES, "__version__"])


sys.modules[__name__].__class__ = _Package


def _register_attention(_: ModuleType) -> None:
    """For `attn_implementation="tiledsl"`. A version of `transformers` without that interface must still import."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tiledsl.ops.huggingface").register()


wrapt.register_post_import_hook(_register_attention, "transformers.modeling_utils")
