"""Side streams. The simulator fails on any missing wait; on a GPU, a delay provokes one."""

import weakref

import numpy as np
import pytest

import cuaccum as ca
from tests.simulator import standin
from tests.support import BF16, DB, DY, G, X, assert_equal, on, parameter


def streams(gpu, count):
    gpu.xp.cuda.Device().synchronize()
    return [gpu.xp.cuda.Stream(non_blocking=True) for _ in range(count)]


def delay(gpu):
    if gpu.name == "cuda":
        busy = gpu.xp.ones(1 << 26, np.float32)
        for _ in range(100):
            busy += 1


def late_copy(gpu, array):
    """A copy that the current stream will take a while to make."""
    copy = gpu.xp.zeros_like(array)
    delay(gpu)
    copy[...] = array
    return copy


@pytest.fixture
def layer(gpu):
    return parameter(gpu, np.zeros((2, 2)), BF16), parameter(gpu, [0, 0], BF16)


@pytest.fixture
def inputs(gpu):
    return on(gpu, X, BF16), on(gpu, DY, BF16)


def test_work_goes_to_the_current_stream(gpu, inputs):
    (side,) = streams(gpu, 1)
    with side:
        assert_equal(gpu, ca.linear_grad_add(late_copy(gpu, inputs[0]), inputs[1])[0], G)


def split_backward(gpu, layer, inputs, finish):
    """Two windows: put on one stream, finish on a second, write and step on the first."""
    opt, store = ca.SGD(layer, lr=1), ca.WeightGradStore()
    main, side = streams(gpu, 2)
    for _ in range(2):
        with main:
            store.put(late_copy(gpu, inputs[0]), inputs[1], *layer, copy=False)
            if finish == "pop":
                store.flush()
        with side:
            delay(gpu)
            getattr(store, finish)()
        with main:
            late_copy(gpu, inputs[1])  # would reuse the popped input's memory, were that free
            ca.linear_grad_add(*inputs, layer[0])
            opt.step()
    with main:
        assert_equal(gpu, layer[0].data, -4 * G)
        assert_equal(gpu, layer[1].data, -2 * DB)


@pytest.mark.parametrize("finish", ["pop", "drain"])
def test_a_batch_may_run_on_another_stream(gpu, layer, inputs, finish):
    split_backward(gpu, layer, inputs, finish)


@pytest.mark.sim
@pytest.mark.parametrize("gpu", ["sim"], indirect=True)
@pytest.mark.filterwarnings("ignore:a WeightGradStore was discarded")
@pytest.mark.parametrize("dropped", ["wait", "follow", "keep_until_done"])
def test_each_missing_wait_is_caught(gpu, layer, inputs, dropped, monkeypatch):
    from cuaccum.cuda.device import Gpu

    monkeypatch.setattr(Gpu, dropped, lambda *_: None)
    with pytest.raises((standin.Race, standin.Hazard)):
        split_backward(gpu, layer, inputs, "pop")


def test_writes_reads_and_steps_follow_one_another_across_streams(gpu, layer):
    opt, grad = ca.SGD(layer, lr=1), on(gpu, G)
    a, b, c = streams(gpu, 3)
    for _ in range(2):
        for stream in a, b:
            with stream:
                delay(gpu)
                layer[0].accumulate(grad)
        with c:
            delay(gpu)
            result = opt.step()
    assert result.updated
    with a:
        layer[0].accumulate(grad)
    with b:
        assert_equal(gpu, layer[0].main_grad, G)
        assert_equal(gpu, opt.master(layer[0]), -4 * G)


def test_a_new_rate_reaches_a_step_on_another_stream(gpu, layer):
    opt, grad = ca.SGD(layer, lr=1), on(gpu, G)
    a, b = streams(gpu, 2)
    with a:
        delay(gpu)
        opt.lr = 2
    with b:
        layer[0].accumulate(grad)
        opt.step()
        assert_equal(gpu, layer[0].data, -2 * G)


def test_inputs_used_on_another_stream_are_released_once_it_is_done(gpu, layer, inputs):
    store, x = ca.WeightGradStore(), inputs[0].copy()
    store.put(x, inputs[1], *layer, copy=False)
    held = weakref.ref(x)
    del x
    (side,) = streams(gpu, 1)
    with side:
        store.drain()
    side.synchronize()
    ca.grad_norm(layer)
    assert held() is None


def test_rebuilding_the_tables_waits_for_a_step_on_another_stream(gpu, layer):
    opt, grad = ca.SGD(layer[:1], lr=1), on(gpu, G)
    side, other = streams(gpu, 2)
    with side:
        layer[0].accumulate(grad)
        delay(gpu)
        opt.step()
    with other:
        opt.add_param_group({"params": layer[1:]})
    reused = [gpu.xp.zeros(16, np.uint8) for _ in range(20)]  # the old tables' memory, were it free
    with side:
        assert_equal(gpu, layer[0].data, -G)
    del reused
