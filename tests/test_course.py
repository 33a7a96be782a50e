"""Examples 1 to 5 and 10, each at a small size with its claim asserted."""

import importlib
import re
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import cuaccum as ca

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)  # for the figures
    plt.switch_backend("agg")
    yield importlib.import_module
    plt.close("all")


@pytest.fixture
def run(device, load, monkeypatch, capsys):
    """An example's findings and printed text. A GPU is left for the example to find."""

    def run(name, arguments="", draws=False):
        example = load(name)
        if device.name == "cpu":
            monkeypatch.setattr(example, "choose_device", lambda: (np, "CPU"))
        findings, shown = example.main(arguments.split()), capsys.readouterr().out
        assert ("on CPU" in shown) == (device.name == "cpu")
        assert Path(f"figures/{name}.png").exists() == draws
        return findings, shown

    return run


def test_the_fused_grad_add_gives_the_answer_of_two_steps(run):
    findings, shown = run("01_fused_grad_add", "--tokens 3 40 --width 72 --rounds 1 --calls 1")
    assert list(findings) == [3, 40]
    for ways in findings.values():
        assert ways["fused"]["error"] < 5e-7
        assert ways["two_steps"]["error"] < 5e-7
    assert "MB, counted  ms, timed" in shown


def test_the_counted_bytes_are_those_that_the_kernels_move(sim, load):
    example = load("01_fused_grad_add")
    found = example.compare(sim.xp, tokens=32, width=64, rounds=0, calls=0)
    for way in example.PASSES:
        arrays = [sim.array(np.ones((32, 64), "bfloat16")) for _ in range(2)]
        arrays += [sim.array(np.ones((64, 64), "float32")) for _ in range(2)]
        with sim.count() as counted:
            way(*arrays)
        moved = sum(counted.bytes_read(array) + counted.bytes_written(array) for array in arrays)
        assert found[way.__name__]["bytes"] == moved


def test_the_clock_is_read_only_when_the_gpu_has_finished(sim, load, monkeypatch):
    example, seen = load("01_fused_grad_add"), []
    x, total = sim.array(np.ones((8, 8), "bfloat16")), sim.array(np.ones((8, 8), "float32"))

    class Clock:
        def perf_counter():
            seen.append((len(counted.kernel_names), len(counted.host_waits)))
            return 0

    monkeypatch.setattr(example, "time", Clock)
    example.fused(x, x, total, None)
    with sim.count() as counted:
        example.seconds_per_call(sim.xp, example.fused, (x, x, total, None), calls=3)
    assert seen == [(0, 1), (3, 2)]


def test_16_bit_sums_drift_and_a_bf16_weight_stalls(run):
    (errors, paths), _ = run("02_why_fp32", "--micro-batches 32 --steps 130", draws=True)
    for name in "bf16", "fp16":
        assert errors[name][32] > 2 * errors[name][1]
    assert errors["bf16"][32] > 4 * errors["fp16"][32] > 4000 * errors["fp32"][32]

    # The update, 0.01·(2 − w), is lost once it is under half of bf16's gap of 2^-7.
    stall = 2 - 2**-8 / 0.01
    assert paths["bf16 alone"][100:] == [pytest.approx(stall, abs=2**-7)] * 30
    exact = 2 - 0.99 ** np.arange(1, 131)
    np.testing.assert_allclose(paths["bf16 with an fp32 master"], exact, atol=2**-7)


def test_a_scale_rescues_fp16_gradients_and_follows_overflows(run):
    (errors, losses, path), _ = run("03_loss_scaling", "--steps 14", draws=True)
    assert errors[0] > 0.5
    assert max(errors[power] for power in range(12, 37, 4)) < 1e-3
    assert not np.isfinite(errors[44])

    scales, skipped = zip(*path, strict=True)
    for (scale, overflowed), (following, _) in pairwise(path):
        assert (following == scale / 2) == overflowed
    first_clean = skipped.index(False)
    assert first_clean > 0
    assert scales[first_clean + 10] == 2 * scales[first_clean]
    assert losses["fp16, scaled"] == pytest.approx(losses["fp32"], rel=2e-3)
    assert losses["fp16"] - losses["fp32"] > 10 * abs(losses["fp16, scaled"] - losses["fp32"])


def test_fp16_ends_far_behind_without_a_scale(load):
    train = load("03_loss_scaling").train
    assert train(np, "float16", steps=200)[0] > 5 * train(np, "float32", steps=200)[0]


def test_the_tape_from_scratch_agrees_with_ours(run):
    errors, _ = run("04_tape_from_scratch", "--width 24")
    assert set(errors) == {"x", "weight", "bias", "target"}
    assert 0 < min(errors.values()) <= max(errors.values()) < 1e-6


def test_each_optimizer_learns_the_digits_at_a_rate_inside_its_grid(device, run):
    size = "--width 16 --batches 128 --seeds 1 --epochs 1"
    if device.name != "sim":
        size = "--width 32 --batches 64 512 --seeds 2 --epochs 5"
    findings, shown = run("05_lamb_and_batch_size", size, draws=True)
    assert {name for name, _ in findings} == {"AdamW", "LAMB"}
    for (name, batch), (scores, best) in findings.items():
        assert min(scores) < best < max(scores)
        assert scores[best][:, 0].mean() == min(rows[:, 0].mean() for rows in scores.values())
        _, loss, accuracy = scores[best].mean(axis=0)
        assert accuracy > (0.9 if batch == 64 else 0.25)  # guessing gets 0.1
        assert re.search(f"{batch}  {name} .* {loss:.3f} ± ", shown)


@pytest.mark.parametrize("ideal", [-11, -5, -3])
def test_tuning_follows_the_validation_loss_alone_and_avoids_divergence(load, ideal):
    def run(rate, seed):
        validation = abs(np.log2(rate) - ideal) + seed if rate <= 2**-3 else np.nan
        return validation, -validation, validation

    scores, best = load("05_lamb_and_batch_size").tune(run, seeds=2)
    assert min(scores) < best == 2.0**ideal < max(scores)


def test_the_splits_share_no_image(load):
    splits = [images for images, _ in load("digits").load_splits(np).values()]
    assert [len(images) for images in splits] == [1024, 387, 386]
    assert len(np.unique(np.concatenate(splits), axis=0)) == 1797


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("sim", marks=pytest.mark.sim(cublas=True)),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
    indirect=True,
)
def test_attention_has_torchs_gradients_and_learns_from_its_context(device, run):
    size = "--steps 1 --batch 2 --context 5 --head-width 2"
    if device.name != "sim":
        size = "--steps 300 --context 12 --head-width 8"
    (errors, losses, held_out, bigram), _ = run("10_attention", size)
    assert len(errors) == 14
    assert 0 < min(errors.values()) <= max(errors.values()) < 1e-5
    assert np.isfinite(losses).all()
    assert device.name == "sim" or held_out < bigram - 0.1


def test_the_course_page_shows_every_figure():
    drawn = {path.stem for path in EXAMPLES.glob("[0-9]*.py") if "save_figure(" in path.read_text()}
    shown = re.findall(
        r"!\[.+\]\(figures/(\w+)\.png\)", (EXAMPLES / "README.md").read_text("utf-8")
    )
    assert set(shown) == drawn != set()


def test_lesson_3_states_the_scalers_defaults(load):
    scaler, text = ca.LossScaler(), " ".join(load("03_loss_scaling").__doc__.split())
    claim = (
        "starts at 2^{:g}, doubles after {growth_interval} clean steps, "
        "and never falls below {min_scale:g}."
    )
    assert claim.format(np.log2(scaler.scale), **scaler.settings) in text
