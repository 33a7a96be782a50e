"""Subclasses, layers of one's own, and `coverage`."""

import pickle
from copy import deepcopy

import pytest
import torch
import transformers
from torch import nn

import cuaccum.torch as cat

from .support import BF16, DB, DY, FP32, G, X, assert_close, batch, fused


class Projection(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, dtype=BF16)
        self.gain = nn.Parameter(torch.ones(3))


class Table(nn.Embedding):
    pass


class Halved(nn.Linear):
    def __getattr__(self, name):
        return super().__getattr__(name) / 2 if name == "weight" else super().__getattr__(name)


@pytest.mark.parametrize("copy", [lambda m: m, deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_subclass_that_keeps_the_forward_is_fused(copy, products):
    model = nn.ModuleList([Projection(), Table(5, 2), Halved(2, 2)])
    text = repr(model)
    for _ in range(2):
        assert cat.fuse_linears(model) == ["0", "1"]
    model = copy(model)
    assert isinstance(model[0], Projection)
    assert repr(model) == text
    assert list(cat.coverage(model).unfused) == ["2.weight", "0.gain", "2.bias"]
    model[0](X.to(BF16)).backward(DY.to(BF16))
    assert len(products) == 1
    assert model[0].weight.grad.dtype == FP32
    assert torch.equal(model[0].weight.grad, G)
    assert Projection.forward is nn.Linear.forward


@pytest.mark.parametrize("has_bias", [False, True])
def test_fused_linear(back_end, has_bias):
    ours = [nn.Parameter(batch(1, BF16, shape)) for shape in [(3, 6), (3,)][: 1 + has_bias]]
    exact = [p.detach().double().requires_grad_() for p in ours]
    for seed in range(3):
        x, dy = batch(seed, BF16), batch(seed, BF16, (2, 5, 3))
        y = cat.fused_linear(x, *ours)
        assert torch.equal(y, nn.functional.linear(x, *ours))
        y.backward(dy)
        nn.functional.linear(x.double(), *exact).backward(dy.double())
    for p, q in zip(ours, exact, strict=True):
        assert_close(p.grad, q.grad)


def test_fused_linear_takes_and_refuses_what_torchs_does(products):
    weight, bias = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(1))
    cat.fused_linear(X, 2 * weight).backward(DY)
    cat.fused_linear(X, weight, bias).backward(DY)
    assert torch.equal(weight.grad, 3 * G)
    assert bias.grad == DB.sum()
    assert cat.fused_linear(X, nn.Parameter(torch.ones(2))).tolist() == [3, 7]
    assert not products
    with pytest.raises(RuntimeError, match="same dtype"):
        cat.fused_linear(X.half(), weight)


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2", "mixtral", "qwen3_moe"])
def test_the_usual_models_are_all_but_wholly_fused(name):
    kind = transformers.AutoModelForMaskedLM if name == "bert" else None
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(name)
        model = (kind or transformers.AutoModelForCausalLM).from_config(config)
    assert cat.coverage(model).share == 0
    report = cat.coverage(fused(model))
    assert report.total == model.num_parameters()
    assert 0.995 < report.share < 1


def test_the_report():
    model = nn.Sequential(
        nn.Embedding(100, 10), *(nn.LayerNorm(n) for n in (3, 20, 10)), nn.Linear(10, 100)
    )
    model[4].weight = model[0].weight
    model[4].bias.requires_grad_(False)
    assert str(cat.coverage(fused(model))).splitlines() == [
        "fused                1,000   93.8%",
        "not fused: 2.weight     20    1.9%",
        "not fused: 2.bias       20    1.9%",
        "not fused: 3.weight     10    0.9%",
        "not fused: 3.bias       10    0.9%",
        "not fused: 1.weight      3    0.3%",
        "not fused: 1 more        3    0.3%",
    ]
    assert cat.coverage(model.double()).share == cat.coverage(nn.ReLU()).share == 0
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not list"):
        cat.coverage([])
