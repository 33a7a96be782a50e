"""Fused embeddings."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import cuaccum.torch as cat

from .layers import largest_allocation
from .support import BF16, FP16, FP32, assert_same_grads, batch, fused, twins

TOKENS = torch.tensor([[1, 6, 1, 0], [3, 1, 6, 1]])
OPTIONS = [
    {},
    {"padding_idx": 1},
    {"padding_idx": -1},
    {"scale_grad_by_freq": True},
    {"scale_grad_by_freq": True, "padding_idx": 6},
    {"max_norm": 0.5, "norm_type": 1.0},
]
INPUTS = {
    "int32": TOKENS.int(),
    "transposed": TOKENS.t(),
    "broadcast": TOKENS[:1].expand(3, 4),
    "one": TOKENS[0, 0],
    "empty": TOKENS[:0],
}


def compare(theirs, indexes, adopt=False):
    (ours, theirs), exact = twins(theirs), deepcopy(theirs).double()
    _opt = adopt and cat.SGD(ours.parameters())
    for seed in range(3):
        y = ours(indexes)
        assert torch.equal(y, theirs(indexes))
        dy = batch(seed, y.dtype, y.shape)
        y.add_(1).backward(dy)
        exact(indexes).backward(dy.double())
    assert ours.weight.grad.dtype == FP32
    assert torch.equal(ours.weight, theirs.weight)
    assert_same_grads(ours, exact)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(back_end, dtype, options):
    compare(nn.Embedding(7, 20, dtype=dtype, **options), TOKENS, adopt=dtype is BF16)


@pytest.mark.parametrize("kind", INPUTS)
def test_indexes(back_end, kind):
    compare(nn.Embedding(7, 20, dtype=BF16), INPUTS[kind])


@pytest.mark.parametrize("adopt", [False, True])
def test_a_transposed_table(back_end, adopt):
    compare(nn.Embedding.from_pretrained(batch(0, BF16, (20, 7)).t(), freeze=False), TOKENS, adopt)


@pytest.mark.parametrize("adopt", [False, True])
def test_a_dropped_sum_is_gone_and_a_kept_one_is_left_alone(back_end, adopt):
    layer = fused(nn.Embedding(7, 2, dtype=BF16))
    _opt = adopt and cat.SGD(layer.parameters())
    layer(torch.arange(7)).sum().backward()
    layer.zero_grad()
    layer(TOKENS).sum().backward()
    kept = layer.weight.grad
    layer.zero_grad()
    layer(torch.full((1000,), 2)).sum().backward()  # bf16 cannot count so far
    assert kept[:, 0].tolist() == [1, 4, 0, 1, 0, 0, 2]
    assert layer.weight.grad[:, 0].tolist() == [0, 0, 1000, 0, 0, 0, 0]


def test_there_is_no_dense_temporary():
    def largest(layer):
        layer(TOKENS).sum().backward()
        return largest_allocation(lambda: layer(TOKENS).sum().backward())

    ours, theirs = map(largest, twins(nn.Embedding(1000, 16)))
    assert ours <= TOKENS.numel() * 16 * 4 < 1000 * 16 * 4 <= theirs


def test_a_sparse_gradient_stays_sparse():
    layer = nn.Embedding(7, 2, sparse=True)
    assert cat.fuse_linears(layer) == []
    later = fused(nn.Embedding(7, 2))
    later.sparse = True
    later(TOKENS).sum().backward()
    assert later.weight.grad.is_sparse


def test_bad_indexes_are_refused():
    layer, indexes = fused(nn.Embedding(7, 2)), TOKENS.clone()
    with pytest.raises(IndexError, match="out of range"):
        layer(indexes + 1)
    y = layer(indexes)
    indexes.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert layer.weight.grad is None
