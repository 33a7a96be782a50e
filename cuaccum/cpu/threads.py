"""Runs a kernel on several threads, which claim its work as they go.

A call never waits for a thread that has not started on it, so a busy machine slows a step only by
the time that it takes away. Unlike Numba's own pools, this one survives a fork and may be used from
several threads at once.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np

from cuaccum.arrays import address
from cuaccum.cpu import sharing
from cuaccum.cpu.jit import Jitted

_ELEMENTS_PER_THREAD = 1 << 15  # less work than this takes no longer than sharing it
WORTH_SHARING = 2 * _ELEMENTS_PER_THREAD
_FIRST_PROCESS = os.getpid()

_caller = threading.local()


@cache
def thread_count() -> int:
    """NUMBA_NUM_THREADS, else OMP_NUM_THREADS, else the cores that this process may use."""
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp.isdecimal() and "NUMBA_NUM_THREADS" not in os.environ:
        return max(1, int(openmp))
    count: int = numba.config.NUMBA_NUM_THREADS
    return count


def _entry_point(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Pool:
    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self.board = np.zeros(sharing.CELLS, np.int64)
        self._board_at = address(self.board)
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self.board[sharing.GIVE_WAY] = _entry_point(give_way)
        sharing.serve(np.ones_like(self.board))  # closed, so this only compiles it
        self._wakes: SimpleQueue[bool] = SimpleQueue()
        self._helpers = [
            threading.Thread(target=self._help, name="cuaccum", daemon=True)
            for _ in range(thread_count() - 1)
        ]
        for helper in self._helpers:
            helper.start()
        atexit.register(self._close)  # before Numba frees the code that they may be running

    def _help(self) -> None:
        while self._wakes.get():
            sharing.serve(self.board)

    def _close(self) -> None:
        self.board[sharing.CLOSED] = 1
        for _ in self._helpers:
            self._wakes.put(False)
        for helper in self._helpers:
            helper.join()

    def gather(self, helpers: int) -> int:
        for _ in range(sharing.enlist(self.board, helpers)):
            self._wakes.put(True)
        return self._board_at


@cache
def _pool(process: int) -> _Pool:
    """One per process id, as a forked child has none of its parent's threads."""
    return _Pool()


@cache
def _torchs_openmp() -> int:
    from cuaccum import torch_private

    library = ctypes.CDLL(torch_private.LIBRARY)
    return _entry_point(getattr(library, "GOMP_parallel", None))


@contextmanager
def on_torchs_threads() -> Iterator[None]:
    """Between its operations torch's threads spin on the cores, where ours would fight them."""
    before, size = getattr(_caller, "team", None), sys.modules["torch"].get_num_threads()
    # OpenMP hangs after a fork, and rebuilds its team when asked for another size.
    if os.getpid() == _FIRST_PROCESS and size <= thread_count() and _torchs_openmp():
        _caller.team = size
    try:
        yield
    finally:
        _caller.team = before


def workers_for(elements: int) -> int:
    return max(1, min(thread_count(), elements // _ELEMENTS_PER_THREAD))


def run(elements: int, kernel: Jitted, *args: object) -> None:
    """Call `kernel(0, *args)` here, and on as many more threads as `elements` of work can use."""
    if elements < WORTH_SHARING or thread_count() == 1:
        kernel(0, *args)
    elif team := getattr(_caller, "team", None):
        board = np.zeros(sharing.CELLS, np.int64)
        board[sharing.WANTED], board[sharing.OPENMP] = team, _torchs_openmp()
        kernel(address(board), *args)
    elif (pool := _pool(os.getpid())).in_use.locked():  # by another caller, with all the helpers
        kernel(0, *args)
    else:
        with pool.in_use:
            kernel(pool.gather(workers_for(elements) - 1), *args)
