"""GEMMs of quantized operands: fp8 with scales, weights of 1 to 8 bits, and block-scaled weights."""

import torch

from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl import ops

BLOCK = 128


def fp8(bench, size, scaling, fast=False):
    n = bench.size(size, 256)

    def make_arrays():
        a, b = (bench.normal(n, n, dtype=torch.float8_e4m3fn) for _ in range(2))
        blocks = n // BLOCK
        shapes = {"tensor": ((), ()), "row": ((n, 1), (1, n)), "block": ((blocks, n), (blocks, blocks))}[scaling]
        scales = [(torch.rand(shape, device=bench.device) + 0.5) * n**-0.25 for shape in shapes]
        # torch takes the scales of blocks only in column-major order.
        return a, b.T, *([scale.T for scale in scales] if scaling == "block" else scales)

    def spread(scale):
        if scaling != "block":
            return scale
        return scale.repeat_interleave(n // scale.shape[0], 0).repeat_interleave(BLOCK, 1)

    def baseline(*arrays):
        return torch._scaled_mm(*arrays, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return Row(
        title=f"fp8 {size} cubed, scaled by {scaling}" + ", fast accumulation" * fast,
        group="fp8",
        make_arrays=make_arrays,
        call=lambda *arrays: ops.scaled_matmul(*arrays, use_fast_accum=fast),
        reference=lambda a, b, scale_a, scale_b: (a.float() * spread(scale_a)) @ (b.float() * spread(scale_b)),
        baseline=Baseline("torch._scaled_mm", baseline),
        flop=2 * n**3,
        bytes=4 * n**2,
        dtype="fp8",
    )


def quantized(bench, bits, m):
    n, k = bench.size((28672, 8192), (72, 256))

    def make_arrays():
        """The weight is built from its levels, so that the reference owes nothing to our own unpacking."""
        levels = torch.randint(2**bits, (n, k // BLOCK, BLOCK), dtype=torch.uint8, device=bench.device)
        # Powers of two keep every level's weight exact.
        scales = torch.randint(-8, -4, (n, k // BLOCK), device=bench.device).sub(bits).bfloat16().exp2()
        weight = ((levels.bfloat16() - (2 ** (bits - 1) if bits > 1 else 0.5)) * scales[..., None]).flatten(1)
        packed = ops.quantize(weight, bits, scales=scales)
        return bench.normal(m, k), weight, packed.words, packed.scales

    return Row(
        title=f"{bits}-bit weights, {m}x28672x8192",
        group="Quantized weights",
        make_arrays=make_arrays,
        call=lambda x, weight, words, scales: ops.quantized_linear(x, ops.QuantizedWeight(words, scales, k)),
        reference=lambda x, weight, *_: x.float() @ weight.float().T,
        baseline=Baseline("cuBLAS, bf16", lambda x, weight, *_: x @ weight.T),
        flop=2 * m * n * k,
        bytes=n * k * bits // 8 + 2 * (n * k // BLOCK + m * k + m * n),
    )


def block_scaled(bench, format, m, shape=(28672, 8192)):
    n, k = bench.size(shape, (128, 256))
    group, dtype = (16, torch.float8_e4m3fn) if format == "nvfp4" else (32, torch.float8_e8m0fnu)

    def make_arrays():
        """The weight is built from its bits, so that the reference owes nothing to our own unpacking."""
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16, device=bench.device)
        nibbles = torch.randint(16, (n, k), dtype=torch.uint8, device=bench.device)
        scales = (torch.rand(n, k // group, device=bench.device) * 0.02 + 0.005).to(dtype)
        weight = torch.cat([sizes, -sizes])[nibbles.int()] * scales.bfloat16().repeat_interleave(group, 1)
        blocked = scales.view(torch.uint8).reshape(n // BLOCK, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()
        return bench.normal(m, k), weight, nibbles[:, ::2] | nibbles[:, 1::2] << 4, blocked.view(dtype)

    return Row(
        title=f"{format.upper()} weights, {m}x{shape[0]}x{shape[1]}",
        group="Quantized weights",
        make_arrays=make_arrays,
        call=lambda x, weight, values, scales: ops.scaled_matmul(x, values.T, None, scales),
        reference=lambda x, weight, *_: x.float() @ weight.float().T,
        baseline=Baseline("cuBLAS, bf16", lambda x, weight, *_: x @ weight.T),
        flop=2 * m * n * k,
        bytes=n * k // 2 + n * k // group + 2 * (m * k + m * n),
    )


def rows(bench):
    forms = [("tensor", False), ("row", False), ("tensor", True), ("row", True), ("block", False)]
    return [
        *(fp8(bench, size, *form) for form in forms for size in (4096, 8192)),
        *(quantized(bench, 4, m) for m in (1, 16, 128)),
        *(quantized(bench, bits, 16) for bits in (1, 2, 3, 5, 6, 7, 8)),
        *(block_scaled(bench, format, m) for format in ("mxfp4", "nvfp4") for m in (1, 16, 128)),
    ]
