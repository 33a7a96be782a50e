"""libcublas, as cuda.pathfinder finds it and ctypes loads it. Arguments really pass through C."""

import ctypes
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_size_t, c_void_p
from types import SimpleNamespace
from unittest import mock

from . import cublas
from .machine import current

_PATH = "/simulated/libcublas.so.13"
_MATRIX = c_void_p, c_int, c_int


def _create(handle):
    handle[0] = cublas.create()


# With the types of cublas_api.h.
FUNCTIONS = {
    "cublasCreate_v2": (_create, POINTER(c_void_p)),
    "cublasSetMathMode": (cublas.setMathMode, c_void_p, c_int),
    "cublasSetStream_v2": (cublas.set_stream, c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (cublas.set_workspace, c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (
        cublas.gemm, c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX,
        c_int, c_int,
    ),
}  # fmt: skip


class _Function:
    """Returns cuBLAS's status. The simulator's own errors, which C would swallow, are raised."""

    def __init__(self, body, *types):
        self.argtypes, self._body, self._prototype = None, body, ctypes.CFUNCTYPE(c_int, *types)

    def __call__(self, *arguments):
        raised = []

        def guarded(*values):
            try:
                self._body(*values)
            except cublas.CUBLASError as error:
                return error.status
            except BaseException as error:
                raised.append(error)
            return 0

        callback = self._prototype(guarded)
        status = ctypes.cast(callback, ctypes.CFUNCTYPE(c_int, *self.argtypes))(*arguments)
        if raised:
            raise raised[0]
        return status


@contextmanager
def swapped_in():
    from cuda import pathfinder

    real_find, real_load = pathfinder.load_nvidia_dynamic_lib, ctypes.CDLL

    def find(name):
        if name != "cublas":
            return real_find(name)
        if not current().has_cublas:
            raise pathfinder.DynamicLibNotFoundError("this simulator has cublas=False")
        return SimpleNamespace(abs_path=_PATH)

    def load(path, *args, **options):
        if path != _PATH:
            return real_load(path, *args, **options)
        return SimpleNamespace(**{name: _Function(*row) for name, row in FUNCTIONS.items()})

    with (
        mock.patch.object(pathfinder, "load_nvidia_dynamic_lib", find),
        mock.patch.object(ctypes, "CDLL", load),
    ):
        yield
