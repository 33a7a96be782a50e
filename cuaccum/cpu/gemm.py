"""`matrix += Σ leftᵀ·right` and the bias's column sums, in fp32.

Threads claim blocks of the matrix. For each panel of rows, a thread packs its columns of both
operands into strips 16 wide, and multiplies every pair of strips. An element is summed in the same
order whichever block it falls in, so its bits do not depend on the number of threads.

BLAS would need fp32 copies of the inputs, and its threads spin while they wait for each other,
which makes it several times slower on a busy machine.
"""

import threading
from array import array
from collections.abc import Sequence
from functools import lru_cache
from struct import Struct
from typing import Any

import numpy as np

from cuaccum.arrays import BFLOAT16, DTYPE_CODES, Dtype, address
from cuaccum.backend import Backend
from cuaccum.cpu import amx, threads
from cuaccum.cpu.atomics import fetch_add
from cuaccum.cpu.convert import convert_run
from cuaccum.cpu.jit import inlined, kernel
from cuaccum.cpu.lanes import LANES, repeat
from cuaccum.cpu.memory import FLOAT32, load_fp32, pointer_to
from cuaccum.cpu.packing import pack
from cuaccum.cpu.sharing import share, this_call
from cuaccum.cpu.tiles import LINE, SPAN, unpair
from cuaccum.cpu.vectors import Vectors, add_line, multiply, rows_per_line
from cuaccum.tables import OUTPUT_NUMBERS, TERM_NUMBERS, GradAdd

PANEL = 256  # lines that are summed in registers before the sum is added to the matrix
_BLOCK = 1 << 16  # elements of a packed operand that stay in the second-level cache
_AMX_BLOCK = 1 << 18  # its processors have 2 MB of that, and packing costs it relatively more
_WORTH_BALANCING = 1 << 19  # work for each thread, from which it gets two blocks
_MAX_WIDTH = 1024
_MAX_HEIGHT = 512
_SLACK = LANES + 1  # lines after a strip: a transposed tile may overrun, and strips must not alias

_LEFT_BYTES = 4 * _MAX_HEIGHT * (PANEL + _SLACK)
_RIGHT_BYTES = 4 * (_AMX_BLOCK + _MAX_WIDTH * _SLACK)
_SUMS_BYTES = 4 * _MAX_HEIGHT * (_MAX_WIDTH + LANES)  # a 16-bit block, until it is rounded
_ROOM_BYTES = 4 * amx.TILE  # for a unit's own use, and for packing
_WORKSPACE_BYTES = _ROOM_BYTES + _LEFT_BYTES + _RIGHT_BYTES + _SUMS_BYTES
_LEFT, _RIGHT = 0, 1
_JOB_HEADER, _CALL_HEADER = 6, 5 + OUTPUT_NUMBERS  # the words before the terms' own


@inlined
def _rows(call: Any, term: int) -> Any:
    return call[_CALL_HEADER + TERM_NUMBERS * term]


@inlined
def _corner(job: Any, call: Any, term: int, side: int, row: int, column: int) -> Any:
    start, at = call[_CALL_HEADER + TERM_NUMBERS * term + 1 + side], _JOB_HEADER + 4 * term
    row_stride, column_stride = job[at + 2 * side], job[at + 2 * side + 1]
    return start + row * row_stride + column * column_stride, row_stride, column_stride


@inlined
def _add_column_sums(
    out: int, packed: int, strip: int, depth: int, columns: int, overwrite: bool, paired: bool
) -> None:
    for column in range(0, columns, LANES):
        sums = repeat(0)
        for row in range(depth):
            line = load_fp32(packed + row * LINE, LANES)
            first, second = unpair(line)
            sums = sums + (first + second if paired else line)
        add_line(out + 4 * column, min(LANES, columns - column), sums, overwrite)
        packed += strip


@inlined
def add_blocks(unit: Vectors, job_at: int, call_at: int) -> None:
    job, call = pointer_to(job_at, np.int64), pointer_to(call_at, np.int64)
    dtype, matrix_dtype, bias_of_left, height, width = job[0], job[1], job[2], job[3], job[4]
    workspaces, block_height, block_width = call[2], call[3], call[4]
    matrix, overwrite_matrix, bias, overwrite_bias = call[5], call[6] != 0, call[7], call[8] != 0
    per_line, all_lines = rows_per_line(unit, dtype), 0
    for term in range(job[5]):
        all_lines += -(-_rows(call, term) // per_line)
    paired = per_line == 2
    tile = workspaces + fetch_add(call, 1, 1) * _WORKSPACE_BYTES
    left = tile + _ROOM_BYTES
    right, strip = left + _LEFT_BYTES, (min(PANEL, all_lines) + _SLACK) * LINE
    across = (width + block_width - 1) // block_width
    while True:
        index = fetch_add(call, 0, 1)
        top, side = index // across * block_height, index % across * block_width
        if top >= max(height, 1):
            return
        tall, wide = min(block_height, height - top), min(block_width, width - side)
        block = matrix + 4 * (top * width + side), 4 * width, tall, wide
        narrow, sums = matrix + 2 * (top * width + side), right + _RIGHT_BYTES
        if matrix_dtype != FLOAT32:
            block = sums, (wide // LANES + 1) * LINE, tall, wide
            for row in range(0 if overwrite_matrix else tall):
                convert_run(
                    sums + row * block[1], FLOAT32, narrow + 2 * row * width, matrix_dtype, 0, wide
                )
        term = taken = 0
        for done in range(0, all_lines, PANEL):
            depth, filled = min(PANEL, all_lines - done), 0
            while filled < depth:  # short terms share a panel
                rows, at = (
                    min((depth - filled) * per_line, _rows(call, term) - taken),
                    filled * LINE,
                )
                source = _corner(job, call, term, _LEFT, taken, top)
                pack(unit, left + at, strip, tile, source, dtype, rows, tall)
                source = _corner(job, call, term, _RIGHT, taken, side)
                pack(unit, right + at, strip, tile, source, dtype, rows, wide)
                filled, taken = filled - (-rows // per_line), taken + rows
                if taken == _rows(call, term):
                    term, taken = term + 1, 0
            if bias and (side if bias_of_left else top) == 0:
                first, packed, count = (top, left, tall) if bias_of_left else (side, right, wide)
                fresh = overwrite_bias and done == 0
                _add_column_sums(bias + 4 * first, packed, strip, depth, count, fresh, paired)
            how = overwrite_matrix and done == 0, paired
            multiply(unit, block, (left, right, strip), tile, depth, how)
        for row in range(0 if matrix_dtype == FLOAT32 else tall):
            convert_run(
                narrow + 2 * row * width, matrix_dtype, sums + row * block[1], FLOAT32, 0, wide
            )


_VECTORS, _AMX = Vectors(), amx.Amx()


@kernel
def on_vectors(team: int, job_at: int, call_at: int) -> None:
    if team:
        share(team, this_call())
        return
    add_blocks(_VECTORS, job_at, call_at)


@kernel
def on_amx(team: int, job_at: int, call_at: int) -> None:
    """A kernel of its own, as a cached one outlives the process that Linux allowed to use AMX."""
    if team:
        share(team, this_call())
        return
    add_blocks(_AMX, job_at, call_at)


class _Workspaces(threading.local):
    """Room for every thread that may help this one. Pages that are never used cost nothing."""

    def __init__(self) -> None:
        self._memory = np.empty(threads.thread_count() * _WORKSPACE_BYTES + LINE, np.uint8)
        self.start = address(self._memory) + -address(self._memory) % LINE


_workspaces = _Workspaces()


def _block_shape(rows: int, height: int, width: int, fewest: int, block: int) -> tuple[int, int]:
    """As large as the cache allows, but so that there are at least `fewest` blocks."""
    limits = _MAX_HEIGHT, min(_MAX_WIDTH, block // min(PANEL, rows))
    tall, wide = -(-height // LANES) or 1, -(-width // (SPAN * LANES))  # in tiles, and in spans
    down, across = -(-tall // (limits[0] // LANES)), -(-wide // (limits[1] // (SPAN * LANES)))
    while down * across < fewest and (down < tall or across < wide):
        if across >= wide or (down < tall and tall * across > SPAN * wide * down):
            down *= 2
        else:
            across *= 2
    return -(-tall // down) * LANES, -(-wide // across) * SPAN * LANES


@lru_cache(4096)
def _division(rows: int, height: int, width: int, block: int) -> tuple[int, int, int]:
    """The work, in a step's elements of about 32 multiply-adds each, and the blocks' shape."""
    work = (rows + LANES) * (height + LANES) * width // 32
    workers = threads.workers_for(work)
    spare = workers > 1 and work > _WORTH_BALANCING * workers  # each further block is packed anew
    return work, *_block_shape(rows, height, width, workers * (1 + spare), block)


class Gemm:
    """A job whose operands each have a dense axis, and whose bias is fp32."""

    def __init__(self, backend: Backend, dtype: Dtype, job: GradAdd, with_no_rows: Any) -> None:
        self._backend, self._with_no_rows = backend, with_no_rows
        self._height, self._width = 0 if job.matrix is None else job.p, job.q
        has_tiles = dtype == BFLOAT16 and job.matrix is not None and amx.is_usable()
        self._kernel, self._block = (on_amx, _AMX_BLOCK) if has_tiles else (on_vectors, _BLOCK)
        dtypes = DTYPE_CODES[dtype], FLOAT32 if job.matrix is None else DTYPE_CODES[job.matrix]
        header = *dtypes, job.bias_of_left, self._height, self._width, len(job.terms)
        self._job = array("q", (*header, *(stride for term in job.terms for stride in term)))
        self._job_at = self._job.buffer_info()[0]
        # A call starts with two counters, at zero.
        self._pack = Struct(f"16x{_CALL_HEADER - 2 + TERM_NUMBERS * len(job.terms)}q").pack

    def launch(self, stream: None, numbers: Sequence[int]) -> None:
        rows = sum(numbers[OUTPUT_NUMBERS::TERM_NUMBERS])
        if not rows:
            self._with_no_rows(stream, numbers)
            return
        work, tall, wide = _division(rows, self._height, self._width, self._block)
        call = array("q", self._pack(_workspaces.start, tall, wide, *numbers))
        if work < threads.WORTH_SHARING:
            self._kernel(0, self._job_at, call.buffer_info()[0])
            return
        with self._backend.activated():
            threads.run(work, self._kernel, self._job_at, call.buffer_info()[0])
