"""Triton twins of the kernels in `sparse`."""

import torch
import triton
import triton.language as tl


def _blocks(*pairs):
    return [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in pairs]


@triton.autotune(_blocks((64, 4), (64, 8), (32, 4), (32, 8), (16, 4), (128, 8)), key=["N"])
@triton.jit
def _sage(starts, neighbours, x, w_self, w_neighbours, out, N, F: tl.constexpr, BLOCK: tl.constexpr):
    n, f = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, F)
    first = tl.load(starts + n, n < N, 0)
    degree = tl.load(starts + n + 1, n < N, 0) - first
    total = tl.zeros((BLOCK, F), tl.float32)
    for j in tl.range(tl.max(degree), loop_unroll_factor=2):
        ids = tl.load(neighbours + first + j, j < degree, 0)
        total += tl.load(x + ids[:, None] * F + f, (j < degree)[:, None], 0)
    mean = (total * (1 / tl.maximum(degree, 1))[:, None]).to(x.dtype.element_ty)
    acc = tl.dot(mean, tl.load(w_neighbours + f[:, None] * F + f))
    acc = tl.dot(tl.load(x + n[:, None] * F + f, n[:, None] < N, 0), tl.load(w_self + f[:, None] * F + f), acc)
    tl.store(out + n[:, None] * F + f, tl.maximum(acc, 0), n[:, None] < N)


def sage(starts, neighbours, x, w_self, w_neighbours):
    (N, F), out = x.shape, torch.empty_like(x)
    _sage[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](starts, neighbours, x, w_self, w_neighbours, out, N, F)
    return out


@triton.autotune(_blocks((16, 1), (8, 1), (32, 1), (16, 2), (32, 2), (32, 4)), key=["H", "D"])
@triton.jit
def _gat(
    starts, neighbours, source_scores, target_scores, x, out, H: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr
):
    node, h = tl.program_id(0), tl.arange(0, H)
    feature = h[:, None] * D + tl.arange(0, D)
    own = tl.load(target_scores + node * H + h)
    top, total, acc = tl.full((H,), float("-inf"), tl.float32), tl.zeros((H,), tl.float32), tl.zeros((H, D), tl.float32)
    stop = tl.load(starts + node + 1)
    for start in range(tl.load(starts + node), stop, BLOCK):
        e = start + tl.arange(0, BLOCK)
        live = e < stop
        ids = tl.load(neighbours + e, live, 0)
        features = tl.load(x + ids[:, None, None] * (H * D) + feature[None], live[:, None, None], 0)
        scores = tl.load(source_scores + ids[:, None] * H + h, live[:, None], float("-inf")) + own
        scores = tl.maximum(scores, 0.2 * scores)
        new_top = tl.maximum(top, tl.max(scores, 0))
        p, alpha = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * alpha + tl.sum(p, 0)
        acc = acc * alpha[:, None] + tl.sum(p[:, :, None] * features, 0)
        top = new_top
    tl.store(out + node * (H * D) + feature, acc / total[:, None])


def gat(starts, neighbours, source_scores, target_scores, x):
    (N, H, D), out = x.shape, torch.empty_like(x)
    _gat[(N,)](starts, neighbours, source_scores, target_scores, x, out, H, D)
    return out


@triton.autotune(_blocks((32, 4), (16, 2), (16, 4), (32, 2), (64, 4), (64, 8), (128, 8)), key=["E"])
@triton.jit
def _sddmm(sources, targets, u, v, out, E, F: tl.constexpr, BLOCK: tl.constexpr):
    e, f = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, F)
    a = tl.load(u + tl.load(sources + e, e < E, 0)[:, None] * F + f).to(tl.float32)
    b = tl.load(v + tl.load(targets + e, e < E, 0)[:, None] * F + f).to(tl.float32)
    tl.store(out + e, tl.sum(a * b, 1), e < E)


def sddmm(sources, targets, u, v):
    E = len(sources)
    out = u.new_empty(E, dtype=torch.float32)
    _sddmm[lambda meta: (triton.cdiv(E, meta["BLOCK"]),)](sources, targets, u, v, out, E, u.shape[1])
    return out


@triton.autotune(
    [
        triton.Config({"BLOCK": block, "PARTS": parts}, num_warps=w, num_stages=s)
        for block, parts, w, s in [
            (64, 16, 4, 3),
            (64, 32, 4, 3),
            (64, 64, 4, 1),
            (32, 32, 4, 3),
            (128, 16, 8, 3),
            (128, 32, 8, 2),
        ]
    ],
    key=["F"],
    reset_to_zero=["out"],
)
@triton.jit
def _rgcn(starts, sources, targets, norms, x, w, out, F: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    relation, f = tl.program_id(1), tl.arange(0, F)
    weight = tl.load(w + (relation * F + f[:, None]) * F + f)
    stop = tl.load(starts + relation + 1)
    for start in range(tl.load(starts + relation) + tl.program_id(0) * BLOCK, stop, PARTS * BLOCK):
        e = start + tl.arange(0, BLOCK)
        live = e < stop
        messages = tl.dot(tl.load(x + tl.load(sources + e, live, 0)[:, None] * F + f), weight)
        messages *= tl.load(norms + e, live, 0)[:, None]
        tl.atomic_add(out + tl.load(targets + e, live, 0)[:, None] * F + f, messages, live[:, None], sem="relaxed")


def rgcn(starts, sources, targets, norms, x, w):
    out = norms.new_zeros(x.shape)
    _rgcn[lambda meta: (meta["PARTS"], len(w))](starts, sources, targets, norms, x, w, out, x.shape[1])
    return out
