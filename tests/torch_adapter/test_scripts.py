"""Whole training scripts, in which only our two lines are changed."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn import functional

import cuaccum.torch as cat

from .support import assert_close, assert_same_weights, fused, loss_of, mlp


class Gpt(nn.Module):
    def __init__(self, width=16, vocabulary=20):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(8, width)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.head = nn.Linear(width, width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens, targets):
        h = self.tokens(tokens) + self.places(torch.arange(tokens.size(1)))
        qkv = self.qkv(self.norm(h)).chunk(3, -1)
        h = h + self.out(functional.scaled_dot_product_attention(*qkv, is_causal=True))
        return functional.cross_entropy(self.head(h).flatten(0, 1), targets.flatten())


def nano_gpt(steps, path, ours, resume=None, compiles=True):
    torch.manual_seed(0)
    model, norms = Gpt(), []
    if ours:
        cat.fuse_linears(model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    rule = cat.AdamW if ours else torch.optim.AdamW
    opt = rule(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-4, fused=True)
    if resume:
        checkpoint = torch.load(resume)
        model.load_state_dict(checkpoint["model"])
        opt.load_state_dict(checkpoint["optimizer"])
    run = torch.compile(model, fullgraph=True) if compiles else model
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        for group in opt.param_groups:
            group["lr"] = 1e-2 / (1 + step)
        for micro in range(2):
            text = torch.randint(20, (3, 9), generator=torch.manual_seed(2 * step + micro))
            scaler.scale(run(text[:, :-1].contiguous(), text[:, 1:].contiguous()) / 2).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()
        norms += [p.grad.norm() for p in model.parameters()]
        opt.zero_grad(set_to_none=True)
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, path)
    return model, torch.stack(norms)


def test_nano_gpt_resumes_from_torchs_checkpoint(tmp_path, products):
    first, last = tmp_path / "first", tmp_path / "last"
    nano_gpt(range(2), first, False, compiles=False)
    theirs, expected = nano_gpt(range(2, 5), last, False, first, compiles=False)
    ours, norms = nano_gpt(range(2, 5), last, True, first)
    assert len(products) == 3 * 2 * 3
    assert_close(norms, expected, 1e-5)
    assert_same_weights(ours, theirs, 1e-4)


class Module(lightning.LightningModule):
    def __init__(self, ours):
        super().__init__()
        self.model, self.rule = (fused(mlp()), cat.AdamW) if ours else (mlp(), torch.optim.AdamW)

    def training_step(self, seed, _):
        return loss_of(self.model, int(seed))

    def configure_optimizers(self):
        opt = self.rule(self.parameters(), lr=0.01, eps=1e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.02, total_steps=6)
        return [opt], [{"scheduler": schedule, "interval": "step"}]


def fit(module, epochs, folder, resume=None, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[LightningEnvironment()],  # or it would start MPI, to look for ranks
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        enable_checkpointing=False,
        **quiet,
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(6)), ckpt_path=resume)
    trainer.save_checkpoint(folder / "checkpoint")
    return module


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_as_with_torch_from_its_checkpoint(tmp_path):
    fit(Module(False), 1, tmp_path)
    ours = fit(Module(True), 2, tmp_path, tmp_path / "checkpoint")
    assert_same_weights(ours, fit(Module(False), 2, tmp_path), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_in_bf16_to_the_bit(tmp_path):
    fit(Module(True), 1, tmp_path, precision="bf16-true")
    resumed = fit(Module(True), 2, tmp_path, tmp_path / "checkpoint", precision="bf16-true")
    assert_same_weights(resumed, fit(Module(True), 2, tmp_path, precision="bf16-true"), 0)
    assert resumed.model[0].weight.dtype is torch.bfloat16
