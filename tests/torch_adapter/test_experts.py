"""`fused_grouped_linear`, and transformers' stacked experts."""

import pickle
from copy import deepcopy

import pytest
import torch
import transformers
from torch import nn

import cuaccum.torch as cat

from .layers import COUNTS, by_expert
from .on_simulator import install
from .support import BF16, FP16, FP32, assert_close, batch, twins

TOKENS = torch.tensor([[3, 9, 4]])  # too few to reach every expert


def stack(dtype, width=8):
    return [nn.Parameter(batch(9, dtype, shape)) for shape in ((4, 16, width), (4, 16))]


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 8), (BF16, 5), (FP16, 24), (FP32, 8)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("adopt", [False, True])
def test_the_sums_are_fp32(back_end, dtype, width, has_bias, adopt):
    ours = stack(dtype, width)[: 1 + has_bias]
    exact = [p.detach().double().requires_grad_() for p in ours]
    _opt = adopt and cat.SGD(ours)
    for seed, counts in enumerate([COUNTS, [0, 0, 0, 0], [0, 0, 1, 39]]):
        x = batch(seed, dtype, (sum(counts), width)).requires_grad_()
        wide, dy = x.detach().double().requires_grad_(), batch(seed + 5, dtype, (len(x), 16))
        y = cat.fused_grouped_linear(x, ours[0], torch.tensor(counts), *ours[1:])
        assert torch.equal(y, by_expert(x, ours[0], counts, *ours[1:]))
        y.backward(dy)
        by_expert(wide, exact[0], counts, *exact[1:]).backward(dy.double())
        assert_close(x.grad, wide.grad, 2 * torch.finfo(dtype).eps)
    for p, q in zip(ours, exact, strict=True):
        assert p.grad.dtype == FP32
        assert_close(p.grad, q.grad)
        assert not p.grad[1].any()


def test_all_experts_share_one_launch(sim, monkeypatch):
    install(sim, monkeypatch)
    weight, _ = stack(BF16)
    y = cat.fused_grouped_linear(batch(0, BF16, (10, 8)), weight, COUNTS)
    with sim.count() as counted:
        y.sum().backward()
    assert len(counted.launches) == 1
    assert counted.bytes_written() == weight.grad.nbytes


@pytest.mark.parametrize("how", ["strided", "frozen", "computed"])
def test_other_weights_take_torchs_product(how):
    results = []
    for layer in cat.fused_grouped_linear, by_expert:
        (weight, bias), x = stack(FP32), batch(0, FP32, (10, 8)).requires_grad_()
        if how == "strided":
            weight = nn.Parameter(weight.detach().mT.contiguous().mT)
        weight.requires_grad_(how != "frozen")
        layer(x, 2 * weight if how == "computed" else weight, COUNTS, bias).sin().sum().backward()
        results.append([x.grad, weight.grad, bias.grad])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"counts": [3, 0, 5, 1]}, ValueError, "sum to the 10 rows of x.* the sum is 9"),
        ({"counts": [4, -1, 5, 2]}, ValueError, "the least is -1"),
        ({"counts": [5, 5]}, ValueError, "there are 4 experts"),
        ({"counts": [2.5] * 4}, TypeError, "counts must be integers"),
        ({"x": torch.ones(10, 7)}, ValueError, r"\[rows, in\] and \[experts, out, in\]"),
        ({"x": torch.ones(10, 8).half()}, TypeError, "must have the dtype of x"),
        ({"bias": torch.ones(16)}, ValueError, r"bias has shape \(16,\), but must be \(4, 16\)"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    arguments = {"x": torch.ones(10, 8), "weight": stack(FP32)[0], "counts": COUNTS}
    with pytest.raises(error, match=message):
        cat.fused_grouped_linear(**arguments | change)


def moe(name, dtype=BF16, **options):
    torch.manual_seed(0)
    options |= {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
    options |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    options |= {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config = transformers.AutoConfig.for_model(name, use_cache=False, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype)


def all_grads(model):
    return torch.cat([p.grad.flatten().double() for p in model.parameters()])


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_models_keep_their_logits(back_end, name, dtype):
    ours, theirs = twins(moe(name, dtype))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(deepcopy(ours)))
    assert not any(key.endswith("_proj") for key in cat.coverage(ours).unfused)
    for _ in range(2):
        outputs = [model(TOKENS, labels=TOKENS) for model in (ours, theirs)]
        assert torch.equal(outputs[0].logits, outputs[1].logits)
        for output in outputs:
            output.loss.backward()
    assert_close(all_grads(ours), all_grads(theirs), 2**-6 if dtype is BF16 else 2e-6)
    grad, expected = (m.model.layers[0].mlp.experts.down_proj.grad for m in (ours, theirs))
    assert_close(grad, expected, 2**-6 if dtype is BF16 else 2e-6)
    assert 0 < grad.flatten(1).any(1).sum() < len(grad)


def test_a_models_experts_sum_in_fp32(back_end):
    experts = moe("mixtral").model.layers[0].mlp.experts
    assert cat.fuse_linears(experts) == [""]
    x, dy = batch(0, BF16, (5, 16)), batch(1, BF16, (5, 16))
    experts(x, torch.full((5, 1), 3), torch.ones(5, 1)).backward(dy)
    gate, up = nn.functional.linear(x, experts.gate_up_proj[3]).chunk(2, -1)
    hidden = nn.functional.silu(gate) * up
    assert_close(experts.down_proj.grad[3], dy.double().t() @ hidden.double())


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_other_implementations_are_left_alone(implementation):
    ours, theirs = twins(moe("mixtral"))
    for model in ours, theirs:
        model.set_experts_implementation(implementation)
    assert torch.equal(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert "model.layers.0.mlp.experts.down_proj" in cat.coverage(ours).unfused


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_compiled(dtype, products):
    ours, eager = twins(moe("mixtral", dtype))
    cat.fuse_linears(eager)
    torch.compile(ours, backend="aot_eager", fullgraph=True)(TOKENS).logits.sum().backward()
    compiled = len(products)
    eager(TOKENS).logits.sum().backward()
    assert len(products) == 2 * compiled
    for p, q in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_close(p.grad, q.grad, 2**-6 if dtype is BF16 else 2e-6)
