"""Comparisons with float64, element by element."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from cuaccum.arrays import FLOAT64, Array, Dtype
from cuaccum.backend import Backend, to_device

_MARGIN = 64  # elements
finfo: Any = ml_dtypes.finfo  # NumPy's knows no bfloat16


class WrongResult(Exception):
    pass


def expect(what: str, got: Any, want: Any, tolerance: Any = 0.0) -> None:
    """For host arrays. NaN is never right."""
    got = np.asarray(got).astype(FLOAT64)
    want = np.broadcast_to(np.asarray(want).astype(FLOAT64), got.shape)
    wrong = ~(abs(got - want) <= tolerance)
    if wrong.any():
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise WrongResult(
            f"{what}: {np.count_nonzero(wrong)} of {wrong.size} values are wrong, "
            f"first {got[first]:.9g} for {want[first]:.9g} at {list(first)}"
        )


def sum_tolerance(rows: int, magnitude: Array, dtype: Dtype) -> Array:
    """For a sum, in `dtype`, of `rows` terms of random sign whose sizes add up to `magnitude`.

    Tensor cores truncate, which loses up to a last place of the running sum for each few rows.
    That sum grows like the root of `rows`. One lost term, or a rounding to 16 bits, is far more.
    """
    return (8 + 2 * math.sqrt(rows)) * float(np.finfo(dtype).eps) * magnitude


class Fenced:
    """A host array on the device, between NaNs that show a stray read or write.

    `shift` moves it that many elements off its alignment.
    """

    def __init__(self, backend: Backend, host: Array, shift: int = 0) -> None:
        self._backend = backend
        self._inside = slice(_MARGIN + shift, _MARGIN + shift + host.size)
        whole = np.full(self._inside.stop + _MARGIN, np.nan, host.dtype)
        whole[self._inside] = host.ravel()
        self._whole = to_device(backend, whole)
        self.array = self._whole[self._inside].reshape(host.shape)

    def read(self, what: str) -> Array:
        whole = self._backend.download(self._whole)
        if not np.isnan(np.delete(whole, self._inside).astype(FLOAT64)).all():
            raise WrongResult(f"{what}: memory outside it was written")
        return whole[self._inside].reshape(self.array.shape)
