"""Inputs, and plain float64 attention to compare with."""

import math

from tests.ops.comparing import TOLERANCES, torch, worst_row


def normal(*shape, dtype=torch.bfloat16, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def attention(q, k, v, is_causal=False, window=None, scale=None, attn_mask=None, change=None, shift=0):
    """`change` takes the scores and each key's distance ahead of its query."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) if q.ndim > 2 else x for x in (k, v))
    scores = q.double() @ k.double().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    ahead = torch.arange(k.shape[-2], device=q.device) - torch.arange(q.shape[-2], device=q.device)[:, None] - shift
    scores = change(scores, ahead) if change else scores
    hidden = (ahead > (0 if is_causal else math.inf)) | (ahead.abs() >= (window or math.inf))
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    hidden = hidden | (scores == -math.inf)
    return (scores.masked_fill(hidden, -1e300).softmax(-1) * ~hidden) @ v.double()


def assert_close(found, expected, dtype, inherent=0.0):
    worst = worst_row(found, expected)
    assert worst <= max(TOLERANCES[dtype], 1.25 * inherent), f"a row's relative error is {worst:.1e}"


def assert_same_gradients(ours, plain, inputs, baseline=None):
    """Of the results, and of the gradients for each of the inputs.

    Among thousands of queries with only two or three keys, the gradient of some magnifies the rounding of the result
    past the tolerance. That is so in any backward pass that reuses the result, and `baseline` shows how far.
    """

    def run(function, dtype=None):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        result.backward(normal(*result.shape, dtype=inputs[0].dtype, seed=9, device=result.device).to(result.dtype))
        return [result.detach(), *(x.grad for x in leaves)]

    expected = run(plain, torch.float64)
    inherent = list(map(worst_row, run(baseline), expected)) if baseline else [0.0] * len(expected)
    for x, y, error in zip(run(ours), expected, inherent, strict=True):
        assert x.dtype == inputs[0].dtype
        assert_close(x, y, x.dtype, error)


def with_extras(q, k, v, bias=0, sinks=None, seen=True, kept=1, is_causal=False, window=None, shift=0):
    """Attention and its log-sum-exp. `seen` is a mask of flags, and `kept` multiplies the weights."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - shift
    seen = (ahead <= (0 if is_causal else math.inf)) & (ahead.abs() < (window or math.inf)) & seen
    scores = (q @ k.mT / math.sqrt(q.shape[-1]) + bias).masked_fill(~seen, -1e300)
    extra = torch.tensor(-1e200, dtype=q.dtype) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1] * kept @ v, scores.logsumexp(-1)
