"""Train a small Llama-like transformer with `tiledsl.ops` under torch, beside the same model in plain torch.

Run `python -m examples.train`. It learns the bytes of a module of Python's library, and prints both models' losses. On
a GPU it then times a step beside `torch.compile`'s. On a CPU the model is tiny, because kernels are interpreted there.
"""

import argparse
import inspect
import statistics
import sys
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tiledsl import ops

VOCABULARY = 256
LOSS_TOLERANCE = 0.03
"""As a share of the plain model's loss. Roundings differ, and training makes their differences grow."""


@dataclass(frozen=True)
class Sizes:
    layers: int = 6
    heads: int = 6
    head: int = 128
    hidden: int = 2048
    batch: int = 16
    tokens: int = 1024


TINY = Sizes(layers=2, heads=2, head=32, hidden=128, batch=2, tokens=32)


class Plain:
    """What the model takes from `tiledsl.ops`, in torch."""

    embedding, rms_norm, cross_entropy = map(staticmethod, (F.embedding, F.rms_norm, F.cross_entropy))
    scaled_dot_product_attention = staticmethod(F.scaled_dot_product_attention)

    @staticmethod
    def linear(x, weight, bias=None):
        return F.linear(x, weight) if bias is None else F.linear(x, weight) + bias

    @staticmethod
    def gated_mlp(x, gate, up):
        return F.silu(x @ gate) * (x @ up)

    @staticmethod
    def rope(x, cos, sin):
        (real, imaginary), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat((real * cos - imaginary * sin, imaginary * cos + real * sin), -1).to(x.dtype)

    @classmethod
    def rope_qkv(cls, qkv, cos, sin):
        q, k, v = qkv.unflatten(2, (3, -1)).unbind(2)
        return cls.rope(q, cos, sin), cls.rope(k, cos, sin), v


class Layer(torch.nn.Module):
    def __init__(self, sizes):
        super().__init__()
        width = sizes.heads * sizes.head
        self.heads, self.norm_1, self.norm_2 = sizes.heads, ones(width), ones(width)
        self.qkv, self.out = normal(3 * width, width), normal(width, width)
        self.gate, self.up = normal(width, sizes.hidden), normal(width, sizes.hidden)
        self.down = normal(width, sizes.hidden)

    def forward(self, library, x, cos, sin):
        width = x.shape[-1:]
        qkv = library.linear(library.rms_norm(x, width, self.norm_1, 1e-5), self.qkv)
        q, k, v = (part.transpose(1, 2) for part in library.rope_qkv(qkv.unflatten(2, (3 * self.heads, -1)), cos, sin))
        mixed = library.scaled_dot_product_attention(q, k, v, is_causal=True)
        # A bias may be as large as the result, which adds the residual in the GEMM's epilogue.
        x = library.linear(mixed.transpose(1, 2).flatten(2), self.out, x)
        hidden = library.gated_mlp(library.rms_norm(x, width, self.norm_2, 1e-5), self.gate, self.up)
        return library.linear(hidden, self.down, x)


class Transformer(torch.nn.Module):
    def __init__(self, library, sizes, device, dtype):
        super().__init__()
        torch.manual_seed(0)
        width = sizes.heads * sizes.head
        self.table, self.norm, self.head = normal(VOCABULARY, width), ones(width), normal(VOCABULARY, width)
        self.layers = torch.nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.to(device, dtype)
        angles = torch.outer(torch.arange(sizes.tokens), 1e4 ** -(torch.arange(0, sizes.head, 2) / sizes.head))
        self.library, self.cos, self.sin = library, angles.cos().to(device), angles.sin().to(device)

    def forward(self, tokens, following):
        x = self.library.embedding(tokens, self.table)
        for layer in self.layers:
            x = layer(self.library, x, self.cos, self.sin)
        logits = self.library.linear(self.library.rms_norm(x, x.shape[-1:], self.norm, 1e-5), self.head)
        return self.library.cross_entropy(logits.flatten(0, 1), following.flatten())


def normal(*shape):
    return torch.nn.Parameter(0.02 * torch.randn(shape))


def ones(size):
    return torch.nn.Parameter(torch.ones(size))


def make_step(library, sizes, device, compiled=False):
    """A function that trains a new model on one batch, and gives its loss. Every model has torch's optimiser."""
    on_gpu = device == "cuda"
    model = Transformer(library, sizes, device, torch.bfloat16 if on_gpu else torch.float32)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-4 if on_gpu else 3e-3, fused=True, capturable=on_gpu)
    loss_of = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model

    def step(tokens, following):
        optimiser.zero_grad()
        loss = loss_of(tokens, following)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def batches(sizes, device, count):
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    starts = torch.randint(len(text) - sizes.tokens, (count, sizes.batch), generator=torch.Generator().manual_seed(0))
    for windows in text.unfold(0, sizes.tokens + 1, 1)[starts].to(device):
        yield windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def train(sizes, device, steps):
    """The losses of both models at each step."""
    ours, plain = make_step(ops, sizes, device), make_step(Plain, sizes, device)
    for batch in batches(sizes, device, steps):
        yield ours(*batch).item(), plain(*batch).item()


def graphed(step, batch):
    """A function that replays one step from a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*batch)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        step(*batch)
    # The graph does not keep the model alive.
    return lambda step=step: graph.replay()


def step_times(sizes, rounds=9, steps=5):
    """The median milliseconds of a whole step. The candidates take turns, so that heat and clocks favour none."""
    batch, calls = next(batches(sizes, "cuda", 1)), {}
    for name, library in (("tiledsl.ops", ops), ("torch.compile", Plain), ("torch", Plain)):
        direct, captured = (make_step(library, sizes, "cuda", name == "torch.compile") for _ in range(2))
        calls[name, False], calls[name, True] = lambda step=direct: step(*batch), graphed(captured, batch)
    samples = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(steps):
                call()
            torch.cuda.synchronize()
            samples[key].append((time.perf_counter() - start) / steps * 1e3)
    return {key: statistics.median(times) for key, times in samples.items()}


def print_kernels(sizes, steps=5):
    """The kernels of a step. A graph leaves no gaps between them, so one that starts early by PDL counts its wait."""
    batch = next(batches(sizes, "cuda", 1))
    for name, library in (("tiledsl.ops", ops), ("torch.compile", Plain)):
        replay = graphed(make_step(library, sizes, "cuda", name == "torch.compile"), batch)
        replay()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps):
                replay()
            torch.cuda.synchronize()
        kernels = [each for each in profile.key_averages() if each.device_type == torch.autograd.DeviceType.CUDA]
        total = sum(each.device_time_total for each in kernels) / steps
        print(f"The kernels of a step with {name} take {total:.0f} µs\n      µs  launches")
        for each in sorted(kernels, key=lambda each: -each.device_time_total):
            print(f"{each.device_time_total / steps:8.0f} {each.count / steps:9g}  {each.key[:100]}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--kernels", action="store_true", help="also print the time of each kernel in a step")
    given = parser.parse_args(arguments)
    if given.kernels and given.device != "cuda":
        parser.error("--kernels needs a GPU")
    sizes, worst = Sizes() if given.device == "cuda" else TINY, 0.0
    print(f"{sizes}\nstep  tiledsl.ops    torch")
    for number, (ours, plain) in enumerate(train(sizes, given.device, given.steps)):
        print(f"{number:4} {ours:12.4f} {plain:8.4f}", flush=True)
        worst = max(abs(ours / plain - 1), worst) if ours == ours else float("inf")
    print(f"The losses differ by at most {worst:.2%}")
    if given.device == "cuda":
        times = step_times(sizes)
        print(f"A step on {torch.cuda.get_device_name()}, in ms\n{'':14} direct  in a CUDA graph")
        for name in dict.fromkeys(name for name, _ in times):
            print(f"{name:14} {times[name, False]:6.2f} {times[name, True]:16.2f}")
    if given.kernels:
        print_kernels(sizes)
    if worst > LOSS_TOLERANCE:
        sys.exit(f"That is more than {LOSS_TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
