"""Tensors on the GPU. The fake driver's memory is the host's, so there CPU tensors pose as CUDA ones."""

import contextlib
import ctypes

import numpy as np
import pytest

from tiledsl.runtime import interop


def gpu_device(request, monkeypatch):
    """The `device` for torch's functions."""
    torch = pytest.importorskip("torch", reason="torch is not installed")
    if not (fake := getattr(request.config, "fake_driver", None)):
        if not torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")
        return "cuda"
    storages, address_of = {}, torch.Tensor.data_ptr

    def mapping(tensor):
        for start in [start for start, storage in storages.items() if storage.data_ptr() != start]:
            del storages[start], fake.allocations[start]
        with contextlib.suppress(RuntimeError):
            if (storage := tensor.untyped_storage()).data_ptr():
                memory = (ctypes.c_uint8 * len(storage)).from_address(storage.data_ptr())
                storages[storage.data_ptr()] = storage
                fake.allocations[storage.data_ptr()] = np.frombuffer(memory, np.uint8), 0
        return address_of(tensor)

    request.addfinalizer(lambda: [fake.allocations.pop(start) for start in storages])
    monkeypatch.setattr(torch.Tensor, "data_ptr", mapping)
    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setitem(interop._readers, kind, lambda t: interop._read_torch(t)._replace(device=0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0, raising=False)
    return "cpu"
