"""Install tiledsl in new environments, and use it there. Each downloads the dependencies.

wheel             a wheel that is built from the sdist
git               the last commit, from its URL
lowest, highest   that version of each dependency, with the tests that depend on them most
oldest-compiler   the lowest llvmlite and z3, and CUDA 12.8's ptxas, on a sample for each target
oldest-torch      the tests of the torch integration, with the oldest torch that is allowed
newest-torch      the same, with the newest
beside            only resolve the dependencies beside vLLM, TileLang and some releases of torch
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.packaging.installed import ROOT, build, use

NEIGHBOURS = "vllm", "tilelang", "torch", "torch==2.11.0"
TORCH_FOR_CUDA_12 = "torch==2.10.0"
"""The last release whose default build is for CUDA 12."""
SHARED = "tilelang", "torch", "llvmlite", "z3-solver", "cuda-bindings", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"
TORCH_TESTS = [
    "tests/fusion/test_torch.py",
    "tests/jit/test_torch_op.py",
    "tests/jit/test_direct_calls.py",
    "tests/runtime/test_torch_state.py",
    "tests/ops/pytorch/test_autocast.py",
    "tests/ops/pytorch/test_distributed.py::test_two_ranks[tensor_parallel]",
    *(
        f"tests/ops/pytorch/test_tracers.py::test_{name}"
        for name in ("inductor", "one_graph_serves_every_size", "vmap")
    ),
]
COMPILER_TESTS = [
    "tests/codegen_ptx/test_directives.py",
    "tests/test_targets.py::test_the_matmul_example",
    "tests/test_targets.py::test_each_dtype_uses_the_tensor_cores_that_there_are",
    "tests/surface/test_samples.py",
]
TESTS = [
    "tests/surface",  # typer and lark
    "tests/cli/test_compile.py",
    "tests/semantics",  # NumPy and ml_dtypes
    "tests/language/test_conversions.py",
    "tests/language/test_control_flow.py",  # Python's syntax trees and bytecode
    "tests/frontend",
    "tests/runtime/test_driver.py",  # cuda-bindings
]


def run(*command, variables=None, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, env=environment | (variables or {}), check=True, **options)


def uv(*words, **options):
    run(sys.executable, "-m", "uv", *words, **options)


def install(source, python, folder):
    home = folder / "venv"
    run(python, "-m", "venv", home)
    run(home / "bin/pip", "install", "--quiet", source, cwd=folder)
    use(home / "bin/python", home, folder / "work")


def environment(python, folder, resolution, *extras):
    """The Python of a new environment with the wheel, its dependencies at one end of their ranges, and pytest."""
    home, pinned = folder / "venv", folder / "requirements.txt"
    inside = "--quiet", "--python", home / "bin/python"
    uv("venv", "--quiet", "--python", python, home)
    wanted = ROOT / "pyproject.toml", *(f"--extra={extra}" for extra in extras)
    uv("pip", "compile", *inside, "--resolution", resolution, *wanted, "-o", pinned)
    print(f"{resolution}: {shared_in(pinned)}", flush=True)
    uv("pip", "install", *inside, "-r", pinned, build(folder)[1])
    use(home / "bin/python", home, folder / "work")
    uv("pip", "install", *inside, "-r", pinned, "pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
    return home / "bin/python"


def pytest(python, *tests, **variables):
    run(python, "-m", "pytest", "-q", "-n", "auto", "-p", "no:cacheprovider", *tests, variables=variables, cwd=ROOT)


def versions_in(pinned):
    return dict(line.split("==") for line in pinned.read_text().split("\n") if "==" in line and "#" not in line)


def shared_in(pinned):
    return ", ".join(f"{name} {version}" for name, version in versions_in(pinned).items() if name in SHARED)


def bound(resolution, python, folder):
    pytest(environment(python, folder, resolution, "bench", "sass"), *TESTS)


def oldest_compiler(python, folder):
    old = environment(python, folder, "lowest-direct", "cu12")
    (ptxas,) = folder.glob("venv/lib/*/site-packages/nvidia/cuda_nvcc/bin/ptxas")
    pytest(old, "-m", "not gpu", *COMPILER_TESTS, TILEDSL_PTXAS=str(ptxas))
    pytest(old, "tests/runtime/test_driver.py::test_a_driver_of_cuda_12")
    for saver, opener in (old, sys.executable), (sys.executable, old):
        for each, action in (saver, "save"), (opener, "open"):
            command = each, "-m", "tests.packaging.saved_plans", action, folder
            run(*command, variables={"TILEDSL_CACHE_SIZE": "0"}, cwd=ROOT)


def with_torch(resolution, python, folder):
    inside = environment(python, folder, resolution, "torch")
    run(inside, "-c", "import torch")  # or else every test would skip
    pytest(inside, "-m", "not gpu", *TORCH_TESTS)


def resolve_beside(python, folder):
    """A neighbour must keep the version that it gets alone, since a resolver would go back to any that fits."""

    def resolve(requirement, *sources):
        wanted, pinned = folder / "wanted.in", folder / "pinned.txt"
        wanted.write_text(requirement)
        pinned.unlink(missing_ok=True)
        uv("pip", "compile", "--quiet", "--python", python, wanted, *sources, "-o", pinned)
        return pinned

    for neighbour in *NEIGHBOURS, TORCH_FOR_CUDA_12:
        name = neighbour.partition("==")[0]
        alone = f"{name}=={versions_in(resolve(neighbour))[name]}"
        extra = "--extra=cu12" if neighbour == TORCH_FOR_CUDA_12 else "--extra=torch"
        print(f"{alone} resolves, with {shared_in(resolve(alone, ROOT / 'pyproject.toml', extra))}")


CHECKS = {
    "wheel": lambda python, folder: install(build(folder)[1], python, folder),
    "git": lambda python, folder: install(f"git+{ROOT.as_uri()}", python, folder),
    "lowest": partial(bound, "lowest-direct"),
    "highest": partial(bound, "highest"),
    "oldest-compiler": oldest_compiler,
    "oldest-torch": partial(with_torch, "lowest-direct"),
    "newest-torch": partial(with_torch, "highest"),
    "beside": resolve_beside,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m tests.packaging", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--python", default=sys.executable, help="The interpreter for the new environments.")
    arguments = parser.parse_args()
    for name in arguments.checks:
        with tempfile.TemporaryDirectory() as temporary:
            CHECKS[name](arguments.python, Path(temporary))
