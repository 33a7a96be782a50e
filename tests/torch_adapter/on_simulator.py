"""Runs the adapter's CUDA path on the simulator, with torch's own operations on the CPU.

A simulated GPU's memory is host memory. So a CPU tensor that is shown to the simulator, and said to
be on cuda:0, goes through all of cuaccum's CUDA code and the PTX that ships.
"""

import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import torch

from cuaccum import arrays, torch_private
from cuaccum.grads.products import PLANS
from tests.simulator.standin import Hazard


def _show(sim, storage):
    """Make a torch storage an allocation of the simulator's, until it is freed."""
    start, size = storage.data_ptr(), storage.nbytes()
    with suppress(Hazard):
        return size and sim.find(start, size)
    layout = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 3}
    allocation = sim.heap.adopt(np.asarray(SimpleNamespace(__array_interface__=layout)))
    weakref.finalize(storage, sim.heap.release, allocation)


def install(sim, monkeypatch):
    PLANS.clear()  # those of the CPU
    real_view, real_address = arrays._view_tensor, torch.Tensor.data_ptr
    real_import, cuda = torch.from_dlpack, sim.xp.cuda

    def data_ptr(tensor):
        _show(sim, tensor.untyped_storage())
        return real_address(tensor)

    def view(name, tensor, _):
        writable, tensor = not tensor.is_neg(), tensor.detach().resolve_neg()
        host = real_view(name, tensor, torch)._replace(writable=writable)
        shape, dtype, strides = host.array.shape, host.array.dtype, host.array.strides
        if not tensor.numel():
            return host._replace(array=sim.xp.empty(shape, dtype), device=0)
        size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
        memory = cuda.UnownedMemory(tensor.data_ptr(), size, tensor, 0)
        array = sim.xp.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0), strides)
        return host._replace(array=array, device=0)

    def from_dlpack(array):
        if not isinstance(array, sim.xp.ndarray):
            return real_import(array)
        tensor = torch.from_numpy(array._host)
        weakref.finalize(tensor.untyped_storage(), id, array)  # which keeps the array alive
        return tensor

    def allocate(size, _device):
        if not size:
            return torch.empty(0, dtype=torch.uint8)
        memory = cuda.Memory(size)
        tensor = torch.from_numpy(sim.find(memory.ptr, size)[1][:])
        weakref.finalize(tensor.untyped_storage(), id, memory)
        return tensor

    default = SimpleNamespace(__cuda_stream__=lambda: (0, 0))
    monkeypatch.setattr(arrays, "_view_tensor", view)
    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: default)
    monkeypatch.setattr(torch_private, "raw_stream", lambda device: 0)
    monkeypatch.setattr(torch_private, "allocate", allocate)
