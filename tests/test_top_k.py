"""DgcMomentum's selection, on one rank."""

import numpy as np
import pytest

import cuaccum as ca
from tests.cuda.test_graphs import capture
from tests.simulator.ptx import SCHEDULES
from tests.support import FP32, on, parameter, wide

RNG = np.random.default_rng(0)
CASES = {
    "normal": RNG.normal(size=20_011),
    "ties": RNG.integers(-3, 4, 17_000),
    "all equal": np.ones(9000),
    "mostly zero": RNG.normal(size=9000) * (RNG.random(9000) < 0.001),
    "the last bits": (np.int32(0x3F800000) + RNG.integers(0, 1500, 9000, np.int32)).view(FP32),
    "any magnitude": RNG.normal(size=3000) * 10.0 ** RNG.integers(-30, 15, 3000),
    "one": [-2],
}


def ready(device, sparsity, cases=CASES):
    params = [parameter(device, np.zeros(len(values))) for values in cases.values()]
    opt = ca.DgcMomentum(params, 1.0, momentum=0.0, sparsity=[sparsity], min_elements=1)
    grads = [on(device, values) for values in cases.values()]
    return params, opt, lambda: (ca.accumulate(params, grads), opt.step())


@pytest.mark.parametrize("sparsity", [1e-9, 0.7, 0.99, 1.0])
def test_it_is_that_of_a_stable_sort(device, sparsity):
    params, opt, step = ready(device, sparsity)
    step()
    state = opt.state_dict()["parameters"].values()
    for p, entry, values in zip(params, state, CASES.values(), strict=True):
        values, sent = np.asarray(values).astype(FP32), np.zeros(len(values))
        k = max(1, int(np.float32(len(values)) * (1 - np.float32(sparsity))))
        chosen = np.argsort(-abs(values), kind="stable")[:k]
        sent[chosen] = values[chosen]
        np.testing.assert_array_equal(wide(device, p.data), -sent)
        np.testing.assert_array_equal(entry["residual"][0], values - sent)
        np.testing.assert_array_equal(entry["velocity"][0], values - sent)


def test_any_order_of_warps_gives_the_same_bits_and_the_host_does_not_wait(sim):
    results = set()
    for sim.schedule in SCHEDULES:
        (p,), _, step = ready(sim, 0.9, {"ties": CASES["ties"]})
        step()
        with sim.count() as counted:
            step()
        assert counted.host_waits == counted.uploads == []
        results.add(sim.host(p.data).tobytes())
    assert len(results) == 1


def test_a_graph_replays_the_step_after_the_ramp(gpu):
    cases = {"normal": CASES["normal"][:3000]}
    (eager,), _, step = ready(gpu, 0.9, cases)
    for _ in range(3):
        step()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        (p,), _, step = ready(gpu, 0.9, cases)
        step()
        graph, _ = capture(stream, step)
        graph.launch()
        graph.launch()
        stream.synchronize()
    np.testing.assert_array_equal(gpu.host(p.data), gpu.host(eager.data))


@pytest.mark.parametrize(
    "option",
    [
        {"sparsity": 0.9},
        {"sparsity": [0.0]},
        {"rampup_begin_step": -1},
        {"rampup_step": 0},
        {"clip_norm": 0},
        {"max_grad_norm": 1.0},
        {"stage": 2},
        {"overlap": True},
        {"state_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ca.DgcMomentum([ca.Parameter(np.ones(2, FP32))], 0.1, **option)
