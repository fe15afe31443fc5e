"""What a new user does first. It is copied to an empty folder beside the examples, and run there by `installed.py`."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from matmul import matmul

import tiledsl as tile
from tiledsl.codegen_ptx.toolkits import find_tool

SIGNATURE = "--signature", "bf16[M,K], bf16[K,N], bf16[M,N]"


@tile.kernel
def tangent(x):
    for n in tile.grid(tile.tiles(x.shape[0], 64)):
        x[n] = tile.tan(x[n])


def tiledsl(*words):
    return subprocess.run(["tiledsl", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def main(home):
    assert Path(tile.__file__).is_relative_to(home), f"tiledsl came from {tile.__file__}"
    assert "nvidia" in find_tool("bin/ptxas", "").parts, "ptxas must come from a dependency"
    assert tiledsl("--version") == f"tiledsl {tile.__version__}\n"
    assert "--signature" in tiledsl("compile", "--help") and "explain" in tiledsl("--help")
    assert subprocess.run(["tiledsl", "compile"], capture_output=True).returncode == 2

    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in [(70, 24), (24, 40)])
    for backend in "interpreter", "emulator":
        c = np.zeros((70, 40), ml_dtypes.bfloat16)
        matmul.with_options(backend=backend)(a, b, c)
        np.testing.assert_array_equal(np.float32(c), np.float32(a) @ np.float32(b))

    # `tan` comes from libdevice, whose bitcode llvmlite must be able to read.
    x = np.linspace(-1, 1, 100, dtype=np.float32)
    tangent.with_options(backend="emulator")(y := x.copy())
    np.testing.assert_allclose(y, np.tan(x), rtol=1e-6)

    tiledsl("compile", "matmul.py:matmul", "--arch", "sm_90", *SIGNATURE, "-o", "matmul.cubin")
    assert tile.load_compiled("matmul.cubin").arch == "sm_90"
    assert json.loads(tiledsl("check", "matmul.py", *SIGNATURE, "--json"))["verdict"] == "proved"
    assert json.loads(tiledsl("check", "matmul.tile", "--json"))["verdict"] == "proved"

    # These read files that are not Python.
    assert "matmul_launch" in tiledsl("compile", "matmul.py", *SIGNATURE, "--emit", "c")
    assert tiledsl("explain", "E0401").startswith("E0401: ")
    assert "copy_async" in (guide := tiledsl("guide")) and "<!--" not in guide
    print(f"tiledsl {tile.__version__} works from {home}, on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main(sys.argv[1])
