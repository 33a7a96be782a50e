"""One table of update rules, through the same properties."""

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.testing import equations as reference
from cuaccum.testing.equations import Reference
from tests.support import (
    BF16,
    FLOATS,
    GOLDEN,
    Prescaled,
    assert_close,
    assert_equal,
    dense_variant,
    give,
    golden,
    on,
    parameter,
    wide,
)

ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
MOMENTUM = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}
RULES = {
    "lamb": (ca.Lamb, reference.lamb, ADAM),
    "lamb-trust-clip": (ca.Lamb, reference.lamb, ADAM | {"trust_clip": True}),
    "lamb-apex": (ca.Lamb, reference.lamb, ADAM | {"always_adapt": False, "weight_decay": 0}),
    "adamw": (ca.AdamW, reference.adamw, ADAM),
    "adam": (ca.Adam, reference.adam, ADAM),
    "adamax": (ca.Adamax, reference.adamax, ADAM),
    "momentum": (ca.SGD, reference.sgd, MOMENTUM | {"nesterov": False}),
    "nesterov": (ca.SGD, reference.sgd, MOMENTUM | {"nesterov": True}),
    "lars": (ca.Lars, reference.lars, MOMENTUM | {"lars_coeff": 0.5, "eps": 1e-3}),
    "decayed-adagrad": (
        ca.DecayedAdagrad,
        reference.decayed_adagrad,
        {"lr": 0.02, "decay": 0.9, "eps": 1e-4},
    ),
}
SHAPES = [(), (0,), (1,), (37,), (16, 16), (3, 5, 7), (130, 131)]

every_rule = pytest.mark.parametrize(("rule", "equations", "options"), RULES.values(), ids=RULES)


@every_rule
@pytest.mark.parametrize("seed", range(2))
def test_matches_float64_on_any_shape_dtype_and_alignment(device, rule, equations, options, seed):
    rng = np.random.default_rng(seed)
    weights = [
        np.asarray(rng.normal(size=s)).astype(FLOATS[(i + seed) % 3]) for i, s in enumerate(SHAPES)
    ]
    params = [ca.Parameter(dense_variant(device, rng, w)) for w in weights]
    limit = [None, 30.0][seed]
    opt = rule(params, **options, max_grad_norm=limit, scaler=Prescaled(64) if seed else None)
    expected = Reference(equations, weights, limit, **options)

    for step in range(4):
        grads = [rng.normal(size=s) * 3**step / 9 if rng.random() < 0.8 else None for s in SHAPES]
        give(device, params, [g if g is None else g * 64**seed for g in grads])
        result = opt.step(grad_multiplier=0.5)
        assert result.grad_norm == pytest.approx(expected.step(grads, 0.5), rel=1e-6)
        assert all(p.main_grad is None for p in params)

    for p, weight in zip(params, expected.weights, strict=True):
        assert_close(device, opt.master(p), weight)
        assert_equal(device, p.data, device.host(opt.master(p)).astype(p.data.dtype))


@every_rule
def test_a_skipped_step_and_a_window_change_no_bits(device, rule, equations, options):
    grads = np.random.default_rng(0).normal(size=(4, 300))

    def run(sequence, calls_per_step, **common):
        p = parameter(device, np.linspace(-1, 1, 300), BF16)
        opt = rule([p], **options, **common)
        for i, grad in enumerate(sequence, 1):
            give(device, [p], [grad])
            if i % calls_per_step == 0:
                opt.step()
        assert opt.step_count == 2
        return wide(device, opt.master(p))

    plain, bad = run(grads, 2), np.where(np.arange(300) == 299, np.nan, 1)
    assert (run([*grads[:2], bad, grads[0], *grads[2:]], 2) == plain).all()
    assert (run(grads, 1, accumulation_steps=2) == plain).all()
    assert (run(grads, 2, skip_nonfinite=False) == plain).all()


@every_rule
def test_alignment_changes_no_bits(device, rule, equations, options):
    values, grad = np.random.default_rng(0).normal(size=(2, 1000))
    masters = []
    for skip in 0, 1:
        p = ca.Parameter(on(device, np.r_[[0] * skip, values], BF16)[skip:])
        opt = rule([p], **options, max_grad_norm=1)
        give(device, [p], [grad])
        opt.step()
        masters.append(opt.master(p))
    assert_equal(device, masters[0], device.host(masters[1]))


@every_rule
def test_edited_weights_are_the_truth(device, rule, equations, options):
    p = parameter(device, np.linspace(1, 2, 300), BF16)
    opt, expected = rule([p], **options), Reference(equations, [device.host(p.data)], **options)
    for edited in [], slice(0, 300, 7), slice(290, 300):
        if edited:
            p.data[edited] = 5
            expected.weights[0][edited] = 5
            assert_close(device, opt.master(p), expected.weights[0])
        give(device, [p], [np.ones(300)])
        opt.step()
        expected.step([np.ones(300)])
    assert_close(device, opt.master(p), expected.weights[0])


@every_rule
def test_zeros_stay_finite_with_no_eps(device, rule, equations, options):
    p = parameter(device, np.zeros(5))
    opt = rule([p], **options | ({"eps": 0} if "eps" in options else {}))
    give(device, [p], [np.zeros(5)])
    assert opt.step().updated
    assert_equal(device, p.data, np.zeros(5))


@every_rule
def test_descends_a_bowl(rule, equations, options):
    target = np.linspace(1, 2, 20, dtype=np.float32)
    p = ca.Parameter(np.full(20, 3, BF16))
    opt = rule([p], **options | ({"weight_decay": 1e-4} if "weight_decay" in options else {}))
    for step in range(400):
        opt.lr = options["lr"] * (1 - step / 400)
        p.accumulate(opt.master(p) - target)
        opt.step()
    assert abs(opt.master(p) - target).max() < 0.02


GOLDEN_RULES = {
    "lamb": ca.Lamb,
    "adam": ca.Adam,
    "adamw": ca.AdamW,
    "adamax": ca.Adamax,
    "sgd": ca.SGD,
    "momentum": ca.SGD,
    "merged_momentum": ca.SGD,
    "lars_momentum": ca.Lars,
    "decayed_adagrad": ca.DecayedAdagrad,
}
FILES = sorted(
    f.stem for f in GOLDEN.glob("*.safetensors") if not f.stem.startswith(("loss", "mlp"))
)


@pytest.mark.parametrize("name", FILES)
def test_matches_other_libraries(device, name):
    data, about = golden(name)
    options = about["hyper"]
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    multiplier = options.pop("rescale_grad", 1.0)
    params = [parameter(device, data[f"param.{i}"]) for i in range(5)]
    groups = [{"params": [p]} for p in params]
    for i in about["no_decay"]:
        groups[i]["weight_decay"] = 0.0
    opt = GOLDEN_RULES[about["optimizer"]](groups, **options)
    for step in range(8):
        give(device, params, [data[f"grad.{step}.{i}"] for i in range(5)])
        opt.step(multiplier)
        for i, p in enumerate(params):
            assert_close(device, p.data, data[f"expect.{step}.{i}"])
