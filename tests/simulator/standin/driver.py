"""The driver's functions that we call, as C functions that cuda.bindings finds by name."""

import ctypes
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p

from .machine import GLOBAL, RELAXED, current

SUCCESS, INVALID_VALUE, INVALID_CONTEXT, NOT_SUPPORTED = 0, 1, 201, 801


@ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_uint32, c_void_p, POINTER(c_uint64), POINTER(c_uint64),
    POINTER(c_uint32), POINTER(c_uint32), c_int, c_int, c_int, c_int,
)  # fmt: skip
def _encode_tiled(
    target, dtype, rank, address, dims, strides, box, steps, interleave, swizzle, promotion, fill
):
    from tests.simulator.ptx import encode_tensor_map

    if not current().thread.has_context:
        return INVALID_CONTEXT
    if int(current().arch) < 90:
        return NOT_SUPPORTED
    if not target or target % 64:
        return INVALID_VALUE
    try:
        encoded = encode_tensor_map(
            dtype, address or 0, dims[:rank], strides[: rank - 1], box[:rank], swizzle,
            steps[:rank], interleave, promotion, fill,
        )  # fmt: skip
    except ValueError:
        return INVALID_VALUE
    ctypes.memmove(target, encoded, len(encoded))
    return SUCCESS


@ctypes.CFUNCTYPE(c_int, POINTER(c_int))
def _exchange_capture_mode(mode):
    if not GLOBAL <= mode[0] <= RELAXED:
        return INVALID_VALUE
    thread = current().thread
    thread.capture_mode, mode[0] = mode[0], thread.capture_mode
    return SUCCESS


@ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_int), POINTER(c_uint64), *[c_void_p] * 3)
def _capture_info(stream, status, number, graph, dependencies, count):
    capture = current().timeline(stream or 0).capture
    status[0] = bool(capture)
    if capture:
        number[0] = capture.number
    return SUCCESS


@ctypes.CFUNCTYPE(c_int, POINTER(c_void_p))
def _get_context(context):
    thread = current().thread
    context[0] = 1 + thread.device if thread.has_context else None
    return SUCCESS


@ctypes.CFUNCTYPE(c_int, c_void_p)
def _set_context(context):
    thread = current().thread
    thread.device, thread.has_context = (context or 1) - 1, bool(context)
    return SUCCESS


# Each with the CUDA version that added it.
_FUNCTIONS = {
    b"cuTensorMapEncodeTiled": (_encode_tiled, 12000),
    b"cuThreadExchangeStreamCaptureMode": (_exchange_capture_mode, 10010),
    b"cuStreamGetCaptureInfo": (_capture_info, 11030),
    b"cuCtxGetCurrent": (_get_context, 4000),
    b"cuCtxSetCurrent": (_set_context, 4000),
}


@contextmanager
def swapped_in():
    from cuda.bindings import driver

    found = driver.CUdriverProcAddressQueryResult

    def cuGetProcAddress(symbol, cudaVersion, flags):
        if not isinstance(symbol, bytes):
            raise TypeError(f"expected bytes, {type(symbol).__name__} found")
        function, added_in = _FUNCTIONS.get(symbol, (None, 0))
        if function is None:
            address, result = 0, found.CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND
        elif cudaVersion < added_in:
            address, result = 0, found.CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
        else:
            address = ctypes.cast(function, c_void_p).value
            result = found.CU_GET_PROC_ADDRESS_SUCCESS
        return driver.CUresult.CUDA_SUCCESS, address, result

    real, driver.cuGetProcAddress = driver.cuGetProcAddress, cuGetProcAddress
    try:
        yield
    finally:
        driver.cuGetProcAddress = real
