"""A group of ranks, and the memory that its operations share."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.checks import argument_error, check_array, check_dtype, check_number
from tiledsl.integrations.launching import launch
from tiledsl.ir.dtypes import DTYPES
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.semantics import numpy_dtype

Peers = tuple[Tensor, ...]
_LEAST_BYTES, _MOST_VIEWS = 1 << 16, 64


class Group:
    """The ranks of a torch process group, by default all. A rank that waits for `timeout` seconds fails."""

    @errors_at_call_site
    def __init__(self, process_group: Any = None, *, timeout: float = 600.0) -> None:
        dist = sys.modules.get("torch.distributed")
        if not (dist and dist.is_available() and dist.is_initialized()):
            raise argument_error("a group needs `torch.distributed.init_process_group` first, or else `emulate`")
        if not isinstance(process_group, dist.ProcessGroup | None):
            raise argument_error(f"a group needs a process group, found {type(process_group).__name__}")
        from tiledsl.distributed.symmetric_memory import SymmetricMemory

        self._begin(SymmetricMemory(process_group), timeout)

    def _begin(self, engine: Any, timeout: float) -> None:
        if not 0 < check_number("timeout", timeout) <= 1e9:
            raise argument_error(f"`timeout` must be above 0 and at most 1e9 seconds, found {timeout}")
        self._engine, self.timeout = engine, float(timeout)
        self.rank: int = engine.rank
        self.size: int = engine.size
        self._memory: dict[str, Peers] = {}
        self._views: dict[object, Peers] = {}
        self._device, self._stream = None, None

    @errors_at_call_site
    def zeros(self, like: Tensor, shape: int | Sequence[int], dtype: Any) -> Peers:
        """An array of zeros on each rank, for `tile.peers`, beside `like`. Every rank must call it.

        The memory lasts as long as the group.
        """
        check_array("like", like)
        sizes, found = tuple(np.atleast_1d(shape).tolist()), check_dtype("dtype", dtype, DTYPES)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise argument_error(f"`shape` must be positive integers, found {shape}")
        if not self._engine.reaches(like):
            raise argument_error("peer arrays need GPUs that share an NVLink domain")
        return _viewed(self._allocate(like, math.prod(sizes) * found.itemsize), sizes, found)

    def _allocate(self, like: Tensor, count: int) -> Peers:
        if getattr(like, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing():
            raise argument_error("a group cannot allocate while a graph is captured: make the call once beforehand")
        return tuple(self._engine.zeros(like, count))

    def _workspace(self, name: str, like: Tensor, shape: tuple[int, ...], dtype: tile.DType) -> Peers:
        """It grows by doubling. The engine keeps the smaller ones, which a captured graph may use."""
        if (key := (name, shape, dtype)) not in self._views:
            count = max(math.prod(shape) * dtype.itemsize, _LEAST_BYTES)
            if name not in self._memory or len(self._memory[name][0]) < count:
                self._memory[name], self._views = self._allocate(like, 1 << (count - 1).bit_length()), {}
            self._views = self._views if len(self._views) < _MOST_VIEWS else {}
            self._views[key] = _viewed(self._memory[name], shape, dtype)
        return self._views[key]

    def _launch(
        self, kernel: tile.Kernel, flags: int, inbox: tuple[int, ...], dtype: tile.DType, *args: Any, **sizes: int
    ) -> None:
        """Calls share the workspace, so one on another stream waits for the last."""
        if getattr(like := args[0], "is_cuda", False):
            cuda = sys.modules["torch"].cuda
            if (self._device or like.device) != like.device:
                raise argument_error(f"this group's memory is on {self._device}, and the tensors are on {like.device}")
            self._device, stream = like.device, cuda.current_stream(like.device)
            if not cuda.is_current_stream_capturing():
                if self._stream not in (None, stream):
                    stream.wait_stream(self._stream)
                self._stream = stream
        pads = self._workspace("pads", like, (1 + self.size + flags,), tile.int64)
        inboxes = self._workspace("inboxes", like, inbox, dtype)
        launch(kernel, self.rank, pads, inboxes, *args, timeout=self.timeout, **sizes)


def _viewed(memory: Peers, shape: Sequence[int], dtype: tile.DType) -> Peers:
    is_numpy = isinstance(memory[0], np.ndarray)
    kind = numpy_dtype(dtype) if is_numpy else getattr(sys.modules["torch"], dtype.name.rstrip("_"))
    return tuple(each[: math.prod(shape) * dtype.itemsize].view(kind).reshape(shape) for each in memory)
