"""What each of several processes runs, over Gloo: `python -m tests.ops.pytorch.ranks RANK COUNT STORE CHECK`."""

import copy
import itertools
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

from tests.ops.pytorch.cases import CASES, as_tuple, assert_same, f, ids, loss_of, outcome
from tiledsl import ops


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.Parameter(f(32))
        self.qkv, self.gate, self.up, self.out = (torch.nn.Parameter(f(n, 32) / 6) for n in (96, 32, 32, 32))

    def forward(self, x):
        qkv = ops.linear(ops.rms_norm(x, 32, self.norm), self.qkv).unflatten(-1, (2, 3, 16))
        heads = ops.scaled_dot_product_attention(*(qkv[..., n, :].transpose(1, 2) for n in range(3)), is_causal=True)
        return ops.linear(ops.gated_mlp(heads.transpose(1, 2).flatten(2), self.gate.T, self.up.T), self.out, x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = torch.nn.Parameter(f(10, 32)), torch.nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return ops.linear_cross_entropy(self.blocks(ops.embedding(tokens, self.table)), self.table, tokens.roll(1, 1))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def trained(model, tokens):
    """The parameters after two steps."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    return [whole(x) for x in model.parameters()]


def fully_sharded(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def data_parallel(mesh):
    model, tokens = Model(), ids(10, 2 * mesh.size(), 5)
    expected, mine = trained(copy.deepcopy(model), tokens), tokens.chunk(mesh.size())[mesh.get_rank()]
    assert_same(trained(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), mine), expected)
    assert_same(trained(fully_sharded(copy.deepcopy(model), mesh), mine), expected)
    compiled = copy.deepcopy(model)
    for block in compiled.blocks:
        block.compile(fullgraph=True, backend="aot_eager")
    assert_same(trained(fully_sharded(compiled, mesh), mine), expected)
    mixed = fully_sharded(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    torch.testing.assert_close(trained(mixed, mine), expected, rtol=0, atol=0.02)


def every_placement(mesh):
    """Each argument is sharded along each axis in turn, and then all are along the same one. Some shards are uneven."""
    for name, case in CASES.items():
        arguments = case.arguments(5)
        expected = outcome(case.function, arguments)
        if arguments[0].itemsize == 1:  # Gloo has no fp8.
            layouts = [[Shard(0), Replicate(), Shard(0), Replicate()]]
        else:
            layouts = [
                [
                    Shard(axis) if place in (at, None) and axis < x.ndim and x.shape[axis] > 1 else Replicate()
                    for at, x in enumerate(arguments)
                ]
                for place, axis in itertools.product((*range(len(arguments)), None), range(4))
            ]
        for layout in dict.fromkeys(map(tuple, layouts)):
            sharded = [
                distribute_tensor(x, mesh, [each], src_data_rank=None)
                for x, each in zip(arguments, layout, strict=True)
            ]
            try:
                results = [whole(x) for x in as_tuple(case.function(*sharded))]
                gradients = torch.autograd.grad(loss_of(results), sharded[: case.varying]) if case.varying else ()
                assert_same([*results, *(whole(x) for x in gradients)], expected)
            except Exception as fault:
                fault.add_note(f"{name}: {layout}")
                raise


def tensor_parallel(mesh):
    """Megatron's layout of a decoder layer needs one all-reduce for attention and one for the MLP."""

    def layer(x, norm, cos, sin, wq, wk, wv, wo, gate, up, down):
        q, k, v = (ops.linear(ops.rms_norm(x, 32, norm), w).unflatten(-1, (-1, 16)) for w in (wq, wk, wv))
        heads = (each.transpose(1, 2) for each in (ops.rope(q, cos, sin), ops.rope(k, cos, sin), v))
        attended = ops.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = replicated(ops.linear(attended.transpose(1, 2).flatten(2), wo, x))
        return replicated(ops.linear(ops.gated_mlp(x, gate.T, up.T), down))

    def replicated(x):
        return x.redistribute(placements=[Replicate()]) if isinstance(x, DTensor) else x

    shapes = (2, 5, 32), (32,), (5, 8), (5, 8), (64, 32), (32, 32), (32, 32), (32, 64), (8, 32), (8, 32), (32, 8)
    arrays = [(f(*shape) / 4).requires_grad_(shape != (5, 8)) for shape in shapes]
    layout = [*[Replicate()] * 4, *[Shard(0)] * 3, Shard(1), Shard(0), Shard(0), Shard(1)]
    sharded = [distribute_tensor(x, mesh, [each]) for x, each in zip(arrays, layout, strict=True)]
    with CommDebugMode() as collectives:
        layer(*sharded)
    assert {op.__name__: count for op, count in collectives.get_comm_counts().items()} == {"all_reduce": 2}
    for function in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        assert_same([whole(x) for x in outcome(function, sharded)], outcome(layer, arrays))


if __name__ == "__main__":
    rank, count, store, check = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=int(count))
    torch.manual_seed(0)
    globals()[check](init_device_mesh("cpu", (int(count),)))
    dist.destroy_process_group()
