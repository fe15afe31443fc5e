"""Each example's attention, for scores of any size that float32 holds."""

import numpy as np
import pytest

from examples import attention_variants as variants
from examples.attention import attention
from examples.scheduled import attention as scheduled
from tests.examples.softmax import BF16, assert_matmul, large_scores, scores_of, softmax
from tests.faults.views import blank

KERNELS = {
    "serial": (attention, {"causal": True}),
    "by hand": (scheduled.attention, {"causal": True}),
    "a window without end": (variants.sliding_window, {"window": 2**63 - 1}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_large_scores(backend, name):
    (q, k, v, _), (kernel, constants) = large_scores(140, 128), KERNELS[name]
    out = blank(q.shape, BF16)
    backend.run(kernel, q, k, v, out, **constants)
    assert_matmul(out, softmax(scores_of(q, k, np.tri(140, dtype=bool))), v)
