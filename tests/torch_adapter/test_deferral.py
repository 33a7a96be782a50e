"""Weight gradients that wait in a store."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cuaccum as ca
import cuaccum.torch as cat

from .support import BF16, DB, DY, G, X, assert_same_grads, batch, fused, loss_of, mlp, twins


@pytest.fixture
def store():
    store = ca.WeightGradStore()
    yield store
    store.clear()


def defer(store, layer, x=X, dy=DY, **options):
    with cat.deferred(store, **options):
        layer(x).backward(dy)
    store.flush()


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize("drain", [False, True])
def test_deferred_gradients_equal_immediate_ones(store, adopt, drain):
    late, now = fused(mlp(BF16)), fused(mlp(BF16))
    _opts = adopt and [cat.SGD(model.parameters()) for model in (late, now)]
    for seed in range(3):
        loss_of(now, seed).backward()
        with cat.deferred(store):
            loss_of(late, seed).backward()
        store.flush()
    assert late[0].weight.grad is late[3].bias.grad is None
    assert torch.equal(late[1].weight.grad, now[1].weight.grad)
    while store:
        store.drain() if drain else store.pop()
    assert_same_grads(late, now, 2e-6 if drain else 0)


@pytest.mark.parametrize("adopt", [False, True])
def test_whether_to_add_is_decided_when_the_product_runs(store, adopt):
    layer = fused(nn.Linear(2, 2))
    _opt = adopt and cat.SGD(layer.parameters())
    for _ in range(2):
        defer(store, layer)
    nn.functional.linear(X, layer.weight).backward(DY)
    store.pop()
    assert torch.equal(layer.weight.grad, 2 * G)
    assert torch.equal(layer.bias.grad, DB)
    layer.zero_grad()
    store.pop()
    assert torch.equal(layer.weight.grad, G)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_residuals(store, reentrant):
    ours, theirs = twins(nn.Linear(6, 6))
    for layer in ours, theirs:
        h = batch().requires_grad_()
        for _ in range(3):  # autograd hands one dy to both branches, and adds in place if it can
            h = h + checkpoint(layer, h, use_reentrant=reentrant)
        with cat.deferred(store):
            h.square().mean().backward()
    assert ours.weight.grad is None
    store.drain()
    assert_same_grads(ours, theirs)


@pytest.mark.parametrize("changed", ["x", "dy"])
@pytest.mark.parametrize("copy", [False, True])
def test_a_saved_tensor_changed_in_place(store, changed, copy):
    layer, saved = fused(nn.Linear(2, 2)), {"x": X[None].clone(), "dy": DY[None].clone()}
    defer(store, layer, **saved, copy=copy)
    saved[changed].zero_()
    if copy:
        store.pop()
        assert torch.equal(layer.weight.grad, G)
    else:
        with pytest.raises(RuntimeError, match=f"the {changed} saved .* was changed in place"):
            store.pop()
        assert layer.weight.grad is None


def test_activations_are_held_until_the_pop_and_no_longer(store):
    layer, x, dy = fused(nn.Linear(2, 2)), X.clone(), DY.clone()
    references = [weakref.ref(tensor.untyped_storage()) for tensor in (x, dy)]
    defer(store, layer, x, dy)
    del x, dy
    assert all(reference() is not None for reference in references)
    store.pop()
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_the_optimizer_waits_for_the_store(store, optimizer_first, tmp_path):
    layer = fused(nn.Linear(2, 2))
    nn.init.zeros_(layer.weight)
    opt = optimizer_first and cat.SGD(layer.parameters(), lr=1.0)
    defer(store, layer)
    opt = opt or cat.SGD(layer.parameters(), lr=1.0)
    for call in opt.step, opt.zero_grad, lambda: ca.save(tmp_path, opt):
        with pytest.raises(RuntimeError, match="waits in a WeightGradStore"):
            call()
    store.pop()
    opt.step()
    assert torch.equal(layer.weight, -G)


def test_a_stock_optimizer_cannot_step_too_early(store):
    layer = fused(nn.Linear(2, 2))
    layer(X).backward(DY)
    defer(store, layer)
    with pytest.raises(RuntimeError, match="waits in a WeightGradStore"):
        torch.optim.SGD(layer.parameters()).step()
    store.pop()
    assert torch.equal(layer.weight.grad, 2 * G)


def test_an_update_by_hand_that_came_too_early_is_noticed(store):
    layer = fused(nn.Linear(2, 2))
    defer(store, layer)
    layer.weight.detach().sub_(1)
    with pytest.raises(RuntimeError, match="was updated while its gradient waited"):
        store.pop()


def test_a_weight_with_a_post_accumulate_hook_is_not_deferred(store):
    layer, seen = fused(nn.Linear(2, 2)), []
    layer.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.tolist()))
    defer(store, layer)
    assert seen == [G.tolist()]


def test_contexts_nest_and_end_with_an_error(store):
    layer, inner = fused(nn.Linear(2, 2)), ca.WeightGradStore()
    with cat.deferred(store):
        with pytest.raises(RuntimeError, match="Mismatch in shape"):
            defer(inner, layer, dy=DY[:1])
        defer(inner, layer)
        layer(X).backward(2 * DY)
    layer(X).backward(4 * DY)
    for total, waiting in (4, inner), (5, store):
        assert torch.equal(layer.weight.grad, total * G)
        waiting.drain()
    assert torch.equal(layer.weight.grad, 7 * G)
    with pytest.raises(TypeError, match="store must be a WeightGradStore, not list"):
        defer([], layer)


def test_another_thread_is_not_deferred(store):
    layer = fused(nn.Linear(2, 2))
    with cat.deferred(store), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: layer(X).backward(DY)).result()
    assert torch.equal(layer.weight.grad, G)


def test_backward_stays_on_this_thread_only_while_deferring(store):
    """Else a GPU's backward would not find the store."""
    with cat.deferred(store):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()
