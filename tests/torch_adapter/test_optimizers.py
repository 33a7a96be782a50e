"""The optimizers, against torch's own and against cuaccum's on NumPy arrays."""

import inspect
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

import cuaccum as ca
import cuaccum.torch as cat
from cuaccum.optim.optimizer import CommonOptions

from .support import (
    BF16,
    FP16,
    FP64,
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

RULES = ["Lamb", "AdamW", "Adam", "Adamax", "SGD", "Lars", "DecayedAdagrad"]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_gives_the_bits_of_its_namesake(rule):
    weight = nn.Parameter(batch(shape=(9, 7)))
    parameter = ca.Parameter(np.array(weight.tolist(), np.float32))
    ours = getattr(cat, rule)([weight], 0.05, max_grad_norm=2.0)
    core = getattr(ca, rule)([parameter], 0.05, max_grad_norm=2.0)
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.defaults.items() >= core.defaults.items()
    taken = inspect.signature(type(ours)).parameters.keys()
    assert taken >= {*core.defaults, *CommonOptions.__annotations__}
    for seed in range(1, 4):
        weight.grad = batch(seed, shape=(9, 7))
        parameter.accumulate(weight.grad)
        assert ours.step(grad_multiplier=torch.tensor(0.5)) is None
        assert repr(ours.last_result) == repr(core.step(0.5))
    assert weight.tolist() == parameter.data.tolist()
    assert ours.step_count == 3


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "Adamax", "SGD"])
@pytest.mark.parametrize("fuse", [True, False])
def test_against_torch_with_groups(rule, fuse):
    ours, theirs = fused(mlp()) if fuse else mlp(), mlp()
    for model, package in (ours, cat), (theirs, torch.optim):
        groups = [
            {"params": model[0].parameters(), "lr": 0.02, "tag": "first"},
            {"params": []},
            {"params": model[1:].parameters(), "weight_decay": 0.0},
        ]
        opt = getattr(package, rule)(groups, lr=0.01, weight_decay=0.1)
        train(model, opt, range(4))
        assert opt.param_groups[0]["tag"] == "first"
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_16_bit_weights_follow_fp32_masters(dtype):
    model, masters = fused(mlp(dtype)), mlp(dtype).float()
    opt, reference = cat.AdamW(model.parameters()), torch.optim.AdamW(masters.parameters())
    for step in range(3):
        for seed in range(2):
            loss_of(model, 2 * step + seed).backward()
        for p, master in zip(model.parameters(), masters.parameters(), strict=True):
            master.grad = p.grad.clone()
        opt.step()
        reference.step()
    for p, master in zip(model.parameters(), masters.parameters(), strict=True):
        assert_close(opt.master(p), master)
        assert torch.equal(p, opt.master(p).to(dtype))


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr("cuaccum.torch.grads.WORTH_A_HOOK", 0)


def test_an_unfused_16_bit_parameter_sums_in_fp32_in_the_flat_buffer(all_are_large):
    weight = nn.Parameter(torch.ones(3, dtype=BF16))
    weight.sum().backward()  # before there is an optimizer
    opt = cat.SGD([weight], lr=1.0)
    (weight * 2**-12).sum().backward()
    assert weight.grad.tolist() == [1 + 2**-12] * 3
    address = weight.grad.data_ptr()
    assert address == opt.follower.core.shard.sums.buckets[0].whole.ctypes.data
    opt.step()
    assert weight.tolist() == [-(2**-12)] * 3
    weight.sum().backward()
    assert weight.grad.data_ptr() == address


@pytest.mark.parametrize(
    "keep", [lambda g: g, Tensor.detach, Tensor.flatten], ids=["itself", "detached", "view"]
)
@pytest.mark.parametrize("deferred", [False, True])
def test_a_gradient_kept_across_zero_grad_is_not_overwritten(keep, deferred):
    pairs, store = with_sgd(mlp()), ca.WeightGradStore()
    for model, opt in pairs:
        for step in range(2):
            loss_of(model, step).backward()
            kept = [keep(p.grad) for p in model.parameters()]
            opt.zero_grad()
            with cat.deferred(store) if deferred else nullcontext():
                for seed in 8, 9:
                    loss_of(model, seed).backward()
            store.drain()
            for p, grad in zip(model.parameters(), kept, strict=True):
                p.grad -= 0.5 * grad.view_as(p)
            opt.step()
            opt.zero_grad()
    assert_same_weights(pairs[0][0], pairs[1][0])


def test_gradients_return_to_the_flat_buffer_once_none_is_kept(all_are_large):
    def addresses():
        opt.zero_grad()
        loss_of(model).backward()
        return {p.grad.data_ptr() for p in model.parameters()}

    model = fused(mlp())
    opt = cat.SGD(model.parameters())
    usual = addresses()
    assert usual == set(opt.follower.core.shard.sums.addresses)
    kept = [p.grad for p in model.parameters()]
    assert addresses().isdisjoint(usual)
    kept.clear()
    opt.step()
    assert addresses() == usual


@pytest.mark.parametrize("builtin", [False, True])
def test_clipping(builtin):
    (ours, opt), (theirs, reference) = with_sgd(mlp(), max_grad_norm=0.1 if builtin else None)
    for seed in range(3):
        for model in ours, theirs:
            loss_of(model, seed).backward()
        expected = nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).item()
        norm = None if builtin else nn.utils.clip_grad_norm_(ours.parameters(), 0.1)
        opt.step()
        reference.step()
        theirs.zero_grad()
        assert expected > 0.2
        assert float(opt.last_result.grad_norm if builtin else norm) == pytest.approx(
            expected, 1e-5
        )
    assert_same_weights(ours, theirs)


def test_a_closure():
    losses = []
    for model, opt in with_sgd(mlp()):

        def closure(model=model):
            (loss := loss_of(model)).backward()
            return loss

        with torch.no_grad():
            losses.append([opt.step(closure), loss_of(model)])
    for ours, theirs in zip(*losses, strict=True):
        assert_close(ours, theirs)


SCHEDULES = {
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=8),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 5),
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / 4),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_schedulers(schedule, rule, rate):
    ours, theirs = twins(mlp())
    for model, package in (ours, cat), (theirs, torch.optim):
        opt = getattr(package, rule)(model.parameters(), lr=rate(0.02))
        scheduler = SCHEDULES[schedule](opt)
        for seed in range(6):
            train(model, opt, [seed])
            scheduler.step()
    assert_same_weights(ours, theirs)


def test_the_lr_property_sets_every_group():
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    opt = cat.SGD([{"params": [weights[0]], "lr": 9.0}, {"params": [weights[1]]}])
    opt.lr = 0.5
    sum(weights).backward()
    opt.step()
    assert (opt.lr, [weight.item() for weight in weights]) == (0.5, [-0.5, -0.5])


def test_grad_scaler_unscales_once_and_skips():
    pairs = with_sgd(mlp())
    for model, opt in pairs:
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for seed in range(5):
            scaler.scale(loss_of(model, seed) * (torch.inf if seed == 1 else 1)).backward()
            if seed == 3:
                scaler.unscale_(opt)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
    assert pairs[0][1].step_count == 4
    assert_same_weights(pairs[0][0], pairs[1][0])


def test_fp16_weights_with_either_scaler():
    first, second = fused(mlp(FP16)), fused(mlp(FP16))
    plain, scaler = cat.SGD(first.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 2.0**22)
    scaled = cat.SGD(second.parameters(), lr=0.1, scaler=ca.LossScaler(2.0**22))
    applied = []
    for seed in range(10):
        scaler.scale(loss_of(first, seed)).backward()
        scaler.step(plain)
        scaler.update()
        plain.zero_grad()
        (loss_of(second, seed) * scaled.loss_scale).backward()
        scaled.step()
        applied += [seed] * scaled.last_result.updated
    assert 0 < plain.step_count == scaled.step_count < 10
    assert scaled.loss_scale.item() == scaler.get_scale()
    assert_same_weights(first, second, 0)
    reference = mlp(FP16).float()
    train(reference, torch.optim.SGD(reference.parameters(), 0.1), applied)
    assert_same_weights(first, reference, 5e-3)


@pytest.mark.parametrize("option", ["accumulation_steps", "scaler"])
def test_grad_scaler_is_refused_where_it_would_unscale_twice(option):
    model, scaler = fused(mlp()), torch.amp.GradScaler("cpu")
    opt = cat.SGD(model.parameters(), **{option: ca.LossScaler() if option == "scaler" else 2})
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match="GradScaler cannot be combined"):
        scaler.step(opt)


def test_an_accumulation_window():
    (ours, opt), (theirs, reference) = with_sgd(mlp(), accumulation_steps=3)
    for seed in range(6):
        train(ours, opt, [seed])
        assert opt.last_result.updated == (seed % 3 == 2)
        loss_of(theirs, seed).backward()
        if seed % 3 == 2:
            reference.step()
            reference.zero_grad()
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("backward_again", [True, False])
def test_clearing_the_model_inside_a_window_is_refused(fuse, backward_again):
    layer = nn.Linear(6, 3)
    opt = cat.SGD((fused(layer) if fuse else layer).parameters(), accumulation_steps=2)
    train(layer, opt, [0])
    layer.zero_grad()
    if backward_again:
        loss_of(layer).backward()
    with pytest.raises(RuntimeError, match="cleared or replaced inside a window"):
        opt.step()
    opt.zero_grad()
    train(layer, opt, [0, 1])
    assert opt.step_count == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: cat.AdamW([p], fuse=True), TypeError, "unexpected keyword argument 'fuse'"),
        (lambda p: cat.AdamW([p], differentiable=True), ValueError, "differentiable"),
        (lambda p: cat.Lamb([{"params": [p], "amsgrad": True}]), ValueError, "sets amsgrad"),
        (lambda p: cat.AdamW([p], lr=-1.0), ValueError, "Invalid learning rate"),
        (lambda p: cat.Lamb([p], lr=-1.0), ValueError, "lr must be in"),
        (lambda p: cat.AdamW([p, p]), ValueError, "repeated"),
        (lambda p: cat.AdamW([p], comm="gloo"), TypeError, "comm must be a communicator"),
        (lambda p: cat.Lars([p]), TypeError, "'lr'"),
        (lambda p: cat.Optimizer([p]), TypeError, "base class"),
        (
            lambda p: cat.SGD([("a", p), ("b", torch.ones(1, dtype=FP64))]),
            TypeError,
            "parameter 'b' cannot be optimized: .* float64",
        ),
        (lambda p: cat.SGD([p, torch.ones(1, device="meta")]), ValueError, "parameter 1 .* meta"),
    ],
)
def test_bad_arguments_change_nothing(build, error, message):
    weight = nn.Parameter(torch.ones(2, dtype=BF16))
    with pytest.raises(error, match=message):
        build(weight)
    assert weight.grad_dtype == BF16


def test_misuse_after_construction():
    model = mlp()
    opt = cat.SGD(model[0].parameters())
    with pytest.raises(TypeError, match="pass grad_multiplier by keyword"):
        opt.step(0.5)
    with pytest.raises(ValueError, match="not in this optimizer"):
        opt.master(model[3].weight)
    with pytest.raises(RuntimeError, match="no loss scale"):
        _ = opt.loss_scale
    train(model, opt, [0])
    model[0].bias.data = torch.ones(4)
    with pytest.raises(RuntimeError, match=r"had shape \(10,\), but now has \(4,\)"):
        opt.step()


@pytest.mark.parametrize("rows", [1, 2])  # one row's gradient would broadcast over the old four
def test_a_weight_cut_down_on_its_own_memory_is_stepped_in_its_new_shape(rows):
    weight = nn.Parameter(torch.ones(4, 4))
    opt = cat.SGD([weight], lr=1.0, momentum=0.9, max_grad_norm=1.0)
    weight.data = weight.data[:rows]
    weight.sum().backward()
    with pytest.raises(RuntimeError, match=r"resize or delete its opt\.state"):
        opt.step()
    del opt.state[weight]
    opt.step()
    torch.testing.assert_close(weight.data, torch.full((rows, 4), 1 - (4 * rows) ** -0.5))


def test_a_weight_viewed_as_another_dtype_is_stepped_in_it():
    weight = nn.Parameter(torch.zeros(4, dtype=BF16))
    opt = cat.SGD([weight], lr=0.5)
    weight.data = weight.data.view(FP16)
    weight.sum().backward()
    opt.step()
    assert weight.tolist() == [-0.5] * 4
