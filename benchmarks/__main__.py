"""Run benchmark suites, print a line for each measurement, and fail if any result is wrong."""

import argparse
import importlib
import importlib.util
import json
import sys
from pathlib import Path

import tiledsl as tile
from tiledsl.cli.arguments import assignments, read_value

SUITES = {"matmul": True, "attention": True, "compile_time": False}
"""Whether each needs a GPU."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the records to this file")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the cases whose title holds this text")
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="also time the kernels with these options and constants, as in stages=3,BN=128; repeatable",
    )
    arguments = parser.parse_args()
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}: choose from {', '.join(SUITES)}")
    try:
        variants = [
            {k: read_value(v, {}) for k, v in assignments("--variant", x.split(","))} for x in arguments.variant
        ]
    except tile.Error as fault:
        parser.error(fault.diagnostics[0].message)
    return arguments, [{}, *variants]


def describe_gpu():
    """The card and the peers' versions, or None if the suites that need a GPU cannot run."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def main():
    arguments, variants = parse_arguments()
    suites = arguments.suites or list(SUITES)
    gpu = describe_gpu() if any(SUITES[name] for name in suites) else None
    if gpu:
        print(gpu)
    records = []
    for name in suites:
        if SUITES[name] and not gpu:
            if arguments.suites:
                sys.exit(f"The suite {name} needs a GPU and a CUDA build of torch.")
            print(f"Skipping {name}: it needs a GPU and a CUDA build of torch.")
            continue
        for record in importlib.import_module(f"benchmarks.{name}").run(variants, arguments.only):
            records.append({"suite": name, **record})
            if arguments.json:
                arguments.json.write_text(json.dumps({"gpu": gpu, "records": records}, indent=2) + "\n")
    if not records:
        sys.exit("Nothing was measured.")
    if failed := [record for record in records if record.get("failure")]:
        sys.exit("\n".join(f"FAILED {record['case']}, {record['name']}: {record['failure']}" for record in failed))


if __name__ == "__main__":
    main()
