"""Linear attention beside the Triton kernels of `fla-core`. Its scalar-gated kernels serve Mamba-2 and mLSTM."""

import functools

import torch
from torch.nn.functional import logsigmoid, normalize, pad, softplus

from benchmarks.harness import Baseline
from benchmarks.models._drawing import drawn, typical_norms
from benchmarks.models._passes import with_passes
from benchmarks.operations.definitions import Row
from tiledsl import ops

CHUNK = 16


def _chunked(q, k, v, g, beta, delta):
    """In float32, with each pair's decay from its own difference. Arrays are (batch, tokens, heads, ...)."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k, v, g, beta = (
        x.transpose(1, 2).unflatten(2, (-1, CHUNK))
        for x in (q, k, v, g if g.ndim == 4 else g[..., None], beta[..., None])
    )
    decays, is_later = (
        g.cumsum(3),
        torch.ones(CHUNK, CHUNK, 1, dtype=torch.bool, device=q.device).permute(2, 0, 1).tril(),
    )
    between = (decays[..., None, :] - decays[..., None, :, :]).masked_fill(~is_later[0, ..., None], -torch.inf).exp()

    def pairs(x):
        return (
            x @ k.mT * between[..., 0] if g.shape[4] == 1 else (x[..., None, :] * between * k[..., None, :, :]).sum(-1)
        )

    values, reads = beta * v, beta * k * decays.exp() * delta
    if delta:
        system = pairs(beta * k)
        values, reads = (
            torch.linalg.solve_triangular(system, x, upper=False, unitriangular=True) for x in (values, reads)
        )
    parts = (
        q * decays.exp(),
        pairs(q),
        values,
        reads,
        k * (decays[..., -1:, :] - decays).exp(),
        decays[..., -1, :, None].exp(),
    )
    state, outs = q.new_zeros(*q.shape[:2], q.shape[4], v.shape[4]), []
    for query, scores, value, read, key, kept in zip(*(x.unbind(2) for x in parts), strict=True):
        updates = value - read @ state if delta else value
        outs.append(query @ state + scores @ updates)
        state = state * kept + key.mT @ updates
    return torch.cat(outs, 2).transpose(1, 2)


def _both_ways(bench, group, sizes, make_arrays, ours, plain, peer, directions=(False, True)):
    """The first array is the result's gradient. `peer` takes the arrays that `ours` does."""
    batch, tokens, heads, keys, values = sizes

    def row(trains):
        passes = functools.partial(with_passes, trains)
        return Row(
            title=f"{batch} x {tokens}, {heads} heads of {keys} by {values}",
            group=group + (", with gradients" if trains else ", forward"),
            make_arrays=make_arrays,
            call=passes(ours),
            reference=passes(plain, wide=True),
            baseline=Baseline("fla-core", passes(bench.size(peer, ours))),
            flop=(12 if trains else 4) * batch * tokens * heads * keys * values,
            bytes=(12 if trains else 4) * batch * tokens * heads * values,
            tolerance=0.06,
            row_norms=typical_norms,
        )

    return list(map(row, directions))


def _tokens(bench, sampler):
    tokens = 64 * sampler.log_uniform(16, 128)
    return bench.size((max(sampler.log_uniform(8192, 16384) // tokens, 1), tokens), (1, 80))


def _delta(bench, sampler, by_channel):
    (batch, tokens), heads, size = _tokens(bench, sampler), bench.size(sampler.choice([16, 32]), 2), bench.size(128, 16)

    def make_arrays():
        d_out, q, k, v = (bench.normal(batch, tokens, heads, size) for _ in range(4))
        g = logsigmoid(bench.normal(batch, tokens, heads, *[size] * by_channel, dtype=torch.float32) + 3)
        return d_out, normalize(q, dim=-1), normalize(k, dim=-1), v, g, bench.normal(batch, tokens, heads).sigmoid()

    def peer(*arrays):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.kda import chunk_kda

        return (chunk_kda if by_channel else chunk_gated_delta_rule)(*arrays)[0]

    return _both_ways(
        bench,
        "KDA" if by_channel else "Gated delta rule",
        (batch, tokens, heads, size, size),
        make_arrays,
        lambda *arrays: (ops.kda if by_channel else ops.gated_delta_rule)(*arrays)[0],
        lambda q, *rest: _chunked(q * size**-0.5, *rest, delta=True),
        peer,
    )


def delta_rule(bench, sampler):
    return _delta(bench, sampler, False)


def kda(bench, sampler):
    return _delta(bench, sampler, True)


def _scalar_gated(q, k, v, g, scale):
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_simple_gla(q, k, v, g, scale=scale)[0]


def mamba2(bench, sampler):
    """Mamba-2 of 370M to 2.7B, Codestral Mamba and Nemotron-H."""
    (batch, tokens), model = _tokens(bench, sampler), sampler.choice([(32, 1), (48, 1), (64, 1), (80, 1), (128, 8)])
    heads, groups, head_dim, state = bench.size((*model, 64, 128), (4, 2, 16, 16))

    def make_arrays():
        d_out, x, B, C = (
            bench.normal(batch, tokens, *size) for size in [(heads, head_dim)] * 2 + [(groups, state)] * 2
        )
        return d_out, x, bench.normal(batch, tokens, heads) - 3, -bench.normal(heads, dtype=torch.float32).exp(), B, C

    def prepare(x, dt, A, B, C):
        dt = softplus(dt.float())
        return *(y.repeat_interleave(heads // groups, 2) for y in (C, B)), (x * dt[..., None]).to(x.dtype), dt * A

    prepared = bench.compile(prepare)
    return _both_ways(
        bench,
        "Mamba-2",
        (batch, tokens, heads, state, head_dim),
        make_arrays,
        lambda *arrays: ops.mamba2(*arrays, dt_softplus=True),
        lambda x, dt, A, B, C: _chunked(C, B, x, softplus(dt) * A, softplus(dt), delta=False),
        lambda *arrays: _scalar_gated(*prepared(*arrays), 1.0),
    )


def mlstm(bench, sampler):
    """xLSTM's sizes. Queries and keys are mostly positive, so that the normalizer does not cancel."""
    (batch, tokens), model = _tokens(bench, sampler), sampler.choice([(8, 256, 512), (16, 128, 256), (32, 64, 128)])
    heads, keys, values = bench.size(model, (2, 64, 16))

    def make_arrays():
        d_out, q, k, v = (bench.normal(batch, tokens, heads, size) for size in (values, keys, keys, values))
        i, f = (bench.normal(batch, tokens, heads, dtype=torch.float32) + 3 for _ in range(2))
        return tuple(x.transpose(1, 2) for x in (d_out, q + 1, k + 1, v, i, f))

    def gates(i, f):
        sums = logsigmoid(f).double().cumsum(2)
        m = (sums + (i - sums).cummax(2).values.clamp(min=0)).float().detach()
        return m, logsigmoid(f) + pad(m, (1, -1)) - m, (i - m).exp()

    def weighted(v, beta):
        return (pad(pad(v, (0, 1), value=1), (0, 15)) * beta[..., None]).to(v.dtype).transpose(1, 2).contiguous()

    def normalized(sums, m):
        totals = sums[..., values].float().abs().maximum((-m).exp()) + 1e-6
        return (sums[..., :values] / totals[..., None]).to(sums.dtype)

    def through(attend, weigh, divide):
        def call(q, k, v, i, f):
            m, g, beta = gates(i, f)
            sums = attend(q.transpose(1, 2), k.transpose(1, 2), weigh(v, beta), g.mT, keys**-0.5)
            return divide(sums.transpose(1, 2), m)

        return call

    plain = through(lambda q, k, v, g, by: _chunked(q * by, k, v, g, torch.ones_like(g), False), weighted, normalized)
    peer = through(_scalar_gated, bench.compile(weighted), bench.compile(normalized))
    return _both_ways(bench, "mLSTM", (batch, tokens, heads, keys, values), make_arrays, ops.mlstm, plain, peer)


def drawn_rows(bench):
    return drawn(bench, delta_rule, kda, mamba2, mlstm)
