"""Copies part of an operand into strips of the lines that tiles.py multiplies."""

from typing import Any

from cuaccum.cpu.jit import inlined, subroutine
from cuaccum.cpu.lanes import LANES, Lanes, repeat
from cuaccum.cpu.memory import FLOAT32, load, load_pairs, prefetch, store_fp32
from cuaccum.cpu.tiles import LINE, pair, transpose_tile
from cuaccum.cpu.vectors import rows_per_line

_AHEAD = 8  # rows between a prefetch and its use


@inlined
def _line(unit: Any, row: int, second_row: int, dtype: int, column: int, count: int) -> Lanes:
    values = load(row, dtype, column, count)
    if rows_per_line(unit, dtype) == 1:
        return values
    return pair(values, load(second_row, dtype, column, count) if second_row else repeat(0))


@subroutine
def pack(
    unit: Any, target: int, strip: int, tile: int, source: Any, dtype: int, rows: int, columns: int
) -> None:
    """`source` has one dense axis. Strips are `strip` bytes apart, and padded with zeros."""
    start, row_stride, column_stride = source
    itemsize, per_line = 4 if dtype == FLOAT32 else 2, rows_per_line(unit, dtype)
    if column_stride == itemsize:
        rest = columns % LANES
        for row in range(0, rows, per_line):
            line, elements = target, start + row * row_stride
            second_row = elements + row_stride if row + 1 < rows else 0
            for column in range(0, columns - rest, LANES):
                prefetch(elements + _AHEAD * row_stride + column * itemsize)
                if per_line == 2:
                    prefetch(second_row + _AHEAD * row_stride + column * itemsize)
                store_fp32(line, LANES, _line(unit, elements, second_row, dtype, column, LANES))
                line += strip
            if rest:
                store_fp32(
                    line, LANES, _line(unit, elements, second_row, dtype, columns - rest, rest)
                )
            target += LINE
        return
    for column in range(0, columns, LANES):
        line = target
        for row in range(0, rows, LANES * per_line):
            count = min(LANES * per_line, rows - row)
            for i in range(LANES):
                values, elements = repeat(0), start + (column + i) * column_stride + row * itemsize
                if column + i < columns:
                    prefetch(elements + LANES * column_stride)
                    values = (
                        load_pairs(elements, count)
                        if per_line == 2
                        else load(elements, dtype, 0, count)
                    )
                store_fp32(tile + i * LINE, LANES, values)
            transpose_tile(line, tile)
            line += LANES * LINE
        target += strip
