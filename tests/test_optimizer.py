"""What all the rules share, shown on one or two of them."""

import numpy as np
import pytest

import cuaccum as ca
from tests.support import BF16, FP16, Prescaled, assert_close, assert_equal, give, on, parameter


def adamw(params, **options):
    """Moves a weight by -0.1 a step, while its gradient stays the same."""
    return ca.AdamW(params, lr=0.1, weight_decay=0, **options)


@pytest.mark.parametrize(
    ("decay", "expected"), [(0, [2.646447, 3.646447]), (0.1, [2.659774, 3.633603])]
)
def test_lamb_takes_whole_norms_and_decays_outside_the_moments(device, decay, expected):
    params = [parameter(device, [3, 4]), parameter(device, [1])]
    give(device, params, [[1, 1], [1]])
    ca.Lamb(params, lr=0.1, weight_decay=decay).step()
    assert_close(device, params[0].data, expected)
    assert_close(device, params[1].data, [0.9])


@pytest.mark.parametrize(("from_master", "norm"), [(True, 1 + 2**-9), (False, 1)])
def test_lamb_can_take_the_norm_of_the_16_bit_weight(device, from_master, norm):
    p = parameter(device, [0], BF16)
    opt = ca.Lamb([p], lr=0.5, weight_decay=0, use_master_param_norm=from_master)
    opt.set_master(p, on(device, [1 + 2**-9]))
    give(device, [p], [[1]])
    opt.step()
    assert_close(device, opt.master(p), [1 + 2**-9 - 0.5 * norm])


@pytest.mark.parametrize("on_device", [False, True])
def test_the_multiplier_divides_by_tokens(device, on_device):
    p = parameter(device, [0])
    opt = ca.SGD([p], lr=1)
    give(device, [p], [[1]])
    give(device, [p], [[9]])
    assert opt.step(on(device, 0.25, BF16) if on_device else 0.25).grad_norm == 2.5
    assert_equal(device, p.data, [-2.5])


def test_empty_tensors_do_not_disturb_their_neighbours(device):
    params = [parameter(device, np.ones(n)) for n in (1, 1, 0, 1, 0)]
    opt = adamw(params)
    give(device, params, [np.ones(p.data.shape) for p in params])
    opt.step()
    assert_close(device, device.xp.concatenate([p.data for p in params]), [0.9] * 3)


def test_only_empty_tensors(device):
    p = parameter(device, np.ones((0, 3)), BF16)
    opt = ca.Lamb([p])
    give(device, [p], [np.ones((0, 3))])
    assert opt.step().grad_norm == 0
    assert opt.master(p).shape == (0, 3)


def test_each_parameter_has_its_own_count(device):
    a, b = parameter(device, [1]), parameter(device, [1])
    opt = adamw([a, b])
    for grad in None, None, [1]:
        give(device, [a, b], [[1], grad])
        opt.step()
    assert_close(device, a.data, [0.7])
    assert_close(device, b.data, [0.9])


def test_thousands_of_tensors(device):
    memory = on(device, np.ones(2100))
    params = [ca.Parameter(memory[i : i + 1]) for i in range(2100)]
    opt, used = adamw(params), np.arange(2100) % 7 == 6
    ca.accumulate(params[6::7], [on(device, [1])] * 300)
    assert opt.step().grad_norm == pytest.approx(300**0.5)
    assert_close(device, memory, np.where(used, 0.9, 1))


@pytest.mark.parametrize("bad", [[np.inf, 1], [1, np.nan], [3e38, 3e38]])
def test_a_skipped_step_is_not_counted(device, bad):
    p = parameter(device, [1, 1])
    opt = adamw([p])
    give(device, [p], [bad])
    skipped = opt.step()
    assert p.main_grad is None
    give(device, [p], [[1, 1]])
    applied = opt.step()
    assert (skipped.updated, skipped.found_inf, applied.updated, applied.found_inf) == (
        False,
        True,
        True,
        False,
    )
    assert not np.isfinite(skipped.grad_norm)
    assert opt.step_count == 1
    assert_close(device, p.data, [0.9, 0.9])


def test_a_huge_finite_gradient_is_clipped_not_lost(device):
    p = parameter(device, [0, 0])
    give(device, [p], [[1.5e38, 2e38]])
    assert ca.SGD([p], lr=1, max_grad_norm=0.5).step().grad_norm == pytest.approx(2.5e38)
    assert_close(device, p.data, [-0.3, -0.4])


def test_unchecked_steps_take_no_norm(device):
    p = parameter(device, [1, 1])
    give(device, [p], [[np.inf, 1]])
    result = ca.SGD([p], lr=1, skip_nonfinite=False).step()
    assert (result.updated, result.found_inf, result.grad_norm) == (True, False, None)
    assert_equal(device, p.data, [-np.inf, 0])


def test_a_step_with_no_gradient_changes_nothing(device):
    opt = adamw([parameter(device, [1])], scaler=Prescaled(2, growth_interval=1))
    result = opt.step()
    assert (result.updated, result.found_inf, opt.step_count) == (False, False, 0)
    assert float(opt.scaler.scale) == 2


def test_results_stay_readable(device):
    p = parameter(device, [0])
    opt, results = ca.SGD([p]), []
    for i in range(300):
        give(device, [p], [[i]])
        results.append(opt.step())
    assert [result.grad_norm for result in results] == list(range(300))
    give(device, [p], [[-1]])
    opt.step()
    assert [result.grad_norm for result in results] == list(range(300))


def test_inside_a_window_step_and_zero_grad_do_nothing(device):
    p = parameter(device, [0])
    opt = ca.SGD([p], lr=1, accumulation_steps=3)
    outcomes = []
    for grad in 1, 2, 4, np.inf, 1, 1, 8, 8, 8:
        give(device, [p], [[grad]])
        result = opt.step()
        opt.zero_grad()
        outcomes.append((result.updated, result.found_inf))
    idle = [(False, False)] * 2
    assert outcomes == [*idle, (True, False), *idle, (False, True), *idle, (True, False)]
    assert_equal(device, p.data, [-31])


def test_the_first_step_keeps_loaded_weights(device):
    p = parameter(device, [1], BF16)
    opt = adamw([p])
    p.data[...] = 5
    give(device, [p], [[1]])
    opt.step()
    assert_close(device, opt.master(p), [4.9])


@pytest.mark.parametrize(
    ("dtype", "spacing"), [(BF16, 2**-7), (FP16, 2**-10)], ids=["bf16", "fp16"]
)
@pytest.mark.parametrize("size", [3, 768])
def test_weights_round_to_nearest_even(device, dtype, spacing, size):
    p = parameter(device, np.ones(size), dtype)
    opt, moves = ca.SGD([p], lr=1), np.resize([0.5, 1.5, 0.51], size)
    give(device, [p], [-moves * spacing])
    opt.step()
    assert_equal(device, p.data, 1 + np.resize([0, 2, 1], size) * spacing)


@pytest.mark.parametrize("requires_grad", [True, False])
def test_master_is_a_copy_and_set_master_sets_the_weight(device, requires_grad):
    p = ca.Parameter(on(device, np.zeros((3, 2)), BF16).T, requires_grad=requires_grad)
    opt, value = adamw([p]), np.arange(1, 7).reshape(2, 3) + 2**-12
    opt.set_master(p, on(device, value))
    opt.master(p)[...] = 0
    assert_equal(device, opt.master(p), value)
    assert_equal(device, p.data, value.round())


def test_rates_can_change_for_all_groups_or_one(device):
    a, b, c = (parameter(device, [0]) for _ in range(3))
    opt = ca.SGD([{"params": [a]}, {"params": [b], "lr": 2}], lr=1, momentum=0.5)

    def moved(*params):
        give(device, params, [[1]] * len(params))
        opt.step()
        return [-float(p.data[0]) for p in params]

    assert moved(a, b) == [1, 2]
    opt.lr = 10
    opt.param_groups[1]["lr"] = 100
    assert opt.lr == 10
    assert moved(a, b) == [16, 152]
    opt.add_param_group({"params": [c], "lr": 3})
    assert moved(a, c) == [33.5, 3]
    assert opt.step_count == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1}, ValueError, r"lr must be in \[0, inf\).*not -1"),
        ({"lr": np.nan}, ValueError, "lr must be"),
        ({"lr": "1e-3"}, TypeError, "lr must be a number, not str"),
        ({"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] must be in \[0, 1\)"),
        ({"betas": 0.9}, ValueError, "betas must be a pair"),
        ({"eps": -1e-8}, ValueError, "eps must be"),
        ({"weight_decay": np.inf}, ValueError, "weight_decay must be"),
        ({"trust_clip": 10.0}, TypeError, "trust_clip must be True or False"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm must be"),
        ({"accumulation_steps": 0}, ValueError, "accumulation_steps must be at least 1"),
        ({"accumulation_steps": 2.0}, TypeError, "accumulation_steps must be an integer"),
        ({"scaler": 1024}, TypeError, "scaler must be a LossScaler"),
        ({"scaler": Prescaled(), "skip_nonfinite": False}, ValueError, "skip_nonfinite"),
        ({"comm": "world"}, TypeError, "comm must be a communicator"),
        ({"momentum": 0.9}, TypeError, "momentum"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ca.Lamb([ca.Parameter(np.ones(1, FP16))], **options)


def test_bad_parameters(device):
    memory = on(device, np.ones(4))
    p, named = ca.Parameter(memory[:3]), parameter(device, [1], name="w")
    for params, error, message in [
        ([], ValueError, "params is empty"),
        (p, TypeError, "params must be a list"),
        ([memory], TypeError, "wrap each array"),
        ([{"params": [p]}, {"params": [p]}], ValueError, "parameter 1 is repeated"),
        ([p, ca.Parameter(memory[2:])], ValueError, "parameter 0 and parameter 1 overlap"),
        ([named, parameter(device, [1], name="w")], ValueError, "names must differ"),
        ([{"params": [p], "weight_decy": 0}], ValueError, "unknown option 'weight_decy'"),
        ([{"params": [p], "lr": -1}], ValueError, "lr must be"),
        ([{"lr": 1}], TypeError, "the key 'params'"),
        ([p] * 200_000, ValueError, "at most 131072"),
    ]:
        with pytest.raises(error, match=message):
            ca.Lamb(params)


def test_a_refused_call_loses_nothing(device):
    p = parameter(device, [1])
    opt = adamw([p])
    give(device, [p], [[1]])
    with pytest.raises(ValueError, match="grad_multiplier"):
        opt.step(np.inf)
    with pytest.raises(ValueError, match="lr must be"):
        opt.lr = -1
    with pytest.raises(ValueError, match="not in this optimizer"):
        opt.master(parameter(device, [1]))
    with pytest.raises(ValueError, match="value has shape"):
        opt.set_master(p, on(device, [1, 2]))
    opt.param_groups[0]["betas"] = [2, 0.9]
    with pytest.raises(ValueError, match=r"betas\[0\]"):
        opt.step()
    opt.param_groups[0]["betas"][0] = 0.9
    opt.step()
    assert_close(device, p.data, [0.9])


def test_devices_do_not_mix(gpu):
    p = parameter(gpu, [1])
    with pytest.raises(ValueError, match="parameter 1 is on cpu"):
        ca.Lamb([p, ca.Parameter(np.ones(1, FP16))])
    with pytest.raises(ValueError, match="grad_multiplier is on cpu"):
        ca.Lamb([p]).step(np.ones((), np.float32))
