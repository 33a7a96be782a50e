"""How a CPU step grows, and how long it takes to start: python -m benchmarks.cpu_scale

Each row runs in a process of its own. The largest needs 18 GB of memory.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

SIZES = [  # parameters, tensors
    *((millions * 10**6, 200) for millions in (100, 300, 1000)),
    *((100 * 10**6, tensors) for tensors in (2000, 20_000)),
    *((256 * tensors, tensors) for tensors in (200, 2000, 20_000)),
]


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def timed(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def train(parameters, tensors, steps):
    """The seconds to build a clipped LAMB on bf16 weights, and those of each step."""
    import numpy as np

    import cuaccum as ca

    grad = np.random.default_rng(0).standard_normal(parameters // tensors, np.float32)
    weight = grad.astype("bfloat16")
    params = [ca.Parameter(weight.copy()) for _ in range(tensors)]
    opt, building = timed(ca.Lamb, params, max_grad_norm=1.0)
    stepping = []
    for _ in range(steps):
        ca.accumulate(params, [grad] * tensors)
        result, seconds = timed(opt.step)
        assert result.updated
        np.testing.assert_allclose(
            result.grad_norm, np.linalg.norm(grad.astype(float)) * tensors**0.5, 1e-6
        )
        stepping.append(seconds)
    return building, stepping


def size_row(parameters, tensors):
    train(1, 1, 1)
    before = peak_bytes()
    building, stepping = train(parameters, tensors, 7)
    step, memory = statistics.median(stepping), (peak_bytes() - before) / parameters
    print(
        f"{parameters / 1e6:>12g} {tensors:>8} {building:>9.3f} {step * 1e3:>9.2f}"
        f" {step * 1e9 / parameters:>13.2f} {memory:>16.1f}"
    )


def start_row(cache):
    importing, stepping = timed(__import__, "cuaccum")[1], timed(train, 1000, 2, 1)[1]
    print(f"{cache} cache: import {importing:.2f} s, then {stepping:.2f} s to the first step's end")


def in_new_process(call, **env):
    code = f"from benchmarks.cpu_scale import *; {call}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | env, check=True)


if __name__ == "__main__":
    from benchmarks.harness import print_machine  # here, as it imports what `start_row` times

    print_machine("numba")
    with tempfile.TemporaryDirectory() as folder:
        for state in "cold", "warm":
            in_new_process(f"start_row({state!r})", NUMBA_CACHE_DIR=folder)
    print("\nparameters, M  tensors  build, s  step, ms  ns/parameter  bytes/parameter", flush=True)
    for size in SIZES:
        in_new_process(f"size_row{size}")
