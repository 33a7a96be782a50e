"""A product is checked once for each form and then replayed. Every guard of a replay trips here."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cuaccum as ca
from cuaccum.grads import products
from tests.cuda.grad_add_cases import CUBLAS, OURS, module
from tests.cuda.test_graphs import capture
from tests.cuda.test_streams import streams
from tests.support import BF16, DB, DY, FP32, G, X, assert_equal, on, parameter

PACKAGE = str(Path(ca.__file__).parent)


def python_calls(work):
    """The names of the package's functions that run."""
    names = []

    def watch(frame, kind, _):
        if kind == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


def warm(*arguments, **options):
    """Runs the product twice, and sees that the second was a replay."""
    ca.linear_grad_add(*arguments, **options)
    assert "_check" not in python_calls(lambda: ca.linear_grad_add(*arguments, **options))


def integers(device, seed, shape, dtype=BF16):
    return on(device, np.random.default_rng(seed).integers(-3, 4, shape), dtype)


def exact(device, x, dy):
    return device.host(x).astype(float).T @ device.host(dy).astype(float)


@pytest.mark.parametrize("target", ["array", "Parameter"])
def test_a_warm_product_makes_few_calls(device, target):
    x, dy = on(device, np.ones((8, 8)), BF16), on(device, np.ones((8, 8)), BF16)
    make = on if target == "array" else parameter
    outputs = make(device, np.zeros((8, 8))), make(device, np.zeros(8))
    for _ in range(2):
        ca.linear_grad_add(x, dy, *outputs)
    calls = python_calls(lambda: ca.linear_grad_add(x, dy, *outputs))
    assert len(calls) <= (32 if device.name == "cpu" else 36), calls


def test_the_store_and_the_tape_replay_too(device):
    x, dy, weight = on(device, X, BF16), on(device, DY, BF16), parameter(device, G, BF16)
    store = ca.WeightGradStore()

    def work():
        for finish in store.pop, store.drain:
            store.put(x, dy, weight)
            store.put(x, dy, weight)
            store.flush()
            finish()
        tape = ca.Tape()
        tape.backward(tape.linear(tape.watch(x), weight), grad=dy)

    work()
    work()
    assert not {"_check", "plan", "_recipe"} & set(python_calls(work))
    assert_equal(device, weight.main_grad, 15 * G)


def forget_all(device):
    products.PLANS.clear()
    products.launch_for.cache_clear()


def assert_bits_of_a_first_call(device, kernel):
    rng = np.random.default_rng(0)
    x, dy = (on(device, rng.standard_normal((620, width)), BF16) for width in (16, 24))

    def bits(rows):
        outputs = ca.linear_grad_add(x[:rows], dy[:rows], has_bias=True, kernel=kernel)
        return [device.host(output).tobytes() for output in outputs]

    lengths = 1, 20, 0, 32, 33, 610, 620
    replayed = [bits(rows) for rows in lengths]
    for rows, seen in zip(lengths, replayed, strict=True):
        forget_all(device)
        assert bits(rows) == seen


def test_a_replay_has_the_bits_of_a_first_call(device):
    assert_bits_of_a_first_call(device, "auto")


@pytest.mark.parametrize("kernel", [*OURS, CUBLAS])
def test_so_it_has_with_each_kernel(sim, kernel):
    assert_bits_of_a_first_call(sim, kernel)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_lengths_that_differ_in_every_call_share_their_plans(device, dtype):
    x, dy = integers(device, 0, (64, 8), dtype), integers(device, 1, (64, 16), dtype)
    dweight, calls = on(device, np.zeros((8, 16))), []
    forget_all(device)
    for rows in range(1, 65):
        views = x[:rows], dy[:rows]
        calls += python_calls(lambda v=views: ca.linear_grad_add(*v, dweight, overwrite=True))
        assert_equal(device, dweight, exact(device, *views))
    assert calls.count("_check") == 1
    assert calls.count("_recipe") <= (2 if dtype == BF16 else 8)


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(products, "MOST_PLANS", 5)
    for width in range(1, 20):
        assert ca.linear_grad_add(np.ones((2, width), FP32), np.ones((2, 1), FP32))[0].min() == 2
        assert len(products.PLANS) <= 5
    assert products.launch_for.cache_info().maxsize


def test_so_are_the_recipes(sim):
    for recipes in module("grad_add")._SINGLE_RECIPES, module("grad_add")._GROUP_RECIPES:
        assert recipes.cache_info().maxsize


@pytest.mark.parametrize(
    "starts",
    [(0, 8, 3, 24), (0, 8, 11, 24), (0, 8, 16, 3), (0, 8, 16, 7), (0, 8, 16, 19), (0, 8, 16, 15)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_an_overlap_is_refused_in_a_replay(device, starts, transposed):
    memory = on(device, np.ones(32))

    def arguments(*starts):
        x, dy, dweight = (memory[start : start + 4].reshape(2, 2) for start in starts[:3])
        return x.T if transposed else x, dy, dweight, memory[starts[3] : starts[3] + 2]

    warm(*arguments(0, 4, 8, 12))  # they touch, and no more
    before = device.host(memory)
    with pytest.raises(ValueError, match="overlap in memory"):
        ca.linear_grad_add(*arguments(*starts))
    assert_equal(device, memory, before)


def test_an_input_that_is_a_parameters_own_sum_is_refused_in_a_replay(device):
    weight = parameter(device, G)
    warm(on(device, X), on(device, DY), weight)
    with pytest.raises(ValueError, match="overlap in memory"):
        ca.linear_grad_add(weight.main_grad, on(device, DY), weight)
    assert_equal(device, weight.main_grad, 2 * G)


@pytest.mark.sim(arch=90)
@pytest.mark.parametrize("shifted", range(3))
def test_a_replay_looks_at_alignment(gpu, shifted):
    def arguments(shifts):
        dtypes = BF16, BF16, FP32
        wholes = (integers(gpu, i, 66, dtype) for i, dtype in enumerate(dtypes))
        return [a[n : n + 64].reshape(8, 8) for a, n in zip(wholes, shifts, strict=True)]

    warm(*arguments([0, 0, 0]), kernel="mma")
    x, dy, dweight = arguments([i == shifted for i in range(3)])
    expected = gpu.host(dweight) + exact(gpu, x, dy)
    assert_equal(gpu, ca.linear_grad_add(x, dy, dweight, kernel="mma")[0], expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_host_arrays_that_start_inside_an_item_are_noticed(convert):
    def odd(values):
        array = np.frombuffer(bytearray(17), FP32, offset=1).reshape(2, 2)
        array[...] = values
        return torch.frombuffer(array, dtype=torch.float32).view(2, 2) if is_torch else array

    is_torch = convert is torch.from_numpy
    x, dy, dweight = (convert(a.astype(FP32)) for a in (X, DY, 0 * G))
    warm(x, dy, dweight)
    ca.linear_grad_add(odd(X), dy, dweight)
    assert dweight.tolist() == (3 * G).tolist()
    with pytest.raises(ValueError, match="must start at a multiple"):
        ca.linear_grad_add(x, dy, odd(G))


def test_what_else_changes_between_calls_is_noticed():
    x, dy, dweight = (a.astype(FP32) for a in (X, DY, 0 * G))
    warm(x, dy, dweight)
    with pytest.raises(ValueError, match="same leading axes"):
        ca.linear_grad_add(x, dy[:1], dweight)
    with pytest.raises(ValueError, match="has shape"):
        ca.linear_grad_add(x, dy, dweight[:1])
    dweight.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ca.linear_grad_add(x, dy, dweight)

    weight, bias = ca.Parameter(x.copy()), ca.Parameter(x[0].copy())
    warm(x, dy, weight, bias)
    weight.requires_grad = False
    assert ca.linear_grad_add(x, dy, weight, bias)[0] is None
    assert bias.main_grad.tolist() == (3 * DB).tolist()


def test_a_tensor_that_is_negated_or_freed_is_noticed_and_a_write_is_counted():
    x, dy, dweight = (torch.tensor(a).float() for a in (X, DY, 0 * G))
    warm(x, dy, dweight)
    version = dweight._version
    ca.linear_grad_add(x, dy, dweight)
    assert dweight._version > version
    ca.linear_grad_add(x._neg_view(), dy, dweight)
    assert dweight.tolist() == (2 * G).tolist()
    freed = torch.ones(8, 2)[6:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        ca.linear_grad_add(freed, dy, dweight)


def test_one_row_does_not_set_the_strides_of_later_calls():
    x, dy = torch.arange(24.0).view(4, 6)[:, ::2], torch.ones(4, 2)
    for rows in 1, 4, 1, 3:
        dweight = torch.zeros(3, 2)
        ca.linear_grad_add(x[:rows], dy[:rows], dweight)
        assert torch.equal(dweight, x[:rows].T @ dy[:rows])


@pytest.mark.parametrize("kernel", ["simt", CUBLAS])
def test_a_replay_follows_the_current_stream(sim, kernel):
    x, dy, weight = on(sim, X), on(sim, DY), parameter(sim, G)
    warm(x, dy, weight, kernel=kernel)
    (side,) = streams(sim, 1)
    ca.linear_grad_add(x, dy, weight, kernel=kernel)  # the side stream must wait for this one
    before = side.record()
    with side:
        ca.linear_grad_add(x, dy, weight, kernel=kernel)
        after = side.record()
        assert_equal(sim, weight.main_grad, 4 * G)
    assert sim.xp.cuda.get_elapsed_time(before, after) > 0


def test_a_replay_goes_to_the_arrays_device(sim):
    with sim.xp.cuda.Device(1):
        x, dy, dweight = on(sim, X), on(sim, DY), on(sim, 0 * G)
        warm(x, dy, dweight)
    ca.linear_grad_add(x, dy, dweight)
    with pytest.raises(ValueError, match="move them to one device"):
        ca.linear_grad_add(on(sim, X), dy, dweight)
    with sim.xp.cuda.Device(1):
        assert_equal(sim, dweight, 3 * G)


def test_a_captured_replay_keeps_its_workspace(gpu):
    """Transposed inputs are repacked, into memory that the pool must not hand out again."""
    x, dy, dweight = (
        integers(gpu, 0, (8, 16)).T,
        integers(gpu, 1, (16, 8)),
        on(gpu, np.zeros((8, 8))),
    )
    with streams(gpu, 1)[0] as stream:
        warm(x, dy, dweight, kernel="mma")
        graph, _ = capture(stream, lambda: ca.linear_grad_add(x, dy, dweight, kernel="mma"))
        others = [gpu.xp.full(128, 7, np.int16) for _ in range(4)]
        graph.launch()
        assert_equal(gpu, dweight, 3 * exact(gpu, x, dy))
        assert all((gpu.host(other) == 7).all() for other in others)


@pytest.mark.sim(cublas=True)
def test_a_capture_keeps_the_recipe_of_the_eager_run(sim):
    x, dy, dweight = on(sim, X), on(sim, DY), on(sim, 0 * G)
    with streams(sim, 1)[0] as stream:
        warm(x, dy, dweight, kernel="cublas")
        before = sim.host(dweight)
        graph, _ = capture(stream, lambda: ca.linear_grad_add(x, dy, dweight, kernel="cublas"))
        graph.launch()
        assert_equal(sim, dweight, before + G)


def test_tuning_reaches_a_warm_product(sim, tmp_path, monkeypatch):
    monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path))
    x, dweight = integers(sim, 0, (8, 8)), on(sim, np.zeros((8, 8)))
    warm(x, x, dweight)
    plan, grad_add = products.Product(x, x, dweight, None, "in_out").plan, module("grad_add")
    work = grad_add.describe(BF16, [plan.job], [0, 0, 0, 0, 8, 0, 0])
    grad_add.record_ranking(plan.backend, work, ["simt"])
    with sim.count() as counted:
        ca.linear_grad_add(x, x, dweight)
    assert counted.kernel_names == ["grad_add_simt"]
