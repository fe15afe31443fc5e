"""Writing records as text and as Markdown."""

import statistics

PLAIN = "plain causal"
"""A baseline that is one of our own kernels."""


def _cells(record):
    """The time, the rate, and the ratios to the baseline and to the roofline."""
    if "ms" not in record:
        return [""] * 4
    rate = f"{record['tflops']:.0f} TFLOP/s"
    if record["bound"] == "memory":
        rate = f"{record['gbps']:.0f} GB/s, {record['copy_share']:.2f} of a copy"
    ratio = f"{record['ratio']:.2f}" if "ratio" in record else "missing" if record["baseline"] else ""
    return [f"{record['ms'] * 1e3:.1f}", rate, ratio, f"{record['roofline']:.2f}"]


def print_record(record):
    lines, (time, rate, ratio, roofline) = [record["case"]], _cells(record)
    if time:
        baseline = f"{record['baseline']} {ratio}, " if ratio else ""
        lines.append(f"{time} µs, {rate}, {baseline}roofline {roofline}, memory {record['memory'] / 2**20:.0f} MiB")
    if "error" in record:
        lines[-1] += f", error {record['error']:.1e}"
    launches = record.get("launches", [])
    for launch in (x for number, x in enumerate(launches) if x not in launches[:number]):
        line = f"{launch['kernel']}({', '.join(f'{name}={value}' for name, value in launch['constants'].items())})"
        line += f" {launches.count(launch)} times" if launches.count(launch) > 1 else ""
        line += f", predicted {launch['predicted_ms'] * 1e3:.1f} µs" if launch["predicted_ms"] else ""
        lines.append(line + (f", spills {launch['spilled']} bytes" if launch["spilled"] else ""))
        lines += launch.get("advice", [])
    if "kernel_us" in record:
        lines.append("µs: " + ", ".join(f"{name} {time:.1f}" for name, time in record["kernel_us"].items()))
    if "baseline_failure" in record:
        lines.append(f"{record['baseline']} failed: {record['baseline_failure'][:300]}")
    if "failure" in record:
        lines.append(f"FAILED: {record['failure']}")
    print("\n  ".join(lines), flush=True)


def by_group(records):
    groups = {}
    for record in records:
        groups.setdefault(record["group"], []).append(record)
    return groups


def compared(records):
    """By group, the rows that gave the right result and were timed beside another library."""
    return by_group([x for x in records if "ratio" in x and "failure" not in x and x["baseline"] != PLAIN])


def summary(records):
    lines = ["The geometric mean of each group's ratios to other libraries, and the least:", ""]
    for group, members in compared(records).items():
        ratios = [record["ratio"] for record in members]
        lines.append(f"- {group}: {statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})")
    return lines


def markdown(gpu, records):
    lines = ["# The operations' speed, row by row", ""]
    lines += [
        f"Measured by `python -m benchmarks.operations` on {gpu}.",
        "Above 1, an operation is faster. [Performance](performance.md#untuned-shapes) has the seed and the method.",
        "",
    ]
    for group, members in by_group(records).items():
        lines += [
            f"## {group}",
            "",
            "| Row | Baseline | µs | Rate | To the baseline | To the roofline |",
            "|---" * 6 + "|",
        ]
        for record in members:
            title = record["case"] + " (failed)" * ("failure" in record)
            baseline = (record["baseline"] or "") + " (failed)" * ("baseline_failure" in record)
            lines.append(f"| {' | '.join([title, baseline, *_cells(record)])} |")
        lines.append("")
    return "\n".join([*lines, "## Summary", "", *summary(records), ""])
