"""The `torch.compile` back end beside Inductor, on KernelBench's problems: `python -m benchmarks.kernelbench FOLDER`.

Each problem is cast to bfloat16, and runs without gradients or dropout. The problems compile side by side, and then
take turns on the GPU, where they are timed by the method of `benchmarks.harness`.
"""

import argparse
import contextlib
import copy
import fcntl
import functools
import json
import logging
import math
import multiprocessing
import os
import runpy
import statistics
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch

from benchmarks.harness import MAX_WORKERS, race
from benchmarks.supervisor import receive, worker
from tiledsl.fusion.backend import driver

BACKENDS = {"inductor": torch._TorchCompileInductorWrapper(None, None, False), "tiledsl": driver.compile_graph}
ROUNDS = 5
MOST_ERROR = 2
"""Times that of eager bfloat16."""
PIECE = 2**27
"""The elements that are compared at a time."""


class Compiled(Exception):
    """Raised in place of running a graph while another process has the GPU."""


def _cast(x, dtype):
    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x


def load(path, device):
    """The model, and a function that makes its inputs."""
    problem = runpy.run_path(str(path))
    torch.manual_seed(0)
    with torch.device(device):
        model = problem["Model"](*problem["get_init_inputs"]()).bfloat16()
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.eval()

    def make_inputs(device):
        with torch.device(device):
            return [_cast(x, torch.bfloat16) for x in problem["get_inputs"]()]

    return model, make_inputs


def _compiled(model, backend, unwritten):
    """Compiles without running. The second result says what the back end took and left."""
    is_held, lines = True, []

    def held(module, inputs):
        function = backend(module, inputs)

        def run(*args):
            if is_held:
                raise Compiled
            return function(*args)

        return run

    handler, compiled = logging.Handler(), torch.compile(model, backend=held, dynamic=False)
    handler.emit = lambda record: lines.append(handler.format(record))
    driver.log.setLevel(logging.INFO)
    driver.log.handlers, driver.log.propagate = [handler], False
    with contextlib.suppress(Compiled):
        compiled(*unwritten)
    is_held = False
    return compiled, lines


def _distance(found, expected):
    if found.shape != expected.shape:
        return math.inf
    pairs = zip(found.flatten().split(PIECE), expected.flatten().split(PIECE), strict=True)
    return math.sqrt(
        sum(float((x.float() - y if y.is_floating_point() else x != y).double().square().sum()) for x, y in pairs)
    )


@torch.no_grad()
def measure(path, device, turn, backends):
    """`turn` is a context in which no other process uses the GPU."""
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    model, make_inputs = load(path, device)
    unwritten = [torch.empty_like(x, device=device) if torch.is_tensor(x) else x for x in make_inputs("meta")]
    compiled = {name: _compiled(model, backend, unwritten) for name, backend in backends.items()}
    record = {"log": {name: lines for name, (_, lines) in compiled.items() if lines}}
    record["has_convolution"] = any(isinstance(each, torch.nn.modules.conv._ConvNd) for each in model.modules())
    del unwritten
    torch.cuda.empty_cache()
    with turn():
        inputs = make_inputs(device)
        expected = copy.deepcopy(model).float()(*(_cast(x, torch.float32) for x in inputs))
        calls = {name: functools.partial(function, *inputs) for name, (function, _) in compiled.items()}
        eager = functools.partial(model, *inputs)
        record["errors"] = {name: _distance(call(), expected) for name, call in {"eager": eager, **calls}.items()}
        del expected
        torch.cuda.empty_cache()
        record["ms"] = race(calls, [()], ROUNDS)[1] if device == "cuda" else dict.fromkeys(calls, 1)
        del inputs, calls, eager
        torch.cuda.empty_cache()
    if not record["errors"]["tiledsl"] <= MOST_ERROR * record["errors"]["eager"]:
        record["failure"] = f"wrong result: the errors are {record['errors']}"
    return record


def _work(pipe, paths, taken, lock, backends):
    @contextlib.contextmanager
    def turn():
        """The lock of a file is released if its process dies."""
        with open(lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    torch.set_num_threads(1)
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(paths):
            return
        pipe.send(("start", paths[number]))
        try:
            pipe.send(("record", measure(paths[number], "cuda", turn, backends)))
        except Exception as fault:  # It may have left this process without a usable GPU.
            pipe.send(("failure", f"{type(fault).__name__}: {fault}"))
            return


def records(paths, backends):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    taken = multiprocessing.get_context("spawn").Value("i", 0)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(tempfile.NamedTemporaryFile()).name

        def hire():
            return stack.enter_context(worker(_work, paths, taken, lock, backends))

        doing = {hire(): None for _ in range(min(os.cpu_count() or 1, MAX_WORKERS, len(paths)))}
        while doing:
            for pipe in wait(doing):
                (kind, value), path = receive(pipe, 0), doing.pop(pipe)
                if kind != "failure":
                    doing[pipe] = value if kind == "start" else None
                elif path and taken.value < len(paths):
                    doing[hire()] = None
                if path:
                    found = value if kind == "record" else {"failure": value}
                    yield {"level": path.parent.name, "problem": path.stem, **found}


def _ratio(record):
    return record["ms"]["inductor"] / record["ms"]["tiledsl"]


def _is_left(record):
    return not any(line.startswith("took") for line in record["log"].get("tiledsl", ()))


def summary(found):
    groups = {}
    for record in (each for each in found if "failure" not in each):
        groups.setdefault("With a convolution" if record["has_convolution"] else record["level"], []).append(record)
    for title, members in sorted(groups.items()):
        ratios = list(map(_ratio, members))
        yield (
            f"{title}: {len(members)} problems, geometric mean {statistics.geometric_mean(ratios):.2f}, median "
            f"{statistics.median(ratios):.2f}, least {min(ratios):.2f}; {sum(map(_is_left, members))} left to Inductor"
        )


def main(backends=BACKENDS):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernelbench", description=__doc__)
    parser.add_argument("folder", type=Path, help="of problems, or of a folder of them for each level")
    parser.add_argument("--only", action="append", metavar="TEXT", help="those whose path holds this; repeatable")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the records to this file, as they come")
    given, found = parser.parse_args(), []
    paths = [x for x in sorted(given.folder.rglob("*.py")) if any(text in str(x) for text in given.only or [""])]
    if not paths:
        parser.error(f"{given.folder} holds no such problem")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for record in records(paths, backends):
        found.append(record)
        outcome = record.get("failure") or f"{_ratio(record):.2f}{', left to Inductor' * _is_left(record)}"
        print(f"{record['level']}/{record['problem']}: {outcome}", flush=True)
        if given.json:
            given.json.write_text(json.dumps(found, indent=1) + "\n")
    print(*summary(found), sep="\n")
    return any("failure" in each for each in found)


if __name__ == "__main__":
    sys.exit(main())
