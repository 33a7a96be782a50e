"""tests/test_interrupts.py, through the adapter."""

import pytest
import torch
from torch import nn

import cuaccum as ca
import cuaccum.torch as cat
from tests import sweeps

from .support import BF16, fused

TOKENS = torch.tensor([0, 2, 2])


def bits(tensor):
    return None if tensor is None else tensor.detach().float().numpy().tobytes()


class Run:
    """One step into training, with a gradient, and a parameter that has just been unfrozen."""

    def __init__(self, moved=False, edited=False, waiting=False, **options):
        torch.manual_seed(0)
        layers = nn.Embedding(3, 2), nn.LayerNorm(2), nn.Linear(2, 2)
        self.model, self.store = fused(nn.Sequential(*layers).to(BF16)), ca.WeightGradStore()
        self.late, self.extra = self.model[1].bias.requires_grad_(False), self.model[1].weight
        self.params = list(self.model.parameters())
        self.opt = cat.AdamW([p for p in self.params if p is not self.extra], 0.1, **options)
        self.saved = self.opt.state_dict()
        backward(self)
        self.opt.step(last=True)
        self.late.requires_grad_()
        backward(self)
        if moved:
            self.late.data = self.late.data.clone()
        if edited:
            self.opt.state[self.params[0]]["exp_avg"] = torch.ones(3, 2)
        if waiting:
            with cat.deferred(self.store):
                backward(self)

    def __del__(self):
        self.store.clear()

    def moment(self):
        shard = self.opt.follower.core.shard
        fields = [f.tobytes() for piece in shard.pieces.values() for f in piece.fields.values()]
        tensors = [bits(tensor) for p in self.params for tensor in (p, p.grad)]
        counts = shard.counts.tolist(), shard.sums.calls, len(self.opt.param_groups)
        return tensors, fields, counts, self.opt.lr, len(list(self.store.waiting()))

    def finish(self):
        self.store.drain()
        for last in False, True:
            backward(self)
            self.opt.step(last=last)
        return [bits(p) for p in self.params], repr(self.opt.state_dict())


def backward(run):
    run.model(TOKENS).float().square().sum().backward()


def micro_batch(run):
    """As in torch, a pass that was cut short has added some of its gradients."""
    run.opt.zero_grad()
    run.extra.grad = None
    backward(run)
    backward(run)


def step(run):
    run.opt.step()


CALLS = {
    "backward": (micro_batch, {}),
    "step": (step, {}),
    "step in a window": (step, {"accumulation_steps": 2}),
    "step after a move": (step, {"moved": True}),
    "step after an edit of state": (step, {"edited": True}),
    "drain": (lambda run: run.store.drain(), {"waiting": True}),
    "zero_grad": (lambda run: run.opt.zero_grad(), {}),
    "add_param_group": (lambda run: run.opt.add_param_group({"params": [run.extra]}), {}),
    "set_master": (lambda run: run.opt.set_master(run.late, torch.ones(2) / 3), {}),
    "lr": (lambda run: setattr(run.opt, "lr", 0.5), {}),
    "load_state_dict": (lambda run: run.opt.load_state_dict(run.saved), {}),
}


def case(name):
    call, options = CALLS[name]
    return lambda: Run(**options), call


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c(name, times):
    seen = sweeps.sweep_ctrl_c(*case(name), 13, times)
    assert seen["retried"]
    assert not seen["refused"] or times == 2


@pytest.mark.parametrize(
    "name", ["step", "step after a move", "add_param_group", "set_master", "load_state_dict"]
)
def test_no_memory(name):
    assert sweeps.sweep_no_memory(*case(name))["retried"]


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("backward", "drain")])
def test_a_step_on_a_second_thread(name):
    assert sweeps.sweep_threads(*case(name), step, 31)
