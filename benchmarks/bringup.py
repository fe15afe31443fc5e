"""Check tiledsl on a GPU that it has not run on, calibrate the cost model for it, and write a report.

Every command has its own process and time limit, so a kernel that hangs loses only its step.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import tiledsl as tile
from tests.backends import ARCH_VARIABLE
from tests.peers.cases import CASES
from tiledsl.runtime import driver

ROOT = Path(__file__).parents[1]
STEPS = ("peers", "suite", "calibrate")
_PEER_SECONDS, _CALIBRATION_SEED, _SHOWN_LINES = 60, 1, 40


class Command(NamedTuple):
    name: str
    arguments: list[str]
    """For `python -m`."""
    seconds: float
    arch: str = ""
    is_optional: bool = False
    """If it fails, the rest of its step is skipped, and the step has not failed."""


def commands(step, target, folder, seconds, every):
    paths = ["", "+tcgen05"] if target.tensor_memory else [""]
    if step == "peers":
        names = [name for name, case in CASES.items() if f"sm_{case.arch}" == target.name]
        if names:
            yield Command("compile peers", ["tests.peers"], seconds, is_optional=True)
        yield from (Command(f"peer {name}", ["tests.peers", name], min(seconds, _PEER_SECONDS)) for name in names)
    elif step == "suite":
        pytest = ["pytest", "-q", "-m", "gpu", "-n", "auto", "--dist", "worksteal", "--tb=short"]
        yield from (Command(f"suite{path}", pytest, seconds, path and target.name + path) for path in paths)
    else:
        files = [str(folder / f"timings{path}.json") for path in paths]
        draw = ["benchmarks.cost_model", f"--seed={_CALIBRATION_SEED}", f"--every={every}", "--candidates=6"]
        for path, file in zip(paths, files, strict=True):
            yield Command(f"timings{path}", [*draw, "--json", file, *["--tcgen05"] * bool(path)], seconds)
        yield Command("coefficients", ["benchmarks.cost_model", "--arch", target.name, "--fit", *files], seconds)


def run(command, folder):
    log, start = folder / f"{command.name.replace(' ', '_')}.log", time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command.arguments],
            cwd=ROOT,
            env=os.environ | {ARCH_VARIABLE: command.arch, "PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "passed" if process.wait(command.seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    if command.is_optional and outcome != "passed":
        outcome = "skipped"
    return {"name": command.name, "outcome": outcome, "seconds": round(time.monotonic() - start), "log": log.name}


def report(gpu, results, folder):
    rows = [each for step in ("machine", *STEPS) for each in results.get(step, ())]
    lines = [f"# tiledsl {tile.__version__} on {gpu}", "", "| Check | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {each['name']} | {each['outcome']} | {each['seconds']} |" for each in rows]
    lines += [f"| {step} | not run | |" for step in STEPS if step not in results]
    for each in rows:
        text = (folder / each["log"]).read_text(encoding="utf-8", errors="replace")
        if shown := text.splitlines()[-_SHOWN_LINES:]:
            lines += ["", f"## {each['name']}", "", *(f"    {line}" for line in shown)]
    return "\n".join(lines) + "\n"


def bring_up(gpu, planned, folder):
    """Results of other steps on the same GPU stay in the report. Returns whether nothing failed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    known = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    results = known.setdefault(gpu, {})
    for step, listed in planned.items():
        results[step] = []
        for command in listed:
            results[step].append(result := run(command, folder))
            print(f"{command.name}: {result['outcome']}, in {result['seconds']} s", flush=True)
            path.write_text(json.dumps({gpu: results}, indent=2), encoding="utf-8")
            (folder / "report.md").write_text(report(gpu, results, folder), encoding="utf-8")
            if result["outcome"] == "skipped":
                break
    return all(each["outcome"] in ("passed", "skipped") for step in planned for each in results[step])


def main(words):
    parser = argparse.ArgumentParser(prog="python -m benchmarks bringup", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default=Path("bringup"), metavar="FOLDER", help="for report.md and the logs (bringup)")
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="only these; the report keeps the others' results")
    add("--timeout", type=float, default=3600, metavar="S", help="the limit for a command (3600); a peer gets 60")
    add("--every", type=int, default=4, metavar="N", help="calibrate on every Nth row of a random draw (4)")
    arguments = parser.parse_args(words)
    if arguments.timeout <= 0 or arguments.every < 1:
        parser.error("--timeout and --every must be positive")
    try:
        device, target = driver.gpu(0).device, driver.gpu(0).target()
    except tile.Error as fault:
        sys.exit(f"Bring-up needs a GPU: {fault.diagnostics[0].message}")
    folder = arguments.report.resolve()
    planned = {"machine": [Command("doctor", ["tiledsl", "doctor"], arguments.timeout)]}
    for step in (step for step in STEPS if step in arguments.steps):
        planned[step] = list(commands(step, target, folder, arguments.timeout, arguments.every))
    is_well = bring_up(f"{device.name} ({device.arch}, {device.sm_count} SMs)", planned, folder)
    print(f"The report is {folder / 'report.md'}.")
    sys.exit(0 if is_well else 1)
