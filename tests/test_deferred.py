import weakref

import numpy as np
import pytest
import torch

import cuaccum as ca
from tests.support import BF16, DB, DY, G, X, assert_close, assert_equal, on, parameter, wide


@pytest.fixture
def layer(device):
    return parameter(device, np.zeros((2, 2)), BF16), parameter(device, [0, 0], BF16)


def put(device, store, layer, factor=1, **options):
    store.put(on(device, X, BF16), on(device, factor * DY, BF16), *layer, **options)


def test_batches_run_oldest_first_and_add(device, layer):
    store = ca.WeightGradStore()
    for factors in [1, 1], [], [3]:
        for factor in factors:
            put(device, store, layer, factor)
        store.flush()
    assert layer[0].main_grad is None
    for waiting, total in (3, 2), (2, 2), (1, 5):
        assert len(store) == waiting
        store.pop()
        assert_equal(device, layer[0].main_grad, total * G)
        assert_equal(device, layer[1].main_grad, total * DB)
    with pytest.raises(RuntimeError, match="no closed batch"):
        store.pop()


def test_emptiness_is_decided_when_the_product_runs(device, layer):
    store = ca.WeightGradStore()
    put(device, store, layer, layout="out_in")
    layer[0].accumulate(on(device, G))
    opt = ca.SGD(layer, lr=1)  # moves the buffers while the product waits
    store.drain()
    opt.step()
    assert_equal(device, layer[0].data, -G - G.T)


def test_pop_has_the_bits_of_immediate_calls_and_drain_their_sum(device):
    rng = np.random.default_rng(0)
    batches = [
        [on(device, rng.normal(size=(2, rows, n)), BF16) for n in (24, 40)]
        for rows in (9, 0, 33, 1)
    ]
    sums = {}
    for how in "now", "pop", "drain":
        layer = parameter(device, np.zeros((24, 40))), parameter(device, np.zeros(40))
        store = ca.WeightGradStore()
        for i, (x, dy) in enumerate(batches):
            (ca.linear_grad_add if how == "now" else store.put)(x, dy, *layer)
            if how == "pop" or i == 1:
                store.flush()
        while how == "pop" and len(store):
            store.pop()
        store.drain()
        assert len(store) == 0
        sums[how] = [p.main_grad for p in layer]
    for now, popped, drained in zip(*sums.values(), strict=True):
        assert_equal(device, popped, device.host(now))
        assert_close(device, drained, wide(device, now), atol=2e-5)


@pytest.mark.parametrize("finish", ["pop", "drain", "clear"])
def test_inputs_are_held_until_used_and_no_longer(device, layer, finish):
    store, x, dy = ca.WeightGradStore(), on(device, X, BF16), on(device, DY, BF16)
    store.put(x, dy, *layer, copy=False)
    store.flush()
    references = weakref.ref(x), weakref.ref(dy)
    del x, dy
    assert all(reference() is not None for reference in references)
    getattr(store, finish)()
    assert all(reference() is None for reference in references)
    assert (layer[0].main_grad is None) == (finish == "clear")


def test_copy_lets_the_caller_reuse_its_buffers(device, layer):
    store, x, dy = ca.WeightGradStore(), on(device, X), on(device, DY)
    store.put(x, dy, *layer, copy=True)
    x[...], dy[...] = 0, 0
    store.drain()
    assert_equal(device, layer[0].main_grad, G)


@pytest.mark.parametrize("finish", ["pop", "drain"])
def test_a_changed_torch_input_is_an_error_never_zeros(finish):
    store, x, weight = (
        ca.WeightGradStore(),
        torch.tensor(X).float(),
        ca.Parameter(torch.zeros(2, 2)),
    )
    store.put(torch.ones(2, 2), torch.ones(2, 2), weight)
    store.put(x, torch.tensor(DY).float(), weight)
    store.flush()
    x.zero_()
    with pytest.raises(RuntimeError, match=r"the x saved for .* was changed in place"):
        getattr(store, finish)()
    assert weight.main_grad is None
    store.clear()


def test_waiting_work_blocks_an_update_but_not_a_window(device, layer):
    store, opt = ca.WeightGradStore(), ca.SGD(layer, lr=1, accumulation_steps=2)
    put(device, store, layer)
    with pytest.raises(RuntimeError, match="cannot zero_grad while a gradient of Parameter"):
        opt.zero_grad()
    assert not opt.step().updated
    with pytest.raises(RuntimeError, match="cannot update"):
        opt.step()
    with pytest.raises(RuntimeError, match=r"call flush\(\)"):
        store.pop()
    store.drain()
    assert opt.step().updated
    assert_equal(device, layer[0].data, -G)


def test_a_frozen_weight_waits_for_nothing(device, layer):
    layer[0].requires_grad = False
    store, opt = ca.WeightGradStore(), ca.SGD(layer[:1])
    put(device, store, layer)
    opt.step()
    store.drain()
    assert layer[0].main_grad is None
    assert_equal(device, layer[1].main_grad, DB)


def test_discarding_a_store_with_work_warns_and_its_sums_are_refused(device, layer):
    store, opt = ca.WeightGradStore(), ca.SGD(layer)
    put(device, store, layer)
    with pytest.warns(RuntimeWarning, match="1 weight gradients not computed"):
        del store
    with pytest.raises(RuntimeError, match="was discarded with its WeightGradStore"):
        opt.step()
    opt.zero_grad()
    assert not opt.step().updated


def test_put_checks_at_once_and_counts_nothing_bad(device, layer):
    store, x = ca.WeightGradStore(), on(device, X)
    with pytest.raises(TypeError, match="weight must be a Parameter"):
        store.put(x, x, on(device, G))
    with pytest.raises(ValueError, match="bias has shape"):
        store.put(x, x, layer[0], parameter(device, [0]))
    assert not ca.SGD(layer).step().updated


def test_one_store_serves_two_devices(gpu):
    weights = parameter(gpu, X), ca.Parameter(np.zeros((2, 2), BF16))
    store = ca.WeightGradStore()
    store.put(on(gpu, X), on(gpu, DY), weights[0])
    store.put(X.astype(BF16), DY.astype(BF16), weights[1])
    store.drain()
    assert gpu.host(weights[0].main_grad).tolist() == weights[1].main_grad.tolist() == G.tolist()
