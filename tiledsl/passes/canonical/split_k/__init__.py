"""Split-K: share each grid iteration among the blocks of a cluster, so that a small grid still fills the GPU.

The grid gains a last axis, along which clusters lie. Each block runs a part of a loop that only accumulates:

    for i, j in grid:                  for i, j, part in grid:
        for k in range(K):                 for k in this part of range(K):
            acc = dot(a, b, acc)   =>          acc = dot(a, b, acc)
        store(c[i, j], acc)                store(this part of c[i, j], cluster_reduce(acc, parts=blocks))

In a kernel without such a loop, each block instead holds a shard of the tiles' longest axis, as in a softmax over a row
too long for one block's registers. `cluster_reduce` goes through DSMEM in a fixed order, so results are deterministic.
`slices.py` splits a loop further, or without clusters, through a workspace.
"""

from tiledsl.passes.canonical.split_k.accumulation import accumulating_loop
from tiledsl.passes.canonical.split_k.choice import blocks_for_rows, split_k
from tiledsl.passes.canonical.split_k.overlap import overlap_cluster_reductions

__all__ = ["accumulating_loop", "blocks_for_rows", "overlap_cluster_reductions", "split_k"]
