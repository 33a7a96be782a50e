"""All that only a GPU can tell, in under 8 minutes: make gpu-check

Each part has a time limit and a log of its own, and one that fails does not stop the others.
The most telling come first, and those that the time does not reach count as failed.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SANITIZED_TO_THE_END = "All the checks ran."
SECONDS_TO_STOP = 2  # after its limit, for a part to print what it has
SECONDS_IN_ALL = 470
_TAIL_LINES = 150


class Part(NamedTuple):
    name: str
    command: list[str] | None  # None if its program is not installed
    limit: float
    must_print: str = ""  # else it failed, whatever its exit status
    skipped_if_it_prints: str | None = None


class Result(NamedTuple):
    name: str
    status: str  # "ok", "skipped" or "FAILED"
    seconds: float
    note: str = ""


def _cuda_tool(name):
    folders = os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    return shutil.which(name, path=os.pathsep.join(folders))


def _sanitizer(tool, limit):
    program = _cuda_tool("compute-sanitizer")
    # Libraries probe the driver with calls that are meant to fail, so those are no errors.
    options = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    command = program and [program, *options, sys.executable, "-m", "benchmarks.gpu_sanitized"]
    return Part(tool, command, limit, SANITIZED_TO_THE_END, "Device not supported")


def stages(folder, jobs):
    """Stages run in turn, and the parts of one together. The first looks for a GPU."""

    def python(*arguments):
        return [sys.executable, "-m", *map(str, arguments)]

    pytest = python("pytest", "-q", "-m", "cuda", "--tb=short", "--continue-on-collection-errors")
    if jobs > 1 and importlib.util.find_spec("xdist"):
        # By file, so that the tests that take most of the card's memory mostly run in turn.
        pytest += ["-n", str(jobs), "--dist", "loadfile"]
    benchmark = python("benchmarks.gpu", "--limit", 140, "--json", folder / "benchmark.json")
    sanitizers = [_sanitizer("memcheck", 60), _sanitizer("racecheck", 60)]
    dram = (ncu := _cuda_tool("ncu")) and python("benchmarks.gpu_dram", ncu)
    return [
        [Part("info", python("cuaccum", "info", "--require-gpu"), 25)],
        [Part("check", python("cuaccum", "check", "--jobs", jobs, "--limit", 50), 70)],
        [Part("training", python("benchmarks.gpu_training"), 90)],
        [Part("tests", pytest, 125)],
        [Part("benchmark", benchmark, 150)],
        [Part("host", python("benchmarks.host", "--device", "cuda", "--rounds", 5), 50)],
        [Part("dram", dram, 40, skipped_if_it_prints="ERR_NVGPUCTRPERM")],
        *([sanitizers] if jobs > 1 else [[part] for part in sanitizers]),
    ]


def chosen(all_stages, names):
    """The first stage always runs, and with no names all do."""
    first, *rest = all_stages
    known = [part.name for stage in all_stages for part in stage]
    if unknown := set(names) - set(known):
        raise ValueError(f"there is no part {min(unknown)!r}: choose from {', '.join(known)}")
    kept = ([part for part in stage if part.name in (names or known)] for stage in rest)
    return [first, *filter(None, kept)]


def _stop(process):
    """Ends the part's whole process group, which is its own."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        os.killpg(process.pid, signal.SIGKILL)


def run_part(part, folder, running):
    """`running` collects the processes, for the caller to stop if it is interrupted."""
    if part.command is None:
        return Result(part.name, "skipped", 0, "not installed")
    log, started = folder / f"{part.name}.txt", time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    running.add(process)
    try:
        problem = f"exit status {process.returncode}" if process.wait(part.limit) else ""
    except subprocess.TimeoutExpired:
        problem = f"timed out after {part.limit:g} s"
    _stop(process)
    running.remove(process)

    printed, seconds = log.read_text(errors="replace"), time.monotonic() - started
    if part.skipped_if_it_prints and part.skipped_if_it_prints in printed:
        return Result(part.name, "skipped", seconds, part.skipped_if_it_prints)
    if not problem and part.must_print not in printed:
        problem = "it did not run to its end"
    return Result(part.name, "FAILED" if problem else "ok", seconds, problem)


def run_stage(parts, folder):
    print(f"== {', '.join(part.name for part in parts)}", flush=True)
    running = set()
    with ThreadPoolExecutor(len(parts)) as pool:
        try:
            results = list(pool.map(lambda part: run_part(part, folder, running), parts))
        finally:
            for process in running.copy():
                _stop(process)
    for part in (part for part in parts if part.command):
        lines = (folder / f"{part.name}.txt").read_text(errors="replace").splitlines()
        print(*lines[-_TAIL_LINES:], "", sep="\n", flush=True)
    return results


def _summarize(results, folder, *endings):
    lines = [f"{r.name:<10} {r.status:<8} {r.seconds:4.0f} s  {r.note}".rstrip() for r in results]
    summary = "\n".join([*lines, *endings]) + "\n"
    (folder / "summary.txt").write_text(summary)
    return summary


def run(all_stages, folder, seconds=SECONDS_IN_ALL):
    deadline = time.monotonic() + seconds
    for name in "summary", *(part.name for stage in all_stages for part in stage):
        for suffix in ".txt", ".json":
            (folder / f"{name}{suffix}").unlink(missing_ok=True)

    first, *rest = all_stages
    results = run_stage(first, folder)
    found_gpu = results[0].status == "ok"
    for stage in rest if found_gpu else []:
        _summarize(results, folder, "gpu-check has not ended.")
        if (left := int(deadline - time.monotonic())) > 0:
            results += run_stage([p._replace(limit=min(p.limit, left)) for p in stage], folder)
        else:
            results += [Result(part.name, "FAILED", 0, "no time was left") for part in stage]
    passed = all(result.status != "FAILED" for result in results)

    endings = [f"gpu-check {'passed' if passed else 'FAILED'}. The logs are in {folder}"]
    if not found_gpu:
        endings[:0] = [f"Nothing was checked: {sys.executable} can use no GPU. info.txt says why."]
    print(_summarize(results, folder, *endings), end="")
    return 0 if passed else 1


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the logs and benchmark.json")
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only these (default: all)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(8, os.cpu_count() or 1),
        help="processes on the GPU at once, except while timing (default: up to 8)",
    )
    options = parser.parse_intermixed_args()
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}")
    folder = options.folder.resolve()
    try:
        all_stages = chosen(stages(folder, options.jobs), options.parts)
    except ValueError as error:
        parser.error(str(error))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for the logs: {error}")
    # As for Ctrl-C: the parts are in groups of their own, and must not outlive us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run(all_stages, folder)


if __name__ == "__main__":
    sys.exit(main())
