"""What each process runs under torchrun, in `test_processes.py`."""

import os
import sys
import weakref

import numpy as np
import torch
import torch._dynamo  # Imported after the process group is made, it would keep that alive.
import torch.distributed as dist

from tests.distributed.programs import PROBLEMS, check
from tiledsl import distributed

DEVICE = sys.argv[1]


def place(array):
    return torch.from_numpy(array.astype(np.float32)).to(DEVICE, torch.bfloat16)


def fetch(tensor):
    return tensor.float().cpu().numpy()


def replay(name, group):
    """One call in each graph, so that no state on the host can alternate."""
    inputs = [place(each) for each in PROBLEMS[name](group.size)[0][group.rank]]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = getattr(distributed, name)(*inputs, group)
    for seed in range(1, 4):
        arguments, results = PROBLEMS[name](group.size, seed=seed)
        for tensor, array in zip(inputs, arguments[group.rank], strict=True):
            tensor.copy_(place(array))
        graph.replay()
        np.testing.assert_array_equal(fetch(out), results[group.rank])


dist.init_process_group("gloo")
group = distributed.Group(timeout=30)
for name in PROBLEMS:
    check(name, group, place, fetch)
    if DEVICE == "cuda":
        replay(name, group)
check("all_reduce", group, place, fetch, size=300001)
assert bool(group._memory) == (DEVICE == "cuda")
x = torch.ones(3, device=DEVICE, requires_grad=True)
torch.compile(lambda x: distributed.all_reduce(2 * x).sum(), backend="eager")(x).backward()
assert x.grad.tolist() == [2 * group.size] * 3
alive = weakref.ref(dist.group.WORLD)
dist.destroy_process_group()
assert DEVICE == "cuda" or alive() is None
os.write(1, b"checked\n")
