"""DLPack imports, with what producers and NumPy refuse: tensors in autograd, and bfloat16."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np

HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
# Where DLTensor.dtype.code is, from the start of each kind of capsule's struct.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """A producer whose bfloat16 capsules say uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(
            _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]
        )
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UNSIGNED, True
        return capsule


def to_numpy(producer: Any) -> np.ndarray[Any, Any]:
    """Share the producer's memory. The view is writable only if the producer says that it is."""
    relabelled: Any = _Relabelled(producer)
    array = np.from_dlpack(relabelled)
    return array.view(ml_dtypes.bfloat16) if relabelled.was_bfloat16 else array


def share(consumer: Callable[[Any], Any], producer: Any) -> Any:
    """A tensor that needs a gradient refuses to be exported, but its detached twin does not."""
    try:
        return consumer(producer)
    except BufferError:
        if not hasattr(producer, "detach"):
            raise
    return consumer(producer.detach())


@contextmanager
def explaining(name: str, producer: Any) -> Iterator[None]:
    """Neither side of an exchange knows which argument it is refusing."""
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = f", of dtype {producer.dtype}," if hasattr(producer, "dtype") else ""
        raise TypeError(f"{name}{dtype} cannot be shared through DLPack: {error}") from error
