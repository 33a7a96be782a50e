import json
from functools import partial

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.arrays import BFLOAT16, CPU, round_up
from cuaccum.backend import backend_for
from cuaccum.cli import check, main, tune
from cuaccum.testing import check_products
from cuaccum.testing.check_products import Layer
from cuaccum.testing.compare import WrongResult
from cuaccum.testing.timing import Timer, Times
from cuaccum.testing.workload import LAYOUTS, Shape, Workload, pinned
from tests.cli.processes import plant_bug, rows_of, run_children_here

SHAPE = "40x24x72"


@pytest.fixture
def run(simulator, monkeypatch, capsys, tmp_path):
    """Tunes on the simulator. Gives the exit status, the output and the stored winners."""
    monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path))
    run_children_here(monkeypatch, check, tune)
    # Other tests run the whole check.
    monkeypatch.setattr(check_products, "_cases", lambda *_: {"small": [Layer((8,), 8, 8)]})

    def tuning(*arguments):
        status = main(["tune", "--rounds", "1", "--layout", "out_in", *arguments])
        stored = [json.loads(file.read_text())["winners"] for file in tmp_path.glob("tuned-*")]
        return status, "".join(capsys.readouterr()), stored[0] if stored else {}

    tuning.sim = simulator(cublas=True, sm_count=1)
    return tuning


def test_the_fastest_is_stored_and_then_used(run, capsys):
    status, printed, stored = run(SHAPE, "4x16x24x72")
    assert status == 0, printed
    kernels = rows_of(printed)["shape"][1:-1]
    assert kernels == ["simt", "mma", "cublas"]
    winners = []
    for shape in SHAPE, "4x16x24x72":
        _, *times, winner = rows_of(printed)[shape]
        ranking = [name for _, name in sorted(zip(map(float, times[::2]), kernels, strict=True))]
        assert winner == ranking[0]
        assert " ".join(ranking) in stored.values()
        winners.append(winner)
    assert sorted(winners) == ["cublas", "mma"]

    x, dy = (run.sim.array(np.ones((40, width), BFLOAT16)) for width in (24, 72))
    with run.sim.count() as counted:
        ca.linear_grad_add(x, dy, layout="out_in")
    assert "gemmEx" in counted.array_operations  # untuned, so small a product goes to "mma"
    main(["info"])
    assert "of 3 shape classes" in capsys.readouterr().out


@pytest.mark.parametrize("bug", [False, True])
def test_lambs_orders_are_ranked_unless_one_is_wrong(run, monkeypatch, bug):
    if bug:
        plant_bug(monkeypatch, "step_cached.cu", "= sums;", "= {sums.x, 2 * sums.y};")
    status, printed, stored = run(SHAPE)
    *times, winner = rows_of(printed)["1728"]
    ranking = [name for _, name in sorted(zip(map(float, times[::2]), ["passes", "cached"]))]  # noqa: B905
    assert (status, len(ranking), winner) == (bug, 2 - bug, ranking[0])
    assert stored["Lamb tensors=8192"] == " ".join(ranking)


def spoil_cublas(monkeypatch, rows):
    """It does nothing for products of these many rows."""
    from cuaccum.cuda.grad_add import blas

    sound = blas._multiply

    def broken(recipe, dtype, job, *rest):
        if job.terms[0][2] != round_up(rows, 32):
            sound(recipe, dtype, job, *rest)

    monkeypatch.setattr(blas, "_multiply", broken)


@pytest.mark.parametrize("rows", [8, 48], ids=["in its check", "on a later shape"])
def test_a_kernel_that_fails_is_never_stored(run, monkeypatch, rows):
    spoil_cublas(monkeypatch, rows)
    status, printed, stored = run(SHAPE, "48x8x8")
    assert status == 1
    assert "WrongResult" in printed
    assert len(stored) == 3
    assert "cublas" not in " ".join(stored.values())


def test_an_earlier_win_of_a_kernel_that_now_fails_is_pointed_out(run, monkeypatch):
    run(SHAPE)
    spoil_cublas(monkeypatch, 8)
    assert "An earlier run stored cublas for other shapes" in run("16x8x8")[1]


def test_nothing_is_stored_if_all_fail(run, monkeypatch):
    monkeypatch.setattr(check_products, "add_all", lambda *_: None)
    monkeypatch.setattr(ca, "Lamb", ca.AdamW)
    status, printed, stored = run(SHAPE)
    assert (status, stored) == (1, {})
    assert "Nothing was stored" in printed


def test_a_cache_that_cannot_be_written_is_named(run, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUACCUM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    status, printed, _ = run("8x8x8")
    assert status == 2
    assert "set CUACCUM_CACHE_DIR" in printed


def test_a_class_goes_to_the_best_kernel_that_served_all_of_it():
    timings = {
        "best on one": {"a": Times(9, 1), "b": Times(9, 7)},
        "best on both": {"a": Times(20, 3), "b": Times(20, 3)},
        "serves one": {"a": Times(1, 0.5)},
        "waits for the GPU": {"a": Times(4), "b": Times(4)},
    }
    assert tune.ranked(timings, ["a", "b"]) == ["best on both", "best on one", "waits for the GPU"]
    assert tune.ranked(timings, ["c"]) == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", [None, "one element", "swapped tiles", "16-bit result"])
def test_a_workload_verifies_every_element(layout, fault):
    backend = backend_for(CPU)

    def prepare(operands):
        def call():
            pinned("auto", operands)()
            dweight = operands.dweight
            if fault == "one element":
                dweight[-1, -1] += 0.01
            elif fault == "swapped tiles":
                dweight[:8], dweight[256:264] = dweight[256:264], dweight[:8].copy()
            elif fault == "16-bit result":
                dweight[...] = dweight.astype(BFLOAT16)

        return call

    workload = Workload(backend, Shape(20, 300, 520, 2), BFLOAT16, layout, cache_bytes=0)
    if fault:
        with pytest.raises(WrongResult, match="dweight"):
            workload.verified_calls(prepare)
    else:
        assert len(workload.verified_calls(prepare)) == 4


def test_a_round_outgrows_the_cache():
    seen = []
    backend = backend_for(CPU)

    def prepare(operands):
        seen.extend([*operands.xs, *operands.dys, operands.dweight])
        return pinned("auto", operands)

    Workload(backend, Shape(64, 32, 48), BFLOAT16, "in_out", 50_000).verified_calls(prepare)
    assert sum({array.ctypes.data: array.nbytes for array in seen}.values()) >= 3 * 50_000


def test_a_timer_gives_seconds_for_one_call(sim):
    memory = sim.xp.empty(80_000, np.uint8)
    calls = [partial(memory.data.memset_async, 0, memory.nbytes)] * 3
    # The simulator's clock: a microsecond to launch, and 8 bytes a nanosecond.
    assert Timer(backend_for(0), 2).times(calls, capturable=True) == pytest.approx([11e-6] * 3)


def test_no_gpu_time_is_given_for_calls_that_wait_for_the_gpu(sim):
    memory = sim.xp.zeros(8, np.uint8)
    times = Timer(backend_for(0), 1).times([memory.get], capturable=False)
    assert times.eager > 0
    assert times.device is None
