"""Whose memory is used, and when it may be used again."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cuaccum as ca
import cuaccum.torch as cat
from cuaccum import torch_private
from tests.cuda.grad_add_cases import CUBLAS, MMA, Case, launch
from tests.cuda.test_graphs import capture
from tests.cuda.test_streams import delay, streams
from tests.simulator import standin
from tests.support import BF16, G, assert_equal, on, parameter
from tests.torch_adapter import on_simulator


def train(device):
    model = torch.nn.Linear(512, 40, device=device).bfloat16()
    cat.fuse_linears(model)
    opt = cat.Lamb(model.parameters(), max_grad_norm=1, scaler=ca.LossScaler())
    (model(torch.ones(3, 512, device=device).bfloat16()).sum() * opt.loss_scale).backward()
    opt.step()
    opt.load_state_dict(opt.state_dict())
    return model, opt


def test_all_memory_for_torch_parameters_is_torchs_and_goes_back(sim, monkeypatch):
    on_simulator.install(sim, monkeypatch)
    allocate, sizes, tensors = torch_private.allocate, [], []

    def watched(size, device):
        sizes.append(size)
        tensors.append(weakref.ref(tensor := allocate(size, device)))
        return tensor

    monkeypatch.setattr(torch_private, "allocate", watched)
    with sim.count() as counted:
        trained = train("cpu")
    assert counted.allocations == [size for size in sizes if size]
    assert sum(tensor().nbytes for tensor in tensors if tensor() is not None) > 16 * 512 * 40
    del trained
    gc.collect()
    assert [tensor for tensor in tensors if tensor() is not None] == []


@pytest.mark.cuda
def test_cupys_pool_stays_empty_under_torch():
    import cupy

    pool = cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    _trained = train("cuda")
    assert pool.used_bytes() == before


@pytest.mark.parametrize("kernel", [MMA, CUBLAS])
def test_a_strict_capture_with_no_warm_up_has_the_eager_bits(gpu, kernel):
    captured, eager = (Case(gpu, 24, 40, [70], layouts=("shifted", "dense")) for _ in range(2))
    with streams(gpu, 1)[0] as stream:
        stream.begin_capture(gpu.xp.cuda.runtime.streamCaptureModeGlobal)
        launch([captured.job], kernel)
        stream.end_capture().launch()
        launch([eager.job], kernel)
        assert captured.bits() == eager.bits()


@pytest.mark.parametrize("kernel", [MMA, CUBLAS])
def test_a_capture_reuses_its_temporaries_but_two_graphs_share_none(sim, kernel):
    x = on(sim, np.ones((8, 9)), BF16)[:, 1:]
    sums, graphs = [on(sim, np.zeros((8, 8))) for _ in range(2)], []
    first, second = streams(sim, 2)
    for total in sums:
        with first, sim.count() as counted:
            first.begin_capture()
            for _ in range(8):
                ca.linear_grad_add(x, x, total, kernel=kernel)
            graphs.append(first.end_capture())
        assert len(counted.allocations) == 1
    graphs[0].launch(first)
    graphs[1].launch(second)
    sim.xp.cuda.Device().synchronize()
    for total in sums:
        assert_equal(sim, total, np.full((8, 8), 64))


def test_a_result_of_a_capture_is_not_reused_while_it_is_held(gpu):
    grads = [on(gpu, [3 * n, 4 * n]) for n in (1, 2)]
    with streams(gpu, 1)[0] as stream:
        graph, norms = capture(stream, lambda: [ca.grad_norm([grad]) for grad in grads])
        graph.launch()
        assert [float(norm) for norm in norms] == [5, 10]


def drop_while_it_runs(gpu, with_optimizer):
    weight, grad = on(gpu, 0 * G, BF16), on(gpu, G)
    home, side = streams(gpu, 2)
    with home:
        p = ca.Parameter(weight)
        opt = ca.SGD([p], lr=1, momentum=0.5) if with_optimizer else None
        p.accumulate(grad)
    with side:
        delay(gpu)
        p.accumulate(grad)
        if with_optimizer:
            opt.step()
    del p, opt
    with home:
        reused = [gpu.xp.full(128, np.nan, np.float32) for _ in range(40)]
    with side:
        assert_equal(gpu, weight, -2 * G * with_optimizer)
    del reused


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_memory_may_be_dropped_while_a_side_stream_uses_it(gpu, with_optimizer):
    drop_while_it_runs(gpu, with_optimizer)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_that_is_a_race_without_the_guard(sim, monkeypatch, with_optimizer):
    from cuaccum.cuda.device import Gpu

    monkeypatch.setattr(Gpu, "guard", lambda *_: None)
    with pytest.raises(standin.Race):
        drop_while_it_runs(sim, with_optimizer)


def test_work_on_the_second_gpu_makes_no_context_on_the_first(sim):
    with sim.xp.cuda.Device(1):
        p, grad = parameter(sim, G), on(sim, G)
    sim.contexts.clear()

    def work():
        opt = ca.SGD([p], lr=1)
        p.accumulate(grad)
        ca.linear_grad_add(grad, grad, p)
        return opt.step().updated, sim.xp.cuda.runtime.getDevice()

    with ThreadPoolExecutor(1) as fresh_thread:
        assert fresh_thread.submit(work).result() == (True, 0)
    assert sim.contexts == {1}
