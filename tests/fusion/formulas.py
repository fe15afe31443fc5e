"""Formulas that several tests share, and their references in NumPy."""

import math

import numpy as np

import tiledsl as tile


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@tile.formula
def attention(q, k, v, scale=0.25):
    i, j = tile.arange(q.shape[-2]), tile.arange(k.shape[-2])
    return tile.softmax(tile.where(i[:, None] >= j, q @ k.mT * scale, -math.inf)) @ v


def attention_in(xp, q, k, v, scale=0.25):
    """For NumPy, torch or JAX."""
    scores = xp.where(xp.arange(q.shape[-2])[:, None] >= xp.arange(k.shape[-2]), q @ k.mT * scale, -math.inf)
    weights = xp.exp(scores - scores.max())
    return weights / weights.sum(-1)[..., None] @ v


@tile.formula
def normalize(x, weight, eps=1e-6):
    return tile.rms_norm(x, weight, eps)


@tile.kernel
def normalize_rows(x, weight, out, eps: float = 1e-6):
    for m in tile.grid(x.shape[0]):
        row = x[m, :]
        out[m, :] = row * tile.rsqrt((row * row).mean() + eps) * weight[:]
