"""The approximations behind the tape's GELU."""

import math

import numpy as np

from cuaccum.arrays import CPU
from cuaccum.backend import backend_for


def test_gelu_and_its_slope_are_good_to_the_last_places():
    x = np.r_[np.linspace(-20, 20, 100_001), -1e30, 1e30, np.nan].astype("float32")
    (y, chain), wide = backend_for(CPU).gelu(x), x.astype(float)
    cdf = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in wide])
    scale, slope = np.maximum(abs(wide), 1), chain(np.ones_like(x))
    np.testing.assert_allclose(y / scale, wide * cdf / scale, rtol=0, atol=3e-7)
    density = np.exp(-(wide**2) / 2) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(slope, cdf + wide * density, rtol=0, atol=3e-7)
    assert not slope[x < -19].any()
