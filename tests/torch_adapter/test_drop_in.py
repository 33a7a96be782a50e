"""Programs written for torch's optimizers, run with ours and with torch's."""

import inspect
import pickle
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import cuaccum.torch as cat

from .support import BF16, assert_close, assert_same_weights, fused, loss_of, mlp, train, twins

NAMES = "SGD", "Adam", "AdamW", "Adamax"
STEADY = {"SGD": {"momentum": 0.9}} | {name: {"eps": 1e-4} for name in NAMES[1:]}


def pair(name="AdamW", **options):
    """Ours and torch's, each as (model, optimizer)."""
    options = {"lr": 0.01, **STEADY[name], **options}
    return [
        (model, getattr(home, name)(model.parameters(), **options))
        for model, home in zip(twins(mlp()), (cat, torch.optim), strict=True)
    ]


def both(program, name="AdamW", **options):
    runs = pair(name, **options)
    for model, opt in runs:
        train(model, opt, range(2))
        program(model, opt)
        train(model, opt, range(2, 5))
    assert_same_weights(runs[0][0], runs[1][0], 1e-5)
    return runs


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_groups_are_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(home, name)).parameters for home in (cat, torch.optim)
    )
    assert list(ours.values())[: len(theirs)] == list(theirs.values())
    ours, theirs = (opt.state_dict()["param_groups"] for _, opt in pair(name, foreach=True))
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"maximize": True}) for name in NAMES],
        ("SGD", {"dampening": 0.3}),
        ("SGD", {"nesterov": True, "fused": True}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}),
        ("Adam", {"decoupled_weight_decay": True}),
        ("AdamW", {"amsgrad": True, "betas": (0.5, 0.5), "maximize": True}),
        ("AdamW", {"fused": True}),
        ("AdamW", {"lr": torch.tensor(0.02), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
    ],
)
def test_options(back_end, name, options):
    both(lambda *_: None, name, weight_decay=0.1, **options)


def test_what_cannot_be_done_is_refused_by_name():
    with pytest.raises(ValueError, match="differentiable"):
        cat.AdamW(mlp().parameters(), differentiable=True)
    for dtype in torch.float64, torch.complex64:
        with pytest.raises(TypeError, match=str(dtype).removeprefix("torch.")):
            cat.AdamW([torch.ones(2, dtype=dtype)])


def regroup(model, opt):
    (group,), params = opt.param_groups, list(model.parameters())
    opt.param_groups = [group | {"params": params[3:], "lr": 0.03}, group | {"params": params[:2]}]
    params[2].requires_grad_(False)


def turn_on_amsgrad(_, opt):
    opt.param_groups[0]["amsgrad"] = True
    for entry in opt.state.values():
        entry["max_exp_avg_sq"] = 2 * entry["exp_avg_sq"]


EDITS = {
    "in place": lambda model, opt: opt.state[model[0].weight]["exp_avg"].mul_(-3),
    "replaced": lambda model, opt: opt.state[model[0].bias].update(exp_avg_sq=torch.ones(10)),
    "the step": lambda model, opt: opt.state[model[0].weight]["step"].fill_(40),
    "one removed": lambda model, opt: opt.state.pop(model[3].weight),
    "cleared": lambda _, opt: opt.state.clear(),
    "assigned": lambda _, opt: setattr(opt, "state", type(opt.state)(dict)),
    "an option": lambda _, opt: opt.param_groups[0].update(betas=(0.1, 0.2), maximize=True),
    "a member removed": lambda _, opt: opt.param_groups[0]["params"].pop().requires_grad_(False),
    "regrouped": regroup,
    "amsgrad": turn_on_amsgrad,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_state_and_groups_take_effect(back_end, edit):
    (ours, opt), (theirs, reference) = both(EDITS[edit])
    for key, value in reference.state[theirs[0].weight].items():
        assert_close(opt.state[ours[0].weight][key], value, 1e-4)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NAMES), ("AdamW", {"amsgrad": True})]
)
def test_a_run_moves_to_ours_and_back(name, options, tmp_path):
    (model, ours), (whole, reference) = pair(name, **options)
    theirs = type(reference)(model.parameters(), lr=1.0)
    theirs.load_state_dict(reference.state_dict())
    for seeds, old, new in (range(2), theirs, ours), (range(2, 4), ours, theirs):
        train(model, old, seeds)
        torch.save(old.state_dict(), tmp_path / "state")
        new.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    train(model, theirs, range(4, 6))
    train(whole, reference, range(6))
    assert_same_weights(model, whole, 1e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("rule", [cat.AdamW, cat.Lamb, cat.SGD])
def test_resuming_through_torchs_distributed_checkpoints(back_end, rule, tmp_path):
    def start():
        model = fused(mlp(BF16))
        return model, rule(model.parameters(), lr=0.01)

    def as_dict(*run):
        return dict(zip(("model", "opt"), get_state_dict(*run), strict=True))

    whole, saved, resumed = start(), start(), start()
    train(*whole, range(5))
    train(*saved, range(2))
    dcp.save(as_dict(*saved), checkpoint_id=tmp_path)
    dcp.load(found := as_dict(*resumed), checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=found["model"], optim_state_dict=found["opt"])
    for model, opt in saved, resumed:
        train(model, opt, range(2, 5))
        assert opt.step_count == 5
        for p, q in zip(model.parameters(), whole[0].parameters(), strict=True):
            assert torch.equal(opt.master(p), whole[1].master(q))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10, anneal_strategy="linear"),
        lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.05, 3),
        lambda opt: lr_scheduler.PolynomialLR(opt, 10),
    ],
)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_schedulers_run_to_their_last_step_and_save(schedule, rate):
    models = twins(mlp())
    for model, rule in zip(models, (cat.AdamW, torch.optim.AdamW), strict=True):
        opt = rule(model.parameters(), lr=rate(0.01), eps=1e-4)
        scheduler = schedule(opt)
        for seed in range(10):
            train(model, opt, [seed])
            scheduler.step()
        opt.load_state_dict(opt.state_dict())
    assert_same_weights(*models, 1e-5)


@pytest.mark.parametrize("duplicate", [deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_trains_itself_alone(duplicate):
    model = fused(mlp(BF16))
    opt = cat.AdamW(model.parameters(), max_grad_norm=0.1)
    train(model, opt, range(2))
    copy, before = duplicate((model, opt)), deepcopy(model)
    train(*copy, range(2, 4))
    assert_same_weights(model, before, 0)
    train(model, opt, range(2, 4))
    assert torch.equal(opt.master(model[0].weight), copy[1].master(copy[0][0].weight))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("event", ["a move", "a copy", "a load"])
def test_compact_state_survives(back_end, dtype, event):
    runs = [fused(mlp(BF16)), None], [fused(mlp(BF16)), None]
    for run in runs:
        run[1] = cat.AdamW(run[0].parameters(), master_dtype="int16", state_dtype=dtype)
        train(*run, range(2))
    (model, opt), whole = runs
    assert (opt.state[model[0].weight]["exp_avg"] is None) == (dtype == "int8")
    if event == "a move":
        model[0].weight.data = model[0].weight.data.clone()
    elif event == "a copy":
        model, opt = deepcopy((model, opt))
    else:
        opt.load_state_dict(opt.state_dict())
    train(model, opt, range(2, 4))
    train(*whole, range(2, 4))
    for p, q in zip(model.parameters(), whole[0].parameters(), strict=True):
        assert torch.equal(opt.master(p), whole[1].master(q))


def test_a_wrapper_that_reads_grad_and_keeps_its_own_state():
    """Lookahead, as timm writes it."""
    runs = pair()
    for model, opt in runs:
        for seed in range(6):
            opt.zero_grad()
            loss_of(model, seed).backward()
            opt.step()
            for p in [p for p in model.parameters() if p.grad is not None and seed % 2]:
                slow = opt.state[p].setdefault("slow", p.detach().clone())
                p.data.copy_(slow.lerp_(p.data, 0.5))
            opt.load_state_dict(opt.state_dict())
    assert_same_weights(runs[0][0], runs[1][0], 1e-5)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_spent_gradient_is_readable_but_is_not_used_again(back_end, fuse):
    model, theirs = fused(mlp()) if fuse else mlp(), mlp()
    opt, reference = cat.SGD(model.parameters(), lr=0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    for seed in range(3):
        for network, stepper in (model, opt), (theirs, reference):
            loss_of(network, seed).backward()
            stepper.step()
        assert_close(model[0].weight.grad, theirs[0].weight.grad)
        reference.zero_grad()
        opt.step()
        assert not opt.last_result.updated
    assert_same_weights(model, theirs)


@pytest.mark.parametrize("write", ["assigned", "in place", "data"])
def test_a_spent_gradient_that_is_written_to_is_used(write):
    p, other = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    opt = cat.SGD([p] if write == "data" else [p, other], lr=1.0)
    (p + other).sum().backward()
    opt.step()
    if write == "assigned":
        p.grad = torch.full((2,), 3.0)
    else:
        (p.grad.data if write == "data" else p.grad).fill_(3)
    opt.step()
    assert (p.tolist(), other.tolist()) == ([-4, -4], [0, 0] if write == "data" else [-1, -1])


def test_kept_and_exchanged_gradients_are_as_in_torch():
    layers, x = [fused(nn.Linear(1, 1, bias=False)) for _ in range(2)], torch.ones(1, 1)
    a, b = (nn.init.zeros_(layer.weight) for layer in layers)
    opt = cat.SGD([a, b], lr=1.0)
    (layers[0](x) + 2 * layers[1](x)).backward()
    a.grad, b.grad = b.grad, a.grad
    opt.step()
    kept = a.grad
    (5 * layers[0](x) + 7 * layers[1](x)).backward()
    opt.step()
    assert (a.item(), b.item(), kept.item()) == (-7, -8, 2)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_load_that_swaps_the_tensors(dtype, monkeypatch):
    model = nn.Embedding(1, 1, dtype=dtype)
    opt = cat.SGD(model.parameters(), lr=0.25)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    for _ in range(2):
        model.load_state_dict({"weight": torch.full((1, 1), 2.0, dtype=dtype)})
        for _ in range(3):
            model.weight.sum().backward()
            opt.step()
        assert model.weight.item() == 1.25


def test_grad_scaler_recovers_without_zero_grad():
    model, scaler = fused(mlp()), torch.amp.GradScaler("cpu")
    opt = cat.SGD(model.parameters(), lr=0.1)
    for factor in torch.inf, 1, 1:
        scaler.scale(loss_of(model) * factor).backward()
        scaler.step(opt)
        scaler.update()
    train(theirs := mlp(), torch.optim.SGD(theirs.parameters(), lr=0.1), [0, 0])
    assert_same_weights(model, theirs)


def test_torchs_fused_step_is_kept_from_misreading_an_fp32_gradient():
    model = fused(mlp(BF16))
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match="fused=True would read"):
        torch.optim.AdamW(model.parameters(), fused=True).step()
    assert_same_weights(model, mlp(BF16), 0)


def test_a_parameter_moves_to_a_new_group():
    both(
        lambda _, opt: opt.add_param_group(
            {"params": opt.param_groups[0]["params"].pop(), "lr": 0.1}
        )
    )
