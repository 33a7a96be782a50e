import numpy as np
import pytest

import cuaccum as ca
from tests.support import FP16, Prescaled, assert_close, assert_equal, give, golden, on, parameter


@pytest.mark.parametrize("name", ["loss_scale_paddle", "loss_scale_torch"])
def test_follows_other_libraries(device, name):
    data, about = golden(name)
    p, scaler = parameter(device, [1]), Prescaled(**about["hyper"])
    opt = ca.SGD([p], scaler=scaler)
    for found_inf, scale in zip(data["found_inf"], data["scale"], strict=True):
        give(device, [p], [[np.inf if found_inf else 1]])
        assert opt.step().found_inf == found_inf
        assert_equal(device, scaler.scale, scale)
    assert isinstance(scaler.scale, device.xp.ndarray)


def test_gradients_are_unscaled_exactly_once(device):
    p = parameter(device, [0, 0], FP16)
    opt = ca.AdamW([p], max_grad_norm=1, scaler=Prescaled(128, growth_interval=1))
    give(device, [p], [[128 * 3, 128 * 4]])
    assert opt.step().grad_norm == 5
    assert_close(device, opt.shard.segments()[0].states[0], [0.06, 0.08])


def test_the_largest_scale_stays_finite_and_still_trains(device):
    p, scaler = parameter(device, [1]), Prescaled(2.0**127, growth_interval=1)
    opt = ca.SGD([p], lr=1, scaler=scaler)
    give(device, [p], [[2.0**125]])
    assert opt.step().grad_norm == 0.25
    assert_equal(device, scaler.scale, 2.0**127)
    assert_equal(device, p.data, [0.75])


@pytest.mark.parametrize(("min_scale", "steps", "floor"), [(1, 2000, 1), (0, 200, 2.0**-126)])
def test_the_scale_stops_at_its_floor(device, min_scale, steps, floor):
    p, scaler = parameter(device, [1], FP16), Prescaled(min_scale=min_scale)
    opt, nan = ca.AdamW([p], scaler=scaler, max_skips=None), on(device, [np.nan])
    for _ in range(steps):
        p.accumulate(nan)
        opt.step()
    assert_equal(device, scaler.scale, floor)
    assert_equal(device, opt.master(p), [1])
    assert opt.step_count == 0


def test_the_scale_counts_windows_not_calls(device):
    p, scaler = parameter(device, [1]), Prescaled(4, growth_interval=1)
    opt, scales = ca.SGD([p], scaler=scaler, accumulation_steps=2), []
    for _ in range(4):
        give(device, [p], [[1]])
        opt.step()
        scales.append(float(scaler.scale))
    assert scales == [4, 8, 8, 16]


def test_a_scaler_belongs_to_one_optimizer(device):
    scaler = Prescaled()
    ca.SGD([parameter(device, [1])], scaler=scaler)
    with pytest.raises(ValueError, match="belongs to another optimizer"):
        ca.SGD([parameter(device, [1])], scaler=scaler)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("init_scale", 0),
        ("init_scale", 0.5),
        ("init_scale", 1e39),
        ("growth_factor", 0.5),
        ("growth_interval", 0),
        ("backoff_factor", 2),
        ("backoff_factor", 0),
        ("backoff_interval", -1),
        ("min_scale", -1),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Prescaled(**{name: value})


def test_the_scale_is_changed_in_place_only():
    scaler = ca.LossScaler(4.0)
    scaler.scale *= 2
    with pytest.raises(AttributeError, match="scale cannot be replaced"):
        scaler.scale = 1.0
    assert scaler.scale == 8
