"""The top-k kernels under `tiledsl.testing`, at its edge sizes, strides and distributions."""

import numpy as np

from tiledsl.ops.selection.topk import topk_select, topk_short


def best_three(x, *_):
    places = np.argsort(np.where(np.isnan(x), -np.inf, -x), axis=2, kind="stable")[..., :3]
    return np.take_along_axis(x, places, 2), places


def test_short_rows(matches):
    constants = {"largest": True, "ROWS": 4, "BN": 64}
    matches(topk_short, best_three, "f16[2,R,50], f16[2,R,3], i64[2,R,3]", constants)


def test_bisection(matches):
    signature = ["f16[1,R,200]", None, 3, "f16[1,R,3]", "i32[1,R,3]"]
    matches(topk_select, best_three, signature, {"largest": True, "RUN": 1, "BN": 256, "SORTED": 4})
