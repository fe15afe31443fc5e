"""Printing measurements."""

import statistics


def print_case(records):
    print(records[0]["case"])
    for record in records:
        if "failure" in record:
            line = f"FAILED: {record['failure']}"
        else:
            ratio = f"x{record['ratio']:.3f}" if record["ratio"] else "no baseline"
            line = f"{record['ms'] * 1e3:8.1f} µs {record['tflops']:5.0f} TFLOP/s  {ratio}  error {record['error']:.1e}"
            line += f"  predicted {record['predicted_ms'] / record['ms'] - 1:+.0%}" if "predicted_ms" in record else ""
        print(f"  {record['name']:36} {line}", flush=True)


def print_means(title, records):
    """For each kernel, the geometric mean and the least of its ratios to the baseline."""
    ratios = {}
    for record in records:
        if record["ratio"] and record["name"] != record["baseline"]:
            ratios.setdefault(record["name"], []).append(record["ratio"])
    if ratios:
        print(title)
    for name, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"  {name:36} geometric mean x{mean:.3f} of {len(found)} cases, least x{min(found):.3f}", flush=True)


def print_prediction_error(records):
    """Over the serial kernels. Those of `ampere` are predicted for another GPU."""
    unseen = [record for record in records if record.get("solved") and record["suite"] != "ampere"]
    if errors := [abs(record["predicted_ms"] / record["ms"] - 1) for record in unseen]:
        mean, most = statistics.mean(errors), max(errors)
        print(f"predicted time: off by {mean:.1%} on average and {most:.0%} at most, in {len(errors)} cases")
