"""Time `tiledsl.distributed` beside NCCL and cuBLAS, in CUDA graphs, and fail if a result is wrong.

torchrun --nproc-per-node 8 -m benchmarks.distributed
"""

import argparse
import os
import statistics

import torch
import torch.distributed as dist

from tiledsl import distributed

CALLS_IN_A_GRAPH = 10
LAYERS = [(4096, 14336), (8192, 28672)]
"""The hidden size and the MLP's, of Llama 3 at 8B and 70B."""


def all_reduce(x):
    dist.all_reduce(x := x.clone())
    return x


def all_gather_matmul(a, b):
    dist.all_gather_into_tensor(rows := a.new_empty(dist.get_world_size() * len(a), a.shape[1]), a)
    return rows @ b


def matmul_reduce_scatter(a, b):
    dist.reduce_scatter_tensor(out := a.new_empty(len(a) // dist.get_world_size(), b.shape[1]), a @ b)
    return out


def cases(ranks):
    for size in 1 << 12, 1 << 16, 1 << 20, 1 << 24:
        yield all_reduce, [(size,)]
    for hidden, mlp in LAYERS:
        for tokens in 256, 2048:
            yield all_gather_matmul, [(tokens, hidden), (hidden, 2 * mlp // ranks)]
            yield matmul_reduce_scatter, [(tokens * ranks, mlp // ranks), (mlp // ranks, hidden)]


def microseconds(function, inputs, rounds):
    """The median over rounds, on the slowest rank."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS_IN_A_GRAPH):
            function(*inputs)
    times = []
    for _ in range(rounds):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # It brings the ranks into step.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1e3 * start.elapsed_time(stop) / CALLS_IN_A_GRAPH)
    dist.all_reduce(slowest := torch.tensor(statistics.median(times), device="cuda"), dist.ReduceOp.MAX)
    return slowest.item()


def main():
    parser = argparse.ArgumentParser(prog="torchrun -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, metavar="N", help="take the median of N timings (15)")
    rounds = parser.parse_args().rounds
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1 << 30)):
        parser.error("start it with torchrun, and with a GPU for each process")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(dist.get_rank())
    for peer, shapes in cases(dist.get_world_size()):
        inputs, ours = [torch.randn(x, device="cuda").bfloat16() for x in shapes], getattr(distributed, peer.__name__)
        found, expected = ours(*inputs).float(), peer(*inputs).float()
        if not (error := ((found - expected).norm() / expected.norm()).item()) < 0.02:
            raise SystemExit(f"{peer.__name__} of {shapes} is wrong: its relative error is {error:.1e}")
        own, theirs = (microseconds(each, inputs, rounds) for each in (ours, peer))
        if dist.get_rank() == 0:
            print(f"{peer.__name__} {shapes}: {own:.1f} µs, NCCL {theirs:.1f} µs, ratio {theirs / own:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
