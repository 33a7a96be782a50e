"""Launches an embedding's gradient."""

from cuaccum.arrays import DTYPE_CODES, Array
from cuaccum.cuda.compiler import kernel
from cuaccum.cuda.device import Gpu

_THREADS, _TILE = 256, 256  # as in tiles.cuh
_WARPS_PER_MULTIPROCESSOR = 32  # enough to hide latency; each one more reads the indexes again


def add_rows(gpu: Gpu, table: Array, indexes: Array, rows: Array, skip: int) -> None:
    if not rows.size or not table.size:
        return
    tiles = -(-table.shape[1] // _TILE)
    wanted = min(len(table), len(rows), gpu.multiprocessors * _WARPS_PER_MULTIPROCESSOR // tiles)
    parts = 1 << max(wanted.bit_length() - 1, 0)
    strides = (stride // table.itemsize for stride in table.strides)
    kernel("scatter_rows.cu", "scatter_rows", ROW_DTYPE=DTYPE_CODES[rows.dtype])(
        (-(-parts * tiles // (_THREADS // 32)),),
        (_THREADS,),
        (table, *table.shape, *strides, indexes, rows, len(indexes), skip, parts),
    )
