import itertools
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

import cuaccum as ca
from cuaccum.checkpoint import pieces, writing
from tests.checkpoint.runs import RULES, TENSORS, Run, in_order

pytestmark = pytest.mark.usefixtures("small_files")
VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint_v1"


def loaded(folder, run):
    ca.load(folder, run.opt)
    return run


@pytest.mark.parametrize("rule", RULES)
def test_resumed_run_has_the_bits_of_an_unbroken_one(device, rule, tmp_path):
    unbroken = Run(device, rule, named=False).train(0, 3)
    ca.save(tmp_path, unbroken.opt)
    second = loaded(tmp_path, Run(device, rule, seed=1, named=False))
    assert second.train(3, 5).snapshot() == unbroken.train(3, 5).snapshot()


def test_checkpoint_moves_between_cpu_and_gpu_and_axis_orders(gpu, tmp_path):
    first = Run().train(0, 3)
    ca.save(tmp_path, first.opt)
    on_gpu = loaded(tmp_path, Run(gpu, seed=1, channels_last=True))
    assert on_gpu.snapshot() == first.snapshot()
    ca.save(tmp_path, on_gpu.opt)
    assert loaded(tmp_path, Run(seed=2)).train(3, 4).snapshot() == first.train(3, 4).snapshot()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_any_axis_order_loads_into_any_other(order, tmp_path):
    values = np.arange(7 * 4 * 9, dtype=np.float16).reshape(7, 4, 9)
    ca.save(tmp_path, ca.SGD([ca.Parameter(in_order(values, order))]))
    for other in itertools.permutations(range(3)):
        p = ca.Parameter(in_order(np.zeros_like(values), other))
        ca.load(tmp_path, ca.SGD([p]))
        np.testing.assert_array_equal(p.data, values)


def test_parameters_may_be_reordered_and_frozen(tmp_path):
    first = Run().train(0, 3)
    ca.save(str(tmp_path / "runs" / "é 1"), first.opt)
    second = Run(seed=1, tensors=dict(reversed(TENSORS.items())), frozen=TENSORS)
    assert loaded(tmp_path / "runs" / "é 1", second).snapshot() == first.snapshot()


def test_masters_keep_their_bits_and_give_way_to_edited_weights(device, tmp_path):
    p, q = (ca.Parameter(device.array(np.zeros(2, bfloat16)), "w") for _ in range(2))
    opt, other = ca.AdamW([p]), ca.AdamW([q])
    opt.set_master(p, device.array(np.full(2, 1 + 2**-12, np.float32)))
    p.data[1:] = device.array(np.array([5], bfloat16))
    ca.save(tmp_path, opt)
    ca.load(tmp_path, other)
    assert device.host(other.master(q)).tolist() == [1 + 2**-12, 5]
    (file,) = tmp_path.glob("*.safetensors")
    assert {name: array.tolist() for name, array in load_file(file).items()} == {
        "w:weight:0": [1, 5],
        "w:master:0": [1 + 2**-12, 5],
        "w:moment1:0": [0, 0],
        "w:moment2:0": [0, 0],
    }


def test_any_name_round_trips_or_leaves_the_old_checkpoint(tmp_path):
    def optimizer(value, names):
        params = [ca.Parameter(np.full(2, value, np.float16), name) for name in names]
        return ca.SGD(params), params

    names = ["", "a:weight:0", "__metadata__", "../é\n😀"]
    ca.save(tmp_path, optimizer(1, names)[0])
    with pytest.raises(ValueError, match="not valid Unicode"):
        ca.save(tmp_path, optimizer(2, ["\udc80"])[0])
    opt, params = optimizer(3, names)
    ca.load(tmp_path, opt)
    assert [p.data.tolist() for p in params] == [[1, 1]] * len(names)


def test_optimizer_with_no_elements_round_trips(tmp_path):
    first, second = (ca.SGD([ca.Parameter(np.ones(0, np.float16))], lr) for lr in (0.5, 0.1))
    ca.save(tmp_path, first)
    ca.load(tmp_path, second)
    assert second.lr == 0.5


def test_gradients_are_not_saved_and_loading_drops_them(tmp_path):
    run = Run().train(0, 1)
    run.backward(3)
    ca.save(tmp_path, run.opt)
    assert run.params["conv"].main_grad is not None
    assert loaded(tmp_path, run).train(2, 3).snapshot() == Run().train(0, 1).train(2, 3).snapshot()


def test_save_is_refused_inside_a_window_and_while_work_waits(tmp_path):
    run, store = Run(accumulation_steps=2).train(2, 3), ca.WeightGradStore()
    with pytest.raises(RuntimeError, match="finish the window"):
        ca.save(tmp_path / "new", run.opt)
    run.train(3, 4)
    store.put(np.ones((1, 7), np.float16), np.ones((1, 19), np.float16), run.params["head:0"])
    with pytest.raises(RuntimeError, match="waits in a WeightGradStore"):
        ca.save(tmp_path / "new", run.opt)
    store.clear()
    assert not list(tmp_path.iterdir())


def test_torch_autograd_learns_that_loaded_weights_changed(tmp_path):
    torch = pytest.importorskip("torch")
    weight = torch.ones(2, requires_grad=True)
    opt = ca.SGD([ca.Parameter(weight)])
    loss = (weight * weight).sum()
    ca.save(tmp_path, opt)
    ca.load(tmp_path, opt)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("order", "CF")
def test_host_memory_does_not_grow_with_a_tensor(order, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", pieces.PIECE_ELEMENTS * 400)
    monkeypatch.setattr(writing, "FILE_BYTES", 16 * pieces.PIECE_ELEMENTS)
    first = ca.SGD([ca.Parameter(np.ones((2048, 1024), bfloat16))])
    weight = np.zeros((2048, 1024), bfloat16, order)
    second = ca.SGD([ca.Parameter(weight)])
    ca.save(tmp_path / "other", Run().opt)  # loads the compiled conversions
    tracemalloc.start()
    try:
        ca.save(tmp_path, first)
        ca.load(tmp_path, second)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (weight == 1).all()
    assert peak < 7 * writing.FILE_BYTES < weight.nbytes


def test_version_1_loads_for_ever(device, tmp_path):
    """Never regenerate the folder: it stands for the checkpoints that users have."""
    shapes = {"w": ((2, 3), bfloat16), "b": ((2,), np.float32), "frozen": ((2,), np.float16)}
    w, b, frozen = (
        ca.Parameter(device.array(np.zeros(*spec)), name) for name, spec in shapes.items()
    )
    opt = ca.AdamW([{"params": [w, frozen]}, {"params": [b]}], scaler=ca.LossScaler())
    ca.load(shutil.copytree(VERSION_1, tmp_path / "copy"), opt)

    assert device.host(w.data).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert device.host(b.data).tolist() == [-0.5, 0.25]
    assert device.host(frozen.data).tolist() == [7, 8]
    state = opt.state_dict()
    arrays = {
        (name, field): entry[field].tolist()
        for name, entry in state["parameters"].items()
        for field in ("master", "moment1", "moment2")
        if field in entry
    }
    assert arrays == {
        ("w", "master"): [[1 + 2**-12, 2, 3], [4, 5, 6 - 2**-10]],
        ("w", "moment1"): [[0.5, 1, 1.5], [2, 2.5, 3]],
        ("w", "moment2"): [[0.25, 1, 2.25], [4, 6.25, 9]],
        ("b", "moment1"): [0.125, -0.125],
        ("b", "moment2"): [0.0625, 0.03125],
        ("frozen", "master"): [7, 8],
        ("frozen", "moment1"): [0, 0],
        ("frozen", "moment2"): [0, 0],
    }
    assert state["step_count"] == 12
    assert [entry["step_count"] for entry in state["parameters"].values()] == [12, 0, 9]
    assert state["groups"] == [
        {"lr": 0.003, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1},
        {"lr": 0.001, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.0},
    ]
    assert state["scaler"] == {
        "scale": 1024,
        "clean_steps": 5,
        "overflowed_steps": 0,
        "growth_factor": 4,
        "growth_interval": 100,
        "backoff_factor": 0.25,
        "backoff_interval": 2,
        "min_scale": 0.5,
    }
