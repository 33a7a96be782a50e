"""Tiny random models from transformers, with Trainer, accelerate and peft."""

from copy import deepcopy

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model

import cuaccum.torch as cat

from .support import (
    BF16,
    FP32,
    assert_close,
    assert_same_grads,
    assert_same_weights,
    fused,
    loss_of,
    mlp,
    train,
    twins,
)

TOKENS = torch.randint(0, 50, (48, 8), generator=torch.Generator().manual_seed(0))
ADAMW = {"lr": 1e-2, "eps": 1e-4}  # a smaller eps turns the rounding of zero gradients into steps


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def gpt2(dtype=FP32):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def distilbert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24}
    config = transformers.DistilBertConfig(**sizes, dropout=0.0, attention_dropout=0.0)
    return transformers.DistilBertForMaskedLM(config)


def backward(model, rows=slice(4)):
    output = model(input_ids=TOKENS[rows], labels=TOKENS[rows])
    output.loss.backward()
    return output.logits


def all_of(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
@pytest.mark.parametrize(("build", "layers"), [(gpt2, 9), (distilbert, 8)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_models_with_a_tied_head(build, layers, checkpointed, products):
    ours, theirs = build(), build()
    assert len(cat.fuse_linears(ours)) == layers + 2  # and the embeddings
    assert ours.get_output_embeddings().weight is ours.get_input_embeddings().weight
    if checkpointed:
        ours.gradient_checkpointing_enable()
    for rows in slice(4), slice(4, 8):
        assert torch.equal(backward(ours, rows), backward(theirs, rows))
    assert_close(*(all_of(p.grad for p in model.parameters()) for model in (ours, theirs)))
    assert len(products) == 2 * layers


def test_a_bf16_gpt2_keeps_its_logits_and_its_files(tmp_path, products):
    ours, theirs = twins(gpt2(BF16))
    assert torch.equal(backward(deepcopy(ours)), backward(theirs))
    assert len(products) == 9
    ours.save_pretrained(tmp_path)
    assert_same_weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), theirs, 0)


def test_conv1d_under_autocast_and_autograd_grad():
    ours, theirs = twins(gpt2())
    results = []
    for model in ours, theirs:
        with torch.autocast("cpu", BF16):
            loss = model(input_ids=TOKENS[:4], labels=TOKENS[:4]).loss
        results.append(torch.autograd.grad(loss, model.parameters(), retain_graph=True))
        loss.backward()
    for grad, expected in zip(*results, strict=True):
        assert_close(grad, expected, 2e-6 if grad.ndim == 2 else 2**-8)  # torch rounds bias sums
    assert_same_grads(ours, theirs, 2**-7)


def run_trainer(model, folder, rule=None, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=6,
        learning_rate=ADAMW["lr"],
        adam_epsilon=ADAMW["eps"],
        adam_beta2=0.9,
        weight_decay=0.1,
        max_grad_norm=0.3,
        logging_steps=1,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    recipe = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)[1]
    recipe = ADAMW if rule is cat.Lamb else recipe
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=rule and (rule, recipe | options),
    )
    trainer.train(resume_from_checkpoint=resume)
    return torch.tensor([log["grad_norm"] for log in trainer.state.log_history[:6]])


@pytest.mark.parametrize("rule", [cat.AdamW, None])
def test_trainer_accumulates_clips_and_schedules_as_without_us(rule, tmp_path):
    ours, theirs = twins(gpt2())
    norms = run_trainer(ours, tmp_path / "ours", rule)
    assert norms.min() > 0.3
    assert_close(norms, run_trainer(theirs, tmp_path / "theirs"), 1e-5)
    start = all_of(gpt2().parameters())
    assert_close(*(all_of(model.parameters()) - start for model in (ours, theirs)), 1e-4)


def test_trainer_resumes_a_bf16_run_to_the_bit(tmp_path):
    whole, resumed = fused(gpt2(BF16)), fused(gpt2(BF16))
    run_trainer(whole, tmp_path / "whole", cat.Lamb)
    run_trainer(resumed, tmp_path / "resumed", cat.Lamb, str(tmp_path / "whole" / "checkpoint-3"))
    assert_same_weights(resumed, whole, 0)
    assert not torch.equal(all_of(whole.parameters()), all_of(gpt2(BF16).parameters()))


def test_trainer_with_our_accumulation_steps_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="leave accumulation_steps at 1"):
        run_trainer(fused(gpt2()), tmp_path, cat.AdamW, accumulation_steps=2)


def test_accelerate():
    ours, theirs = twins(mlp())
    opt, accelerator = cat.SGD(ours.parameters(), lr=0.1), Accelerator(cpu=True)
    model, wrapper = accelerator.prepare(ours, opt)
    wrapper.param_groups[0]["lr"] = 0.2
    for seed in range(3):
        accelerator.backward(loss_of(model, seed))
        wrapper.step()
        wrapper.zero_grad()
    assert opt.last_result.updated
    train(theirs, torch.optim.SGD(theirs.parameters(), lr=0.2), range(3))
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora(fuse_first, products):
    def with_lora(model):
        torch.manual_seed(1)
        config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(model, config)

    ours = with_lora(fused(gpt2())) if fuse_first else fused(with_lora(gpt2()))
    theirs = with_lora(gpt2())
    start = all_of(theirs.parameters())
    for model, rule in (ours, cat.SGD), (theirs, torch.optim.SGD):
        opt = rule(model.parameters(), lr=1.0, weight_decay=0.1)
        for _ in range(3):
            backward(model)
            opt.step()
            opt.zero_grad()
    assert_close(*(all_of(model.parameters()) - start for model in (ours, theirs)), 1e-5)
    assert len(products) == (0 if fuse_first else 12)
