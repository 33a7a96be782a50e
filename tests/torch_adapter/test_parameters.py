"""Parameters that are unusual, or that change after the optimizer is built."""

import gc
import weakref

import pytest
import torch
from torch import nn

import cuaccum as ca
import cuaccum.torch as cat

from .support import (
    BF16,
    FP16,
    FP32,
    MOMENTUM,
    assert_close,
    assert_same_weights,
    batch,
    fused,
    loss_of,
    mlp,
    train,
    twins,
    with_sgd,
)


def test_freezing_and_unfreezing():
    model = mlp()
    model[:2].requires_grad_(False)
    pairs = with_sgd(model)
    for model, opt in pairs:
        train(model, opt, range(2))
        model.requires_grad_(True)
        train(model, opt, range(2, 5))
        model[3].requires_grad_(False)
        train(model, opt, range(5, 7))
    assert_same_weights(pairs[0][0], pairs[1][0])


def test_a_grad_set_by_hand_on_a_plain_tensor_is_applied():
    weight = torch.ones(2)
    opt = cat.SGD([weight], lr=0.5)
    weight.grad = torch.ones(2)
    opt.step()
    assert weight.tolist() == [0.5, 0.5]


def test_add_param_group():
    ours, theirs = twins(mlp())
    for model, rule in (ours, cat.AdamW), (theirs, torch.optim.AdamW):
        opt = rule(model[3].parameters(), lr=0.01)
        train(model, opt, range(2))
        loss_of(model).backward()
        opt.add_param_group({"params": model[:2].parameters(), "lr": 0.02})
        train(model, opt, range(2, 5))
    assert_same_weights(ours, theirs)


def test_a_refused_group_leaves_the_optimizer_working():
    model = mlp()
    opt = cat.SGD(model[3].parameters())
    with pytest.raises(ValueError, match="lr must be in"):
        opt.add_param_group({"params": model[0].parameters(), "lr": -1.0})
    train(model, opt, [0])
    assert (len(opt.param_groups), opt.step_count) == (1, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("converted_late", [False, True])
def test_channels_last(converted_late):
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 4, 2), nn.Conv2d(4, 5, 1)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(20, 2))
    pairs = with_sgd(model if converted_late else model.to(memory_format=torch.channels_last))
    for model, opt in pairs:
        for seed in range(6):
            if seed == 2:
                model.to(memory_format=torch.channels_last)
            model(batch(seed, shape=(2, 3, 3, 3))).square().mean().backward()
            assert model[0].weight.grad.stride() == model[0].weight.stride()
            if seed % 2:
                opt.step()
                opt.zero_grad()
    assert not pairs[0][0][0].weight.is_contiguous()
    assert_same_weights(pairs[0][0], pairs[1][0])


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_sparse_embedding_gradients_are_applied_as_dense_ones(dtype):
    torch.manual_seed(0)
    ours = nn.Embedding(7, 3, sparse=True, dtype=dtype)
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().float().clone(), freeze=False)
    opt = cat.SGD(ours.parameters(), **MOMENTUM)
    for model, stepper in (ours, opt), (theirs, torch.optim.SGD(theirs.parameters(), **MOMENTUM)):
        for tokens in [1, 1, 5], [0], [5, 6]:
            for shift in 0, 1:
                model((torch.tensor(tokens) + shift) % 7).sum().backward()
            stepper.step()
            stepper.zero_grad()
    assert_close(opt.master(ours.weight), theirs.weight)


def test_scalar_empty_and_unused_parameters():
    weights = [nn.Parameter(torch.ones(shape, dtype=BF16)) for shape in [(), (0, 3), (1,), (2,)]]
    opt = cat.AdamW(weights, lr=0.1, weight_decay=0.0)
    sum(weight.sum() for weight in weights[:3]).backward()
    opt.step()
    masters = torch.cat([opt.master(weight).flatten() for weight in weights])
    assert_close(masters, torch.tensor([0.9, 0.9, 1, 1]))


def test_loaded_weights_and_set_masters_are_the_truth():
    layer = nn.Linear(1, 1, dtype=BF16)
    opt = cat.AdamW(layer.parameters(), lr=0.1, weight_decay=0.0)
    layer.load_state_dict({"weight": torch.full((1, 1), 5.0), "bias": torch.zeros(1)})
    opt.set_master(layer.bias, torch.tensor([1 + 2**-12]))
    layer(torch.ones(1, dtype=BF16)).backward()
    opt.step()
    assert opt.master(layer.weight).item() == pytest.approx(4.9)
    assert opt.master(layer.bias).item() == pytest.approx(0.9 + 2**-12)


def replace_data(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(0.5 * vector.detach(), model.parameters())


@pytest.mark.parametrize("move", [replace_data, nn.Module.share_memory])
def test_state_follows_parameters_to_new_memory(move):
    pairs = with_sgd(mlp())
    for model, opt in pairs:
        train(model, opt, range(2))
        loss_of(model, 9).backward()
        move(model)
        train(model, opt, range(2, 4))
    assert pairs[0][1].step_count == 4
    assert_same_weights(pairs[0][0], pairs[1][0])


@pytest.mark.parametrize(("before", "after"), [(FP32, BF16), (BF16, FP32), (BF16, FP16)])
def test_state_follows_a_cast(before, after):
    weight = (layer := fused(nn.Linear(1, 1, bias=False, dtype=before))).weight
    nn.init.constant_(weight, 8)
    opt = cat.SGD([weight], 1.0, momentum=0.5, scaler=ca.LossScaler(2.0, growth_interval=1))
    for dtype in before, after:
        (layer.to(dtype)(torch.ones(1, dtype=dtype)) * opt.loss_scale).backward()
        opt.step()
    assert (weight.item(), weight.dtype, opt.loss_scale.item()) == (8 - 1 - 1.5, after, 8)


def test_a_newer_optimizer_takes_over_with_the_sum():
    (ours, old), (theirs, reference) = with_sgd(mlp())
    for model in ours, theirs:
        loss_of(model, 9).backward()
    train(ours, cat.SGD(ours.parameters(), **MOMENTUM), range(2))
    train(theirs, reference, range(2))
    assert_same_weights(ours, theirs)
    with pytest.raises(RuntimeError, match="a newer optimizer"):
        old.step()


def test_a_dropped_optimizer_frees_its_memory():
    model = fused(mlp())
    opt = cat.AdamW(model.parameters())
    train(model, opt, [0])
    memory = weakref.ref(opt.follower.core.shard.sums.buckets[0].whole.base)
    del opt
    gc.collect()
    assert memory() is None
    loss_of(model).backward()
    assert all(p.grad is not None for p in model.parameters())


def test_a_cast_that_changes_no_weight_drops_the_spent_gradients():
    models = fused(mlp(BF16)), fused(mlp(BF16))
    for model in models:
        opt = cat.SGD(model.parameters(), **MOMENTUM)
        for seed in range(3):
            loss_of(model, seed).backward()
            opt.step()
            model.to(BF16) if model is models[0] else opt.zero_grad()
    assert_same_weights(*models, 0)
