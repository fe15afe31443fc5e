"""The rules of Chrome's Trace Event Format for the events that we write, and what Perfetto asks besides."""

import json
from collections import defaultdict
from decimal import Decimal


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_trace(text):
    """For each process's and thread's name, its slices as (depth, name, start, duration), in nanoseconds."""
    trace = json.loads(text, parse_float=Decimal, parse_constant=_refuse)
    assert trace["displayTimeUnit"] in ("ms", "ns")
    processes, threads, slices = {}, {}, defaultdict(list)
    for event in trace["traceEvents"]:
        # Perfetto holds these in 32 bits, and keeps 0 for the idle task.
        assert all(type(event[key]) is int and 0 < event[key] < 2**31 for key in ("pid", "tid") if key in event)
        assert isinstance(event["name"], str) and isinstance(event["args"], dict)
        if event["ph"] == "M":
            names, key = {"process_name": (processes, "pid"), "thread_name": (threads, "tid")}[event["name"]]
            assert event[key] not in names, f"two have the {key} {event[key]}"
            names[event[key]] = event["pid"], event["args"]["name"]
            continue
        assert event["ph"] == "X" and "," not in event["cat"], "a comma parts categories"
        start, duration = event["ts"] * 1000, event["dur"] * 1000
        assert start >= 0 and duration >= 0 and start % 1 == duration % 1 == 0, "times are microseconds, to 3 places"
        slices[event["pid"], event["tid"]].append((event["name"], int(start), int(duration)))
    assert not processes.keys() & threads.keys(), "a thread with a process's number is taken for its main thread"
    assert all(threads[tid][0] == pid for pid, tid in slices)
    return {(processes[pid][1], name): _nested(slices[pid, tid]) for tid, (pid, name) in threads.items()}


def _nested(slices):
    found, ends = [], []
    for name, start, duration in sorted(slices, key=lambda each: each[1]):
        while ends and ends[-1] <= start:
            ends.pop()
        assert not ends or start + duration <= ends[-1], f"`{name}` at {start} overlaps a slice without nesting in it"
        found.append((len(ends), name, start, duration))
        ends.append(start + duration)
    return found
