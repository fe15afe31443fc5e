"""Run benchmark suites, print a line for each measurement, and fail if any result is wrong.

`python -m benchmarks bringup` checks a new kind of GPU instead.
"""

import argparse
import json
import signal
import sys
from pathlib import Path

import tiledsl as tile
from benchmarks import compile_time
from benchmarks.report import print_prediction_error
from benchmarks.suites import Suites
from benchmarks.supervisor import CannotMeasure, supervise
from tiledsl.cli.arguments import assignments, read_value

GPU_SUITES = ["matmul", "attention", "backward", "variants", "ablation", "ampere"]
SUITES = [*GPU_SUITES, "compile_time"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the records to this file")
    parser.add_argument(
        "--only", action="append", metavar="TEXT", help="run only the cases whose title holds this text; repeatable"
    )
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="also time the kernels with these options and constants, as in stages=3,BN=128; repeatable",
    )
    parser.add_argument("--rounds", type=int, default=15, metavar="N", help="take the median of N timings (15)")
    parser.add_argument("--timeout", type=float, default=90, metavar="S", help="fail a case after S seconds (90)")
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}: choose from {', '.join(SUITES)}")
    if arguments.rounds < 1 or arguments.timeout <= 0:
        parser.error("--rounds and --timeout must be positive")
    try:
        variants = [
            {k: read_value(v, {}) for k, v in assignments("--variant", x.split(","))} for x in arguments.variant
        ]
    except tile.Error as fault:
        parser.error(fault.diagnostics[0].message)
    return arguments, [{}, *variants]


def main():
    if sys.argv[1:2] == ["bringup"]:
        from benchmarks import bringup

        bringup.main(sys.argv[2:])
    arguments, variants = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the measuring process is ended too
    suites, only = arguments.suites or SUITES, arguments.only or [""]
    gpu, records = None, []

    def keep(measured):
        for record in measured:
            records.append(record)
            if arguments.json:
                arguments.json.write_text(json.dumps({"gpu": gpu, "records": records}, indent=2) + "\n")

    if on_gpu := [name for name in suites if name in GPU_SUITES]:
        measured = supervise(Suites(on_gpu, only, variants, arguments.rounds), arguments.timeout)
        try:
            gpu = next(measured)
            if not gpu and arguments.suites:
                sys.exit(f"The suite {on_gpu[0]} needs a GPU and a CUDA build of torch.")
            print(gpu or f"Skipping {', '.join(on_gpu)}: they need a GPU and a CUDA build of torch.", flush=True)
            keep(measured)
        except CannotMeasure as fault:
            sys.exit(str(fault))
        finally:
            measured.close()
    print_prediction_error(records)
    if "compile_time" in suites:
        keep({"suite": "compile_time", **record} for record in compile_time.run(only))
    if not records:
        sys.exit("Nothing was measured.")
    if failed := [record for record in records if record.get("failure")]:
        sys.exit("\n".join(f"FAILED {x['case']}, {x['name']}: {x['failure'].splitlines()[0]}" for x in failed))


if __name__ == "__main__":
    main()
