"""Finding NVIDIA's tools, and among several versions of ptxas one whose cubins the driver can load."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tiledsl.diagnostics import Code, Error, error

PTXAS_VARIABLE = "TILEDSL_PTXAS"
_OLDEST_PTXAS = (12, 8)


class Tool(NamedTuple):
    path: Path
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.version))} at {self.path}"


def _toolkits() -> Iterator[Path]:
    """NVIDIA's wheels come first, since the cost model and the measured figures assume their version of ptxas."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in (wheels.submodule_search_locations or ())] if wheels else []
    for folder in folders:
        yield from sorted(folder.glob("cu[0-9]*"), reverse=True)
    yield from (folder / "cuda_nvcc" for folder in folders)  # CUDA 12's wheel
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    if on_path := shutil.which("ptxas"):
        yield Path(on_path).resolve().parent.parent


def _copies(relative: str) -> Iterator[Path]:
    yield from (toolkit / relative for toolkit in _toolkits() if (toolkit / relative).is_file())
    if on_path := shutil.which(Path(relative).name):
        yield Path(on_path)


@functools.cache
def find_tool(relative: str, wheel: str) -> Path:
    if found := next(_copies(relative), None):
        return found
    name = Path(relative).name
    raise error(Code.ASSEMBLER, f"cannot find {name}", help=f"run `pip install {wheel}`, or set CUDA_HOME")


def identify(path: Path, remedy: str | None = None) -> Tool:
    try:
        said = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as fault:
        said = str(fault)
    if not (version := re.search(r"\bV(\d+(?:\.\d+)+)", said)):
        raise error(Code.ASSEMBLER, f"{path} does not run: {said.strip() or 'it printed nothing'}", help=remedy)
    return Tool(path, tuple(map(int, version[1].split("."))))


@functools.cache
def _driver_major() -> int | None:
    """Of the CUDA that the driver supports. Asking does not start the driver, so the process can still fork."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def suits_driver(ptxas: Tool) -> bool:
    """A driver loads the cubins of every minor version of its own CUDA, and of earlier CUDAs."""
    return (major := _driver_major()) is None or ptxas.version[0] <= major


@functools.cache
def find_ptxas() -> Tool:
    """The one that the user names, or else the first that suits the driver, or else the first."""
    if named := os.environ.get(PTXAS_VARIABLE):
        remedy = f"set {PTXAS_VARIABLE} to the path of a ptxas of CUDA 12.8 or later, or unset it"
        first = identify(Path(shutil.which(named) or named).absolute(), remedy)
    else:
        remedy = "run `pip install --force-reinstall nvidia-cuda-nvcc`"
        first = identify(find_tool("bin/ptxas", "nvidia-cuda-nvcc"), remedy)
    if not named and not suits_driver(first):
        for path in _copies("bin/ptxas"):
            with contextlib.suppress(Error):
                if (other := identify(path)).version >= _OLDEST_PTXAS and suits_driver(other):
                    return other
    if first.version < _OLDEST_PTXAS:
        raise error(Code.ASSEMBLER, f"ptxas {first} is too old", help=remedy)
    return first
