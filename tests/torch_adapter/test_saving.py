"""Saving and resuming, to the bit."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import cuaccum as ca
import cuaccum.torch as cat

from .support import BF16, assert_same_weights, fused, loss_of, mlp, train


def start(rule=cat.AdamW, lr=0.01, named=False):
    model = fused(mlp(BF16))
    model[1].bias.requires_grad_(False)
    return model, rule(model.named_parameters() if named else model.parameters(), lr=lr)


def assert_same_future(first, second):
    for model, opt in first, second:
        train(model, opt, range(10, 13))
    assert_same_weights(first[0], second[0], 0)
    ours, theirs = (opt.state_dict()["state"].values() for _, opt in (first, second))
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys()
        for key, value in one.items():
            assert torch.equal(value, other[key]) if torch.is_tensor(value) else value == other[key]


@pytest.mark.parametrize("rule", [cat.AdamW, cat.Lamb, cat.Lars])
@pytest.mark.parametrize("weights_first", [True, False])
def test_resume_through_torch_save(rule, weights_first, tmp_path):
    model, opt = start(rule)
    torch.optim.lr_scheduler.ConstantLR(opt, 0.5)
    train(model, opt, range(3))
    torch.save([model.state_dict(), opt.state_dict()], tmp_path / "run.pt")

    resumed = start(rule, lr=9.0)
    loss_of(resumed[0]).backward()
    steps = list(zip(resumed, torch.load(tmp_path / "run.pt", weights_only=True), strict=True))
    for target, saved in steps if weights_first else reversed(steps):
        target.load_state_dict(saved)
    assert (resumed[1].param_groups[0]["initial_lr"], resumed[1].step_count) == (0.01, 3)
    assert not torch.equal(opt.master(model[0].weight), model[0].weight.float())
    assert_same_future((model, opt), resumed)


@pytest.mark.parametrize("named", [True, False])
def test_resume_through_a_checkpoint_folder(named, tmp_path):
    model, opt = start(named=named)
    train(model, opt, range(3))
    opt.param_groups[0]["lr"] = 0.003
    ca.save(tmp_path, opt)
    resumed = start(lr=9.0, named=named)
    loss_of(resumed[0]).backward()
    ca.load(tmp_path, resumed[1])
    assert resumed[1].lr == 0.003
    assert_same_future((model, opt), resumed)


def test_named_parameters_and_their_groups_are_matched_by_name():
    def build(order):
        model = fused(mlp(BF16))
        named = list(model.named_parameters())
        groups = [{"params": named[:2][::order]}, {"params": named[2:][::order]}]
        return model, cat.AdamW(groups[::order], lr=0.01)

    (model, opt), (other, resumed) = build(1), build(-1)
    opt.param_groups[0].update(lr=0.03, tag="first")
    train(model, opt, range(2))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(opt.state_dict())
    assert [group.get("tag") for group in resumed.param_groups] == [None, "first"]
    train(model, opt, range(2))
    train(other, resumed, range(2))
    assert_same_weights(model, other, 0)


def test_a_state_dict_is_a_copy_and_hooks_see_all_of_it():
    model, opt = start()
    seen = []
    opt.register_state_dict_post_hook(lambda _, saved: seen.append(len(saved["state"])))
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["param_groups"][0].update(lr=0.5))
    opt.register_load_state_dict_post_hook(lambda opt: seen.append(opt.lr))
    saved = opt.state_dict()
    train(model, opt, [0])
    assert not saved["state"][0]["exp_avg"].any()
    opt.load_state_dict(saved)
    assert (seen, opt.step_count) == ([5, 0.5], 0)  # as in torch, the frozen one has no entry


def trained(rule, order=iter, **options):
    model = mlp()
    train(model, opt := rule(order(list(model.parameters())), **options), [0])
    return opt


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trained(torch.optim.SGD, momentum=0.9), "none of the states of AdamW"),
        (lambda: cat.Lamb(mlp(BF16).parameters()), "rule Lamb"),
        (lambda: trained(torch.optim.AdamW, order=reversed), "shape"),
        (lambda: cat.AdamW(mlp(BF16)[0].parameters()), "has 2 parameters"),
    ],
)
def test_a_misfit_changes_nothing(make, message):
    first, second = start(), start()
    for model, opt in first, second:
        train(model, opt, [0])
        loss_of(model).backward()
    with pytest.raises(ValueError, match=message):
        first[1].load_state_dict(make().state_dict())
    assert_same_future(first, second)


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_flattened_state_dict_has_the_fields_that_are_stored_as_integers(state_dtype):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    first, second = (
        (model, cat.AdamW(model.parameters(), master_dtype="int16", state_dtype=state_dtype))
        for model in (mlp(BF16), mlp(BF16))
    )
    train(*first, range(3))
    weights, state = get_state_dict(*first, options=options)
    set_state_dict(*second, model_state_dict=weights, optim_state_dict=state, options=options)
    assert_same_future(first, second)


def test_a_count_with_no_states_is_refused():
    model, opt = start()
    train(model, opt, range(2))
    counts = {0: {"step": torch.tensor(2.0)}}
    with pytest.raises(ValueError, match="has none of the states of AdamW"):
        opt.load_state_dict(opt.state_dict() | {"state": counts})


def test_torchs_checkpoints_take_weights_that_were_all_frozen_at_first():
    model = mlp(BF16).requires_grad_(False)
    opt = cat.AdamW(model.parameters())
    state = get_state_dict(model.requires_grad_(), opt)[1]["state"]
    assert [entry["step"] for entry in state.values()] == [0] * 6


def test_compact_state_is_not_lost_in_a_copy_of_opt_state():
    first, second = ((m, cat.AdamW(m.parameters(), state_dtype="int8")) for m in (mlp(), mlp()))
    train(*first, range(2))
    second[1].state[second[0][0].weight] = dict(first[1].state[first[0][0].weight])
    with pytest.raises(RuntimeError, match="another step but no exp_avg"):
        second[1].step()
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(first[1].state_dict())
    assert_same_future(first, second)
