"""Check the matmul example, then time it on a GPU or show what it compiles to. Run `python -m examples.demo`."""

import statistics
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import tiledsl as tile
from examples.matmul import matmul

CHECKED_ROWS = 256
TOLERANCE = 2**-7
"""Of the largest result: twice the most that rounding it to bfloat16 can change it."""


def operands(m, n, k):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16) for shape in [(m, k), (k, n)])
    return a, b, np.full((m, n), np.nan, ml_dtypes.bfloat16)


def check(a, b, c, where):
    """Compare rows from all over the result with NumPy's float32 matmul."""
    rows = np.linspace(0, len(a) - 1, min(len(a), CHECKED_ROWS)).astype(int)
    expected, found = a[rows].astype(np.float32) @ b.astype(np.float32), c.astype(np.float32)
    error = np.abs(found[rows] - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE or np.isnan(found).any():
        sys.exit(f"The result {where} is wrong: its relative error is {error:.1e}.")
    print(f"{len(a)} x {b.shape[1]} x {len(b)} in bfloat16 {where}: matches NumPy, relative error {error:.1e}")


def on_gpu(gpu, size=4096, calls=20):
    a, b, c = operands(size, size, size)
    arrays = [tile.to_device(x) for x in (a, b, c)]
    matmul(*arrays)
    check(a, b, arrays[2].numpy(), f"on the {gpu.name}")
    # Reading back any array waits for the GPU, and an empty one copies nothing.
    wait = tile.to_device(np.empty(0)).numpy
    samples = []
    for _ in range(15):
        time.sleep(0.03)
        start = time.perf_counter()
        for _ in range(calls):
            matmul(*arrays)
        wait()
        samples.append((time.perf_counter() - start) / calls)
    seconds = statistics.median(samples)
    print(f"{seconds * 1e6:.0f} µs a call, launch included: {2 * size**3 / seconds / 1e12:.0f} TFLOP/s")
    print(f"\n{matmul.compile(*arrays).plan}")


def on_cpu():
    for backend, where in [("interpreter", "in the interpreter"), ("emulator", "with its PTX in the emulator")]:
        a, b, c = operands(200, 264, 136)
        matmul.with_options(backend=backend)(a, b, c)
        check(a, b, c, where)
    compiled = matmul.compile("bf16[M,K]", "bf16[K,N]", "bf16[M,N]")
    path = Path("build", "matmul.cubin")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(compiled.cubin)
    used = compiled.resources
    print(f"\nWrote {path}: {used.threads} threads, {used.registers} registers, {used.shared_bytes} bytes shared")
    print(f"\n{compiled.plan}")


def find_gpu():
    """The GPU, if there is one that tiledsl compiles for."""
    try:
        gpu = tile.device(tile.to_device(np.empty(0)))
        matmul.with_options(arch=gpu.arch)
    except tile.Error as fault:
        print(f"Running on the CPU: {fault.diagnostics[0].message}.\n")
        return None
    return gpu


if __name__ == "__main__":
    if gpu := find_gpu():
        on_gpu(gpu)
    else:
        on_cpu()
