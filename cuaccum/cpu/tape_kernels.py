"""The tape's arithmetic between products, for which NumPy would make a pass an operation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cuaccum.arrays import DTYPE_CODES, FLOAT32, FLOATS, Array, Dtype, address
from cuaccum.cpu.jit import inlined, kernel
from cuaccum.cpu.lanes import Lanes, maximum, minimum, multiply_add, repeat, sum_lanes
from cuaccum.cpu.memory import load, load_fp32, pointer_to, store, store_fp32, swept

# erf(x) ≈ x·P(x²) / Q(x²) on [-4, 4], beyond which fp32 holds it as ±1. Highest power first.
_NUMERATOR = (1.98678287e-06, 0.000284566673, 0.00388336434, 0.0531018075, 0.193545494, 1.12837914)
_DENOMINATOR = (3.74202213e-05, 0.00118557671, 0.0152072908, 0.115350183, 0.504857784, 1.0)
_EXPM1 = (*(1 / math.factorial(power) for power in range(10, 0, -1)), 0.0)
_FP32 = DTYPE_CODES[FLOAT32]
_ROOT_HALF, _PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    value = repeat(0)
    for coefficient in coefficients:
        value = multiply_add(value, x, coefficient)
    return value


@inlined
def normal_distribution(x: Lanes) -> tuple[Lanes, Lanes]:
    """The standard one's distribution function, and its density."""
    z = minimum(maximum(x * _ROOT_HALF, -4), 4)
    erf = z * _polynomial(_NUMERATOR, z * z) / _polynomial(_DENOMINATOR, z * z)

    # exp(-x²/2) is the reciprocal of exp(x²/16) to the 8th; that of an overflow is 0, rightly.
    less_one = _polynomial(_EXPM1, minimum(x * x * 0.0625, 1e3))
    for _ in range(3):
        less_one = less_one * (less_one + 2)
    return minimum(maximum(erf, -1), 1) * 0.5 + 0.5, _PEAK / (less_one + 1)


@swept
def _gelu(carry: int, i: int, n: int, args: Any) -> int:
    source, dtype, y, slope = args
    x = load(source, dtype, i, n)
    cdf, density = normal_distribution(x)
    store(y, dtype, i, n, x * cdf)
    store_fp32(slope + 4 * i, n, density * x + cdf)
    return carry


@swept
def _combine(carry: int, i: int, n: int, args: Any) -> int:
    a_at, a_dtype, b_at, b_dtype, out, dtype, multiplies = args
    a, b = load(a_at, a_dtype, i, n), load(b_at, b_dtype, i, n)
    store(out, dtype, i, n, a * b if multiplies else a + b)
    return carry


@kernel
def _gelu_all(size: int, args: Any) -> None:
    _gelu(0, 0, size, args)


@kernel
def _combine_all(size: int, args: Any) -> None:
    _combine(0, 0, size, args)


@swept
def _sum(sums: Lanes, i: int, n: int, args: Any) -> Lanes:
    return sums + load(args[0], args[1], i, n)


@swept
def _centre(squares: Lanes, i: int, n: int, args: Any) -> Lanes:
    x, dtype, normal, mean = args
    store_fp32(normal + 4 * i, n, load(x, dtype, i, n) - mean)
    centred = load_fp32(normal + 4 * i, n)  # again, for zeros past the row's end
    return squares + centred * centred


@swept
def _scale(carry: int, i: int, n: int, args: Any) -> int:
    normal, inverse, gain, bias, y, dtype = args
    values = load_fp32(normal + 4 * i, n) * inverse
    store_fp32(normal + 4 * i, n, values)
    if gain:
        values = values * load_fp32(gain + 4 * i, n)
    store(y, dtype, i, n, values + load_fp32(bias + 4 * i, n) if bias else values)
    return carry


@kernel
def _normalise(rows: int, width: int, eps: float, args: Any) -> None:
    x, dtype, gain, bias, y, normal, inverses = args
    pitch = width * (4 if dtype == _FP32 else 2)
    for row in range(rows):
        mean = sum_lanes(_sum(repeat(0), 0, width, (x, dtype))) / width
        squares = sum_lanes(_centre(repeat(0), 0, width, (x, dtype, normal, mean)))
        pointer_to(inverses, np.float32)[row] = inverse = 1 / np.sqrt(squares / width + eps)
        _scale(0, 0, width, (normal, inverse, gain, bias, y, dtype))
        x, y, normal = x + pitch, y + pitch, normal + 4 * width


@swept
def _gather(sums: Any, i: int, n: int, args: Any) -> Any:
    source, dtype, normals, gain, dx, dgain, dbias = args
    dy, normal = load(source, dtype, i, n), load_fp32(normals + 4 * i, n)
    store_fp32(dgain + 4 * i, n, load_fp32(dgain + 4 * i, n) + dy * normal)
    store_fp32(dbias + 4 * i, n, load_fp32(dbias + 4 * i, n) + dy)
    d = dy * load_fp32(gain + 4 * i, n) if gain else dy
    store_fp32(dx + 4 * i, n, d)
    return sums[0] + d, sums[1] + d * normal


@swept
def _project(carry: int, i: int, n: int, args: Any) -> int:
    dx, normal, mean, slope, inverse = args
    d = load_fp32(dx + 4 * i, n) - mean - load_fp32(normal + 4 * i, n) * slope
    store_fp32(dx + 4 * i, n, d * inverse)
    return carry


@kernel
def _normalise_back(rows: int, width: int, args: Any) -> None:
    dy, dtype, normal, inverses, gain, dx, dgain, dbias = args
    for row in range(rows):
        arrays = dy, dtype, normal, gain, dx, dgain, dbias
        plain, weighted = _gather((repeat(0), repeat(0)), 0, width, arrays)
        means = sum_lanes(plain) / width, sum_lanes(weighted) / width
        _project(0, 0, width, (dx, normal, *means, pointer_to(inverses, np.float32)[row]))
        dy += width * (4 if dtype == _FP32 else 2)
        dx, normal = dx + 4 * width, normal + 4 * width


def _dense(array: Array) -> Array:
    return np.asarray(array, None if array.dtype in FLOATS else FLOAT32, "C")


def _place(array: Array) -> tuple[int, int]:
    return address(array), DTYPE_CODES[array.dtype]


def _combined(a: Array, b: Array, dtype: Dtype, multiplies: int) -> Array:
    if a.shape != b.shape:
        a, b = np.broadcast_arrays(a, b)
    a, b, out = _dense(a), _dense(b), np.empty(a.shape, dtype if dtype in FLOATS else FLOAT32)
    _combine_all(out.size, (*_place(a), *_place(b), *_place(out), multiplies))
    return out.astype(dtype, copy=False)


class TapeOps:
    def add(self, a: Array, b: Array, dtype: Dtype) -> Array:
        return _combined(a, b, dtype, multiplies=0)

    def gelu(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        x = _dense(x)
        y, slope = np.empty_like(x), np.empty(x.shape, FLOAT32)
        _gelu_all(x.size, (*_place(x), address(y), address(slope)))
        return y, lambda dy: _combined(dy, slope, FLOAT32, multiplies=1)

    def layer_norm(
        self, x: Array, gain: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, Callable[[Array], tuple[Array, Array, Array]]]:
        x, (rows, width) = _dense(x), x.shape
        y, normal, inverses = np.empty_like(x), np.empty(x.shape, FLOAT32), np.empty(rows, FLOAT32)
        copies = [None if vector is None else vector.astype(FLOAT32) for vector in (gain, bias)]

        def at(*arrays: Array | None) -> list[int]:
            return [0 if array is None else address(array) for array in arrays]

        def derive(dy: Array) -> tuple[Array, Array, Array]:
            dy, results = _dense(dy), (np.empty_like(normal), *np.zeros((2, width), FLOAT32))
            _normalise_back(rows, width, (*_place(dy), *at(normal, inverses, copies[0], *results)))
            return results[0], results[1], results[2]

        _normalise(rows, width, eps, (*_place(x), *at(*copies, y, normal, inverses)))
        return y, derive
