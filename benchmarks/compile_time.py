"""Cold compile time, the solver's share, and peak memory.

Each compile has a fresh process and an empty cache, and none needs a GPU.
"""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
HEADS, SUMS, A, B, C = "bf16[B,H,S,128]", "f32[B,H,S]", "bf16[M,K]", "bf16[K,N]", "bf16[M,N]"
SHARED, TOKENS = "bf16[B,G,S,128]", "bf16[T,H,128]"
EXAMPLES = {
    "matmul": ("matmul", A, B, C),
    "gated": ("fused_matmul", A, B, B, C),
    "gathered": ("fused_matmul", "bf16[R,K]", "i32[M]", B, C),
    "dequantised": ("fused_matmul", A, "u8[N,P]", "bf16[G,N]", C),
    "attention": ("attention", *[HEADS] * 4),
    "backward": ("attention_backward", *[HEADS] * 4, SUMS, SUMS, "f32[B,H,S,128]", HEADS, HEADS),
    "sliding_window": ("attention_variants", *[HEADS] * 4),
    "soft_capped": ("attention_variants", *[HEADS] * 4),
    "grouped_query": ("attention_variants", HEADS, SHARED, SHARED, HEADS),
    "variable_length": ("attention_variants", *[TOKENS] * 3, "i32[B]", 4096, TOKENS),
}
"""For each kernel, its module and its arguments."""
CASES = [*EXAMPLES, "200 operations", "2000 operations"]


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


def time_the_solver():
    """A list that gains the seconds of each loop that is solved from now on, in whichever structure."""
    from tiledsl.passes.scheduler import candidate

    solve, solves = candidate.solve, []

    def timed(problem):
        start = time.perf_counter()
        solution = solve(problem)
        solves.append(time.perf_counter() - start)
        return solution

    candidate.solve = timed
    return solves


def compile_once(case):
    """Runs in the fresh process. `seconds` includes loading the compiler's libraries, but not `import tiledsl`."""
    start = time.perf_counter()
    import tiledsl as tile

    if case in EXAMPLES:
        module, *arguments = EXAMPLES[case]
        kernel = getattr(importlib.import_module(f"examples.{module}"), case)
    else:
        kernel, arguments = tile.from_source(chain(int(case.split()[0]))), ["f32[M,N]"] * 3
    imported = time.perf_counter()
    solves = time_the_solver()
    compiled = kernel.compile(*arguments)
    seconds = time.perf_counter() - imported
    if not compiled.cubin.startswith(b"\x7fELF"):
        sys.exit("the result is not a cubin")
    peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    times = {"seconds": seconds, "solver_seconds": sum(solves), "import_seconds": imported - start}
    return times | {"peak_mib": peak_kib / 1024, "plan": str(compiled.plan)}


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
    if len({sample["plan"] for sample in samples}) > 1:
        return {"failure": "two processes found different plans"}
    return sorted(samples, key=lambda sample: sample["seconds"])[REPEATS // 2]


def run(only):
    for case in CASES:
        title = f"compile {case}"
        if any(text in title for text in only):
            found = measure(case)
            line = "{seconds:6.2f} s ({solver_seconds:.2f} solving), after {import_seconds:.2f} s of imports; "
            line += "peak {peak_mib:.0f} MiB"
            print(f"{title:26}", "FAILED" if "failure" in found else line.format(**found), flush=True)
            yield {"case": title, "name": "tiledsl", **found}


if __name__ == "__main__":
    print(json.dumps(compile_once(sys.argv[1])))
