"""Grad-add as one cuBLAS call for each term, and one launch of ours for all the biases."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from cuaccum.arrays import BFLOAT16, DTYPE_CODES, FLOAT16, FLOAT32, FLOAT64, Dtype, sum_dtype
from cuaccum.backend import Stream
from cuaccum.cuda.device import Gpu
from cuaccum.cuda.driver import relaxed_capture
from cuaccum.cuda.grad_add import launcher
from cuaccum.cuda.grad_add.kernels import COLUMNS
from cuaccum.cuda.grad_add.recipe import Blank, Recipe, filled
from cuaccum.cuda.grad_add.work import Job, Operand, Work, bias_alone, column_sums, is_16_bit

# Values of cudaDataType, by our dtype codes.
_DATA_TYPES = {
    DTYPE_CODES[dtype]: code
    for dtype, code in ((FLOAT32, 0), (FLOAT64, 1), (FLOAT16, 2), (BFLOAT16, 14))
}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # a math mode; without TF32, as the default is
_COMPUTE_32F, _COMPUTE_64F, _ANY_ALGORITHM = 68, 70, -1
_LARGEST = 2**31 - 1
_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype) for dtype in (FLOAT32, FLOAT64)}

_INT, _AT = ctypes.c_int, ctypes.c_void_p
_MATRIX = _AT, _INT, _INT
_SIGNATURES = {
    "cublasCreate_v2": [_AT],
    "cublasSetMathMode": [_AT, _INT],
    "cublasSetStream_v2": [_AT, _AT],
    "cublasSetWorkspace_v2": [_AT, _AT, ctypes.c_size_t],
    "cublasGemmEx": [_AT, *[_INT] * 5, _AT, *_MATRIX, *_MATRIX, _AT, *_MATRIX, _INT, _INT],
}


@cache
def _library() -> Any:
    """By address: CuPy's binding works only on CuPy's current stream, and not in a capture."""
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None
    for name, types in _SIGNATURES.items():
        getattr(library, name).argtypes = types
    return library


def _succeed(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status}")


@cache
def _idle_handles(device: int) -> list[int | None]:
    """Not CuPy's, whose modes other code changes. Any thread and stream may borrow one, so a
    capture finds the one that its warm-up made.
    """
    return []


def _new_handle() -> int | None:
    library, handle = _library(), ctypes.c_void_p()
    with relaxed_capture():  # it allocates
        _succeed(library.cublasCreate_v2(ctypes.byref(handle)))
    _succeed(library.cublasSetMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION))
    return handle.value


def _workspace_bytes(gpu: Gpu) -> int:
    """What cuBLAS recommends. Without one of ours it would allocate in a capture."""
    return (32 if gpu.arch >= 90 else 4) << 20


def _layout(operand: Operand, rows: int, columns: int, size: int) -> tuple[bool, int] | None:
    """Whether the rows are dense (else the columns are), and the leading dimension."""
    _, row_stride, column_stride = operand
    for by_rows, inner, length, outer in (
        (True, column_stride, columns, row_stride),
        (False, row_stride, rows, column_stride),
    ):
        if inner == size and not outer % size and length <= outer // size <= _LARGEST:
            return by_rows, outer // size
    return None


def obstacle(gpu: Gpu, work: Work) -> str | None:
    """Why cuBLAS cannot do this work, if it cannot."""
    if _library() is None:
        return "cuBLAS is not installed"
    if work.dtype == BFLOAT16 and gpu.arch < 80:
        return f"bfloat16 needs sm_80 or later, and {gpu.name} is sm_{gpu.arch}"
    size = work.dtype.itemsize
    for product in work.products:
        if len(product.terms) > 1 and is_16_bit(product.matrix):
            return "it would round a 16-bit accumulator once for each of its products"
        for left, right, rows in product.terms:
            if max(rows, product.p, product.q) > _LARGEST:
                return "its sizes must be below 2**31"
            if not (_layout(left, rows, product.p, size) and _layout(right, rows, product.q, size)):
                return "each input must be dense along one axis and go forwards along the other"
    return None


def launch(recipe: Recipe, work: Work) -> None:
    columns = list(work.biases)
    workspace = recipe.temporary(_workspace_bytes(recipe.gpu) if work.products else 0)
    for job in work.products:
        for term in range(len(job.terms)):
            _multiply(recipe, work.dtype, job, term, workspace)
        if not job.terms:  # an overwrite with no rows: sums of nothing are its zeros
            columns.append(column_sums([], job.p * job.q, job.matrix))
        if job.bias[0]:
            columns.append(bias_alone(job))
    launcher.launch(recipe, COLUMNS, work.dtype, columns)


def _multiply(recipe: Recipe, dtype: Dtype, job: Job, term: int, workspace: Blank) -> None:
    library, idle, room = _library(), _idle_handles(recipe.gpu.index), _workspace_bytes(recipe.gpu)
    scalars = _ZERO_AND_ONE[sum_dtype(dtype)]
    (left, right, rows), (matrix, matrix_code, overwrite) = job.terms[term], job.matrix
    one = scalars.ctypes.data + scalars.itemsize
    beta = scalars.ctypes.data if overwrite and not term else one
    left_by_rows, left_pitch = _layout(left, rows, job.p, dtype.itemsize) or (0, 0)
    right_by_rows, right_pitch = _layout(right, rows, job.q, dtype.itemsize) or (0, 0)
    inputs, output = _DATA_TYPES[DTYPE_CODES[dtype]], _DATA_TYPES[matrix_code]
    compute = _COMPUTE_64F if dtype == FLOAT64 else _COMPUTE_32F

    def step(stream: Stream, numbers: Sequence[int]) -> None:
        try:
            handle = idle.pop()
        except IndexError:
            handle = _new_handle()
        # In this order, as a stream's setting drops the workspace.
        status = library.cublasSetStream_v2(handle, stream.ptr)
        status = status or library.cublasSetWorkspace_v2(handle, filled(workspace, numbers), room)
        # cuBLAS is column-major, so it sees matrixᵀ [q, p] = rightᵀ·left.
        status = status or library.cublasGemmEx(
            handle,
            not right_by_rows, left_by_rows, job.q, job.p, filled(rows, numbers),
            one, filled(right[0], numbers), inputs, right_pitch,
            filled(left[0], numbers), inputs, left_pitch,
            beta, filled(matrix, numbers), output, job.q, compute, _ANY_ALGORITHM,
        )  # fmt: skip
        idle.append(handle)
        _succeed(status)

    recipe.steps.append(step)
