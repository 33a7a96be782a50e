"""The stand-in's pieces under CuPy's names, and their swap into sys.modules."""

import inspect
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from . import cublas, errors, kernels, nccl, pointers, routines, runtime, streams, ufuncs
from .array import ndarray

_FROM_NUMPY = """
    bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    dtype finfo iinfo inf nan pi newaxis
"""


def _pick(module, names):
    return {name: getattr(module, name) for name in names.split()}


def _constants(module, prefix):
    return {name: value for name, value in vars(module).items() if name.startswith(prefix)}


_ROUTINES = {
    name: function
    for name, function in inspect.getmembers(routines, inspect.isfunction)
    if function.__module__ == routines.__name__ and not name.startswith("_")
}

# Module -> name -> object: all that the stand-in offers.
OFFERED = {
    "cupy": {
        **_pick(np, _FROM_NUMPY),
        **_ROUTINES,
        **ufuncs.UFUNCS,
        "__version__": "14.2.0",
        "ndarray": ndarray,
        "matmul": ufuncs.matmul,
        "RawModule": kernels.RawModule,
        "is_available": runtime.is_available,
    },
    "cupy.cuda": {
        **_pick(runtime, "Device get_device_id is_available"),
        **_pick(pointers, "Memory MemoryPointer UnownedMemory alloc get_allocator using_allocator"),
        **_pick(streams, "Event Graph Stream get_current_stream get_elapsed_time"),
    },
    "cupy.cuda.compiler": _pick(errors, "CompileException"),
    "cupy.cuda.device": {
        **_pick(runtime, "Device get_compute_capability get_device_id"),
        **_pick(cublas, "get_cublas_handle"),
    },
    "cupy.cuda.driver": _pick(errors, "CUDADriverError"),
    "cupy.cuda.runtime": {
        **_constants(runtime, ("CUDA_R_", "streamCaptureMode")),
        **_pick(runtime, "getDevice getDeviceCount getDeviceProperties setDevice memGetInfo"),
        **_pick(runtime, "deviceSynchronize streamIsCapturing is_hip"),
        **_pick(runtime, "driverGetVersion runtimeGetVersion"),
        **_pick(errors, "CUDARuntimeError"),
    },
    "cupy.cuda.nccl": {
        **_constants(nccl, "NCCL_"),
        **_pick(nccl, "available get_unique_id NcclCommunicator NcclError"),
    },
    "cupyx": _pick(pointers, "empty_pinned"),
    "cupyx.scipy": {},
    "cupyx.scipy.special": _pick(ufuncs, "erf"),
}
# Not in sys.modules: as in CuPy, it is an attribute of cupy.cuda that loads the library when read.
CUBLAS = {
    **_constants(cublas, "CUBLAS_"),
    **_pick(cublas, "CUBLASError create destroy gemmEx"),
    **_pick(cublas, "getMathMode setMathMode getPointerMode setPointerMode"),
}


def _module(name, members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    return module


def _build():
    """Fresh modules, so that what one test patches does not reach the next."""
    modules = {name: _module(name, members) for name, members in OFFERED.items()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    library = _module("cupy_backends.cuda.libs.cublas", CUBLAS)

    def load_lazily(name):
        if name != "cublas":
            raise AttributeError(f"module 'cupy.cuda' has no attribute {name!r} on the simulator")
        cublas.require()
        return library

    modules["cupy.cuda"].__getattr__ = load_lazily
    return modules


def _take_out():
    """Removes and returns CuPy and all that was imported against it."""
    packages = ("cupy.", "cupyx.", "cuaccum.cuda.")
    names = [name for name in list(sys.modules) if name.startswith("cu")]
    if "cuaccum" in sys.modules:
        vars(sys.modules["cuaccum"]).pop("cuda", None)
    if products := sys.modules.get("cuaccum.grads.products"):
        products.PLANS.clear()  # they hold back ends
    return {name: sys.modules.pop(name) for name in names if f"{name}.".startswith(packages)}


@contextmanager
def swapped_in():
    """Yields the stand-in's `cupy`. The CUDA back end is imported afresh on its next use."""
    outer, modules = _take_out(), _build()
    sys.modules.update(modules)
    try:
        yield modules["cupy"]
    finally:
        if device := sys.modules.get("cuaccum.cuda.device"):
            device.USED_STREAMS.clear()  # or a finalizer would use them on the next simulator
        _take_out()
        sys.modules.update(outer)
        if "cuaccum.cuda" in outer:
            sys.modules["cuaccum"].cuda = outer["cuaccum.cuda"]
