"""Ranks in one process, each with a stream and a share of one GPU's SMs.

python -m tests.distributed.on_one_gpu 10000    # repetitions, for each of 2, 3 and 4 ranks
"""

import itertools
import os
import random
import sys

import numpy as np
import torch

from tests.distributed.programs import PROBLEMS
from tiledsl import distributed, ops
from tiledsl.distributed.emulation import local_groups
from tiledsl.integrations.launching import intercepted

CALLS = [("all_reduce", 5000), ("all_reduce", 140001), *((name, (140, 72, 264)) for name in list(PROBLEMS)[1:])]
DRAWS, KEPT = 3, []


def place(array):
    return torch.from_numpy(np.asarray(array).astype(np.float32)).to("cuda", torch.bfloat16)


def streams_of(ranks):
    """Green contexts from one split of the SMs, so that no two share any."""
    from cuda.bindings import driver

    torch.zeros((), device="cuda")  # It starts the driver.

    def call(function, *args):
        status, *results = getattr(driver, function)(*args)
        assert not status, (function, status)
        return results[0]

    whole = call("cuDeviceGetDevResource", 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    for share in call("cuDevSmResourceSplitByCount", ranks, whole, 0, 16)[:ranks]:
        flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        KEPT.append(context := call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", [share], 1), 0, flag))
        stream = call("cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        yield torch.cuda.ExternalStream(int(stream))


def stress(ranks, repetitions):
    """A repetition is all four calls, each on other data than the last time, after random delays, and with `jitter`."""
    groups, streams, draw = local_groups(ranks, timeout=10), list(streams_of(ranks)), random.Random(ranks)
    problems = [[PROBLEMS[name](ranks, size, seed=seed) for seed in range(DRAWS)] for name, size in CALLS]
    cases = [
        [([[*map(place, x)] for x in given], [*map(place, results)]) for given, results in each] for each in problems
    ]
    wrong = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in groups]

    def repetitions_of(rank):
        for seed, (number, (name, _)) in itertools.product(range(DRAWS), enumerate(CALLS)):
            given, results = cases[number][seed]
            torch.cuda._sleep(draw.choice((1, 1, 20_000)))
            wrong[rank] += (getattr(distributed, name)(*given[rank], groups[rank]) != results[rank]).sum()

    graphs = [torch.cuda.CUDAGraph() for _ in groups]
    torch.cuda.synchronize()
    # Loading a module or allocating may wait for a kernel that spins, so none runs until every rank has its graph.
    for rank, (graph, stream) in enumerate(zip(graphs, streams, strict=True)):
        with torch.cuda.stream(stream), intercepted(lambda *args, **constants: None):
            repetitions_of(rank)
            repetitions_of(rank)
            wrong[rank].zero_()
        with ops.options(jitter=True), torch.cuda.graph(graph, stream=stream):
            repetitions_of(rank)
    for replay in range(-(-repetitions // DRAWS)):
        for rank in draw.sample(range(ranks), ranks):
            with torch.cuda.stream(streams[rank]):
                torch.cuda._sleep(draw.randrange(1, 300_000))
                graphs[rank].replay()
        for stream in streams if replay % 4 == 0 else ():
            stream.synchronize()
    for stream in streams:
        stream.synchronize()
    return sum(map(int, wrong))


if __name__ == "__main__":
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Streams that shared a hardware queue would wait for each other.
    for ranks in map(int, sys.argv[2:] or "234"):
        print(
            f"{ranks} ranks, {sys.argv[1]} repetitions: {(count := stress(ranks, int(sys.argv[1])))} wrong", flush=True
        )
        assert not count
