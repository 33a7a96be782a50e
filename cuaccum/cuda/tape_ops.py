"""The tape's arithmetic between products, in CuPy's own operations."""

import math
from collections.abc import Callable

import cupy

from cuaccum.arrays import FLOAT32, Array, Dtype


def _wide(array: Array) -> Array:
    return array.astype(FLOAT32, copy=False)


def _row_mean(x: Array) -> Array:
    return x.sum(axis=1, keepdims=True) / x.shape[1]


class TapeOps:
    def add(self, a: Array, b: Array, dtype: Dtype) -> Array:
        return (_wide(a) + _wide(b)).astype(dtype, copy=False)

    def gelu(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        from cupyx.scipy.special import erf  # slow to import

        x = _wide(x)
        cdf = 0.5 + 0.5 * erf(_wide(x * math.sqrt(0.5)))
        slope = cdf + x * cupy.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return x * cdf, lambda dy: _wide(dy) * slope

    def layer_norm(
        self, x: Array, gain: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, Callable[[Array], tuple[Array, Array, Array]]]:
        normal = _wide(x) - _row_mean(_wide(x))
        inverse_deviation = 1 / cupy.sqrt(_row_mean(normal * normal) + eps)
        normal *= inverse_deviation
        gain = None if gain is None else gain.astype(FLOAT32)

        def derive(dy: Array) -> tuple[Array, Array, Array]:
            dy = _wide(dy)
            dx = dy if gain is None else dy * gain
            dx = dx - _row_mean(dx)
            dx -= normal * _row_mean(dx * normal)
            return dx * inverse_deviation, (dy * normal).sum(axis=0), dy.sum(axis=0)

        y = normal.copy() if gain is None else normal * gain
        return y if bias is None else y + _wide(bias), derive
