"""Time the operations of tiledsl.ops beside their baselines, and fail if any result is wrong."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import sys
from pathlib import Path

from benchmarks.operations import chart, table
from benchmarks.supervisor import CannotMeasure, supervise

VERSION = 2


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", metavar="TEXT", help="the rows whose module, group or title holds this; repeatable")
    add("--seed", type=int, metavar="N", help="time this random draw of shapes in place of the fixed rows")
    add("--batch", action="append", type=int, choices=(1, 2, 3), help="or this batch of users' kernels; repeatable")
    add("--formulas", action="store_true", help="or formulas, beside the operations and torch")
    add("--models", action="store_true", help="or, with --seed, what current models need beyond a dense transformer")
    add("--draws", type=int, default=4, metavar="N", help="with --models, the shapes of each kind (4)")
    add("--alone", action="store_true", help="leave out the baselines")
    add("--json", type=Path, metavar="FILE", help="write the records to this file, as they come")
    add("--table", type=Path, metavar="FILE", help="write the table as Markdown")
    add("--chart", type=Path, metavar="FILE", help="draw the table, as SVG or PNG; needs matplotlib")
    add("--overview", type=Path, metavar="FILE", help="draw one bar for each group of rows, likewise")
    add("--load", action="append", type=Path, metavar="FILE", help="read records, and run nothing; later files win")
    add("--rehearse", action="store_true", help="only check the results, on the CPU at tiny sizes")
    add("--rounds", type=int, default=7, metavar="N", help="take the median of N timings (7)")
    add("--sustain", type=float, default=0, metavar="S", help="time each side after S seconds of its own load (0)")
    add("--warm", type=float, metavar="S", help="first compile on every core, for at most S seconds (120)")
    add("--timeout", type=float, default=90, metavar="S", help="fail a row after S seconds in one step (90)")
    arguments = parser.parse_args()
    arguments.packages = [f"batches.batch{number}" for number in arguments.batch or ()]
    arguments.packages += ["formulas"] * arguments.formulas + ["models"] * arguments.models
    if arguments.models and arguments.seed is None:
        parser.error("--models needs --seed")
    if arguments.batch and arguments.seed is not None:
        parser.error("--seed draws no shapes for a batch")
    if arguments.rounds < 1 or arguments.timeout <= 0:
        parser.error("--rounds and --timeout must be positive")
    if (arguments.chart or arguments.overview) and not importlib.util.find_spec("matplotlib"):
        parser.error("a chart needs matplotlib")
    for path in filter(None, (arguments.json, arguments.table, arguments.chart, arguments.overview)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    if arguments.warm is None:
        arguments.warm = 0 if arguments.rehearse else 120
    return arguments


def save(path, gpu, records):
    if path:
        path.write_text(json.dumps({"version": VERSION, "gpu": gpu, "records": records}, indent=1) + "\n")


def load(paths, only):
    gpus, records = {}, {}
    for path in paths:
        try:
            stored = json.loads(path.read_text())
            if stored["version"] != VERSION:
                sys.exit(f"{path} has version {stored['version']}, and this program reads version {VERSION}.")
            gpus[stored["gpu"]] = None
            records |= {(x["suite"], x["group"], x["case"]): x for x in stored["records"]}
        except (OSError, ValueError, KeyError, TypeError) as fault:
            sys.exit(f"Cannot read records from {path}: {fault}")
    return "; ".join(gpus), [x for key, x in records.items() if any(text in place for text in only for place in key)]


def run(arguments, only):
    # Inductor moves Triton's cache unless this is set, and processes that have not used it would then look elsewhere.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch

    from benchmarks.operations.definitions import Bench, find_rows
    from benchmarks.operations.measuring import Operations, heading
    from benchmarks.operations.warming import warm

    device, records = "cpu" if arguments.rehearse else "cuda", []
    bench = Bench(device, arguments.seed, tuple(arguments.packages), arguments.alone, arguments.draws)
    if bench.device == "cuda" and not torch.cuda.is_available():
        sys.exit("The table needs a GPU and a CUDA build of torch. Without one, try --rehearse or --load.")
    if not (rows := find_rows(bench, only)):
        return None, []
    if arguments.warm > 0:
        warm(bench, only, arguments.warm)
    job = Operations(bench, only, arguments.rounds, arguments.sustain)
    with contextlib.closing(supervise(job, arguments.timeout)) as measured:
        print(gpu := next(measured), flush=True)
        for record in measured:
            key = record["suite"], record["case"]
            records.append(heading(key, rows[key]) | record)
            save(arguments.json, gpu, records)
    return gpu, records


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the other processes are ended too
    only = arguments.only or [""]
    try:
        gpu, records = load(arguments.load, only) if arguments.load else run(arguments, only)
    except CannotMeasure as fault:
        sys.exit(str(fault))
    if not records:
        sys.exit("No row matches.")
    save(arguments.json, gpu, records)
    if not arguments.rehearse:
        print("\n".join(table.summary(records)))
    if arguments.table:
        arguments.table.write_text(table.markdown(gpu, records))
    if arguments.chart:
        chart.draw(gpu, records, arguments.chart)
    if arguments.overview:
        chart.draw_groups(gpu, records, arguments.overview)
    if failed := [record["case"] for record in records if "failure" in record]:
        sys.exit(f"FAILED: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
