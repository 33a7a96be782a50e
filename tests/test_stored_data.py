"""What release 0.1.0 stored still opens, and trains on as it did there."""

import pickle
import shutil

import numpy as np
import pytest
import torch

import cuaccum as ca
from tests.data.release_0_1 import write

STORED = write.HERE
EXPECTED = torch.load(STORED / "expected.pt")


@pytest.fixture
def model():
    return torch.load(STORED / "fused_model.pt", weights_only=False)


def assert_masters(found, key):
    for ours, theirs in zip(found, EXPECTED[key], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("index", [0, 2])
def test_a_pickled_model_is_still_fused(model, index):
    layer, inputs = model[index], (3, 0, 4)[index]
    y = layer(torch.ones(257, inputs, dtype=torch.bfloat16))
    y.backward(torch.ones_like(y))
    assert (layer.weight.grad == 257).all()  # a bf16 product would give 256


@pytest.mark.parametrize("form", ["folder", "state dict"])
def test_a_torch_run_resumes(model, form, tmp_path):
    opt = write.optimizer(model)
    if form == "folder":
        for p in model.parameters():
            torch.nn.init.zeros_(p)
        ca.load(shutil.copytree(STORED / "checkpoint", tmp_path / "copy"), opt)
    else:
        opt.load_state_dict(torch.load(STORED / "torch_state_dict.pt"))
    assert (opt.step_count, opt.loss_scale.item()) == (3, 16)
    write.train(model, opt, range(3, 5))
    assert_masters(map(opt.master, model.parameters()), "masters after 5 steps")
    assert opt.loss_scale.item() == 32


def test_a_core_run_resumes():
    params = [ca.Parameter(weight.clone()) for weight in EXPECTED["core weights"]]
    opt = ca.Adamax(params)
    opt.load_state_dict(pickle.loads((STORED / "state_dict.pickle").read_bytes()))
    write.train_core(opt, range(3, 5))
    assert_masters(map(opt.master, params), "core masters after 5 steps")
