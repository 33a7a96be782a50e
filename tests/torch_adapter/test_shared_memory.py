"""Gradients and weights whose memory the program also uses, or has torch move."""

import pytest
import torch
from torch import nn

import cuaccum.torch as cat
from cuaccum.torch.grads import WORTH_A_HOOK

from .support import BF16, assert_same_weights, batch, fused, loss_of, mlp, train, with_sgd


def views_of_a_buffer(params):
    flat = torch.zeros(sum(p.numel() for p in params))
    for p, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
        p.grad = part.view_as(p)
    return [flat]


def data_in_a_buffer(params):
    flat = torch.zeros(sum(p.numel() for p in params))
    for p, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
        p.grad = torch.zeros_like(p)
        p.grad.data = part.view_as(p)
    return [flat]


def kept_in_a_list(params):
    for p in params:
        p.grad = torch.zeros_like(p)
    return [p.grad for p in params]


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("outputs", [3, WORTH_A_HOOK // 4])
@pytest.mark.parametrize("lend", [views_of_a_buffer, data_in_a_buffer, kept_in_a_list])
def test_a_grad_that_the_program_lent_stays_in_its_memory(lend, outputs, fuse):
    models = []
    for rule in cat.SGD, torch.optim.SGD:
        torch.manual_seed(0)
        models.append(model := nn.Linear(6, outputs))
        opt = rule((fused(model) if fuse and rule is cat.SGD else model).parameters(), lr=100.0)
        buffers = lend(list(model.parameters()))
        for seed in range(3):
            for micro_batch in seed, seed + 3:
                loss_of(model, micro_batch).backward()
            for buffer in buffers:
                buffer.mul_(0.01)
            opt.step()
            for buffer in buffers:
                buffer.zero_()
    assert_same_weights(*models)


@pytest.mark.parametrize("before_the_step", [False, True])
@pytest.mark.parametrize(
    "share", [nn.Module.share_memory, lambda m: m[0].weight.grad.share_memory_()]
)
def test_shared_memory(share, before_the_step):
    runs = with_sgd(mlp())
    for model, opt in runs:
        for seed in range(4):
            opt.zero_grad()
            loss_of(model, seed).backward()
            if before_the_step:
                share(model)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
            if seed == 1:
                share(model)
    assert_same_weights(runs[0][0], runs[1][0])


def test_a_remainder_is_read_beside_the_weight_that_has_moved():
    model = mlp(BF16)
    opt = cat.AdamW(model.parameters(), master_dtype="int16")
    train(model, opt, range(2))
    before = opt.master(model[0].weight)
    model.share_memory()
    litter = [torch.full_like(p, 7) for p in model.parameters() for _ in range(50)]
    assert torch.equal(opt.master(model[0].weight), before)
    assert litter


def test_a_step_leaves_graphs_of_the_weights_that_it_passes_over():
    frozen, unused, used = (nn.Linear(6, 6) for _ in range(3))
    opt = cat.AdamW(nn.ModuleList([frozen.requires_grad_(False), unused, used]).parameters())
    x = batch().requires_grad_()
    valid, stale = frozen(unused(x)).sum(), used(x).sum()
    used(x).sum().backward()
    opt.step()
    valid.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
