"""What would otherwise go wrong in silence: stalls, stale addresses and ignored settings."""

import copy
import pickle

import numpy as np
import pytest
import torch

import cuaccum as ca
from tests.support import DY, FP32, G, Prescaled, X, assert_equal, give, on, parameter
from tests.test_plans import python_calls


def skip(device, opt, steps):
    for _ in range(steps):
        give(device, opt.param_groups[0]["params"], [[np.nan]])
        opt.step()


def test_a_run_that_only_skips_is_stopped(device):
    p = parameter(device, [1])
    opt = ca.SGD([p], lr=0.5, max_skips=3)
    skip(device, opt, 2)
    give(device, [p], [[1]])
    opt.step()
    skip(device, opt, 2)
    for _ in range(5):  # with no gradient there is nothing to skip
        opt.step()
    with pytest.raises(RuntimeError, match="max_skips=3 steps in a row were skipped"):
        skip(device, opt, 1 if device.name != "cuda" else 1000)
    assert_equal(device, p.data, [0.5])
    assert ca.SGD([p]).max_skips == 100


@pytest.mark.parametrize(("backoff", "free"), [(0.5, 4), (1, 0)])
def test_skips_do_not_count_while_the_scale_can_fall(backoff, free):
    scaler = Prescaled(16, backoff_factor=backoff)
    opt = ca.SGD([p := ca.Parameter(np.ones(1, FP32))], scaler=scaler, max_skips=2)
    for _ in range(free + 1):
        p.accumulate(np.full(1, np.inf, FP32))
        opt.step()
    p.accumulate(np.full(1, np.inf, FP32))
    with pytest.raises(RuntimeError, match="max_skips"):
        opt.step()


def test_counting_skips_makes_no_host_wait(sim):
    opt = ca.SGD([p := parameter(sim, [1])], scaler=Prescaled(2))
    nan = on(sim, [np.nan])
    with sim.count() as counted, pytest.raises(RuntimeError, match="max_skips=100"):
        [(p.accumulate(nan), opt.step()) for _ in range(101)]
    assert counted.host_waits == counted.downloads == []
    assert counted.kernel_names.count("decide") == 101


def test_a_scale_that_was_never_read_is_refused(device):
    p, scaler = parameter(device, [1]), ca.LossScaler(4)
    opt = ca.SGD([p], lr=1, scaler=scaler)
    opt.load_state_dict(opt.state_dict())
    give(device, [p], [[1]])
    with pytest.raises(RuntimeError, match="its scale has never been read"):
        opt.step()
    opt.zero_grad()
    p.accumulate(on(device, [1]) * scaler.scale)
    opt.step()
    assert_equal(device, p.data, [0])


def test_so_is_one_that_was_read_before_it_moved_to_the_gpu(gpu):
    p, scaler = parameter(gpu, [1]), ca.LossScaler(4)
    stale = float(scaler.scale)
    opt = ca.SGD([p], scaler=scaler)
    give(gpu, [p], [[stale]])
    with pytest.raises(RuntimeError, match="after building the optimizer"):
        opt.step()


@pytest.mark.parametrize("rule", [ca.AdamW, ca.Adam, ca.Lamb, ca.DecayedAdagrad])
def test_a_gradient_too_large_to_square_is_skipped_unless_it_is_clipped(device, rule):
    for limit in None, 1.0:
        opt = rule([p := parameter(device, [1])], lr=0.1, max_grad_norm=limit)
        give(device, [p], [[1e21]])
        assert opt.step().updated == bool(limit)
        entry = opt.state_dict()["parameters"][0]
        assert all(np.isfinite(entry[name]).all() for name in opt.rule.states)


def test_last_ends_a_short_window(device):
    opt = ca.SGD([p := parameter(device, [0])], lr=1, accumulation_steps=3)
    for last, updated in (
        (False, False),
        (True, True),
        (False, False),
        (False, False),
        (False, True),
    ):
        give(device, [p], [[1]])
        assert opt.step(last=last).updated == updated
    assert_equal(device, p.data, [-5])


def test_settings_that_are_assigned_take_effect_or_are_refused(device):
    opt = ca.SGD([p := parameter(device, [0])], lr=1, scaler=Prescaled(1))
    opt.max_grad_norm, opt.param_groups[0]["maximize"] = 0.5, True
    give(device, [p], [[2]])
    opt.step()
    assert_equal(device, p.data, [0.5])
    for owner, name in (opt, "momentum"), (opt, "accumulation_steps"), (opt, "scaler"), (p, "grad"):
        with pytest.raises(AttributeError):
            setattr(owner, name, 2)
    with pytest.raises(AttributeError):
        opt.scaler.growth_interval = 2
    with pytest.raises(ValueError, match="max_grad_norm must be"):
        opt.max_grad_norm = -1


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda group: group.update(max_grad_norm=1.0), ValueError, "sets max_grad_norm"),
        (lambda group: group.update(amsgrad=True), ValueError, "sets amsgrad"),
        (
            lambda group: group["params"].append(ca.Parameter(np.ones(1, FP32))),
            RuntimeError,
            "add_",
        ),
        (lambda group: group["params"].clear(), RuntimeError, "were changed"),
    ],
)
def test_group_edits_that_cannot_take_effect_are_refused(edit, error, message):
    opt = ca.AdamW([p := ca.Parameter(np.ones(1, FP32))])
    p.accumulate(p.data)
    edit(opt.param_groups[0])
    with pytest.raises(error, match=message):
        opt.step()
    assert (p.data[0], p.main_grad[0]) == (1, 1)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match=r"grads\[0\] has a mask"):
        ca.grad_norm([np.ma.array([1, 1e20], FP32, mask=[False, True])])
    x = X.astype(FP32)
    ca.linear_grad_add(x, x, x.copy())
    with pytest.raises(TypeError, match="x has a mask"):
        ca.linear_grad_add(np.ma.array(x), x, x.copy())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_copied_parameter_is_its_own(duplicate, array):
    p = ca.Parameter(array(np.ones(2, FP32)), "w")
    opt = ca.SGD([p], lr=0.25)
    p.accumulate(p.data)
    twin = duplicate(p)
    ca.SGD([twin], lr=0.5).step()
    opt.step()
    assert (twin.name, twin.data.tolist(), p.data.tolist()) == ("w", [0.5] * 2, [0.75] * 2)
    for holder in opt, ca.WeightGradStore():
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(holder)


def test_a_tensor_that_has_moved_is_refused_before_its_old_memory_is_touched(tmp_path):
    opt = ca.SGD([p := ca.Parameter(torch.ones(4))], lr=0.5)
    p.accumulate(torch.ones(4))
    p.data.share_memory_()
    calls = opt.step, opt.state_dict, lambda: opt.master(p), lambda: opt.set_master(p, p.data)
    for call in *calls, lambda: ca.save(tmp_path, opt), lambda: ca.SGD([p]):
        with pytest.raises(RuntimeError, match="has moved to other memory"):
            call()


@pytest.mark.parametrize("finish", ["pop", "drain"])
def test_a_deferred_product_has_the_values_of_its_call(device, finish):
    weight, store = parameter(device, G), ca.WeightGradStore()
    x, dy = on(device, X), on(device, DY)
    store.put(x, dy, weight)
    store.flush()
    x[...], dy[...] = 7, 7
    getattr(store, finish)()
    assert_equal(device, weight.main_grad, G)


def test_a_deferred_tensor_that_torch_does_not_watch_is_copied_and_a_moved_one_followed():
    weight, store = ca.Parameter(torch.zeros(2, 2)), ca.WeightGradStore()
    dy = torch.tensor(DY).float()
    with torch.inference_mode():
        x = torch.tensor(X).float()
        store.put(x, dy, weight)
        x.zero_()
    dy.share_memory_()
    store.drain()
    assert weight.main_grad.tolist() == G.tolist()


def test_adding_a_group_does_not_visit_the_others():
    def add():
        opt.add_param_group({"params": [ca.Parameter(np.ones(4, FP32))]})

    opt = ca.SGD([ca.Parameter(np.ones(4, FP32))], lr=1)
    add()
    early = len(python_calls(add))
    for _ in range(50):
        add()
    assert len(python_calls(add)) == early
    last = opt.param_groups[-1]["params"][0]
    with pytest.raises(ValueError, match=r"parameter 53 and parameter 54 overlap"):
        opt.add_param_group({"params": [ca.Parameter(last.data[1:])]})
    last.accumulate(last.data)
    opt.step()
    assert not last.data.any()
