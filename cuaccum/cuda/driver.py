"""Driver functions that CuPy does not offer."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy

_CUDA_12 = 12000
_RELAXED = 2  # a CUstreamCaptureMode


@cache
def function(name: str, *argument_types: Any) -> Callable[..., int]:
    """Called by its address, so that we choose how its arguments are stored. Returns a status."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError(
            f"this call needs cuda-bindings: install cuaccum's cuda12 or cuda13 extra ({error})"
        ) from error

    status, address, _ = driver.cuGetProcAddress(name.encode(), _CUDA_12, 0)
    if status or not address:
        raise RuntimeError(f"the NVIDIA driver has no {name} (status {status})")
    return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(int(address))


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate and query events, which would ruin a strict capture like torch's."""
    exchange = function("cuThreadExchangeStreamCaptureMode", ctypes.POINTER(ctypes.c_int))
    mode = ctypes.c_int(_RELAXED)
    if status := exchange(mode):
        raise RuntimeError(f"the NVIDIA driver refused to relax stream capture (status {status})")
    try:
        yield
    finally:
        exchange(mode)


def capture_id(stream: int) -> int:
    """Of the capture that the stream is in. No other in the process has the same."""
    state, number = ctypes.c_int(), ctypes.c_uint64()
    ask = function("cuStreamGetCaptureInfo", *[ctypes.c_void_p] * 6)
    if status := ask(stream, ctypes.byref(state), ctypes.byref(number), None, None, None):
        raise RuntimeError(f"the NVIDIA driver cannot name the current capture (status {status})")
    return number.value


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Unlike CuPy's `Device`, it does not go back to a device that the thread has never used.

    That would make a context there, which takes hundreds of megabytes.
    """
    runtime = cupy.cuda.runtime
    if (previous := runtime.getDevice()) == index:
        yield
        return
    context = ctypes.c_void_p()
    function("cuCtxGetCurrent", ctypes.c_void_p)(ctypes.byref(context))
    runtime.setDevice(index)
    try:
        yield
    finally:
        if not context:
            function("cuCtxSetCurrent", ctypes.c_void_p)(None)
        if runtime.getDevice() != previous:
            runtime.setDevice(previous)
