"""Many elements, many steps."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import cuaccum as ca
from tests.support import BF16, FP32, Prescaled


def test_the_sum_of_squares_of_100_million_elements():
    block = np.random.default_rng(0).lognormal(size=1_000_003).astype(FP32)
    norm = float(ca.grad_norm([np.tile(block, 100)]))
    assert norm**2 == pytest.approx(100 * np.square(block, dtype=float).sum(), rel=1e-6)


def window(rule, shape):
    weight, bias = (ca.Parameter(np.ones(s, BF16)) for s in (shape, shape[1]))
    opt = rule([weight, bias], lr=1e-3, max_grad_norm=1, scaler=Prescaled())
    x, dy = (np.ones((4, n), BF16) for n in shape)
    store = ca.WeightGradStore()

    def run():
        ca.linear_grad_add(x, dy, weight, bias)
        store.put(x, dy, weight, bias)
        store.drain()
        opt.lr *= 0.9999
        assert opt.step().updated

    run()
    return run


@pytest.mark.parametrize("rule", [ca.Lamb, ca.AdamW])
def test_a_window_allocates_nothing_of_the_models_size(rule):
    """NumPy reports its memory to tracemalloc, and the kernels are compiled with no allocator."""
    run = window(rule, (2048, 2048))
    tracemalloc.start()
    try:
        run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * 2048 / 100


def test_ten_thousand_steps_leak_nothing():
    run = window(ca.Lamb, (3, 5))

    def blocks_after(steps):
        for _ in range(steps):
            run()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(512)
    assert blocks_after(10_240) - before < 100


@pytest.mark.huge
def test_accumulate_on_more_than_2_to_the_31_elements():
    size = 2**31 + 8
    main, grad = np.ones(size, FP32), np.full(size, 2, BF16)
    grad[-8:] = np.arange(8)
    ca.accumulate([main], [grad], scale=0.5)
    assert main[:-8].min() == main[:-8].max() == 2
    np.testing.assert_array_equal(main[-8:], 1 + np.arange(8) / 2)
