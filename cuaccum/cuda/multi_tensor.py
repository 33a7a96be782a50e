"""Launches the kernels that work on lists of loose arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cuaccum.arrays import FLOAT32, FLOAT64, Array
from cuaccum.backend import Scalar
from cuaccum.cuda.compiler import kernel
from cuaccum.cuda.device import Gpu
from cuaccum.tables import CHUNK, SPAN, Table

THREADS = 256
SPAN_CAPACITY = 120  # what fits in 4 KB of kernel parameters; longer lists take more launches
_FINGERPRINT_BLOCKS = 1024  # enough to fill a GPU, and few enough that their atomics cost nothing
_SPANS = np.dtype([("rows", SPAN, SPAN_CAPACITY), ("count", "i4")], align=True)


def _chunks_through(row: Table) -> int:
    return int(row["first_chunk"]) - (-int(row["size"]) // CHUNK)


def _batches(spans: Table) -> Iterator[tuple[tuple[int], Array]]:
    """The grid and the by-value table of each launch."""
    for start in range(0, len(spans), SPAN_CAPACITY):
        rows = spans[start : start + SPAN_CAPACITY]
        batch = np.zeros(1, _SPANS)
        batch["rows"][0, : len(rows)] = rows
        batch["count"] = len(rows)
        yield (_chunks_through(rows[-1]) - int(rows[0]["first_chunk"]),), batch


def _launch(filename: str, name: str, spans: Table, *args: object) -> None:
    for grid, batch in _batches(spans):
        kernel(filename, name, SPAN_CAPACITY=SPAN_CAPACITY)(grid, (THREADS,), (batch, *args))


def _by_value_or_pointer(scale: Scalar) -> tuple[Any, Array | None]:
    return (np.float32(scale), None) if isinstance(scale, float) else (np.float32(1), scale)


def accumulate(spans: Table, scale: Scalar) -> None:
    _launch("accumulate.cu", "accumulate", spans, *_by_value_or_pointer(scale))


def copy_unless(spans: Table, veto: Array) -> None:
    _launch("accumulate.cu", "copy_unless", spans, veto)


def fingerprint(spans: Table, stride: int, turn: Array, total: Array) -> None:
    total.fill(0)
    for (chunks,), batch in _batches(spans):
        blocks = min(-(-chunks // (THREADS // 32)), _FINGERPRINT_BLOCKS)
        kernel("fingerprint.cu", "fingerprint", SPAN_CAPACITY=SPAN_CAPACITY)(
            (blocks,), (THREADS,), (batch, np.int32(chunks), np.int32(stride), turn, total)
        )


def unscale(gpu: Gpu, spans: Table, loss_scale: Scalar) -> Array:
    found_inf = gpu.zeros((), np.dtype(bool))
    _launch("unscale.cu", "unscale", spans, *_by_value_or_pointer(loss_scale), found_inf)
    return found_inf


def norm(gpu: Gpu, spans: Table) -> Array:
    chunks = _chunks_through(spans[-1]) if len(spans) else 0
    sums, result = gpu.empty(chunks, FLOAT64), gpu.empty((), FLOAT32)
    _launch("norm.cu", "chunk_squares", spans, sums)
    finish = kernel("norm.cu", "finish_norm", SPAN_CAPACITY=SPAN_CAPACITY)
    finish((1,), (THREADS,), (sums, np.int32(chunks), result))
    return result
