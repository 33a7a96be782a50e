"""What a step costs, counted on the simulator."""

import sys

import numpy as np
import pytest

import cuaccum as ca
from tests.simulator.ptx import SCHEDULES
from tests.support import BF16, FP16, FP32, Prescaled, on, parameter, wide

SIZE = 1 << 16


def ready(sim, rule, dtype, sizes, **options):
    rng = np.random.default_rng(0)
    params = [parameter(sim, rng.normal(size=n), dtype) for n in sizes]
    opt = rule(params, lr=0.01, **options)
    ca.accumulate(params, [on(sim, rng.normal(size=n)) for n in sizes])
    return opt, params


@pytest.mark.parametrize("tensors", [1, 400])
@pytest.mark.parametrize(("rule", "launches"), [(ca.Lamb, 5), (ca.Lars, 5), (ca.AdamW, 3)])
def test_launches_do_not_grow_and_the_host_neither_waits_nor_allocates(
    sim, rule, launches, tensors
):
    params = [parameter(sim, np.ones(5), (BF16, FP16, FP32)[i % 3]) for i in range(tensors)]
    opt, grad = rule(params, lr=0.1, max_grad_norm=1, scaler=Prescaled()), on(sim, np.ones(5))
    for used, new_rate in (params, False), (params[::2], False), (params, True):
        ca.accumulate(used, [grad] * len(used))
        with sim.count() as counted:
            opt.param_groups[0]["lr"] = 0.2 if new_rate else 0.1
            result = opt.step()
        assert len(counted.launches) == launches
        assert counted.array_operations == counted.host_waits == counted.allocations == []
        assert len(counted.uploads) == new_rate
        assert result.updated


@pytest.mark.parametrize(
    ("rule", "options", "dtype", "per_parameter"),
    [
        (ca.Lamb, {"max_grad_norm": 1, "scaler": True}, FP32, 44),
        (ca.Lamb, {"max_grad_norm": 1, "scaler": True}, BF16, 48),
        (ca.Lamb, {"max_grad_norm": 1, "scaler": True}, FP16, 48),
        (ca.AdamW, {}, BF16, 36),
        (ca.AdamW, {"skip_nonfinite": False}, FP32, 28),
    ],
)
def test_bytes_per_parameter_all_coalesced_and_16_wide(sim, rule, options, dtype, per_parameter):
    scaler = Prescaled() if "scaler" in options else None
    opt, (p,) = ready(sim, rule, dtype, [4 * SIZE], **options | {"scaler": scaler})
    (segment,) = opt.shard.segments()
    arrays = [segment.grad, segment.master, *segment.states, *([p.data] * (dtype != FP32))]
    with sim.count() as counted:
        opt.step()
    moved = sum(counted.bytes_read(a) + counted.bytes_written(a) for a in arrays)
    assert moved == per_parameter * 4 * SIZE
    assert sum(launch.counts.bytes_by_width.get(16, 0) for launch in counted.launches) >= moved
    # All lanes read the same table entries, so sectors are the fair measure of those.
    assert 32 * sum(launch.counts.sectors for launch in counted.launches) < 1.03 * moved
    for launch in counted.launches:
        assert launch.counts.bank_conflicts == 0
        assert launch.counts.sectors == launch.counts.ideal_sectors, launch.counts.by_instruction


def test_a_skipped_step_only_reads_the_gradient(sim):
    opt, (p,) = ready(sim, ca.Lamb, BF16, [SIZE])
    p.main_grad[5] = np.inf
    (segment,) = opt.shard.segments()
    with sim.count() as counted:
        opt.step()
    for array in p.data, segment.master, *segment.states:
        assert counted.bytes_read(array) == counted.bytes_written(array) == 0


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_calls_on_lists_are_coalesced_and_never_wait(sim, dtype):
    grads, mains = ([on(sim, np.ones(SIZE // 4), kind) for _ in range(3)] for kind in (dtype, FP32))
    with sim.count() as counted:
        ca.accumulate(mains, grads, overwrite=True)
    assert counted.bytes_read(mains[0]) == 0
    with sim.count() as counted:
        ca.accumulate(mains, grads)
        ca.grad_norm(grads)
        ca.unscale(grads, 2)
    assert counted.kernel_names == ["accumulate", "chunk_squares", "finish_norm", "unscale"]
    assert counted.host_waits == counted.uploads == []
    assert counted.bytes_read(grads[0]) == 3 * grads[0].nbytes
    assert all(launch.counts.sectors == launch.counts.ideal_sectors for launch in counted.launches)


def test_lamb_step_is_five_launches_with_no_wait(sim):
    lists = [[on(sim, np.ones(3)) for _ in range(150)] for _ in range(4)]
    with sim.count() as counted:
        ca.lamb_step(*lists, step=1, lr=0.1, max_grad_norm=1)
    assert len(counted.launches) == 5
    assert counted.array_operations == counted.host_waits == []


def test_drain_touches_main_grad_once_for_eight_micro_batches(sim):
    weight, bias = parameter(sim, np.zeros((128, 256)), BF16), parameter(sim, np.zeros(256), BF16)
    x, dy = on(sim, np.ones((32, 128)), BF16), on(sim, np.ones((32, 256)), BF16)
    ca.linear_grad_add(x, dy, weight, bias)
    for finish, passes in ("pop", 8), ("drain", 1):
        store = ca.WeightGradStore()
        for _ in range(8):
            store.put(x, dy, weight, bias)
        store.flush()
        with sim.count() as counted:
            getattr(store, finish)()
        grad = weight.main_grad
        assert len(counted.launches) == passes
        assert counted.bytes_read(grad) == counted.bytes_written(grad) == passes * grad.nbytes
    assert (wide(sim, grad) == 17 * 32).all()


def test_every_warp_schedule_gives_the_same_bits(sim):
    results = []
    for sim.schedule in SCHEDULES:
        opt, params = ready(sim, ca.Lamb, BF16, [20000, 3, 700], max_grad_norm=1)
        norm = opt.step().grad_norm
        results.append([norm, *(sim.host(opt.master(p)).tobytes() for p in params)])
    assert all(result == results[0] for result in results)


def test_a_steady_step_runs_no_python_per_tensor(sim):
    def lines_run(tensors):
        opt, params = ready(sim, ca.Lamb, BF16, [1] * tensors)
        opt.step()
        ca.accumulate(params, [on(sim, [1])] * tensors)
        lines = []

        def trace(frame, event, _):
            if frame.f_globals.get("__name__", "").startswith("cuaccum"):
                lines.append(event)
                return trace

        usual = sys.gettrace()
        sys.settrace(trace)
        try:
            opt.step()
        finally:
            sys.settrace(usual)
        return len(lines)

    assert 0 < lines_run(200) == lines_run(2)
