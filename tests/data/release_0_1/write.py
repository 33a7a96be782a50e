"""Wrote this folder, with cuaccum 0.1.0 (commit c63c6a5). Never run it with a later one."""

import pickle
from pathlib import Path

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import cuaccum as ca
import cuaccum.torch as cat

HERE = Path(__file__).parent


def optimizer(model):
    named = list(model.named_parameters())
    groups = [{"params": named[:2], "weight_decay": 0.0}, {"params": named[2:]}]
    return cat.Lamb(groups, lr=0.05, scaler=ca.LossScaler(8.0, growth_interval=2))


def core_optimizer(model):
    return ca.Adamax([ca.Parameter(p.detach().clone()) for p in model.parameters()], lr=0.05)


def train(model, opt, steps):
    """The gradients are exact in any order of summing, so the result holds on any processor."""
    for step in steps:
        for i, p in enumerate(model.parameters()):
            if p.requires_grad:
                p.grad = (torch.arange(p.numel()).view(p.shape) % 5 - i + step) * opt.loss_scale
        opt.step()


def train_core(opt, steps):
    for step in steps:
        for p in opt.param_groups[0]["params"]:
            p.accumulate(torch.arange(p.data.numel()).view(p.data.shape) % 3 - 0.5 * step)
        opt.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), Conv1D(2, 4)).bfloat16()
    model[1].float().bias.requires_grad_(False)
    cat.fuse_linears(model)
    opt, core = optimizer(model), core_optimizer(model)
    train(model, opt, range(3))
    train_core(core, range(3))
    core_weights = [p.data.clone() for p in core.param_groups[0]["params"]]
    torch.save(model, HERE / "fused_model.pt")
    torch.save(opt.state_dict(), HERE / "torch_state_dict.pt")
    (HERE / "state_dict.pickle").write_bytes(pickle.dumps(core.state_dict()))
    ca.save(HERE / "checkpoint", opt)
    (HERE / "checkpoint" / "cuaccum.lock").unlink()

    train(model, opt, range(3, 5))
    train_core(core, range(3, 5))
    expected = {
        "core weights": core_weights,
        "masters after 5 steps": [opt.master(p) for p in model.parameters()],
        "core masters after 5 steps": [
            torch.from_numpy(core.master(p)) for p in core.param_groups[0]["params"]
        ],
    }
    torch.save(expected, HERE / "expected.pt")
