"""Convolutions beside cuDNN, channels last."""

import torch
from torch.nn import functional

from benchmarks.harness import Baseline
from benchmarks.models._drawing import drawn, typical_norms
from benchmarks.operations.definitions import Row, gradients
from tiledsl import ops

STAGES = (56, 1), (28, 2), (14, 4), (7, 8)
"""Of a ResNet and its like: the side of an image, and its channels over those of the first."""
DENSE = [
    *((side, 64 * by, 64 * by, 3, 1, 1) for side, by in STAGES),
    *((2 * side, 64 * by, 64 * by, 3, 2, 1) for side, by in STAGES[1:]),
    *((side, 256 * by, 64 * by, 1, 1, 1) for side, by in STAGES[::2]),
    *((side, 64 * by, 256 * by, 1, 1, 1) for side, by in STAGES[1::2]),
    (28, 512, 1024, 1, 2, 1),
    (224, 3, 64, 7, 2, 1),
    (64, 320, 320, 3, 1, 1),
    (32, 640, 640, 3, 1, 1),
    (16, 1280, 1280, 3, 1, 1),
    (256, 128, 128, 3, 1, 1),
]
"""Side, inputs, outputs, taps, stride and groups, from ResNet-50 and from Stable Diffusion's U-Net and VAE."""
GROUPED = [
    *((side, 128 * by, 128 * by, 3, 1, 32) for side, by in STAGES),
    *((side, 96 * by, 96 * by, 7, 1, 96 * by) for side, by in STAGES[:3]),
    (56, 144, 144, 3, 1, 144),
    (112, 96, 96, 3, 2, 96),
    (14, 672, 672, 5, 1, 672),
    (14, 896, 896, 3, 1, 16),
]
"""From ResNeXt, ConvNeXt, MobileNetV2, EfficientNet and RegNet."""


def _both_ways(group, title, make_arrays, ours, theirs, flop, size):
    def row(trains):
        def passes(function, wide=False):
            def call(d_out, *arrays):
                d_out, *arrays = (x.float() if wide else x for x in (d_out, *arrays))
                results = gradients(function, arrays, d_out) if trains else [function(*arrays)]
                return tuple(x.movedim(1, -1) if x.ndim > 2 else x for x in results)

            return call

        return Row(
            title=title,
            group=group + (", with gradients" if trains else ", forward"),
            make_arrays=make_arrays,
            call=passes(ours),
            reference=passes(theirs, wide=True),
            baseline=Baseline("cuDNN", passes(theirs)),
            flop=flop * (3 if trains else 1),
            bytes=size * (3 if trains else 1),
            tolerance=0.04,
            row_norms=typical_norms,
        )

    return [row(False), row(True)]


def _conv2d(bench, sampler, group, layers):
    side, inputs, outputs, taps, stride, groups = sampler.choice(layers)
    batch = min(sampler.log_uniform(16, 256), 2**27 // (side * side * max(inputs, outputs // stride**2)))
    batch, side, inputs, outputs, groups = bench.size(
        (batch, side, inputs, outputs, groups), (1, 8, 16, 16, min(groups, 16))
    )
    shapes = (
        (batch, outputs, *[side // stride] * 2),
        (batch, inputs, side, side),
        (outputs, inputs // groups, taps, taps),
    )
    options = {"stride": stride, "padding": taps // 2, "groups": groups}
    return _both_ways(
        group,
        f"{batch} x {side}x{side}, {inputs} to {outputs} channels in {groups} groups, {taps}x{taps}, stride {stride}",
        lambda: tuple(bench.normal(*shape).to(memory_format=torch.channels_last) for shape in shapes),
        lambda *arrays: ops.conv2d(*arrays, **options),
        lambda *arrays: functional.conv2d(*arrays, **options),
        2 * batch * (side // stride) ** 2 * outputs * inputs // groups * taps**2,
        2 * batch * side**2 * (inputs + outputs // stride**2),
    )


def dense(bench, sampler):
    return [row for _ in range(2) for row in _conv2d(bench, sampler, "conv2d", DENSE)]


def grouped(bench, sampler):
    return _conv2d(bench, sampler, "conv2d with groups", GROUPED)


def causal(bench, sampler):
    """cuDNN has no fast kernel for this, so the share of a copy's bandwidth says more than the ratio."""
    full = sampler.choice([2304, 4352, 5376, 8192, 10240]), 64 * sampler.log_uniform(16, 128)
    channels, tokens = bench.size(full, (16, 20))
    batch = bench.size(max(sampler.log_uniform(4096, 16384) // tokens, 1), 1)

    def theirs(x, weight):
        out = functional.conv2d(
            x.mT[:, None].permute(0, 3, 1, 2), weight[:, None, None], padding=(0, 3), groups=channels
        )
        return out[:, :, 0, :tokens]

    def make_arrays():
        return *(bench.normal(batch, tokens, channels).mT for _ in range(2)), bench.normal(channels, 4)

    count = batch * tokens * channels
    title = f"{batch} x {tokens}, {channels} channels"
    return _both_ways("Causal conv1d", title, make_arrays, ops.causal_conv1d, theirs, 8 * count, 4 * count)


def drawn_rows(bench):
    return drawn(bench, dense, grouped, causal)
