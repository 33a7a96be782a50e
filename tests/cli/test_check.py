from types import SimpleNamespace

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.arrays import BFLOAT16, CPU
from cuaccum.backend import backend_for
from cuaccum.cli import check, main
from cuaccum.cli.check import Check
from cuaccum.testing import check_products, check_tensors
from tests.cli import tasks
from tests.cli.processes import plant_bug, rows_of, run_children_here, simulate_children

HOPPER = pytest.mark.sim(arch=90, cublas=True, sm_count=1)


@pytest.fixture
def run(monkeypatch, capsys):
    """The exit status and the output of `check`, with no child process."""
    run_children_here(monkeypatch, check)
    return lambda *arguments: (main(["check", *arguments]), capsys.readouterr().out)


def test_the_cpu_passes(run):
    status, printed = run("--device", "cpu")
    assert status == 0, printed
    assert "19 of 19 checks passed" in printed


def test_every_rule_has_a_check():
    classes = [value for value in vars(ca).values() if isinstance(value, type)]
    rules = {cls.__name__ for cls in classes if issubclass(cls, ca.Optimizer)} - {"Optimizer"}
    assert set(check_tensors.RULES) == rules - {"DgcMomentum"}  # whose check is top_k


@pytest.mark.parametrize(
    ("arch", "cublas", "counts"),
    [
        (75, True, [4, 0, 0, 0, 0, 3]),
        (80, False, [4, 2, 0, 0, 0, 0]),
        (90, True, [4, 2, 2, 2, 2, 4]),
    ],
)
def test_each_kernel_is_checked_in_each_dtype_that_the_card_runs(simulator, arch, cublas, counts):
    simulator(arch=arch, cublas=cublas)
    from cuaccum.cuda.grad_add import KERNELS

    found = check.checks(0)
    assert [sum(each.name.startswith(f"{k}-") for each in found) for k in KERNELS] == counts
    skipped = [kernel for kernel, count in zip(KERNELS, counts, strict=True) if not count]
    assert [each.name for each in found if each.obstacle] == skipped


@HOPPER
def test_the_checks_pass_and_reach_every_kernel(sim, run):
    products = "simt-float64", "mma-float16", "wgmma-bfloat16", "cublas-float32"
    with sim.count() as counted:
        status, printed = run(
            *products, "accumulate", "grad_norm", "unscale", "scatter_rows", "Lamb"
        )
    assert status == 0, printed
    assert "gemmEx" in counted.array_operations
    assert set(counted.kernel_names) == {
        *(f"grad_add_{name}" for name in ("simt", "mma", "wgmma", "columns", "repack")),
        *("accumulate", "chunk_squares", "finish_norm", "unscale", "scatter_rows"),
        *("measure", "decide", "probe", "sum_norms", "update", "probe_and_update"),
    }


@HOPPER
@pytest.mark.parametrize(
    ("name", "filename", "sound", "broken"),
    [
        (
            "mma-float16",
            "grad_add_mma.cu",
            "swizzled(threadIdx.x / 16, threadIdx.x % 16)",
            "16 * threadIdx.x",
        ),
        ("Lamb", "step_update.cu", "sqrt(squares.y))", "1.01 * sqrt(squares.y))"),
    ],
)
def test_a_planted_bug_fails_its_row(sim, run, monkeypatch, name, filename, sound, broken):
    plant_bug(monkeypatch, filename, sound, broken)
    status, printed = run(name, "scatter_rows")
    rows = rows_of(printed)
    assert (status, rows[name][0], rows["scatter_rows"][0]) == (1, "FAILED", "ok")
    assert "WrongResult:" in rows[name]


def round_to_16_bits(job, calls):
    job.matrix[...] = job.matrix.astype(BFLOAT16)


def write_past_the_end(job, calls):
    np.lib.stride_tricks.as_strided(job.bias, (job.bias.size + 1,))[-1] = 0


def vary_a_last_place(job, calls):
    job.matrix.view(np.int32)[0, 0] ^= calls % 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (round_to_16_bits, "values are wrong"),
        (write_past_the_end, "dbias: memory outside it was written"),
        (vary_a_last_place, "[whole tiles, again] WrongResult: the same call gave other bits"),
    ],
)
def test_a_subtle_fault_is_noticed(run, monkeypatch, fault, message):
    sound, calls = check_products.add_all, []

    def broken(products, kernel, overwrite):
        sound(products, kernel, overwrite)
        calls.append(kernel)
        matrix, bias = products[0].values[2:]
        fault(SimpleNamespace(matrix=matrix, bias=bias), len(calls))

    monkeypatch.setattr(check_products, "add_all", broken)
    status, printed = run("--device", "cpu", "grad_add-bfloat16")
    assert status == 1
    assert message in printed


@pytest.mark.parametrize(
    ("name", "method", "broken"),
    [
        ("accumulate", "accumulate", lambda sound: lambda spans, scale: sound(spans[:120], scale)),
        ("grad_norm", "norm", lambda sound: lambda spans: sound(spans[:-1])),
        ("unscale", "unscale", lambda sound: lambda *args: np.array(sound(*args) & False)),
        ("scatter_rows", "scatter_rows", lambda sound: lambda *args: sound(*args[:3], False)),
    ],
)
def test_each_multi_tensor_check_can_fail(run, monkeypatch, name, method, broken):
    backend = backend_for(CPU)
    monkeypatch.setattr(backend, method, broken(getattr(backend, method)))
    status, printed = run("--device", "cpu", name)
    assert status == 1
    assert "WrongResult" in printed


def test_a_wrong_result_or_a_crash_in_a_child_is_one_failed_row(sim, monkeypatch, capsys):
    simulate_children(monkeypatch, cublas=True)
    checks = [
        Check("wrong", tasks.lose_the_bias),
        Check("crashing", tasks.crash),
        Check("absent", tasks.crash, "it needs another card"),
        Check("sound", check_tensors.scatter_rows),
    ]
    monkeypatch.setattr(check, "checks", lambda device: checks)
    assert main(["check", "--jobs", "2"]) == 1
    printed = capsys.readouterr().out
    rows = rows_of(printed)
    assert [rows[each.name][0] for each in checks] == ["FAILED", "FAILED", "skipped", "ok"]
    assert "[whole tiles, in_out, add] WrongResult: dbias: 256 of 256 values" in printed
    assert "[before the crash] crashed" in printed
    assert "1 of 3 checks passed" in printed


def test_a_hang_is_a_failed_row(monkeypatch, capsys):
    monkeypatch.setattr(check, "checks", lambda device: [Check("hanging", tasks.hang)])
    assert main(["check", "--device", "cpu", "--limit", "1"]) == 1
    assert "timed out after 1 s" in capsys.readouterr().out
