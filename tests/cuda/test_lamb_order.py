"""LAMB in the order that serves its second pass from L2."""

import math

import numpy as np
import pytest

import cuaccum as ca
from benchmarks.shapes import bert_shapes
from cuaccum.tables import CHUNK
from cuaccum.testing import check_tensors
from tests.cli.processes import plant_bug
from tests.cuda.grad_add_cases import backend, module
from tests.simulator.cache import dram_bytes
from tests.simulator.ptx import SCHEDULES, Deadlock, Race
from tests.support import BF16, on, parameter

SIZES = [3 * CHUNK + 5, 7, 0, 2 * CHUNK, 100]


def stepped(gpu, order, sizes=SIZES, unused=()):
    """The masters after a step, with gradients that the caller holds."""
    rng = np.random.default_rng(0)
    params = [parameter(gpu, rng.normal(size=n), BF16) for n in sizes]
    used = [p for i, p in enumerate(params) if i not in unused]
    with module("lamb_order").pinned(backend(), order):
        opt = ca.Lamb(params, lr=0.01, max_grad_norm=1.0)
        ca.accumulate(used, [on(gpu, rng.normal(size=p.data.size)) for p in used])
        grads = [(p.main_grad, gpu.host(p.main_grad)) for p in used if p.data.size]
        assert opt.step().updated
    for array, before in grads:
        np.testing.assert_array_equal(gpu.host(array), before)
    return np.concatenate([gpu.host(opt.master(p)) for p in params])


def test_it_passes_lambs_check(gpu):
    assert len(list(check_tensors.cached_lamb(backend()))) == 4


def test_it_gives_what_the_passes_give_and_leaves_gradients_alone(gpu):
    cached, passes = (stepped(gpu, order, unused=[1]) for order in ("cached", "passes"))
    np.testing.assert_array_max_ulp(cached, passes, 1)


def test_bits_depend_on_neither_the_order_of_blocks_nor_the_runs(sim):
    results = set()
    for sim.seed, sim.schedule in enumerate(SCHEDULES):
        backend().l2_bytes = 24 * CHUNK * 2**sim.seed
        results.add(stepped(sim, "cached").tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("sound", "broken", "error"),
    [
        ("count_block(order.counters)", "blockIdx.x", Deadlock),  # blocks start in any order
        ("if (place < length)", "if (place >= length)", Deadlock),
        ("    count_block(probed);\n", "", Deadlock),
        ("__threadfence();\n    before", "before", Race),
    ],
)
def test_a_planted_bug_is_caught(sim, monkeypatch, sound, broken, error):
    from tests.simulator.ptx import Kernel

    monkeypatch.setitem(Kernel.launch.__kwdefaults__, "instruction_limit", 100_000)
    plant_bug(monkeypatch, "step_cached.cu", sound, broken)
    with pytest.raises(error):
        stepped(sim, "cached")


def test_only_a_tuned_class_takes_it_and_a_graph_replays_it(sim, tmp_path, monkeypatch):
    monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path))
    module("tuned").record(backend().name, module("lamb_order").shape_class([2]), ["cached"])
    for chunks, options, cached in (2, {}, 2), (3, {}, 0), (2, {"state_dtype": "bfloat16"}, 0):
        p, grad = parameter(sim, np.ones(chunks * CHUNK), BF16), on(sim, np.ones(chunks * CHUNK))
        opt = ca.Lamb([p], lr=0.5, **options)
        with sim.xp.cuda.Stream() as stream:
            p.accumulate(grad)
            opt.step()
            stream.begin_capture()
            p.accumulate(grad)
            opt.step()
            graph = stream.end_capture()
            with sim.count() as counted:
                graph.launch()
                graph.launch()
        assert counted.kernel_names.count("probe_and_update") == cached
        assert counted.host_waits == []
        if cached:
            np.testing.assert_allclose(sim.host(opt.master(p)), 0.5**3, rtol=1e-5)


@pytest.mark.parametrize(("order", "least", "most"), [("passes", 47.5, 48.5), ("cached", 39, 39.5)])
def test_bytes_from_dram_on_bert_base(sim, order, least, most):
    """Tensors and cache are both a 36th of their size. Half of an H100's 50 MB is counted on."""
    sizes = [-(-math.prod(shape) // 36 // 64) * 64 for shape in bert_shapes()]
    backend().l2_bytes = 50_000_000 // 36
    params = [parameter(sim, np.ones(n), BF16) for n in sizes]
    with module("lamb_order").pinned(backend(), order):
        opt = ca.Lamb(params, max_grad_norm=1.0)
        for p in params:
            p.accumulate(p.data)
        sim.traced = True
        with sim.count() as counted:
            opt.step()
    each = dram_bytes(counted.launches, backend().l2_bytes // 2) / sum(sizes)
    assert least <= each <= most
