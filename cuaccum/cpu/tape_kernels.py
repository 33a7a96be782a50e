"""The operation of the tape that NumPy does slowly."""

import math
from typing import Any

import numpy as np

from cuaccum.arrays import Array, address
from cuaccum.cpu.jit import inlined, kernel
from cuaccum.cpu.lanes import Lanes, maximum, minimum, multiply_add, repeat
from cuaccum.cpu.memory import load_fp32, store_fp32, swept

# erf(x) ≈ x·P(x²) / Q(x²) on [-4, 4], beyond which fp32 holds it as ±1. Highest power first.
_NUMERATOR = (1.98678287e-06, 0.000284566673, 0.00388336434, 0.0531018075, 0.193545494, 1.12837914)
_DENOMINATOR = (3.74202213e-05, 0.00118557671, 0.0152072908, 0.115350183, 0.504857784, 1.0)
_EXPM1 = (*(1 / math.factorial(power) for power in range(10, 0, -1)), 0.0)
_ROOT_HALF, _PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    value = repeat(0)
    for coefficient in coefficients:
        value = multiply_add(value, x, coefficient)
    return value


@swept
def _normal(carry: int, i: int, n: int, args: Any) -> int:
    cdf, density, source = args
    x = load_fp32(source + 4 * i, n)
    z = minimum(maximum(x * _ROOT_HALF, -4), 4)
    erf = z * _polynomial(_NUMERATOR, z * z) / _polynomial(_DENOMINATOR, z * z)
    store_fp32(cdf + 4 * i, n, minimum(maximum(erf, -1), 1) * 0.5 + 0.5)

    # exp(-x²/2) is the reciprocal of exp(x²/16) to the 8th; that of an overflow is 0, rightly.
    less_one = _polynomial(_EXPM1, minimum(x * x * 0.0625, 1e3))
    for _ in range(3):
        less_one = less_one * (less_one + 2)
    store_fp32(density + 4 * i, n, _PEAK / (less_one + 1))
    return carry


@kernel
def _normal_all(args: tuple[int, int, int], size: int) -> None:
    _normal(0, 0, size, args)


def normal_distribution(x: Array) -> tuple[Array, Array]:
    source, (cdf, density) = np.ascontiguousarray(x), (np.empty(x.shape, x.dtype) for _ in range(2))
    _normal_all((address(cdf), address(density), address(source)), x.size)
    return cdf, density
