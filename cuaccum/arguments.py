"""Checks on a call's arguments, all made before anything is written."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np

from cuaccum import arrays
from cuaccum.arrays import CPU, FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, Dtype, View
from cuaccum.backend import Backend, Scalar, backend_for
from cuaccum.signals import SignalsHeld

Extent = tuple[int, int, bool, str]  # start, stop, whether it is written, and its name

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def plain(name: str, value: Any) -> Any:
    """With 0-d arrays replaced by their present values, for which the host waits."""
    if isinstance(value, tuple | list):
        return tuple(plain(name, item) for item in value)
    if not hasattr(value, "__dlpack__"):
        return value
    found = typed_view(name, value, (*FLOATS, FLOAT64, *INTEGERS), written=False)
    if found.array.ndim:
        raise TypeError(f"{name} must be a number, not an array of shape {found.array.shape}")
    return backend_for(found.device).download(found.array).item()


def number(name: str, value: Any, interval: str = "(-inf, inf)") -> float:
    """A number or 0-d array as a float that fp32 can hold, in an interval such as "[0, 1)"."""
    if hasattr(value, "__dlpack__"):
        value = plain(name, value)
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    low, high = map(float, interval[1:-1].split(","))
    x = float(value)
    inside = (
        low < x < high or (x == low and interval[0] == "[") or (x == high and interval[-1] == "]")
    )
    if not inside or abs(x) > _FLOAT32_MAX:
        raise ValueError(f"{name} must be in {interval} and finite in float32, not {value}")
    return x


def count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= int(value) < 2**63:
        raise ValueError(f"{name} must be at least 1 and below 2**63, not {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def lists(**named: Any) -> list[list[Any]]:
    """The arguments as lists, all of one length."""
    found = []
    for name, value in named.items():
        if (
            not isinstance(value, Iterable)
            or isinstance(value, str | dict)
            or hasattr(value, "shape")
        ):
            raise TypeError(f"{name} must be a list, not {type(value).__name__}")
        found.append(list(value))
        if len(found[-1]) != len(found[0]):
            raise ValueError(
                f"{name} has {len(found[-1])} items, but must have as many as "
                f"{next(iter(named))}: {len(found[0])}"
            )
    return found


def expect_shape(name: str, array: Array, shape: Sequence[int], reason: str) -> None:
    if array.shape != tuple(shape):
        raise ValueError(f"{name} has shape {array.shape}, but must be {tuple(shape)} {reason}")


def typed_view(name: str, value: object, dtypes: Sequence[Dtype], written: bool) -> View:
    found = arrays.view(name, value)
    array = found.array
    if array.dtype not in dtypes:
        allowed = " or ".join(dtype.name for dtype in dtypes)
        raise TypeError(f"{name} has dtype {array.dtype}, but must be {allowed}")
    if written and not found.writable:
        raise ValueError(f"{name} is read-only, but is updated in place: pass a writable array")
    if written and not arrays.is_dense(array):
        raise ValueError(
            f"{name} is updated in place, so it must be dense, but has shape {array.shape} "
            f"and byte strides {array.strides}"
        )
    if found.device == CPU and not array.flags.aligned:
        if written:
            raise ValueError(f"{name} must start at a multiple of its {array.itemsize}-byte items")
        return found._replace(array=array.copy())
    return found


def refuse_overlaps(extents: Iterable[Extent]) -> None:
    furthest = {True: (-math.inf, ""), False: (-math.inf, "")}  # by whether it is written
    for start, stop, written, name in sorted(extents):
        end, other = max(furthest.values()) if written else furthest[True]
        if start < end:
            raise ValueError(
                f"{other} and {name} overlap in memory, but what is updated in place must "
                "have memory of its own"
            )
        furthest[written] = max(furthest[written], (stop, name))


class Arguments:
    """The arrays of one call: on one device, and with no output overlapping anything else."""

    def __init__(self) -> None:
        self.device = CPU
        self._torch = False
        self._first_name: str | None = None
        self._extents: list[Extent] = []
        self._written_tensors: list[object] = []
        self.borrowed: list[Array] = []  # through DLPack, from a pool that we cannot order

    def place(self, name: str, device: int, torch: bool = False) -> None:
        if self._first_name is None:
            self._first_name, self.device = name, device
        elif device != self.device:
            raise ValueError(
                f"{name} is on {arrays.device_name(device)}, but {self._first_name} is on "
                f"{arrays.device_name(self.device)}: move them to one device"
            )
        self._torch |= torch

    @property
    def backend(self) -> Backend:
        """It follows torch if any of the arrays is torch's."""
        return backend_for(self.device, self._torch)

    def join(self, name: str, found: View) -> Array:
        self.place(name, found.device, found.owner == "torch")
        return found.array

    def _take(self, name: str, found: View) -> None:
        self.join(name, found)
        if found.owner == "dlpack":
            self.borrowed.append(found.array)

    def read(self, name: str, value: object, dtypes: Sequence[Dtype] = FLOATS) -> Array:
        found = typed_view(name, value, dtypes, written=False)
        self._take(name, found)
        if found.array.size:
            self._extents.append((*arrays.bounds(found.array), False, name))
        return found.array

    def write(self, name: str, value: object, dtypes: Sequence[Dtype] = FLOATS) -> Array:
        found = typed_view(name, value, dtypes, written=True)
        self._take(name, found)
        if found.owner == "torch":
            self._written_tensors.append(value)
        self.reserve(name, found.array)
        return found.array

    def reserve(self, name: str, array: Array) -> None:
        """Note an array as written."""
        if array.size:
            self._extents.append((*arrays.bounds(array), True, name))

    def scalar(self, name: str, value: object, interval: str = "(-inf, inf)") -> Scalar:
        """A number, or an array of one element. Pass the result through `as_fp32`."""
        if isinstance(value, Real) or not hasattr(value, "__dlpack__"):
            return number(name, value, interval)
        array = self.read(name, value, (*FLOATS, FLOAT64, *INTEGERS))
        if array.size != 1:
            raise ValueError(f"{name} must be one number, but has shape {array.shape}")
        return array.reshape(())

    def refuse_overlaps(self) -> None:
        refuse_overlaps(self._extents)

    @contextmanager
    def running(self) -> Iterator[Backend]:
        self.refuse_overlaps()
        backend = self.backend
        # DLPack ordered the borrowed arrays' producers before CuPy's stream.
        imported_on = backend_for(self.device).stream() if self.borrowed else None
        with SignalsHeld(), backend.activated():
            backend.follow(imported_on)
            yield backend
            if self.borrowed:
                backend.keep_until_done(self.borrowed)
            arrays.mark_written(self._written_tensors)


def as_fp32(backend: Backend, value: Scalar) -> Scalar:
    if isinstance(value, float) or value.dtype == FLOAT32:
        return value
    return copied(backend, value, FLOAT32)


def copied(
    backend: Backend, array: Array, dtype: Dtype | None = None, like: Array | None = None
) -> Array:
    """A dense copy: C-contiguous, or in the axis order of `like`."""
    memory = backend.empty(array.size, dtype or array.dtype)
    copy = memory.reshape(array.shape) if like is None else arrays.shaped_like(memory, like)
    copy[...] = array
    return copy


def ordered_like(backend: Backend, array: Array, dense: Array) -> Array:
    """`array`, or a copy of it, with its elements in the order that `dense` has them."""
    return array if arrays.same_order(array, dense) else copied(backend, array, like=dense)
