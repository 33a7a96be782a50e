"""The whole-step benchmark at toy size."""

import pytest

from benchmarks import gpu_training
from tests.torch_adapter import on_simulator

TOY = ["--toy", "--rows", "8", "--rounds", "1"]


def test_both_models_agree_with_torch_on_the_simulator(sim, monkeypatch, capsys):
    on_simulator.install(sim, monkeypatch)
    assert gpu_training.main(TOY) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:3] for row in rows] == [["GPT-2", "8", "eager"], ["Llama", "8", "eager"]]


def test_a_side_that_leaves_out_a_tensor_gets_no_time(monkeypatch, capsys):
    def step(self):
        self.backward()
        self.weights[-1].grad = None
        self.opt.step()

    monkeypatch.setattr(gpu_training.Ours, "step", step)
    assert gpu_training.main(TOY) == 1
    assert capsys.readouterr().out.count("FAILED: AssertionError: the moves of") == 2


@pytest.mark.cuda
@pytest.mark.parametrize("model", gpu_training.TOY_MODELS)
def test_a_captured_step_agrees_with_torchs(model):
    speed_up, *_ = gpu_training.compare(gpu_training.TOY_MODELS[model], 8, True, "cuda", 1)
    assert speed_up.endswith("x")
