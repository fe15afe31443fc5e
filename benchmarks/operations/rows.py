"""The memory-bound operations, forward and backward."""

import math

import torch
import torch.nn.functional as F

from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row, gradients
from tiledsl import ops

WIDTHS = (4096, 32768, 131072)
ELEMENTS = 2**27
"""In each large array: five times the L2 cache."""


def both_ways(bench, group, title, ours, theirs, make_inputs, make_fixed, make_upstream, traffic):
    """`ours` and `theirs` take the fixed arrays and then the inputs. `traffic` has the bytes of each direction."""
    compiled = bench.compile(theirs)

    def forward(function, change=lambda x: x):
        return lambda upstream, fixed, *inputs: function(*fixed, *map(change, inputs))

    def training(function):
        """The forward as the backward needs it, which may save more than that of inference."""
        return lambda *arrays: forward(function, lambda x: x.detach().requires_grad_())(*arrays).detach()

    def backward(function, change=lambda x: x):
        return lambda upstream, fixed, *inputs: gradients(
            lambda *leaves: function(*fixed, *leaves), [change(x) for x in inputs], change(upstream)
        )

    common = {"group": group, "make_arrays": lambda: (make_upstream(), make_fixed(), *make_inputs())}
    yield Row(
        title=title,
        call=forward(ours),
        reference=forward(theirs, torch.Tensor.float),
        baseline=Baseline("torch.compile", forward(compiled)),
        bytes=traffic[0],
        **common,
    )
    yield Row(
        title=f"{title}, backward",
        call=backward(ours),
        less=training(ours),
        reference=backward(theirs, torch.Tensor.float),
        baseline=Baseline("torch.compile", backward(compiled), less=training(compiled)),
        bytes=traffic[1],
        **common,
    )


def along_rows(bench, width, replacements=()):
    """`replacements` has, by name, what to time in place of an operation."""
    count, length = shape = bench.size((ELEMENTS // width, width), (3, 40))
    array = 2 * count * length

    def pair(name, ours, theirs, shapes, passes, make_fixed=tuple, upstream=shape):
        return both_ways(
            bench,
            name,
            f"{name}, rows of {width}",
            dict(replacements).get(name, ours),
            theirs,
            lambda: [bench.normal(*size) for size in shapes],
            make_fixed,
            lambda: bench.normal(*upstream),
            [times * array for times in passes],
        )

    yield from pair("Softmax", lambda x: ops.softmax(x, -1), lambda x: F.softmax(x, -1), [shape], (2, 3))
    yield from pair(
        "RMSNorm",
        lambda x, weight: ops.rms_norm(x, (length,), weight, 1e-5),
        lambda x, weight: F.rms_norm(x, (length,), weight, 1e-5),
        [shape, (length,)],
        (2, 3),
    )
    yield from pair(
        "LayerNorm",
        lambda x, weight, bias: ops.layer_norm(x, (length,), weight, bias),
        lambda x, weight, bias: F.layer_norm(x, (length,), weight, bias),
        [shape, (length,), (length,)],
        (2, 3),
    )
    yield from pair(
        "Cross-entropy",
        lambda target, x: ops.cross_entropy(x, target, reduction="none"),
        lambda target, x: F.cross_entropy(x, target, reduction="none"),
        [shape],
        (1, 2),
        lambda: (torch.randint(length, (count,), device=bench.device),),
        (count,),
    )
    if width < WIDTHS[-1]:
        yield from pair("SwiGLU", ops.swiglu, lambda gate, up: F.silu(gate) * up, [shape, shape], (3, 5))


def rope(bench):
    _, tokens, _, size = shape = bench.size((8, 4096, 32, 128), (2, 3, 2, 16))

    def tables():
        angles = bench.normal(tokens, size // 2, dtype=torch.float32)
        return angles.cos(), angles.sin()

    def plain(cos, sin, x):
        (real, imaginary), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat((real * cos - imaginary * sin, imaginary * cos + real * sin), -1).to(x.dtype)

    return both_ways(
        bench,
        "RoPE",
        "RoPE, 32 heads of 128",
        lambda cos, sin, x: ops.rope(x, cos, sin),
        plain,
        lambda: [bench.normal(*shape)],
        tables,
        lambda: bench.normal(*shape),
        [4 * math.prod(shape)] * 2,
    )


def rows(bench):
    found = [*(row for width in WIDTHS for row in along_rows(bench, width)), *rope(bench)]
    groups = [row.group for row in found]
    return sorted(found, key=lambda row: groups.index(row.group))
