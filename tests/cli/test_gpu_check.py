"""`make gpu-check`, with stand-ins for its parts."""

import fcntl
import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check, gpu_dram, gpu_sanitized, gpu_steps
from benchmarks.gpu_check import SANITIZED_TO_THE_END, Part
from tests.cli.processes import rows_of


def part(name, code, limit=600, **options):
    return Part(name, [sys.executable, "-c", code], limit, **options)


def summary(folder):
    return {name: words[0] for name, words in rows_of((folder / "summary.txt").read_text()).items()}


def test_the_deadline_cuts_one_part_short_and_fails_the_rest(tmp_path):
    stages = [[part("info", "pass")], [part("hangs", "import signal; signal.pause()")]]
    assert gpu_check.run([*stages, [part("late", "pass")]], tmp_path, seconds=2) == 1
    assert [summary(tmp_path)[name] for name in ("hangs", "late")] == ["FAILED"] * 2
    assert gpu_check.SECONDS_IN_ALL + gpu_check.SECONDS_TO_STOP < 8 * 60


def test_each_result_is_written_before_the_next_part_starts(tmp_path):
    reads = part("reads", f"print(open({str(tmp_path / 'summary.txt')!r}).read())")
    gpu_check.run([[part("info", "pass")], [part("first", "pass")], [reads]], tmp_path)
    assert rows_of((tmp_path / "reads.txt").read_text())["first"][0] == "ok"


def test_parts_are_chosen_by_name(tmp_path):
    stages = gpu_check.stages(tmp_path, 2)
    assert gpu_check.chosen(stages, []) == stages
    names = [[p.name for p in stage] for stage in gpu_check.chosen(stages, ["memcheck", "host"])]
    assert names == [["info"], ["host"], ["memcheck"]]
    with pytest.raises(ValueError, match="no part 'hots': choose from info, check"):
        gpu_check.chosen(stages, ["hots"])


def test_with_no_gpu_make_says_so_and_fails(tmp_path):
    folder = tmp_path / "two words"
    folder.mkdir()
    (folder / "benchmark.json").write_text("from an earlier run")
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={folder}", "ARGS="],
        cwd=gpu_check.ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "there is no GPU: " in done.stdout
    assert {file.name for file in folder.iterdir()} == {"info.txt", "summary.txt"}


def test_one_failing_part_hides_no_other(tmp_path):
    stages = [
        [part("info", "pass")],
        [part("fails", "raise SystemExit(3)"), part("hangs", "import signal; signal.pause()", 0.3)],
        [part("silent", "pass", must_print="done"), Part("absent", None, 1)],
        [part("passes", "print('done')", must_print="done")],
    ]
    assert gpu_check.run(stages, tmp_path) == 1
    assert list(summary(tmp_path).values())[::-1] == [
        *("ok", "FAILED", "FAILED", "FAILED", "skipped", "ok"),
        "FAILED.",
    ]
    assert (tmp_path / "passes.txt").read_text() == "done\n"
    assert gpu_check.run([stages[0], stages[2][1:], stages[3]], tmp_path) == 0


def test_a_part_leaves_no_process_behind(tmp_path):
    lock = tmp_path / "lock"
    code = f"""
import fcntl, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
file = open({str(lock)!r}, "w")
fcntl.flock(file, fcntl.LOCK_EX)
if not os.fork():
    signal.alarm(60)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(file.write("survived") and file.flush() or 0))
    signal.pause()
"""
    gpu_check.run([[part("info", code)]], tmp_path)
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the orphan holds it while it lives
        assert file.read() == ""


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (f"echo '{SANITIZED_TO_THE_END}'", "ok"),
        (f"echo '{SANITIZED_TO_THE_END}'; exit 1", "FAILED"),
        ("echo 'ERROR SUMMARY: 0 errors'", "FAILED"),
        ("echo 'Error: Device not supported'; exit 1", "skipped"),
        (None, "skipped"),
    ],
)
def test_what_the_sanitizer_says_decides_its_row(tmp_path, monkeypatch, script, status):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    parts = {part.name: part for stage in gpu_check.stages(tmp_path, 2) for part in stage}
    assert gpu_check.run_part(parts["memcheck"], tmp_path, set()).status == status


def test_the_sanitized_run_names_real_checks_and_ends_with_its_mark(sim, capsys):
    from cuaccum.cli import check

    assert len(check.select(check.checks(0), gpu_sanitized.KINDS + gpu_sanitized.RULES)) == 10
    gpu_sanitized.main(["scatter_rows"])
    assert capsys.readouterr().out == f"scatter_rows: 2 cases\n{SANITIZED_TO_THE_END}\n"


def test_the_profilers_rows_are_summed_for_each_step(sim, tmp_path, capsys):
    """A stand-in for the profiler reports 1,000 bytes for each metric of each real launch."""
    with sim.count() as counted:
        gpu_dram.take_steps(gpu_steps.TOY_MODELS["toy"])
    rows = [
        f'"{name}","dram__bytes_{way}.sum","1,000"'
        for name in counted.kernel_names
        for way in ("read", "write")
        if name != "accumulate"
    ]
    report = "\n".join(["==PROF== Connected", '"Kernel Name","Metric Name","Metric Value"', *rows])
    ncu = tmp_path / "ncu"
    ncu.write_text(f"#!/bin/sh\ncat <<'END'\n{report}\nEND\n")
    ncu.chmod(0o755)
    assert gpu_dram.main(ncu, [(1000,)]) == 0
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == [
        "6.0",
        "10.0",
        "6.0",
    ]
    ncu.write_text("#!/bin/sh\necho ERR_NVGPUCTRPERM; exit 1\n")
    assert gpu_dram.main(ncu, [(1000,)]) == 1
    assert "ERR_NVGPUCTRPERM" in capsys.readouterr().out
