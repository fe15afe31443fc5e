"""A tensor-parallel MLP, whose ranks each hold some of the tokens and some of the hidden units.

torchrun --nproc-per-node 8 -m examples.distributed
python -m examples.distributed --emulate --ranks 3
"""

import argparse
import os

import ml_dtypes
import numpy as np

from tiledsl import distributed, ops


def mlp(x, gate_up, down, group):
    """Each rank gives and gets its own tokens. Both matmuls overlap their communication."""
    both = distributed.all_gather_matmul(x, gate_up, group)
    hidden = ops.swiglu(both[:, : len(down)], both[:, len(down) :])
    return distributed.matmul_reduce_scatter(hidden, down, group)


def check(group, place, fetch, tokens=96, width=128, hidden=80):
    """The squared error of all ranks' results, and their squared size. The sizes are those of one rank."""
    random, ranks = np.random.default_rng(0), group.size
    shapes = (ranks, tokens, width), (ranks, width, 2 * hidden), (ranks, hidden, width)
    x, gate_up, down = (np.float32((random.normal(size=shape) / 8).astype(ml_dtypes.bfloat16)) for shape in shapes)
    found = fetch(mlp(*(place(each[group.rank], "bfloat16") for each in (x, gate_up, down)), group))
    gate, up = np.split(x[group.rank] @ gate_up, 2, axis=-1)
    expected = (gate / (1 + np.exp(-gate)) * up @ down).sum(axis=0)
    squares = np.array([np.square(found - expected).sum(), np.square(expected).sum()])
    error, size = fetch(distributed.all_reduce(place(squares, "float32"), group))
    return float(np.sqrt(error / size))


def emulated(ranks):
    def place(array, dtype):
        return array.astype(dtype)

    return distributed.emulate(lambda group: check(group, place, np.float32), ranks)[0]


def under_torchrun():
    import torch
    import torch.distributed as dist

    gpus, local = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", local % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

    def place(array, dtype):
        return torch.from_numpy(array).to(device, getattr(torch, dtype))

    error = check(distributed.Group(), place, lambda tensor: tensor.float().cpu().numpy())
    dist.destroy_process_group()
    return error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--emulate", action="store_true", help="run the ranks' PTX on the CPU, in one process")
    parser.add_argument("--ranks", type=int, default=2, choices=range(1, 9), help="how many to emulate (2)")
    arguments = parser.parse_args()
    if not arguments.emulate and "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, or pass --emulate")
    error = emulated(arguments.ranks) if arguments.emulate else under_torchrun()
    if not error < 0.01:
        raise SystemExit(f"The result is wrong: its relative error is {error:.1e}.")
    if os.environ.get("RANK", "0") == "0":
        print(f"The result is right: its relative error is {error:.1e}.")


if __name__ == "__main__":
    main()
