"""cuBLAS's gemmEx, with the checks of its documentation. c_cublas.py has its C interface."""

import ctypes
from dataclasses import dataclass
from operator import index

import ml_dtypes
import numpy as np

from . import runtime
from .errors import Hazard
from .heap import Use
from .machine import Done, Work, current

CUBLAS_OP_N = 0
CUBLAS_OP_T = 1
CUBLAS_OP_C = 2
CUBLAS_POINTER_MODE_HOST = 0
CUBLAS_POINTER_MODE_DEVICE = 1
CUBLAS_DEFAULT_MATH = 0
CUBLAS_TENSOR_OP_MATH = 1
CUBLAS_GEMM_DEFAULT = -1
CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99
CUBLAS_COMPUTE_16F = 64
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_32F_PEDANTIC = 69
CUBLAS_COMPUTE_64F = 70
CUBLAS_COMPUTE_64F_PEDANTIC = 71

_STATUS = {1: "NOT_INITIALIZED", 7: "INVALID_VALUE", 8: "ARCH_MISMATCH", 15: "NOT_SUPPORTED"}
_NOT_INITIALIZED, _INVALID_VALUE, _ARCH_MISMATCH, _NOT_SUPPORTED = _STATUS
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_F16, _BF16 = runtime.CUDA_R_16F, runtime.CUDA_R_16BF
_F32, _F64 = runtime.CUDA_R_32F, runtime.CUDA_R_64F
_DTYPES = {_F16: np.float16, _BF16: ml_dtypes.bfloat16, _F32: np.float32, _F64: np.float64}
_IN_FLOAT32 = (
    np.float32,
    {(_F16, _F16), (_BF16, _BF16), (_F16, _F32), (_BF16, _F32), (_F32, _F32)},
)
_IN_FLOAT64 = (np.float64, {(_F64, _F64)})
# Compute type -> (the dtype of alpha, beta and the sums, the allowed types of (A and B, C)).
_COMPUTE_TYPES = {
    CUBLAS_COMPUTE_16F: (np.float16, {(_F16, _F16)}),
    CUBLAS_COMPUTE_32F: _IN_FLOAT32,
    CUBLAS_COMPUTE_32F_PEDANTIC: _IN_FLOAT32,
    CUBLAS_COMPUTE_64F: _IN_FLOAT64,
    CUBLAS_COMPUTE_64F_PEDANTIC: _IN_FLOAT64,
}


class CUBLASError(RuntimeError):
    def __init__(self, status, reason=""):
        self.status = status
        super().__init__(f"CUBLAS_STATUS_{_STATUS[status]}: {reason}")


@dataclass
class _Handle:
    device: int
    pointer_mode: int = CUBLAS_POINTER_MODE_HOST
    math_mode: int = CUBLAS_DEFAULT_MATH
    stream: int = 0
    workspace: tuple[int, int] | None = None


def require():
    if not current().has_cublas:
        raise ImportError('Failure finding "libcublasLt.so.13": this simulator has cublas=False')


def refuse_capture():
    if current().timeline().capture:
        raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")


def _state(handle):
    state = current().cublas_handles.get(handle)
    if state is None:
        raise CUBLASError(_NOT_INITIALIZED, f"there is no handle {handle}")
    return state


def create():
    machine = current()
    with machine.lock:
        machine.refuse_in_strict_capture("cublasCreate")
        handle = len(machine.cublas_handles) + 1
        machine.cublas_handles[handle] = _Handle(runtime.getDevice())
    return handle


def destroy(handle):
    _state(handle)
    current().cublas_handles[handle] = None


def get_cublas_handle():
    require()
    handles, device = current().thread.cublas_handles, runtime.getDevice()
    if device not in handles:
        handles[device] = create()
    return handles[device]


def getPointerMode(handle):
    return _state(handle).pointer_mode


def setPointerMode(handle, mode):
    if mode not in (CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE):
        raise CUBLASError(_INVALID_VALUE, f"pointer mode {mode}")
    _state(handle).pointer_mode = mode


def getMathMode(handle):
    return _state(handle).math_mode


def setMathMode(handle, mode):
    if mode & ~_DISALLOW_REDUCED_PRECISION_REDUCTION not in range(4):
        raise CUBLASError(_INVALID_VALUE, f"math mode {mode}")
    _state(handle).math_mode = mode


def _matrix(ptr, dtype, rows, columns, leading, uses, writes=False):
    """A column-major matrix in device memory."""
    dtype = np.dtype(dtype)
    if rows * columns == 0:
        return np.empty((rows, columns), dtype)
    if ptr % dtype.itemsize:
        raise CUBLASError(_INVALID_VALUE, f"{ptr:#x} is misaligned for {dtype}")
    allocation, memory = current().find(ptr, ((columns - 1) * leading + rows) * dtype.itemsize)
    if allocation.device != runtime.getDevice():
        raise Hazard(f"gemmEx is given memory of device {allocation.device}, which is not current")
    view = np.ndarray((rows, columns), dtype, memory, 0, (dtype.itemsize, leading * dtype.itemsize))
    uses.append(Use(allocation, view, writes, view.nbytes))
    return view


def _scalar(ptr, dtype, state, uses):
    if state.pointer_mode == CUBLAS_POINTER_MODE_DEVICE:
        return _matrix(ptr, dtype, 1, 1, 1, uses)[0, 0]
    if not ptr:
        raise CUBLASError(_INVALID_VALUE, "alpha or beta is null")
    return np.frombuffer(ctypes.string_at(ptr, np.dtype(dtype).itemsize), dtype)[0]


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    if any(not -(2**31) <= index(size) < 2**31 for size in (m, n, k, lda, ldb, ldc)):
        raise OverflowError("value too large to convert to int")
    refuse_capture()
    set_stream(handle, current().timeline().ptr)  # CuPy does so in every call
    gemm(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
        computeType, algo,
    )  # fmt: skip


def set_stream(handle, stream):
    state = _state(handle)
    state.stream, state.workspace = stream or 0, None


def set_workspace(handle, address, size):
    if address % 256:
        raise CUBLASError(_INVALID_VALUE, "a workspace must start on a multiple of 256 bytes")
    _state(handle).workspace = address, size


def gemm(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    state = _state(handle)
    workspace = state.workspace
    if current().timeline(state.stream).capture and not workspace:
        raise Hazard("cuBLAS allocates in a capture, as it has been given no workspace")
    if state.device != runtime.getDevice():
        raise Hazard(f"the cuBLAS handle is of device {state.device}, which is not current")
    if not {transa, transb} <= {CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C} or min(m, n, k) < 0:
        raise CUBLASError(_INVALID_VALUE, "a bad operation or a negative size")
    if algo not in (CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP):
        raise CUBLASError(_NOT_SUPPORTED, f"algorithm {algo}")
    a_shape = (m, k) if transa == CUBLAS_OP_N else (k, m)
    b_shape = (k, n) if transb == CUBLAS_OP_N else (n, k)
    for name, leading, rows in (
        ("lda", lda, a_shape[0]),
        ("ldb", ldb, b_shape[0]),
        ("ldc", ldc, m),
    ):
        if leading < max(1, rows):
            raise CUBLASError(_INVALID_VALUE, f"{name} is {leading}, under {max(1, rows)}")
    sum_dtype, allowed = _COMPUTE_TYPES.get(computeType, (None, ()))
    if Atype != Btype or (Atype, Ctype) not in allowed:
        raise CUBLASError(_NOT_SUPPORTED, f"types {Atype}, {Btype}, {Ctype} in {computeType}")
    if Atype == _BF16 and int(current().arch) < 80:
        raise CUBLASError(_ARCH_MISMATCH, "bfloat16 needs sm_80")

    narrow = np.dtype(_DTYPES[Ctype]).itemsize < np.dtype(sum_dtype).itemsize
    if narrow and not state.math_mode & _DISALLOW_REDUCED_PRECISION_REDUCTION:
        raise Hazard("in this math mode cuBLAS may round partial sums to the 16-bit output's type")

    def run(timeline):
        uses = []
        if workspace:
            allocation, scratch = current().find(*workspace)
            scratch[:256] = 0x5A
            uses.append(Use(allocation, scratch, True, 0))
        a = _matrix(A, _DTYPES[Atype], *a_shape, lda, uses).astype(sum_dtype)
        b = _matrix(B, _DTYPES[Btype], *b_shape, ldb, uses).astype(sum_dtype)
        c = _matrix(C, _DTYPES[Ctype], m, n, ldc, uses, writes=True)
        product = (a if transa == CUBLAS_OP_N else a.T) @ (b if transb == CUBLAS_OP_N else b.T)
        result = _scalar(alpha, sum_dtype, state, uses) * product
        if kept := _scalar(beta, sum_dtype, state, uses):  # with beta 0, C may hold NaN
            result += kept * _matrix(C, c.dtype, m, n, ldc, uses).astype(sum_dtype)
        c[...] = result
        return Done(uses, "array_operations", "gemmEx")

    if m and n:
        current().submit(Work("gemmEx", run), state.stream)
