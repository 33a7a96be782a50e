"""Signals, threads and failures at every point of a save or a load."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cuaccum as ca
from tests.checkpoint.runs import Run
from tests.sweeps import at_point, ctrl_c, on_ctrl_c, points, runs_out

TENSORS = {"w": ((2, 3), bfloat16), "bias": ((2,), np.float32)}


@pytest.fixture(autouse=True)
def free_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def run_of(steps, **options):
    return Run(tensors=TENSORS, **options).train(2, 2 + steps)


def held_by(folder):
    run = run_of(0, seed=1)
    ca.load(folder, run.opt)
    return run.snapshot()


def loader(form, folder, source):
    ca.save(folder, source.opt)
    state, weights = source.opt.state_dict(), source.weights()

    def load(run):
        if form == "folder":
            ca.load(folder, run.opt)
        else:
            run.opt.load_state_dict(state)

    def start():
        run = run_of(0, frozen=("w",))  # so that the load allocates
        if form != "folder":
            run.set_weights(weights)
        return run

    return start, load


def outcome(run, before, after, folder):
    """Of a load that was cut short. Half a load must refuse all but another."""
    try:
        found = run.snapshot()
    except RuntimeError:
        for call in run.opt.step, lambda: ca.save(folder, run.opt):
            with pytest.raises(RuntimeError, match=r"half changed.*cuaccum\.load"):
                call()
        return "refuses"
    if found == after:
        return "new"
    for snapshot in found, before:  # fresh state may have been allocated
        snapshot["state"]["parameters"]["w"] = snapshot["state"]["parameters"]["w"]["step_count"]
    assert found == before
    return "old"


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_in_a_save(tmp_path, times):
    old, new = run_of(1), run_of(2)
    right, seen = [old.snapshot(), new.snapshot()], set()
    with on_ctrl_c(signal.default_int_handler):
        for point in points(19):
            ca.save(tmp_path, old.opt)  # would wait for ever if the lock were still held
            if not at_point(point, ctrl_c(times), ca.save, tmp_path, new.opt):
                break
            seen.add(right.index(held_by(tmp_path)))
    assert seen == {0, 1}
    assert held_by(tmp_path) == new.snapshot() == right[1]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("form", ["folder", "state dict"])
@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_in_a_load(tmp_path, form, times):
    source, seen = run_of(2), Counter()
    (start, load), after = loader(form, tmp_path, source), source.snapshot()
    with on_ctrl_c(signal.default_int_handler):
        for point in points(17):
            run = start()
            before = run.snapshot()
            if not at_point(point, ctrl_c(times), load, run):
                break
            seen[outcome(run, before, after, tmp_path)] += 1
            load(run)
            assert run.snapshot() == after
    assert seen.total() > 20
    assert ("refuses" in seen) == (times == 2)  # only the second is not held back


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("call", ["save", "load", "step"])
def test_handler_that_saves(tmp_path, call, times):
    source, saves = run_of(2), []
    right = [run_of(1).snapshot(), source.snapshot()]
    ca.save(tmp_path / "source", source.opt)
    right[1]["state"]["groups"] = right[0]["state"]["groups"] = None  # `train` lowers the rate
    calls = {
        "save": lambda opt: ca.save(tmp_path, opt),
        "load": lambda opt: ca.load(tmp_path / "source", opt),
        "step": lambda opt: opt.step(),
    }

    def handler(*_):
        with suppress(*[RuntimeError] * (times == 2)):
            ca.save(tmp_path, run.opt)
            saves.append(point)

    with on_ctrl_c(handler):
        for point in points(5 if call == "step" else 29):
            run = run_of(1)
            run.backward(3)
            if not at_point(point, ctrl_c(times), calls[call], run.opt):
                break
            if point in saves:
                found = held_by(tmp_path)
                found["state"]["groups"] = None
                assert found in right
            else:
                assert times == 2
    assert saves


@pytest.mark.parametrize("first", ["save", "step"])
def test_save_beside_a_step_on_another_thread_is_of_one_moment(tmp_path, first):
    def prepared():
        run = run_of(1)
        run.backward(3)
        return run

    run = prepared()
    right, seen = [run.snapshot(), (run.opt.step(), run.snapshot())[1]], set()
    with ThreadPoolExecutor(1) as pool:
        for point in points(19 if first == "save" else 3):
            run, beside = prepared(), []
            calls = {"save": lambda run=run: ca.save(tmp_path, run.opt), "step": run.opt.step}
            call, (other,) = calls.pop(first), calls.values()

            def meanwhile(other=other, beside=beside):
                beside.append(pool.submit(other))
                wait(beside, timeout=0.01)

            if not at_point(point, meanwhile, call):
                break
            beside[0].result(timeout=60)
            seen.add(right.index(held_by(tmp_path)))
            assert run.snapshot() == right[1]
    assert seen == {0, 1}


@pytest.mark.parametrize("form", ["folder", "state dict"])
def test_no_memory_in_a_load(tmp_path, form):
    source, seen = run_of(2), set()
    (start, load), after = loader(form, tmp_path, source), source.snapshot()
    future = source.train(4, 5).snapshot()
    for point in itertools.count():
        run = start()
        before = run.snapshot()
        if not runs_out(point, load, run):
            break
        seen.add(outcome(run, before, after, tmp_path))
        load(run)
        run.params["w"].requires_grad = True
        assert run.train(4, 5).snapshot() == future
    assert seen == {"old", "refuses"}


def test_no_memory_in_a_save(tmp_path, small_files):
    old, new = run_of(1), run_of(2)
    ca.save(tmp_path, old.opt)
    names = set(tmp_path.iterdir())
    for point in itertools.count():
        if not runs_out(point, ca.save, tmp_path, new.opt):
            break
        assert set(tmp_path.iterdir()) == names
        assert held_by(tmp_path) == old.snapshot()
    assert point > 8
    assert held_by(tmp_path) == run_of(2).snapshot()


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 0), Path.unlink])
def test_files_lost_late_in_a_load(device, tmp_path, small_files, harm):
    source, run = Run(device).train(0, 1), Run(device, seed=1)
    ca.save(tmp_path / "lost", source.opt)
    ca.save(tmp_path, source.opt)

    def write(*args, real=run.opt.shard.write):
        real(*args)
        for path in list(tmp_path.glob("lost/*.safetensors")):
            harm(path)

    with (
        mock.patch.object(run.opt.shard, "write", write),
        pytest.raises(OSError, match="during the load") as caught,
    ):
        ca.load(tmp_path / "lost", run.opt)
    assert not isinstance(caught.value, FileNotFoundError)
    assert outcome(run, None, None, tmp_path) == "refuses"
    ca.load(tmp_path, run.opt)
    assert run.train(2, 3).snapshot() == source.train(2, 3).snapshot()


def test_save_when_no_thread_can_start(tmp_path):
    run = run_of(1)
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start")):
        ca.save(tmp_path, run.opt)
    assert held_by(tmp_path) == run.snapshot()


def test_save_after_the_main_thread_has_ended(tmp_path):
    program = """
import atexit, sys, threading
import numpy as np
import cuaccum as ca

opt = ca.SGD([ca.Parameter(np.ones(2, np.float32))], 0.5)
atexit.register(ca.save, sys.argv[1] + "/atexit", opt)
late = lambda: (threading.main_thread().join(), ca.save(sys.argv[1] + "/thread", opt))
threading.Thread(target=late).start()
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=root, check=True, timeout=300)
    for name in "atexit", "thread":
        opt = ca.SGD([ca.Parameter(np.zeros(2, np.float32))], 0.1)
        ca.load(tmp_path / name, opt)
        assert opt.lr == 0.5
