"""The seed of a random operation. It stays on the device, so that each replay of a CUDA graph draws anew."""

from __future__ import annotations

import sys

from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.checks import INDICES, argument_error, check_array
from tiledsl.integrations.symbolic_tensors import SymbolicTensor, UntraceableError
from tiledsl.runtime.interop import is_tensor


def seed_for(seed: Tensor | None, beside: Tensor) -> Tensor:
    """`seed`, or else the next number of torch's generator."""
    if seed is not None:
        check_array("seed", seed, INDICES, (1,), beside)
        return seed
    if isinstance(beside, SymbolicTensor):
        raise UntraceableError
    if not is_tensor(beside):
        raise argument_error("`seed` must be given: only torch's tensors have a generator to draw one from")
    torch = sys.modules["torch"]
    return torch.randint(2**62, (1,), device=beside.device)
