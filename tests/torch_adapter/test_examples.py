"""The PyTorch and DLPack examples, and the training-step benchmark, at tiny sizes."""

import importlib
from pathlib import Path

import pytest
import torch

from benchmarks import host, torch_step

from . import on_simulator
from .tiny_gpt2 import write_model_and_text


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return lambda name, *args: importlib.import_module(name).main([str(arg) for arg in args])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model_and_text(tmp_path_factory.mktemp("gpt2"))


def test_fine_tuning_lowers_the_held_out_loss(example, folder, capsys):
    options = "--model", folder, "--length=8", "--lr=0.01", "--steps=20"
    before, *_, after = example("08_pytorch", folder / "text", *options)
    assert after < before / 2
    shown = capsys.readouterr().out
    assert "in torch.bfloat16" in shown
    assert "7 layers fused" in shown
    assert f"step  20  held-out loss {after:.3f}" in shown


@pytest.mark.sim
def test_fine_tuning_through_the_cuda_kernels(example, folder, sim, monkeypatch):
    options = folder / "text", "--model", folder, "--length=8", "--lr=0.01", "--steps=3"
    on_cpu = example("08_pytorch", *options)
    on_simulator.install(sim, monkeypatch)
    with sim.count() as counted:
        losses = example("08_pytorch", *options)
    assert losses == pytest.approx(on_cpu, rel=5e-3)
    assert losses[-1] < 0.9 * losses[0]
    assert sum(name.startswith("grad_add") for name in counted.kernel_names) == 3 * 4 * 5


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--length=64", "has 520 tokens, but at least 1024"),
        ("--length=129", "takes at most 128"),
        ("--model={empty}", "cannot load"),
    ],
)
def test_fine_tuning_explains_bad_input(example, folder, tmp_path, option, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        example("08_pytorch", folder / "text", "--model", folder, option.format(empty=tmp_path))


def test_a_torch_tensor_sums_jax_gradients(example, capsys):
    ours, in_bf16, moved = example("09_dlpack", "--tokens=32")
    assert ours < 1e-6 < 1e-3 < in_bf16
    assert moved == pytest.approx(0.01, rel=1e-4)
    assert "refused: grads[0] is read-only" in capsys.readouterr().out


def test_the_benchmarks_sides_do_the_same_work(monkeypatch):
    torch_step.checked_pair(64, 16)
    monkeypatch.setattr(torch_step.Plain, "max_norm", torch.inf)
    with pytest.raises(AssertionError, match="differ"):
        torch_step.checked_pair(64, 16)


def test_the_benchmark_ranks_the_three_sums():
    in_bf16, added_to_fp32, ours = torch_step.sum_errors(64, 16).values()
    assert ours[0] < 1e-6 < 1e-3 < added_to_fp32[0] < in_bf16[0]
    assert 1e-3 < ours[1] < added_to_fp32[1] < in_bf16[1]


def test_the_host_benchmark_prints_each_row(capsys):
    host.main(["--rounds=1"])
    rows = capsys.readouterr().out.partition("ratio\n")[2].splitlines()
    assert len(rows) == 9
    assert all(float(row.split()[-1]) > 0 for row in rows)
