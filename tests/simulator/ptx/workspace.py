"""The memory that the engine works in. It is reserved once, and used by one launch at a time."""

import mmap

import ml_dtypes
import numpy as np

from .engine import blocks, global_races, matrix, shared_races, state

MAX_SHARED_BYTES = 227 * 1024
MAX_WARPS = 32
_CLUSTER_BYTES = state.MAX_CLUSTER * MAX_SHARED_BYTES
_SIZES = {
    "warps": MAX_WARPS * state.WARP.itemsize,
    "barriers": (state.CLUSTER_BARRIER + 2) * state.BARRIER.itemsize,
    "mbarriers": state.MAX_MBARRIERS * state.MBARRIER.itemsize,
    "copies": MAX_WARPS * blocks.COPY_QUEUE_BYTES,
    "shared": _CLUSTER_BYTES,
    "shared_cells": _CLUSTER_BYTES * state.SHARED_CELL.itemsize,
    "shared_reads": (_CLUSTER_BYTES + 1) * (shared_races.UPDATERS + MAX_WARPS) * 8,
    "pages": global_races.PAGE_SLOTS * state.PAGE.itemsize,
    "page_cells": global_races.CELL_POOL_BYTES,
    "scratch": matrix.SCRATCH_BYTES,
    "widened": 2 * 65536 * 4,
}


def _reserve(size):
    """Zeros that take no memory until they are touched."""
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)


class Workspace:
    def __init__(self):
        self._areas = {name: _reserve(size) for name, size in _SIZES.items()}
        self._thread_memory = _reserve(1 << 20)
        halves = np.arange(65536, dtype=np.uint16)
        widened = self._areas["widened"].view(np.float32).reshape(2, -1)
        with np.errstate(invalid="ignore"):
            widened[0], widened[1] = halves.view(np.float16), halves.view(ml_dtypes.bfloat16)
        self.addresses = [self._areas[name].ctypes.data for name in state.WORKSPACE_FIELDS.split()]
        self.fields = np.zeros(state.MACHINE.itemsize // 8, np.int64)
        self.machine, self.address = self.fields.view(state.MACHINE)[0], self.fields.ctypes.data

    def thread_memory(self, size):
        if size > len(self._thread_memory):
            self._thread_memory = _reserve(2 * size)
        return self._thread_memory.ctypes.data
