"""What a cached plan needs to know of an array, read without making a view of it.

An outline is (address, leading shape, form). Arrays of one form pass the same checks, whatever
their addresses and leading shapes. A form starts with the strides, or None if C-contiguous.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from cuaccum.arrays import address

Outline: TypeAlias = tuple[int, list[int], tuple[Hashable, ...]]


def _of_numpy(array: Any) -> Outline:
    *lead, columns = array.shape
    flags = array.flags
    strides = None if flags.c_contiguous else array.strides
    return address(array), lead, (strides, columns, array.dtype, flags.writeable, flags.aligned)


def _of_cupy(array: Any) -> Outline:
    *lead, columns = array.shape
    strides, memory = None if array.flags.c_contiguous else array.strides, array.data
    return memory.ptr, lead, (strides, columns, array.dtype, memory.device_id)


def _of_tensor(tensor: Any) -> Outline:
    *lead, columns = tensor.shape
    start = tensor.data_ptr()
    if start <= 8 * tensor.storage_offset() or tensor.is_neg():  # it may have been freed
        raise ValueError
    strides = None if tensor.is_contiguous() else tensor.stride()
    return start, lead, (strides, columns, tensor.dtype, tensor.device, start % 8)


def _unknown(value: object) -> Outline:
    raise TypeError


class _Readers(dict[type, Callable[[Any], Outline]]):
    def __missing__(self, kind: type) -> Callable[[Any], Outline]:
        cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
        if cupy and kind is cupy.ndarray:
            self[kind] = _of_cupy
        elif torch and issubclass(kind, torch.Tensor):
            plain = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
            self[kind] = _of_tensor if plain else _unknown
        else:
            self[kind] = _unknown
        return self[kind]


# By type. A reader raises for what only the full checks can judge.
READERS = _Readers({np.ndarray: _of_numpy, type(None): lambda _: (0, [], ())})
