"""The tensor maps through which the Hopper kernel reaches global memory."""

import ctypes
from functools import lru_cache, partial

import cupy

from cuaccum.arrays import BFLOAT16, FLOAT16, FLOAT32, Dtype
from cuaccum.cuda import driver
from cuaccum.cuda.device import Gpu
from cuaccum.cuda.grad_add.kernels import Capacity
from cuaccum.cuda.grad_add.recipe import MAP_WORDS, Argument, TensorMap
from cuaccum.cuda.grad_add.work import Job

_MAP_BYTES = 8 * MAP_WORDS
# Values of the driver's enums.
_DATA_TYPES = {FLOAT16: 6, FLOAT32: 7, BFLOAT16: 9}
_NO_INTERLEAVE, _SWIZZLE_128_BYTES, _PROMOTE_TO_256_BYTES, _FILL_WITH_ZEROS = 0, 3, 3, 0

_Sizes, _Box = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
_ENUM, _POINTER = ctypes.c_int, ctypes.c_void_p
_SIGNATURE = (_POINTER, _ENUM, ctypes.c_uint32, *[_POINTER] * 5, *[_ENUM] * 4)


def argument(
    gpu: Gpu, dtype: Dtype, capacity: Capacity, jobs: list[Job], heights: list[int]
) -> Argument:
    """The struct Maps of grad_add_wgmma.cu. `heights` are the rows of each job's matrix."""

    def of(dtype: Dtype, address: int, rows: int, columns: int, pitch: int) -> TensorMap:
        return TensorMap(partial(_encode, gpu.index, dtype, columns, pitch), address, rows)

    matrices, operands = [], []
    for job, height in zip(jobs, heights, strict=True):
        matrices.append(of(FLOAT32, job.matrix[0], height, job.q, 4 * job.q))
        for left, right, rows in job.terms:
            operands.append(of(dtype, left[0], rows, job.p, left[1]))
            operands.append(of(dtype, right[0], rows, job.q, right[1]))
    lengths = capacity.jobs * MAP_WORDS, 2 * capacity.terms * MAP_WORDS
    return Argument((matrices, lengths[0]), (operands, lengths[1]))


@lru_cache(maxsize=8192)  # a map is only a description, and allocators repeat their addresses
def _encode(device: int, dtype: Dtype, columns: int, pitch: int, address: int, rows: int) -> bytes:
    cupy.cuda.runtime.setDevice(device)  # the driver wants a context, and a new thread has none
    storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
    aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % _MAP_BYTES
    # Not through the wrapper in cuda.bindings, which gives the driver under-aligned storage.
    status = driver.function("cuTensorMapEncodeTiled", *_SIGNATURE)(
        aligned,
        _DATA_TYPES[dtype],
        2,
        address,
        _Sizes(columns, rows),
        _Sizes(pitch),
        _Box(32, 16) if dtype == FLOAT32 else _Box(64, 64),
        _Box(1, 1),
        _NO_INTERLEAVE,
        _SWIZZLE_128_BYTES,
        _PROMOTE_TO_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise RuntimeError(
            f"the NVIDIA driver refused a tensor map of {rows} x {columns} {dtype} at "
            f"{address:#x} with rows {pitch} bytes apart (status {status})"
        )
    return ctypes.string_at(aligned, _MAP_BYTES)
