"""An exact top-k of each tensor's residual: the twin of raw_kernels/step_sparse.cu."""

from typing import Any

import numpy as np

from cuaccum.arrays import Array
from cuaccum.cpu.atomics import fetch_add
from cuaccum.cpu.jit import inlined, kernel
from cuaccum.cpu.memory import FLOAT32, load_fp32, pointer_to, store
from cuaccum.cpu.sharing import share, this_call
from cuaccum.tables import Table

_MAGNITUDE = 0x7FFFFFFF


@inlined
def _threshold(bits: Any, size: int, wanted: int, histogram: Array) -> tuple[int, int]:
    """The least key to take, and how many of its equals."""
    found, above = 0, 31
    for shift in 20, 10, 0:
        mask = (1 << above - shift) - 1
        histogram[:] = 0
        for i in range(size):
            key = bits[i] & _MAGNITUDE
            if key >> above == found >> above:
                histogram[key >> shift & mask] += 1
        digit = mask
        while histogram[digit] < wanted:
            wanted -= histogram[digit]
            digit -= 1
        found, above = found | digit << shift, shift
    return found, wanted


@kernel
def take_largest(
    team: int,
    segments: Any,
    coefficients: Any,
    slots: Array,
    pairs: Array,
    histograms: Array,
    cursor: Array,
) -> None:
    if team:
        share(team, this_call())
        return
    row = fetch_add(cursor, 0, 1)
    while row < len(segments):
        segment = segments[row]
        slot, end = slots[segment.tensor], slots[segment.tensor + 1]
        if slot < end and coefficients[segment.tensor].active:
            velocity = pointer_to(segment.state1, np.int32)
            residual = pointer_to(segment.state2, np.int32)
            least, ties = _threshold(residual, segment.size, end - slot, histograms[segment.tensor])
            for i in range(segment.size):
                key = residual[i] & _MAGNITUDE
                if key > least or (key == least and ties > 0):
                    pairs[slot, 0], pairs[slot, 1] = i, residual[i]
                    velocity[i] = residual[i] = 0
                    slot, ties = slot + 1, ties - (key == least)
        row = fetch_add(cursor, 0, 1)


@kernel
def apply_pairs(
    segments: Table, coefficients: Table, slots: Array, indexes: Array, values: Array
) -> None:
    """`indexes` and `values` are the pairs, as int32 and as fp32."""
    for row in range(len(segments)):
        segment = segments[row]
        h, master = coefficients[segment.tensor], pointer_to(segment.master, np.float32)
        rate = h.lr / np.float32(len(values))
        for rank in range(len(values) if h.active else 0):
            for slot in range(slots[segment.tensor], slots[segment.tensor + 1]):
                i = np.int64(indexes[rank, slot, 0])
                master[i] -= rate * values[rank, slot, 1]
                if segment.weight_dtype != FLOAT32:
                    value = load_fp32(np.int64(segment.master) + 4 * i, 1)
                    store(np.int64(segment.weight), segment.weight_dtype, i, 1, value)
