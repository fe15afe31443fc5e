"""Kernels of several grids: a Llama's decode step, conjugate gradients and a recurrent network.

    python -m benchmarks.megakernels [--only TEXT]

Every figure is the median time of a call in a CUDA graph. Weights are random, and results are checked against torch.
"""

import argparse
import functools
import multiprocessing
import time

import torch

from benchmarks import decode_variants, harness
from examples import decode, iterative

PEAK_BYTES = 3.35e12
LLAMA = {"layers": 16, "width": 2048, "inner": 8192, "heads": 32, "groups": 8, "vocabulary": 128256}
SMOLLM = {"layers": 30, "width": 576, "inner": 1536, "heads": 9, "groups": 3, "vocabulary": 49152}
DIM, EPS = 64, 1e-5
LOWERINGS = ("one", "separate")


def random_weights(layers, width, inner, heads, groups, vocabulary, length):
    def matrix(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    def gain(count):
        return torch.rand(count, width, device="cuda").add_(0.5).bfloat16()

    angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(DIM // 2) / (DIM // 2))).cuda()
    cos, sin = angles.cos(), angles.sin()
    return decode.Weights(
        harness.normal(vocabulary, width),
        torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)], 1),
        gain(layers),
        matrix(layers, (heads + 2 * groups) * DIM, width),
        matrix(layers, width, heads * DIM),
        gain(layers),
        matrix(layers, inner, width),
        matrix(layers, inner, width),
        matrix(layers, width, inner),
        gain(1),
        matrix(1, vocabulary, width),
    )


def expected_logits(tokens, position, w, cache):
    """In float32, for a batch: `tokens` has one for each sequence, and `cache` is (layers, batch, 2, heads, T, dim)."""

    def normalized(x, gain):
        return torch.nn.functional.rms_norm(x, x.shape[1:], gain.float(), EPS)

    x, groups, (cos, sin) = w.table[tokens].float(), cache.shape[3], w.cos_sin[position]
    for layer, past in enumerate(cache[..., :position, :]):
        qkv = (normalized(x, w.norm_1[layer]) @ w.qkv[layer].float().T).view(len(x), -1, 1, DIM)
        q, k = (qkv * cos + qkv.roll(DIM // 2, -1) * sin)[:, :-groups].tensor_split([-groups], 1)
        keys, values = torch.cat([past[:, 0], k], 2), torch.cat([past[:, 1], qkv[:, -groups:]], 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        x = x + mixed.flatten(1) @ w.out[layer].float().T
        gate, up = (normalized(x, w.norm_2[layer]) @ each[layer].float().T for each in (w.gate, w.up))
        x = x + (torch.nn.functional.silu(gate) * up) @ w.down[layer].float().T
    return normalized(x, w.norm[0]) @ w.head[0].float().T


def streamed_bytes(w):
    matrices = (w.qkv, w.out, w.gate, w.up, w.down, w.head)
    return sum(each.nbytes for each in matrices)


def decode_case(sizes, context, weights=None, **constants):
    """`weights` are those that the kernel reads, and their values."""
    w, exact = weights or [random_weights(**sizes, length=context + 1)] * 2
    cache = harness.normal(sizes["layers"], 1, 2, sizes["groups"], context + 1, DIM)
    tokens, logits = torch.full((context + 2,), 7, device="cuda"), torch.empty(sizes["vocabulary"], device="cuda")

    def call(kernel):
        kernel(tokens, context, w, cache, logits, EPS, **constants)
        return logits

    calls = {name: functools.partial(call, decode.step.with_options(launches=name)) for name in LOWERINGS}
    expected = functools.partial(expected_logits, tokens[context, None], context, exact, cache)
    return calls, expected, streamed_bytes(w) + cache.nbytes


def int4_case(sizes, context):
    w = random_weights(**sizes, length=context + 1)
    pairs = {name: decode_variants.quantized(getattr(w, name)) for name in ("qkv", "out", "gate", "up", "down", "head")}
    packed, exact = [w._replace(**{name: pair[side] for name, pair in pairs.items()}) for side in (0, 1)]
    return decode_case(sizes, context, (packed, exact), product=decode_variants.int4_product, bits=4)


def batch_case(sizes, context, batch):
    w = random_weights(**sizes, length=context + 1)
    cache = harness.normal(sizes["layers"], batch, 2, sizes["groups"], context + 1, DIM)
    tokens = torch.randint(sizes["vocabulary"], (context + 2, batch), device="cuda")
    logits = torch.empty(batch, sizes["vocabulary"], device="cuda")

    def call(kernel):
        kernel(tokens, context, w, cache, logits, EPS)
        return logits

    calls = {x: functools.partial(call, decode_variants.batched_step.with_options(launches=x)) for x in LOWERINGS}
    return (
        calls,
        functools.partial(expected_logits, tokens[context], context, w, cache),
        streamed_bytes(w) + cache.nbytes,
    )


def conjugate_gradients_case(size, steps=1000):
    """The spectrum is wide enough that no step is idle."""
    basis, b = torch.linalg.qr(torch.randn(size, size, device="cuda"))[0], torch.randn(size, device="cuda")
    a = (basis * torch.logspace(-4, 0, size, device="cuda") @ basis.T).contiguous()

    def ours(kernel):
        kernel(a, b, x := torch.empty_like(b), steps)
        return x

    def in_torch():
        x, r, p, before = torch.zeros_like(b), b.clone(), b, b @ b
        for _ in range(steps):
            q = a @ p
            length = before / (p @ q)
            x.addcmul_(p, length), r.addcmul_(q, length, value=-1)
            after = r @ r
            p, before = torch.addcmul(r, p, after / before), after
        return x

    calls = {x: functools.partial(ours, iterative.conjugate_gradients.with_options(launches=x)) for x in LOWERINGS}
    return calls | {"torch": in_torch}, lambda: torch.linalg.solve(a.double(), b.double()), 0


def recurrent_case(size, steps=1000):
    w, inputs = harness.normal(size, size, scale=0.8 * size**-0.5), harness.normal(steps, size)

    def ours(kernel):
        kernel(w, inputs, states := inputs.new_zeros(steps + 1, size))
        return states

    def in_torch(dtype=torch.bfloat16):
        weights, sums = w.to(dtype), torch.cat([inputs.new_zeros(1, size), inputs]).to(dtype)
        for t in range(steps):
            sums[t + 1].addmv_(weights, sums[t]).tanh_()
        return sums

    calls = {name: functools.partial(ours, iterative.recurrent.with_options(launches=name)) for name in LOWERINGS}
    return calls | {"torch": in_torch}, functools.partial(in_torch, torch.float32), 0


CASES = {
    "Llama-3.2-1B, 128 tokens": functools.partial(decode_case, LLAMA, 128),
    "Llama-3.2-1B, 4096 tokens": functools.partial(decode_case, LLAMA, 4096),
    **{f"Llama-3.2-1B, 128 tokens, batch of {n}": functools.partial(batch_case, LLAMA, 128, n) for n in (4, 16)},
    "Llama-3.2-1B, 128 tokens, int4": functools.partial(int4_case, LLAMA, 128),
    "SmolLM2-135M, 128 tokens": functools.partial(decode_case, SMOLLM, 128),
    **{f"conjugate gradients, {n}": functools.partial(conjugate_gradients_case, n) for n in (512, 1024, 2048)},
    **{f"recurrent network, {n}": functools.partial(recurrent_case, n) for n in (512, 1024, 2048)},
}


def first_call(title, name):
    """In a process of its own, which fills the disk cache."""
    call, start = CASES[title]()[0][name], time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(title, rounds):
    calls, expected, moved = CASES[title]()
    wanted = expected().flatten().double()
    errors = {name: ((call().flatten() - wanted).norm() / wanted.norm()).item() for name, call in calls.items()}
    times = harness.race(calls, [()], rounds)[1]
    print(title)
    for name, ms in times.items():
        share = f", {moved / ms * 1e3 / PEAK_BYTES:.1%} of the peak bandwidth" * bool(moved)
        ratio = f", {times['torch'] / ms:.2f} of torch" if "torch" in times and name != "torch" else ""
        verdict = "" if errors[name] < 0.02 else ", WRONG"
        print(f"  {name}: {ms * 1e3:.1f} µs{share}{ratio}, error {errors[name]:.1e}{verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", help="cases whose titles have this text")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    titles = [title for title in CASES if any(text in title for text in given.only or [""])]
    jobs = [(title, name) for title in titles for name in LOWERINGS]
    with multiprocessing.get_context("spawn").Pool(min(len(jobs), 12)) as pool:
        for job, seconds in zip(jobs, pool.starmap(first_call, jobs, 1), strict=True):
            print(f"{', '.join(job)}: the first call took {seconds:.1f} s")
    for title in titles:
        measure(title, given.rounds)


if __name__ == "__main__":
    main()
