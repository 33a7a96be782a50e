"""Any framework's array as a zero-copy NumPy or CuPy view, and facts about such views."""

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from cuaccum import dlpack

Dtype: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]  # or a CuPy array, which has its interface but no types

FLOAT16: Dtype = np.dtype(np.float16)
BFLOAT16: Dtype = np.dtype(ml_dtypes.bfloat16)
FLOAT32: Dtype = np.dtype(np.float32)
FLOAT64: Dtype = np.dtype(np.float64)
BOOL: Dtype = np.dtype(np.bool_)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
INTEGERS: tuple[Dtype, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in "1248")
DTYPE_CODES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2, FLOAT64: 3}  # how kernels name them

CPU = -1  # in place of a GPU's index


class View(NamedTuple):
    """A caller's array, with what the NumPy or CuPy view of it no longer tells."""

    array: Array
    device: int
    writable: bool
    owner: str  # "native" (NumPy or CuPy), "torch" or "dlpack"


def sum_dtype(inputs: Dtype) -> Dtype:
    return FLOAT64 if inputs == FLOAT64 else FLOAT32


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def view(name: str, value: object) -> View:
    """Share the memory of `value`, which error messages call `name`."""
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise TypeError(f"{name} has a mask, which would be ignored: pass its .filled(0)")
        array = np.asarray(value)
        return View(array, CPU, isinstance(value, np.ndarray) and value.flags.writeable, "native")
    # A framework that was never imported made no array, so none is imported here.
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy and isinstance(value, cupy.ndarray):
        native: Any = value
        return View(native, native.device.id, True, "native")
    if torch and isinstance(value, torch.Tensor):
        return _view_tensor(name, value, torch)
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is a JAX tracer, which has no values: call cuaccum outside jit, grad and vmap"
        )
    if hasattr(value, "__dlpack__"):
        return _view_dlpack(name, value)
    raise TypeError(
        f"{name} must be a NumPy, CuPy, torch, JAX or other DLPack array, "
        f"not {type(value).__name__}"
    )


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            f"GPU arrays need CuPy: install cuaccum's cuda12 or cuda13 extra ({error})"
        ) from error
    return cupy


_TORCH_DTYPES = {f"torch.{dtype.name}": dtype for dtype in (*DTYPE_CODES, *INTEGERS, BOOL)}


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # a subclass that wraps other tensors
        return False


def _view_tensor(name: str, tensor: Any, torch: Any) -> View:
    dtype = _TORCH_DTYPES.get(str(tensor.dtype))
    if dtype is None or tensor.layout is not torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor of floats or integers, "
            f"not {tensor.dtype} with layout {tensor.layout}"
        )
    if not tensor.is_meta and tensor.numel() and not _has_memory(tensor):
        raise ValueError(
            f"{name} has no memory of its own, as a distributed, fake or freed tensor has not: "
            "pass a plain tensor"
        )
    writable = not tensor.is_neg()  # a lazily negated view stores the opposite sign
    tensor = tensor.detach().resolve_neg()
    if tensor.is_cpu:
        bits = tensor.view(torch.int16) if dtype == BFLOAT16 else tensor
        return View(np.from_dlpack(bits).view(dtype), CPU, writable, "torch")
    if not tensor.is_cuda:
        raise ValueError(f"{name} must be on the CPU or an NVIDIA GPU, not on {tensor.device}")
    # By pointer: DLPack would synchronise streams and refuse a GPU that is not the current one.
    cupy, device = import_cupy(), tensor.device.index
    shape, strides = tuple(tensor.shape), tuple(s * dtype.itemsize for s in tensor.stride())
    if not tensor.numel():
        with cupy.cuda.Device(device):
            return View(cupy.empty(shape, dtype), device, writable, "torch")
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, device)
    array = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
    return View(array, device, writable, "torch")


def _view_dlpack(name: str, value: Any) -> View:
    with dlpack.explaining(name, value):
        kind, index = value.__dlpack_device__()
        if kind in dlpack.HOST_DEVICES:
            array = dlpack.share(dlpack.to_numpy, value)
            return View(array, CPU, array.flags.writeable, "dlpack")
    if kind not in dlpack.CUDA_DEVICES:
        raise ValueError(f"{name} must be on the CPU or an NVIDIA GPU, not DLPack device {kind}")
    cupy = import_cupy()
    with cupy.cuda.Device(index), dlpack.explaining(name, value):
        array = dlpack.share(cupy.from_dlpack, value)
    return View(array, index, not _is_immutable(value), "dlpack")


@cache
def _torch_private() -> Any:
    from cuaccum import torch_private

    return torch_private


def mark_written(tensors: list[Any]) -> None:
    """Tell torch's autograd that these tensors changed, so that it refuses stale graphs."""
    if tensors:
        _torch_private().mark_written(tensors)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def may_change_unseen(value: Any) -> bool:
    """Whether a caller's array must be copied if its present values are needed later."""
    # JAX's `device_put` and torch's `from_numpy` share a buffer that its owner may refill.
    return torch_version(value) is None or not value.untyped_storage().resizable()


def _is_immutable(value: object) -> bool:
    return type(value).__module__.startswith("jax")  # its capsule has no read-only flag


def torch_version(value: Any) -> int | None:
    """How often a torch tensor has been changed in place. None for what keeps no count."""
    counted = is_tensor(value) and not value.is_inference()
    return _torch_private().version(value) if counted else None


_word_at, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: Array) -> int:
    """Where the first element is."""
    if isinstance(array, np.ndarray):
        # The first field in NumPy's C interface; `array.ctypes.data` takes ten times as long.
        return _word_at(id(array) + _HEADER).value
    return array.data.ptr


def bounds(array: Array) -> tuple[int, int]:
    """The lowest address of a non-empty array, and the one past its highest."""
    low = high = address(array)
    if array.flags.c_contiguous:
        return low, low + array.nbytes
    for length, stride in zip(array.shape, array.strides, strict=True):
        low += min(0, (length - 1) * stride)
        high += max(0, (length - 1) * stride)
    return low, high + array.itemsize


def axis_order(array: Array) -> tuple[int, ...]:
    """The axes from slowest to fastest in memory."""
    axes = range(array.ndim)
    if array.flags.c_contiguous:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -array.strides[axis]))


def is_dense(array: Array) -> bool:
    """Whether the elements fill one run of memory, in some order of the axes."""
    return bool(array.flags.c_contiguous or array.transpose(axis_order(array)).flags.c_contiguous)


def flat(array: Array) -> Array:
    """A 1-D view of a dense array, in memory order."""
    return array.transpose(axis_order(array)).reshape(-1)


def shaped_like(elements: Array, model: Array) -> Array:
    """The inverse of `flat`: view 1-D `elements` with the shape and axis order of `model`."""
    order = axis_order(model)
    in_memory = elements.reshape(tuple(model.shape[axis] for axis in order))
    return in_memory.transpose(tuple(order.index(axis) for axis in range(len(order))))


def same_order(array: Array, dense: Array) -> bool:
    """Whether `array` is dense too, with its elements in the order that `dense` has them."""
    if dense.flags.c_contiguous:
        return bool(array.flags.c_contiguous)
    return bool(array.transpose(axis_order(dense)).flags.c_contiguous)
