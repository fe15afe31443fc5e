"""The collective kernels. Each pushes tiles into its peers' inboxes, and sums what it gets in rank order."""

from __future__ import annotations

from typing import Any

import tiledsl as tile

Peers = tuple[tile.Array, ...]


def _sum_of_ranks(inbox: tile.Array, rank: Any, ranks: int, *index: Any) -> Any:
    dtype = tile.float32 if inbox.dtype in (tile.float16, tile.bfloat16) else inbox.dtype
    total = inbox[rank, 0, *index].astype(dtype)
    for source in range(1, ranks):
        total += inbox[rank, source, *index].astype(dtype)
    return total


@tile.function
def _product(a: tile.Array, b: tile.Array, m: Any, n: Any, BK: int) -> Any:
    acc = tile.zeros((m.size, n.size), tile.float32)
    for k in tile.tiles(b.shape[0], BK):
        acc += a[m, k] @ b[k, n]
    return acc


@tile.kernel
def one_shot_all_reduce(
    rank: int,
    pads: Peers,
    inboxes: Peers,
    x: tile.Array,
    out: tile.Array,
    timeout: tile.Const[float],
    B: tile.Const[int],
) -> None:
    """Every rank gets every other's `x`, and sums them all."""
    inbox, ranks, (size,) = tile.peers(inboxes, scratch=True), len(inboxes), x.shape
    flags = tile.flags(rank, pads, (tile.cdiv(size, B), ranks), timeout)
    for t in tile.grid(tile.tiles(size, B)):
        own = x[t]
        for step in range(ranks):
            inbox[(rank + step) % ranks, rank, t] = own
        tile.signal(flags, t.number, rank)
    for t in tile.grid(tile.tiles(size, B)):
        tile.wait_for(flags, t.number)
        out[t] = _sum_of_ranks(inbox, rank, ranks, t)


@tile.kernel
def two_shot_all_reduce(
    rank: int,
    pads: Peers,
    inboxes: Peers,
    x: tile.Array,
    out: tile.Array,
    timeout: tile.Const[float],
    B: tile.Const[int],
) -> None:
    """A reduce-scatter and an all-gather, which send less. The ranks own the tiles in turn."""
    inbox, ranks, (size,) = tile.peers(inboxes, scratch=True), len(inboxes), x.shape
    rounds = tile.cdiv(size, ranks * B)
    flags = tile.flags(rank, pads, (2, rounds, ranks), timeout)
    for i, owner in tile.grid(rounds, ranks):
        inbox[owner, rank, tile.span(i * B, B)] = x[tile.span((i * ranks + owner) * B, B)]
        tile.signal(flags[owner], 0, i, rank)
    for i in tile.grid(rounds):
        tile.wait_for(flags, 0, i)
        total = _sum_of_ranks(inbox, rank, ranks, tile.span(i * B, B))
        for step in range(ranks):
            inbox[(rank + step) % ranks, ranks + rank, tile.span(i * B, B)] = total
        tile.signal(flags, 1, i, rank)
    for i, owner in tile.grid(rounds, ranks):
        tile.wait_for(flags, 1, i, owner)
        out[tile.span((i * ranks + owner) * B, B)] = inbox[rank, ranks + owner, tile.span(i * B, B)]


@tile.kernel
def all_gather_gemm(
    rank: int,
    pads: Peers,
    inboxes: Peers,
    a: tile.Array,
    b: tile.Array,
    out: tile.Array,
    gathered: tile.Array | None,
    timeout: tile.Const[float],
    BM: tile.Const[int],
    BN: tile.Const[int],
    BK: tile.Const[int],
) -> None:
    """`out[r] = a @ b`, with the `a` of rank `r`. A rank's rows travel while it multiplies them itself."""
    inbox, ranks, (M, K), N = tile.peers(inboxes, scratch=True), len(inboxes), a.shape, b.shape[1]
    senders = tile.cdiv(N, BN)
    flags = tile.flags(rank, pads, (ranks, tile.cdiv(M, BM), senders), timeout)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        for start in range(n.number * BK, K, senders * BK):  # The tiles of a row share the sending.
            rows = a[m, tile.span(start, BK, K)]
            for step in range(1, ranks):
                inbox[(rank + step) % ranks, rank, m, tile.span(start, BK, K)] = rows
        product = _product(a, b, m, n, BK)
        tile.signal(flags, rank, m.number, n.number)
        out[rank, m, n] = product
    for step, m, n in tile.grid(ranks - 1, tile.tiles(M, BM), tile.tiles(N, BN)):
        source = (rank + 1 + step) % ranks
        tile.wait_for(flags, source, m.number)
        out[source, m, n] = _product(inbox.sub[rank].sub[source], b, m, n, BK)
    if gathered is not None:
        for source, m, k in tile.grid(ranks, tile.tiles(M, BM), tile.tiles(K, BK)):
            tile.wait_for(flags, source, m.number)
            gathered[source, m, k] = a[m, k] if source == rank else inbox[rank, source, m, k]


@tile.kernel
def gemm_reduce_scatter(
    rank: int,
    pads: Peers,
    inboxes: Peers,
    a: tile.Array,
    b: tile.Array,
    out: tile.Array,
    timeout: tile.Const[float],
    BM: tile.Const[int],
    BN: tile.Const[int],
    BK: tile.Const[int],
) -> None:
    """`out` is the sum over ranks of `a[rank] @ b`. Each tile travels to its owner while the next is computed."""
    inbox, ranks, (M, N) = tile.peers(inboxes, scratch=True), len(inboxes), out.shape
    flags = tile.flags(rank, pads, (tile.cdiv(M, BM), tile.cdiv(N, BN), ranks), timeout)
    for step, m, n in tile.grid(ranks, tile.tiles(M, BM), tile.tiles(N, BN)):
        owner = (rank + 1 + step) % ranks
        inbox[owner, rank, m, n] = _product(a.sub[owner], b, m, n, BK)
        tile.signal(flags[owner], m.number, n.number, rank)
    for m, n in tile.grid(tile.tiles(M, 16), tile.tiles(N, BN)):
        tile.wait_for(flags, m.start // BM, n.number)
        out[m, n] = _sum_of_ranks(inbox, rank, ranks, m, n)
