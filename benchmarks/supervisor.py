"""Measuring in a process of its own, which is replaced if a case fails badly.

A kernel that faults or hangs leaves its whole process without a usable GPU. The case is then recorded as failed, and a
new process takes up the cases that are left.
"""

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import signal
import time

COMPILE_S = 300


class CannotMeasure(Exception):
    pass


def _chosen(suite, only):
    cases = importlib.import_module(f"benchmarks.{suite}").cases()
    wanted = [case.title for case in cases if any(text in case.title for text in only)]
    return [(suite, case) for case in cases if case.title in wanted or (wanted and case.baseline)]


def _work(pipe, suites, only, variants, rounds, done):
    os.setpgrp()  # so that its compilers end with it
    import torch

    from benchmarks import harness, report

    if not torch.cuda.is_available():
        pipe.send(("no gpu", None))
        return
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    pipe.send(("gpu", f"{torch.cuda.get_device_name()}, {versions}"))
    left = [(s, case) for suite in suites for s, case in _chosen(suite, only) if (s, case.title) not in done]
    start = time.perf_counter()
    harness.compile_all([case for _, case in left], variants)
    print(f"Compiled for {len(left)} cases in {time.perf_counter() - start:.0f} s", flush=True)
    for suite, case in left:
        pipe.send(("start", (suite, case.title)))
        try:
            records = [{"suite": suite, **record} for record in harness.measure(case, variants, rounds)]
        except Exception as fault:
            pipe.send(("failure", f"{type(fault).__name__}: {fault}"))
            return
        report.print_case(records)
        pipe.send(("records", records))
        done[suite, case.title] = records
    for suite in suites:
        records = [record for found in done.values() for record in found if record["suite"] == suite]
        summarise = getattr(importlib.import_module(f"benchmarks.{suite}"), "summarise", None)
        if summarise and records:
            summarise([record for record in records if "failure" not in record])
    pipe.send(("end", None))


def _receive(pipe, seconds):
    try:
        return pipe.recv() if pipe.poll(seconds) else ("failure", f"no answer in {seconds:g} s")
    except EOFError:
        return "failure", "the process died"


@contextlib.contextmanager
def _worker(*arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def measure_suites(suites, only, variants, rounds, case_seconds):
    """Yield a description of the GPU, or None if there is none, and then every record."""
    if not importlib.util.find_spec("torch"):
        yield None
        return
    done, kind = {}, None
    while kind not in ("end", "no gpu"):
        with _worker(suites, only, variants, rounds, done) as pipe:
            current = kind = None
            while kind not in ("end", "no gpu", "failure"):
                kind, value = _receive(pipe, case_seconds if current else COMPILE_S)
                if kind in ("gpu", "no gpu") and not done:
                    yield value
                elif kind == "end":
                    _receive(pipe, 5)  # the pipe closes once the process has cleaned up
                elif kind == "start":
                    current = value
                elif kind == "records":
                    done[current], current = value, None
                    yield from value
                elif kind == "failure":
                    if not current:
                        raise CannotMeasure(f"The benchmarks could not run: {value}")
                    print(f"{current[1]}\n  FAILED: {value}", flush=True)
                    done[current] = [{"suite": current[0], "case": current[1], "name": "all", "failure": value}]
                    yield from done[current]
