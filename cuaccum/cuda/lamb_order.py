"""The order of step_cached.cu, and whether a step takes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from cuaccum.arrays import FLOAT64, Array, address
from cuaccum.cuda import tuned
from cuaccum.cuda.device import Gpu
from cuaccum.rules import RULES, Rule
from cuaccum.tables import CHUNK

ORDERS = PASSES, CACHED = "passes", "cached"
_PIECES = 4  # in a chunk
_KEPT_BYTES = 12  # of each element, from the first pass to the second


def shape_class(chunks: Sequence[int] | Array) -> str:
    """Of tensors with so many chunks. It goes by the one that holds the median element."""
    ordered = np.sort(chunks)
    median = int(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)])
    return f"Lamb tensors={CHUNK << (median - 1).bit_length()}"


@contextmanager
def pinned(gpu: Gpu, order: str) -> Iterator[None]:
    """Steps that are first taken inside have this order, whatever was tuned."""
    gpu.lamb_order = order
    try:
        yield
    finally:
        gpu.lamb_order = None


class CachedOrder:
    def __init__(self, gpu: Gpu, tensor_chunks: Array) -> None:
        # A multiprocessor is served by one half of L2, and the other may hold copies.
        budget, chunks = gpu.l2_bytes // 2 // (_KEPT_BYTES * CHUNK), int(tensor_chunks[-1])
        cuts = [0]
        for start, end in pairwise(tensor_chunks.tolist()):
            if end - cuts[-1] > budget and end - start > 1:  # a bias is not worth a run
                cuts.append(start)
        runs = np.array([*pairwise([*cuts, chunks])], np.int32)
        self.blocks = 2 * _PIECES * chunks
        self._arrays = (
            gpu.empty((chunks, 2), runs.dtype),
            gpu.empty(len(tensor_chunks), runs.dtype),
            gpu.empty((_PIECES * chunks, 2), FLOAT64),
        )
        gpu.upload(self._arrays[0], np.repeat(runs, runs[:, 1] - runs[:, 0], axis=0))
        self._struct = np.void(np.array([*map(address, self._arrays)], np.uint64).tobytes())

    def restarted(self) -> np.void:
        """The struct Order, with its counters at zero."""
        self._arrays[1].fill(0)
        return self._struct


def chosen(gpu: Gpu, rule: Rule, tensor_chunks: Array) -> CachedOrder | None:
    """Only where it was measured to win, which is for LAMB with fp32 state."""
    if rule != RULES["Lamb"] or not tensor_chunks[-1]:
        return None
    ranking = tuned.rankings(gpu.name).get(shape_class(np.diff(tensor_chunks)), [PASSES])
    return CachedOrder(gpu, tensor_chunks) if (gpu.lamb_order or ranking[0]) == CACHED else None
