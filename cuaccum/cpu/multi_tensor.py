"""Accumulate, norm and unscale over a table of spans."""

import math
from typing import Any

import numpy as np

from cuaccum.arrays import DTYPE_CODES, FLOAT32, Array
from cuaccum.cpu import threads
from cuaccum.cpu.atomics import fetch_add
from cuaccum.cpu.jit import Jitted, inlined, kernel
from cuaccum.cpu.lanes import add_squares, no_sums, repeat, total
from cuaccum.cpu.memory import load, look_ahead, pointer_to, rounded, store, swept
from cuaccum.cpu.sharing import share, this_call
from cuaccum.tables import CHUNK, Table, chunk_rows

CLAIM = 16  # chunks that a thread takes at a time
_FLOAT32 = DTYPE_CODES[FLOAT32]


@inlined
def claim(cursor: Array, chunks: int) -> tuple[int, int]:
    """The next range of chunks, empty when all are taken."""
    first = min(fetch_add(cursor, 0, CLAIM), chunks)
    return first, min(first + CLAIM, chunks)


@inlined
def chunk_range(row: Any, chunk: int) -> tuple[int, int]:
    start = (np.int64(chunk) - row.first_chunk) * CHUNK
    return start, min(start + CHUNK, row.size)


def over_chunks(body: Jitted) -> Jitted:
    """A kernel whose threads share out the calls `body(a table's row, one of its chunks, args)`."""

    def each(team: int, table: Table, rows: Array, args: Any, cursor: Array) -> None:
        if team:
            share(team, this_call())
            return
        first, last = claim(cursor, len(rows))
        while first < last:
            for chunk in range(first, last):
                body(table[rows[chunk]], chunk, args)
            first, last = claim(cursor, len(rows))

    each.__qualname__ = f"{body.__qualname__}_chunks"  # cached machine code is linked by name
    return kernel(each)


@swept
def _accumulate(carry: int, i: int, n: int, args: Any) -> int:
    target, target_dtype, source, source_dtype, overwrite, scale = args
    value = scale * load(source, source_dtype, i, n) if source else repeat(0)
    store(
        target, target_dtype, i, n, value if overwrite else load(target, target_dtype, i, n) + value
    )
    return carry


@swept
def sum_squares(sums: Any, i: int, n: int, args: Any) -> Any:
    source, dtype = args
    look_ahead(source, dtype, i, False)
    return add_squares(sums, load(source, dtype, i, n))


@swept
def _unscale(sums: Any, i: int, n: int, args: Any) -> Any:
    target, dtype, scale = args
    value = load(target, dtype, i, n) / scale
    store(target, dtype, i, n, value)
    return add_squares(sums, rounded(value, dtype))


@inlined
def _accumulate_span(span: Any, chunk: int, scale: float) -> None:
    start, stop = chunk_range(span, chunk)
    target, source = np.int64(span.target), np.int64(span.source)
    args = target, span.target_dtype, source, span.source_dtype, span.overwrite, scale
    _accumulate(0, start, stop, args)


@inlined
def _square_span(span: Any, chunk: int, sums: Array) -> None:
    start, stop = chunk_range(span, chunk)
    args = np.int64(span.source), span.source_dtype
    sums[chunk] = total(sum_squares(no_sums(), start, stop, args))


@inlined
def _unscale_span(span: Any, chunk: int, args: Any) -> None:
    (start, stop), (scale, flag) = chunk_range(span, chunk), args
    sums = _unscale(no_sums(), start, stop, (np.int64(span.target), span.target_dtype, scale))
    if not math.isfinite(total(sums)):
        flag[0] = True


@inlined
def _scramble(bits: Any, place: int) -> Any:
    """The twin of raw_kernels/fingerprint.cu's. Numba widens each result, so it is cut again."""
    x = np.uint32(np.uint32(bits ^ np.uint32(place * 0x9E3779B1)) * np.uint32(0x85EBCA6B))
    x = np.uint32(np.uint32(x ^ x >> 15) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ x >> 16)


@inlined
def _hash_span(span: Any, chunk: int, args: Any) -> None:
    (start, stop), (stride, turn, sums) = chunk_range(span, chunk), args
    gap = stride if span.size > CHUNK else 1
    wide, narrow = pointer_to(span.target, np.uint32), pointer_to(span.target, np.uint16)
    summed = 0
    for i in range(start + (turn - start) % gap, stop, gap):
        bits = wide[i] if span.target_dtype == _FLOAT32 else np.uint32(narrow[i])
        summed += _scramble(bits, np.int64(span.first_chunk) * CHUNK + i)
    sums[chunk] = summed


_accumulate_chunks, _square_chunks, _unscale_chunks, _hash_chunks = map(
    over_chunks, (_accumulate_span, _square_span, _unscale_span, _hash_span)
)


def _run(function: Jitted, spans: Table, rows: Array, args: object) -> None:
    threads.run(int(spans["size"].sum()), function, spans, rows, args, np.zeros(1, np.int64))


def accumulate(spans: Table, scale: float) -> None:
    _run(_accumulate_chunks, spans, chunk_rows(spans), np.float32(scale))


def fingerprint(spans: Table, stride: int, turn: int) -> int:
    rows = chunk_rows(spans)
    sums = np.empty(len(rows), np.int64)
    _run(_hash_chunks, spans, rows, (stride, turn, sums))
    return int(sums.sum()) % 2**32


def norm(spans: Table) -> Array:
    rows = chunk_rows(spans)
    sums = np.empty(len(rows))
    _run(_square_chunks, spans, rows, sums)
    with np.errstate(over="ignore"):
        return np.array(np.sqrt(sums.sum()), np.float32)


def unscale(spans: Table, loss_scale: float) -> Array:
    found_inf = np.zeros(1, bool)
    _run(_unscale_chunks, spans, chunk_rows(spans), (np.float32(loss_scale), found_inf))
    return found_inf.reshape(())
