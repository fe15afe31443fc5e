"""Cold compile time and peak memory. Each compile has a fresh process and an empty cache, and none needs a GPU."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
CASES = ["matmul", "attention", "200 operations", "2000 operations"]


def chain(operations):
    """The source of a kernel with about that many operations, each of which depends on the one before."""
    steps = ["t = tile.maximum(t * u, u) - t + u", "t = tile.where(t < u, t * t, u - t)"]
    body = "".join(f"        {steps[number % 2]}\n" for number in range(operations // 4))
    return (
        "def chain(x, y, out):\n"
        "    for m, n in tile.grid(tile.tiles(x.shape[0], 16), tile.tiles(x.shape[1], 64)):\n"
        "        t, u = x[m, n], y[m, n]\n"
        f"{body}"
        "        out[m, n] = t\n"
    )


def compile_once(case):
    """Runs in the fresh process. `seconds` includes loading the compiler's libraries, but not `import tiledsl`."""
    start = time.perf_counter()
    import tiledsl as tile
    from examples.attention import attention
    from examples.matmul import matmul

    imported = time.perf_counter()
    if case == "matmul":
        compiled = matmul.compile("bf16[M,K]", "bf16[K,N]", "bf16[M,N]")
    elif case == "attention":
        compiled = attention.compile(*["bf16[B,H,S,128]"] * 4)
    else:
        compiled = tile.from_source(chain(int(case.split()[0]))).compile(*["f32[M,N]"] * 3)
    seconds = time.perf_counter() - imported
    if not compiled.cubin.startswith(b"\x7fELF"):
        sys.exit("the result is not a cubin")
    peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"seconds": seconds, "import_seconds": imported - start, "peak_mib": peak_kib / 1024}


def measure(case):
    samples = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as cache:
            child = subprocess.run(
                [sys.executable, "-m", __name__, case],
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"TILEDSL_CACHE_DIR": cache},
                capture_output=True,
                text=True,
            )
        if child.returncode:
            return {"failure": child.stderr.strip() or f"exit status {child.returncode}"}
        samples.append(json.loads(child.stdout))
    return sorted(samples, key=lambda sample: sample["seconds"])[REPEATS // 2]


def run(only):
    for case in CASES:
        title = f"compile {case}"
        if any(text in title for text in only):
            found = measure(case)
            line = "{seconds:6.2f} s, after {import_seconds:.2f} s of imports; peak {peak_mib:.0f} MiB"
            print(f"{title:26}", "FAILED" if "failure" in found else line.format(**found), flush=True)
            yield {"case": title, "name": "tiledsl", **found}


if __name__ == "__main__":
    print(json.dumps(compile_once(sys.argv[1])))
