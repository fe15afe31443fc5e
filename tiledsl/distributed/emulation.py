"""Several ranks in one process."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tiledsl import ops
from tiledsl.distributed.groups import Group, Peers
from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.checks import argument_error, check_choice, check_integer
from tiledsl.ir.ranks import MAX_RANKS
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.runtime.arrays import aligned_bytes
from tiledsl.runtime.ranks import run_ranks


class _LocalMemory:
    """The first rank to ask makes each allocation for all."""

    def __init__(self, rank: int, size: int, made: list[Peers]) -> None:
        self.rank, self.size, self._made, self._taken = rank, size, made, 0

    def reaches(self, like: Tensor) -> bool:
        return True

    def zeros(self, like: Tensor, count: int) -> Peers:
        if self._taken == len(self._made):
            if getattr(like, "is_cuda", False):
                torch = sys.modules["torch"]
                self._made.append(tuple(like.new_zeros(count, dtype=torch.uint8) for _ in range(self.size)))
                torch.cuda.current_stream(like.device).synchronize()
            else:
                self._made.append(tuple(aligned_bytes(count, 0) for _ in range(self.size)))
        made, self._taken = self._made[self._taken], self._taken + 1
        if len(made[0]) != count:
            raise argument_error("the ranks ask for different amounts of memory, so their calls or shapes differ")
        return made


def local_groups(ranks: int, timeout: float = 600.0) -> list[Group]:
    """On a GPU, each needs a stream and SMs of its own, or one that waits could keep out the rank that it waits for."""
    groups, made = [object.__new__(Group) for _ in range(ranks)], list[Peers]()
    for rank, group in enumerate(groups):
        group._begin(_LocalMemory(rank, ranks, made), timeout)
    return groups


def emulate(function: Callable[[Group], Any], ranks: int, *, backend: str = "emulator", seed: int = 0) -> list[Any]:
    """Calls `function(group)` for each rank, on host arrays, and gives the results. The seed fixes how they interleave.

    `backend` and `seed` are given to the operations. A kernel of your own takes its own options.
    """
    _check(function, ranks, backend, seed)
    groups = local_groups(ranks)
    with ops.options(backend=backend, seed=seed):
        return run_ranks(lambda rank: function(groups[rank]), ranks, seed)


@errors_at_call_site
def _check(function: Any, ranks: Any, backend: Any, seed: Any) -> None:
    check_choice("backend", backend, ("interpreter", "scheduled", "emulator"))
    check_integer("seed", seed)
    if not 1 <= check_integer("ranks", ranks) <= MAX_RANKS:
        raise argument_error(f"`ranks` must be from 1 to {MAX_RANKS}, found {ranks}")
    if not callable(function):
        raise argument_error(f"`function` must be callable, found {type(function).__name__}")
