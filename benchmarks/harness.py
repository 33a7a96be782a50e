"""What the benchmarks share: a fair race, and a description of the machine."""

import os
import platform
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cuaccum.cli.info import versions

TURN_SECONDS = 0.1
SETTLE_SECONDS = 0.03  # for the last contestant's threads to stop spinning


class Result(NamedTuple):
    """Seconds for one piece of work, beside a peer's. `target` is the ratio that we aim for."""

    work: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None

    @property
    def ratio(self):
        return self.theirs / self.ours


def race(*contestants, rounds=9):
    """The median seconds per call of each function. They take turns, so that a change in the
    machine's load falls on all alike, and the first round only warms them up.
    """
    seconds = [[] for _ in contestants]
    for counted in [False] + [True] * rounds:
        for function, times in zip(contestants, seconds, strict=True):
            time.sleep(SETTLE_SECONDS)
            turn = []
            while sum(turn) < TURN_SECONDS:
                start = time.perf_counter()
                function()
                turn.append(time.perf_counter() - start)
            times += turn if counted else []
    return [statistics.median(times) for times in seconds]


@contextmanager
def busy_neighbour():
    """Another process that wants a core all the time."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = facts.get("flags", "").split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()
    names = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16", "bf16": "Arm BF16"}
    flags += facts.get("Features", "").split()
    bf16 = next((name for flag, name in names.items() if flag in flags), "no bf16 instructions")
    name = facts.get("model name") or platform.processor()
    return f"{name}, {os.cpu_count()} cores, {vectors}, {bf16}"


def print_machine(*packages):
    load = f", load average {os.getloadavg()[0]:.1f}" if hasattr(os, "getloadavg") else ""
    print(f"{processor()}, {platform.system()}{load}")
    print(", ".join(map(" ".join, versions(*packages).items())))
    for name in "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        if name in os.environ:
            print(f"{name}={os.environ[name]}")
