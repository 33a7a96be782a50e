"""The GPU benchmark: our paths on the simulator, and the peers' code on the CPU."""

import json
import os
from functools import partial

import pytest

from benchmarks import gpu as benchmark
from benchmarks import gpu_products, gpu_report, gpu_steps
from benchmarks.gpu import Contestant
from benchmarks.gpu_report import Row
from cuaccum.arrays import BFLOAT16, CPU
from cuaccum.backend import backend_for
from cuaccum.testing.compare import WrongResult
from cuaccum.testing.workload import Shape, Workload
from tests.cli.processes import run_children_here, simulate_children

TOY = gpu_steps.TOY_MODELS["toy"]


@pytest.fixture
def run(tmp_path, capsys):
    def benchmarking(*arguments):
        status = benchmark.main(["--toy", "--json", str(tmp_path / "out.json"), *arguments])
        return status, capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())

    return benchmarking


@pytest.fixture
def no_peers(monkeypatch):
    """The peers' libraries cannot reach a simulated GPU."""

    def absent(*arguments):
        raise ModuleNotFoundError("No module named 'peer'")

    run_children_here(monkeypatch, benchmark)
    for module, name in (
        (gpu_products, "in_torch"),
        (gpu_steps, "in_torch"),
        (gpu_steps, "in_optax"),
    ):
        monkeypatch.setattr(module, name, absent)


@pytest.mark.sim(arch=90, cublas=True, sm_count=1)
def test_all_of_ours_run_and_a_missing_peer_is_a_row(sim, no_peers, run):
    status, printed, results = run()
    assert status == 0, printed
    rows = [Row(**row) for row in results["rows"]]
    assert len(rows) == 9 * 2 + 8 + 1 + 3
    for row in rows:
        if row.work == "launch":
            assert min(row.eager, row.device, row.graph) > 0
        elif row.is_ours or row.contestant in ("cuBLAS gemmEx", "cudaMemcpyAsync"):
            assert row.status == "ok", row
            assert min(row.eager, row.device) > 0
            assert (row.graph is not None) == row.is_ours
        else:
            assert (row.status, row.eager) == ("failed", None)
    assert printed.count("No module named 'peer'") == 5
    assert [goal["target"] for goal in results["goals"]] == [0.9, 0.97, 1.8, 0.9]
    assert "not measured" not in printed


@pytest.mark.sim(cublas=True)
def test_a_wrong_kernel_gets_no_time_and_fails_the_run(sim, no_peers, run, monkeypatch):
    from cuaccum.cuda.grad_add import blas

    monkeypatch.setattr(blas, "_multiply", lambda *_: None)
    status, _, results = run("grad-add")
    found = {row["contestant"]: (row["status"], row["eager"]) for row in results["rows"]}
    assert status == 1
    assert found["ours, cublas"] == ("failed", None)
    assert found["ours, wgmma"] == ("skipped", None)
    assert found["ours, mma"][0] == "ok"


def test_a_contestant_runs_in_a_child(sim, monkeypatch, run):
    simulate_children(monkeypatch)
    status, _, results = run("copy")
    (row,) = results["rows"]
    assert status == 0
    assert gpu_report.bandwidth(Row(**row)) == pytest.approx(8e9, rel=0.01)  # the simulator's


def test_running_out_of_time_is_a_failure(sim, run):
    status, _, results = run("AdamW", "--limit", "0.001")
    assert status == 1
    assert {row["status"] for row in results["rows"]} == {"not run"}


def test_cases_before_a_failure_are_kept(monkeypatch):
    def measure(cases, rounds):
        yield "first", (3.0, 2.0, None), ""
        raise MemoryError("no room")

    run_children_here(monkeypatch, benchmark)
    rows, _ = benchmark.compete(Contestant("copy", "a", measure), {"first": 1, "second": 1}, 1, 9)
    assert [(r.status, r.note, r.device) for r in rows] == [
        ("ok", "", 2.0),
        ("failed", "MemoryError: no room", None),
    ]


@pytest.mark.parametrize("rule", gpu_steps.BYTES)
def test_a_step_moves_the_bytes_that_its_bandwidth_is_reckoned_from(sim, rule):
    stepper = gpu_steps.our_stepper(backend_for(0), rule, gpu_steps.Problem([(2**15,)]))
    stepper.step()
    with sim.count() as counted:
        stepper.step()
    # The small tables, which every thread reads, stay in the cache.
    traffic = counted.read + counted.written
    moved = sum(size for allocation, size in traffic.items() if allocation.size >= 2**16)
    assert moved == 2**15 * gpu_steps.BYTES[rule]


def test_goals_are_judged_against_the_faster_baseline():
    shapes = {
        "whole": Shape(512, 8, 8, bias=False),
        "short": Shape(512, 8, 8, 4),
        "long": Shape(513, 8, 8, 4),
    }
    seconds = {"cuBLAS gemmEx": 30, "torch.addmm": 12, "torch, unfused": 1, "ours": 10}
    rows = [
        Row("grad-add", case, name, "ok", eager=99, device=device)
        for case in shapes
        for name, device in (seconds | {"ours, mma": 6}).items()
    ]
    rows += [
        Row("copy", "c", "memcpy", "ok", eager=1, device=1, moved_bytes=1000),
        Row("Lamb", "slow", "ours", "ok", eager=2, device=2, moved_bytes=1799),
        Row("Lamb", "broken", "ours", "failed"),
    ]
    goals = gpu_report.goals(rows, shapes)
    assert [(goal.target, goal.default, goal.best, goal.verdict) for goal in goals] == [
        (0.97, 1.2, 2, "met"),
        (1.8, 1.2, 2, "met only by ours, mma"),
        (1.2, 1.2, 2, "met"),
        (0.9, 0.8995, 0.8995, "SHORT"),
        (0.9, None, None, "not measured"),
    ]
    assert "0.89  SHORT" in gpu_report.goals_table(goals)


def _cpu_workload():
    return Workload(backend_for(CPU), Shape(64, 24, 40, 3), BFLOAT16, gpu_products.LAYOUT, 0)


def test_the_unfused_route_passes_only_with_its_slack():
    from benchmarks import gpu_torch

    prepare, slack = gpu_torch.PRODUCTS["unfused"]
    _cpu_workload().verified_calls(prepare, slack)
    with pytest.raises(WrongResult):
        _cpu_workload().verified_calls(prepare)


def test_the_addmm_route_calls_the_overload_with_out_dtype():
    """torch has addmm(out_dtype=) only for CUDA, so here the operands are widened in its place."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from benchmarks import gpu_torch

    class OnTheCpu(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.addmm.dtype_out:
                return function(*args, **(kwargs or {}))
            return torch.addmm(*(tensor.to(args[3]) for tensor in args[:3]), **kwargs)

    with OnTheCpu():
        assert _cpu_workload().verified_calls(*gpu_torch.PRODUCTS["addmm"])


@pytest.mark.parametrize("peer", ["torch", "timm", "optax"])
def test_a_peers_step_follows_the_equations(peer, monkeypatch):
    from benchmarks import gpu_optax, gpu_torch

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    rule, make_stepper = {
        "torch": ("AdamW", partial(gpu_torch.fused_adamw, device="cpu")),
        "timm": ("Lamb", partial(gpu_torch.timm_lamb, device="cpu")),
        "optax": ("Lamb", partial(gpu_optax.lamb, platform="cpu")),
    }[peer]
    problem = gpu_steps.Problem(TOY)
    stepper = make_stepper(problem)
    problem.verify(rule, stepper)
    with pytest.raises(WrongResult):  # a second step is not the first
        problem.verify(rule, stepper)
    if peer == "optax":
        stepper.wait()
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
