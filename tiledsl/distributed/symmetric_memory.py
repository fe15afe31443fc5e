"""The adapter to torch's symmetric memory. That module is private, so no other imports it."""

from __future__ import annotations

import os
import socket
import weakref
from typing import Any

import torch
import torch.distributed as dist

from tiledsl.integrations.checks import argument_error
from tiledsl.ir.ranks import MAX_RANKS


class SymmetricMemory:
    def __init__(self, process_group: Any) -> None:
        self._process_group = weakref.ref(process_group or dist.group.WORLD)
        self.rank, self.size = dist.get_rank(self.process_group), dist.get_world_size(self.process_group)
        self._reaches: dict[torch.device, bool] = {}
        self._handles: list[Any] = []

    @property
    def process_group(self) -> Any:
        """It is not kept alive, since one whose threads outlast `destroy_process_group` can abort the exit."""
        if (found := self._process_group()) is None:
            raise argument_error("this group's process group has been destroyed")
        return found

    def _gathered(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.process_group)
        return values

    def reaches(self, like: Any) -> bool:
        """Whether all the ranks' GPUs share an NVLink domain. It is collective, the first time."""
        if not like.is_cuda or self.size > MAX_RANKS:
            return False
        if like.device not in self._reaches:
            with torch.cuda.device(like.device):
                uuids = [str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())]
                places = self._gathered((socket.gethostname(), uuids[like.device.index]))
                self._reaches[like.device] = all(self._gathered(are_linked(places, uuids)))
        return self._reaches[like.device]

    def zeros(self, like: Any, count: int) -> tuple[Any, ...]:
        """`count` bytes on every rank."""
        import torch.distributed._symmetric_memory as symmetric

        with torch.cuda.device(like.device), torch.inference_mode(False):
            own = symmetric.empty(count, dtype=torch.uint8, device=like.device).zero_()
            self._handles += [own, handle := symmetric.rendezvous(own, self.process_group)]
            torch.cuda.synchronize()
            self._gathered(None)  # No rank may write to another before that one has its zeros.
            offset = own.data_ptr() - handle.buffer_ptrs[self.rank]
            return tuple(handle.get_buffer(rank, (count,), torch.uint8, offset) for rank in range(self.size))


def are_linked(places: list[tuple[str, str]], visible: list[str]) -> bool:
    """Given each rank's host and GPU, and the GPUs that this process sees."""
    hosts, gpus = zip(*places, strict=True)
    if len(set(hosts)) > 1 or not set(gpus) <= set(visible):
        return False
    if len(set(gpus)) < len(gpus) and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
        return False
    numbers = set(map(visible.index, gpus))
    return len(numbers) == 1 or all(
        links[b] for a, links in enumerate(_nvlinks()) if a in numbers for b in numbers - {a}
    )


def _nvlinks() -> list[list[int]]:
    from torch._C._autograd import DeviceType
    from torch._C._distributed_c10d import _detect_dma_connectivity  # type: ignore[attr-defined, unused-ignore]

    return list(_detect_dma_connectivity(DeviceType.CUDA, "nvlink").matrix)
