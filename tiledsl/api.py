"""The ways to define a kernel: from a function, from Python source, and from IR text."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

from tiledsl.diagnostics import Code, error
from tiledsl.frontend import function_from_source
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.options import Options
from tiledsl.jit.sources import python_source, text_source
from tiledsl.jit.specialization import Specializations


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
@errors_at_call_site
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a kernel: `@tile.kernel`, or `@tile.kernel(stages=3)` with options."""
    merged = Options().merged(options)
    if function is None:
        return functools.partial(kernel, **options)
    if not inspect.isfunction(function):
        advice = "use `with_options`" if isinstance(function, Kernel) else "options are keywords: `stages=3`"
        raise error(Code.ARGUMENTS, f"`tile.kernel` takes a Python function, found {function!r}", help=advice)
    made = Kernel(Specializations(python_source(function)), merged)
    functools.update_wrapper(made, function, updated=())
    return made


@errors_at_call_site
def from_source(text: str, /, **options: Any) -> Kernel:
    """The kernel that some Python source defines, for code that has no file."""
    _check_text(text, "from_source")
    function = function_from_source(text)
    defined = function.__globals__.get(function.__name__)
    return defined.with_options(**options) if isinstance(defined, Kernel) else kernel(function, **options)


@errors_at_call_site
def parse(text: str, /, file: str = "<text>", **options: Any) -> Kernel:
    """The kernel that some IR text defines. Diagnostics name `file`."""
    _check_text(text, "parse")
    return Kernel(Specializations(text_source(text, file)), Options().merged(options))


def _check_text(text: object, function: str) -> None:
    if not isinstance(text, str):
        raise error(Code.ARGUMENTS, f"`tile.{function}` takes a string, found {type(text).__name__}")
