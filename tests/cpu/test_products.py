"""Grad-add at the edges of the CPU's tiles, panels and blocks. Small integers sum exactly."""

import itertools

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.cpu import gemm
from tests.support import BF16, FLOATS, FP16, FP32

SHAPES = [(1, 1, 1), (16, 16, 16), (17, 15, 33), (255, 47, 65), (257, 530, 300), (513, 70, 1100)]


def integers(rng, shape, dtype, order="C"):
    return rng.integers(-8, 9, shape).astype(dtype, order=order)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_every_layout_of_every_operand(rows, inputs, outputs, dtype):
    rng = np.random.default_rng(0)
    for orders in "CCC", "FCF", "CFF", "FFC":
        x, dy = (
            integers(rng, (rows, n), dtype, order)
            for n, order in zip((inputs, outputs), orders[:2], strict=True)
        )
        dweight = integers(rng, (inputs, outputs), FP32, orders[2])
        dbias = integers(rng, outputs, FP32)
        product, sums = x.astype(float).T @ dy.astype(float), dy.astype(float).sum(axis=0)
        for overwrite, expected in (
            (False, (dweight + product, dbias + sums)),
            (True, (product, sums)),
        ):
            ca.linear_grad_add(x, dy, dweight, dbias, overwrite=overwrite)
            np.testing.assert_array_equal(dweight, expected[0])
            np.testing.assert_array_equal(dbias, expected[1])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("order", "CF")
def test_short_terms_share_panels(dtype, order):
    rng, rows = np.random.default_rng(0), (3, 0, 250, 1, 17, 600, 5, 148)
    xs, dys = ([integers(rng, (r, n), dtype, order) for r in rows] for n in (40, 90))
    dweight, dbias = np.zeros((40, 90), FP32), np.zeros(90, FP32)
    ca.linear_grad_add_grouped(xs, dys, [dweight] * len(rows), [dbias] * len(rows))
    x, dy = (np.concatenate(terms).astype(float) for terms in (xs, dys))
    np.testing.assert_array_equal(dweight, x.T @ dy)
    np.testing.assert_array_equal(dbias, dy.sum(axis=0))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_a_16_bit_accumulator_is_rounded_once(rows, inputs, outputs, dtype):
    rng = np.random.default_rng(0)
    x, dy = (integers(rng, (rows, n), dtype) for n in (inputs, outputs))
    dweight, product = integers(rng, (inputs, outputs), dtype), x.astype(float).T @ dy.astype(float)
    for overwrite, expected in (False, dweight.astype(float) + product), (True, product):
        ca.linear_grad_add(x, dy, dweight, multi_precision=False, overwrite=overwrite)
        assert (dweight == expected.astype(dtype)).all()


@pytest.mark.parametrize("workers", [1, 2, 7, 64])
@pytest.mark.parametrize("block", [gemm._BLOCK, gemm._AMX_BLOCK])
def test_blocks_fit_their_workspace(workers, block):
    sizes = 1, 17, 63, 65, 100, 255, 513, 1025, 5000
    for rows, height, width in itertools.product(sizes, (0, *sizes), sizes):
        tall, wide = gemm._block_shape(rows, height, width, workers, block)
        strip = (min(gemm.PANEL, rows) + gemm._SLACK) * 4
        assert 0 < -(-tall // 32) * 32 * strip <= gemm._LEFT_BYTES
        assert 0 < wide * strip <= gemm._RIGHT_BYTES
        assert 4 * tall * (wide + 16) <= gemm._SUMS_BYTES
