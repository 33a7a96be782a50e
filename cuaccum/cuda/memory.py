"""Allocators for CuPy, which `Gpu` chooses among."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import cupy

Allocator: TypeAlias = Callable[[int], Any]  # bytes -> a MemoryPointer


def pointer(address: int, size: int, owner: object, device: int) -> Any:
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, device), 0)


class GraphMemory:
    """A graph may replay at any time, so what its capture allocates never goes back to the pool.

    Later work in the same capture and stream uses it again.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._free: defaultdict[tuple[int, int], list[tuple[int, Any]]] = defaultdict(list)

    def allocator(self, capture: int, stream: int) -> Allocator:
        usual, free = cupy.cuda.get_allocator(), self._free[capture, stream]

        def allocate(size: int) -> Any:
            # A small result that lives long must not sit on a large block.
            fitting = [i for i, (room, _) in enumerate(free) if size <= room <= 2 * size]
            block = free.pop(fitting[0]) if fitting else (size, usual(size))
            return pointer(block[1].ptr, size, _Lease(block, free), self._device)

        return allocate


class _Lease:
    def __init__(self, block: tuple[int, Any], free: list[tuple[int, Any]]) -> None:
        self._block, self._free = block, free

    def __del__(self) -> None:
        self._free.append(self._block)
