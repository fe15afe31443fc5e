"""Calls of each operation on small whole numbers, whose results are exact. Each takes a group and checks its share."""

import ml_dtypes
import numpy as np

from tests.faults.views import integers
from tiledsl import distributed

BF16 = ml_dtypes.bfloat16


def all_reduce(ranks, size=5000, dtype=BF16, seed=0):
    """Each gives the arguments of every rank, and every rank's result."""
    x = integers((ranks, size), dtype, seed=seed)
    return [(each,) for each in x], [x.astype(float).sum(0)] * ranks


def all_gather_matmul(ranks, size=(140, 72, 264), dtype=BF16, seed=0):
    a, b = integers((ranks, *size[:2]), dtype, 1, seed), integers((ranks, *size[1:]), dtype, 1, seed)
    return list(zip(a, b, strict=True)), np.concatenate(a).astype(float) @ b.astype(float)


def matmul_reduce_scatter(ranks, size=(140, 72, 264), dtype=BF16, seed=0):
    a, b = integers((ranks, ranks * size[0], size[1]), dtype, 1, seed), integers((ranks, *size[1:]), dtype, 1, seed)
    return list(zip(a, b, strict=True)), np.split((a.astype(float) @ b.astype(float)).sum(0), ranks)


PROBLEMS = {each.__name__: each for each in (all_reduce, all_gather_matmul, matmul_reduce_scatter)}


def check(name, group, place=np.asarray, fetch=np.asarray, **sizes):
    arguments, results = PROBLEMS[name](group.size, **sizes)
    found = fetch(getattr(distributed, name)(*map(place, arguments[group.rank]), group))
    np.testing.assert_array_equal(found.astype(float), results[group.rank])
