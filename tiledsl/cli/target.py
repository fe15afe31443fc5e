"""Finding the kernel or formula that `file.py`, `file.py:name` or `file.tile` names."""

from __future__ import annotations

import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiledsl.api import parse
from tiledsl.cli.files import read, read_text
from tiledsl.cli.reporting import Misuse, as_misuse
from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.jit.kernel import Kernel


@dataclass(frozen=True)
class Loaded:
    kernel: Kernel
    path: Path
    namespace: dict[str, Any]
    """The globals of a Python file."""


@dataclass(frozen=True)
class LoadedFormula:
    formula: Any
    has_gradients: bool
    path: Path
    namespace: dict[str, Any]


def load(target: str) -> Loaded | LoadedFormula:
    path, name = split(target)
    namespace = globals_of(path)
    # A file that has a formula has imported the module, which is slow to load.
    kind = getattr(sys.modules.get("tiledsl.fusion.formula"), "Formula", ())
    formulas = {key: value for key, value in namespace.items() if isinstance(value, kind)}
    if formulas and not name and not any(isinstance(each, Kernel) for each in namespace.values()):
        if len(formulas) > 1:
            message = f"`{path}` has several formulas, so name one, as in `{path}:{next(iter(formulas))}`"
            raise Misuse(error(Code.TARGET, message, help=f"its formulas are {', '.join(formulas)}"))
        (name,) = formulas
    if formula := formulas.get(name.removesuffix(".backward")):
        return LoadedFormula(formula, name.endswith(".backward"), path, namespace)
    with as_misuse():
        return Loaded(pick(namespace, name, path), path, namespace)


def split(target: str) -> tuple[Path, str]:
    """The file, and the name after the colon or else nothing."""
    file, colon, name = target.rpartition(":")
    return (Path(file), name) if colon and file.lower().endswith((".py", ".tile")) else (Path(target), "")


def globals_of(path: Path) -> dict[str, Any]:
    """The globals of a Python file, or the one kernel of IR text."""
    if path.suffix == ".py":
        return _execute(path, read(path))
    if path.suffix.lower() != ".tile":
        raise Misuse(error(Code.TARGET, f"`{path}` is not a target", help="give file.py, file.py:kernel or file.tile"))
    parsed = parse(read_text(path), file=str(path))
    return {parsed.name: parsed}


def _execute(path: Path, data: bytes) -> dict[str, Any]:
    """Run a file as Python would run a script, but under another name than `__main__`."""
    module = types.ModuleType("__target__")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    try:
        exec(compile(data, str(path), "exec", dont_inherit=True), module.__dict__)
    except Error:
        raise
    except SyntaxError as fault:
        location = Location(fault.filename or str(path), fault.lineno or 1, fault.offset or 1)
        raise error(Code.SYNTAX, fault.msg, location) from None
    except (Exception, SystemExit) as fault:
        lines = [frame.lineno for frame in traceback.extract_tb(fault.__traceback__) if frame.filename == str(path)]
        location = Location(str(path), lines[-1] or 1 if lines else 1)
        message = f"running `{path}` raised {type(fault).__name__}: {fault}"
        advice = 'put what only a script should do under `if __name__ == "__main__":`'
        raise error(
            Code.PYTHON_EXCEPTION, message, location, advice if isinstance(fault, SystemExit) else None
        ) from None
    return module.__dict__


def pick(namespace: dict[str, Any], name: str, path: Path) -> Kernel:
    kernels = {key: value for key, value in namespace.items() if isinstance(value, Kernel)}
    if name in kernels:
        return kernels[name]
    own = {
        key: k for key, k in kernels.items() if k._source.location and k._source.location.file == str(path)
    } or kernels
    if not name and len(set(own.values())) == 1:
        return next(iter(own.values()))
    advice = f"its kernels are {', '.join(own)}" if own else "mark a function with `@tile.kernel`"
    if name:
        message = f"`{name}` in `{path}` is not a kernel" if name in namespace else f"`{path}` has no kernel `{name}`"
    else:
        message = f"`{path}` has several kernels, so name one, as in `{path}:{next(iter(own))}`" if own else ""
    raise error(Code.TARGET, message or f"`{path}` has no kernel", help=advice)
