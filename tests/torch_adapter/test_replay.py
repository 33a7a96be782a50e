"""A warm fused layer: how little Python it runs, and that it still notices what has changed."""

import pytest
import torch
from torch import nn

import cuaccum.torch as cat
from tests.test_plans import python_calls

from .support import BF16, DB, DY, G, X, assert_same_weights, fused, mlp, train, with_sgd

pytestmark = pytest.mark.usefixtures("back_end")


def warm_layer(adopt, dtype=torch.float32):
    layer = fused(nn.Linear(2, 2, dtype=dtype))
    opt = adopt and cat.SGD(layer.parameters(), lr=1.0)
    for _ in range(2):
        layer(X.to(dtype)).backward(DY.to(dtype))
    return layer, opt


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_warm_layer_makes_few_calls(back_end, adopt, first):
    (layer, _opt), x, dy = warm_layer(adopt, BF16), X.to(BF16).requires_grad_(), DY.to(BF16)
    if first:
        layer.zero_grad()
    calls = python_calls(lambda: layer(x).backward(dy))
    assert len(calls) <= (31 if back_end == "cpu" else 38), calls
    assert torch.equal(layer.weight.grad, G if first else 3 * G)


def test_training_matches_torch():
    pairs = with_sgd(mlp())
    for model, opt in pairs:
        train(model, opt, range(4))
    assert_same_weights(pairs[0][0], pairs[1][0], 1e-5)


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize("how", ["grad", "data"])
def test_a_moved_grad_is_followed(adopt, how):
    layer, _opt = warm_layer(adopt)
    kept = layer.weight.grad.detach()
    setattr(layer.weight if how == "grad" else layer.weight.grad, how, 5 * G)
    layer(X).backward(DY)
    assert torch.equal(layer.weight.grad, 6 * G)
    assert torch.equal(layer.bias.grad, 3 * DB)
    assert torch.equal(kept, 2 * G)


@pytest.mark.parametrize("adopt", [False, True])
def test_an_input_that_is_the_layers_own_grad_is_refused(adopt):
    layer, _opt = warm_layer(adopt)
    with pytest.raises(ValueError, match="overlap in memory"):
        layer(layer.weight.grad).backward(DY)
    assert torch.equal(layer.weight.grad, 2 * G)


@pytest.mark.parametrize("change", [lambda x: x[:1], torch.Tensor.half])
def test_an_input_that_a_hook_hands_back_changed_is_refused(change):
    layer, _opt = warm_layer(True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, change):
        y = layer(X)
    with pytest.raises((TypeError, ValueError), match=r"dy"):
        y.backward(DY)
    assert torch.equal(layer.weight.grad, 2 * G)


def test_lazily_negated_inputs_keep_their_sign():
    layer, _opt = warm_layer(True)
    layer(X._neg_view()).backward(DY)
    layer(X).backward(DY._neg_view())
    assert not layer.weight.grad.any()
