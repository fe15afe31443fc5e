"""Splitting each iteration of the grid among the blocks of a cluster.

The grid gains a last axis, along which clusters lie. Either each block runs a share of a loop that only accumulates, as
a matrix product's does, or each holds a share of the longest axis of the tiles, as in a softmax over a long row. The
blocks meet in `cluster_reduce`, which combines in a fixed order, so results are repeatable.
"""

from tiledsl.passes.canonical.split_k.choice import blocks_for_rows, split_k

__all__ = ["blocks_for_rows", "split_k"]
