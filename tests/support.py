"""Small builders and comparisons that many tests use."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open

import cuaccum as ca

BF16, FP16, FP32, FP64 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32, np.float64))
FLOATS = (BF16, FP16, FP32)
GOLDEN = Path(__file__).parent / "data" / "golden"

# A product small enough to check by eye: G = Xᵀ·DY, and DB the column sums of DY.
X, DY = np.array([[1.0, 2], [3, 4]]), np.array([[1.0, 0], [1, 1]])
G, DB = np.array([[4.0, 3], [6, 4]]), np.array([2.0, 1])


class Prescaled(ca.LossScaler):
    """For tests that hand over gradients as if scaled, with no loss to multiply."""

    __slots__ = ()

    def attach(self, backend):
        super().attach(backend)
        _ = self.scale


def default_bucket(monkeypatch, elements):
    monkeypatch.setitem(ca.Optimizer.__init__.__kwdefaults__, "bucket_elements", elements)


def golden(name):
    """(tensors, metadata), with the metadata's JSON decoded."""
    with safe_open(GOLDEN / f"{name}.safetensors", "np") as file:
        metadata = file.metadata()
        metadata |= {key: json.loads(metadata[key]) for key in ("hyper", "no_decay")}
        return {key: file.get_tensor(key) for key in file.keys()}, metadata  # noqa: SIM118


def on(device, values, dtype=FP32):
    return device.array(np.asarray(values).astype(dtype))


def parameter(device, values, dtype=FP32, **options):
    return ca.Parameter(on(device, values, dtype), **options)


def wide(device, array):
    return device.host(array).astype(np.float64)


def assert_equal(device, array, expected):
    assert array.shape == np.shape(expected)
    np.testing.assert_array_equal(wide(device, array), np.asarray(expected).astype(np.float64))


def assert_close(device, array, expected, rtol=1e-5, atol=1e-6):
    assert array.shape == np.shape(expected)
    np.testing.assert_allclose(wide(device, array), expected, rtol=rtol, atol=atol)


def dense_variant(device, rng, host):
    """`host` on the device, dense in a random axis order, and usually not 16-byte aligned."""
    order, skip = rng.permutation(host.ndim), int(rng.choice([0, 0, 1, 3]))
    in_memory = host.transpose(order)
    padded = device.array(np.concatenate([np.full(skip, np.nan, host.dtype), in_memory.ravel()]))
    return padded[skip:].reshape(in_memory.shape).transpose(tuple(map(int, np.argsort(order))))


def strided_variant(device, rng, host):
    """As `dense_variant`, but perhaps with gaps, which hold NaN, or with reversed axes."""
    if not host.ndim or rng.random() < 0.3:
        return dense_variant(device, rng, host)
    steps = [int(rng.choice([1, 1, 2, -1])) for _ in host.shape]
    shape = [n * abs(step) + 1 for n, step in zip(host.shape, steps, strict=True)]
    whole, window = np.full(shape, np.nan, host.dtype), (slice(1, None),) * host.ndim
    strides = tuple(slice(None, None, step) for step in steps)
    whole[window][strides] = host
    return dense_variant(device, rng, whole)[window][strides]


def give(device, parameters, grads):
    """Accumulate host gradients, skipping None."""
    pairs = [(p, on(device, g)) for p, g in zip(parameters, grads, strict=True) if g is not None]
    ca.accumulate([p for p, _ in pairs], [g for _, g in pairs])
