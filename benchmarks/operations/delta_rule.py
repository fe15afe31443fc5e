"""Linear attention with a gated delta rule, against the Triton kernels of `fla-core` if that is installed."""

import torch
from torch.nn.functional import logsigmoid, normalize

from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl import ops

HEAD_DIM = 128


def _fla(*arrays):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*arrays)[0]


def _token_by_token(*arrays):
    q, k, v, g, beta = (x.float().transpose(0, 1).flatten(1, 2)[:, :, None] for x in arrays)
    state, out, kept = q.new_zeros(q.shape[1], HEAD_DIM, HEAD_DIM), torch.empty_like(v), g.exp()[..., None]
    for t, (query, key, value, keep, written) in enumerate(zip(q, k, v, kept, k * beta[..., None], strict=True)):
        state.mul_(keep).baddbmm_(written.mT, value.baddbmm(key, state, alpha=-1))
        out[t] = query @ state
    return out[:, :, 0].unflatten(1, (len(arrays[0]), -1)).transpose(0, 1) * HEAD_DIM**-0.5


def rows(bench):
    shape = batch, tokens, heads = bench.size((4, 8192, 16), (2, 150, 2))

    def make_arrays():
        q, k = (normalize(bench.normal(*shape, HEAD_DIM, dtype=torch.float32), dim=-1).bfloat16() for _ in range(2))
        # Slow forgetting, so that the state that is carried between chunks counts in the check.
        g = logsigmoid(bench.normal(*shape, dtype=torch.float32) + 4)
        return q, k, bench.normal(*shape, HEAD_DIM), g, bench.normal(*shape).sigmoid()

    row = Row(
        title="gated delta rule, 16 heads of 128, 4 x 8192",
        group="Linear attention",
        make_arrays=make_arrays,
        call=lambda *arrays: ops.gated_delta_rule(*arrays)[0],
        reference=_token_by_token,
        baseline=Baseline("fla-core", _fla),
        flop=6 * batch * tokens * heads * HEAD_DIM * HEAD_DIM,
        bytes=8 * batch * tokens * heads * HEAD_DIM,
        # The first tokens of a head can cancel to almost nothing.
        row_norms=lambda expected: (norms := expected.norm(dim=-1)).clamp(min=norms.mean().item() / 2),
    )
    return [row]
