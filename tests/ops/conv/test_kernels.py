"""The convolutions' kernels under `tiledsl.testing`, at its edge sizes, strides and distributions."""

import numpy as np

from tiledsl.ops.conv.causal import causal_conv
from tiledsl.ops.conv.direct import conv_direct
from tiledsl.ops.conv.geometry import Axis


def test_causal_conv(matches):
    def reference(x, weight, bias):
        padded = np.concatenate([np.zeros_like(x, shape=(*x.shape[:2], 3)), x], axis=2)
        return sum(padded[..., tap : tap + x.shape[2]] * weight[:, tap, None] for tap in range(4)) + bias[:, None]

    constants = {"activation": None, "way": 1, "BC": 8, "BT": 32}
    matches(causal_conv, reference, "bf16[2,C,T], bf16[C,4], bf16[C], bf16[2,C,T]", constants)


def test_depthwise_conv(matches):
    def reference(x, w, bias):
        (_, H, W, _), padded = x.shape, np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        return sum(padded[:, r : r + H, s : s + W] * w[r, s, 0] for r, s in np.ndindex(3, 3)) + bias

    constants = {"down": Axis(3, 1, 1, 1), "across": Axis(3, 1, 1, 1), "TH": 4, "TW": 4, "BC": 16}
    matches(conv_direct, reference, "f16[1,H,W,C], f16[3,3,1,C], f16[C], f16[1,H,W,C]", constants)
