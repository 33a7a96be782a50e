"""An embedding's gradient. One thread adds all of a table row's terms, in their order."""

from typing import Any

import numpy as np

from cuaccum.arrays import DTYPE_CODES, Array, address
from cuaccum.cpu import threads
from cuaccum.cpu.atomics import fetch_add
from cuaccum.cpu.jit import kernel
from cuaccum.cpu.memory import load, load_fp32, store_fp32, swept
from cuaccum.cpu.sharing import share, this_call


@swept
def _add_row(carry: int, i: int, n: int, args: Any) -> int:
    target, source, dtype = args
    store_fp32(target + 4 * i, n, load_fp32(target + 4 * i, n) + load(source, dtype, i, n))
    return carry


@kernel
def _add_parts(team: int, indexes: Array, args: Any, cursor: Array) -> None:
    if team:
        share(team, this_call())
        return
    table, height, width, down, across, rows, row_bytes, dtype, skip, parts = args
    part = fetch_add(cursor, 0, 1)
    while part < parts:
        for i in range(len(indexes)):
            index = indexes[i]
            if index & (parts - 1) != part or index == skip or not 0 <= index < height:
                continue
            target, source = table + index * down, rows + i * row_bytes
            if across == 4:
                _add_row(0, 0, width, (target, source, dtype))
            else:
                for column in range(width):
                    at = target + column * across
                    store_fp32(at, 1, load_fp32(at, 1) + load(source, dtype, column, 1))
        part = fetch_add(cursor, 0, 1)


def add_rows(table: Array, indexes: Array, rows: Array, skip: int) -> None:
    # Several for each thread, as some rows are far more common than others.
    parts = 1 << (4 * (threads.workers_for(rows.size) - 1)).bit_length()
    source = address(rows), rows.shape[1] * rows.itemsize, DTYPE_CODES[rows.dtype]
    args = address(table), *table.shape, *table.strides, *source, skip, parts
    threads.run(rows.size, _add_parts, indexes, args, np.zeros(1, np.int64))
