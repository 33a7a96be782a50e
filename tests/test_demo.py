"""The language-model example."""

import importlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
COMMAND = [sys.executable, EXAMPLES / "07_language_model.py"]
TINY = ["--width=16", "--blocks=1", "--batch=8", "--held-out=16", "--sample=2"]


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("07_language_model")


@pytest.fixture
def on_cpu(demo, monkeypatch):
    def run(*args):
        with monkeypatch.context() as patch:
            patch.setattr(demo, "choose_device", lambda rank: (np, "CPU"))
            return demo.main([str(arg) for arg in args])

    return run


def test_a_short_run_beats_the_bigram_baseline(on_cpu, capsys):
    _, held_out, bigram = on_cpu(
        "--steps=300", "--width=96", "--batch=64", "--held-out=2000", "--sample=40"
    )
    assert held_out < bigram - 0.1
    shown = capsys.readouterr()
    assert "bfloat16 parameters on CPU" in shown.out
    assert (
        f"held-out loss {held_out:.4f} nats per character; bigram baseline {bigram:.4f}"
        in shown.out
    )
    assert "300/300" in shown.err


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 2e-3), ("float16", 3e-4), ("float32", 1e-5)]
)
def test_the_gpu_gives_the_losses_of_the_cpu(gpu, demo, on_cpu, capsys, dtype, tolerance):
    args = [*TINY, "--steps=4", f"--dtype={dtype}"]
    losses, held_out, _ = demo.main(args)
    assert "parameters on CPU" not in capsys.readouterr().out
    cpu_losses, cpu_held_out, _ = on_cpu(*args)
    np.testing.assert_allclose([*losses, held_out], [*cpu_losses, cpu_held_out], rtol=tolerance)


def test_a_file_as_windows_or_macos_saves_it_gives_the_same_run(on_cpu, tmp_path):
    text = "Größe und Maß: 大小\nline two 🙂\n" * 60
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "windows").write_bytes(
        normalize("NFD", text).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert on_cpu(tmp_path / "clean", *TINY, "--steps=2") == on_cpu(
        tmp_path / "windows", *TINY, "--steps=2"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "has 0 characters"),
        (b"short", "at least 1000"),
        (b"\xff" * 2000, "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "binary"],
)
def test_a_useless_file_gets_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    done = subprocess.run(
        [*COMMAND, tmp_path / "text"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)


def test_a_sample_prints_on_an_ascii_terminal(tmp_path):
    (tmp_path / "text").write_text("大小" * 600, "utf-8")
    command = [*COMMAND, tmp_path / "text", *TINY, "--steps=1"]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert shown.rstrip().endswith(b"??")


def test_ctrl_c_saves_and_the_resumed_run_has_the_same_bits(
    demo, on_cpu, tmp_path, monkeypatch, capsys
):
    args, batch = [*TINY, "--steps=9", "--dtype=float16"], demo.Corpus.batch
    unbroken = on_cpu(*args)

    def interrupting(corpus, seed, size):
        if seed[:2] == (3, 2):
            signal.raise_signal(signal.SIGINT)
        return batch(corpus, seed, size)

    with monkeypatch.context() as patch:
        patch.setattr(demo.Corpus, "batch", interrupting)
        with pytest.raises(SystemExit, match="130"):
            on_cpu(*args, "--checkpoint", tmp_path)
    stopped = re.search(r"stopped after step (\d), saved", capsys.readouterr().out)[1]
    losses, held_out, _ = on_cpu(*args, "--checkpoint", tmp_path)
    assert f"resuming after step {stopped}" in capsys.readouterr().out
    assert (losses, held_out) == (unbroken[0][-len(losses) :], unbroken[1])
    assert len(losses) < len(unbroken[0])

    with pytest.raises(SystemExit, match=r"error: .*shape"):
        on_cpu(*args, "--width=24", "--checkpoint", tmp_path)


def test_two_ranks_reach_the_loss_of_one(on_cpu):
    args = [*TINY, "--steps=30", "--dtype=float32"]
    mpiexec = Path(sys.executable).with_name("mpiexec")
    shown = subprocess.check_output([mpiexec, "-n", "2", *COMMAND, *args], text=True, timeout=300)
    assert shown.count("2 ranks") == 1
    assert float(re.search(r"held-out loss (\S+)", shown)[1]) == pytest.approx(
        on_cpu(*args)[1], abs=2e-4
    )
