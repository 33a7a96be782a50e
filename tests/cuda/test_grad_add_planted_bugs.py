"""Faults put into the real kernels, which the simulator and our checks must notice."""

import pytest

from tests.cuda.grad_add_cases import (
    OURS,
    Case,
    backend,
    module,
    run_and_check,
)
from tests.simulator.ptx import SCHEDULES, BadAccess, Deadlock, Fault, Race, Trap

WRONG = AssertionError
BUGS = {
    "mma": {
        "no barrier": ("__syncthreads();   // the next stage", "//", Race),
        "wrong wait count": ("wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>", Fault),
        "wrong swizzle": (
            "stage + swizzled(threadIdx.x / 16, threadIdx.x % 16)",
            "stage + 16 * threadIdx.x",
            WRONG,
        ),
        "no column bound": ("inside = column < size", "inside = true", BadAccess),
    },
    "simt": {
        "no barrier": ("__syncthreads();  // one stage", "//", Race),
        "no row bound on output": ("if (row >= rows) break;", "", (WRONG, Fault)),
    },
    "wgmma": {
        "stage freed in use": ("step > 0) ring.empty(1)", "step > 0) ring.empty(0)", Fault),
        "no proxy fence": ("fence_async_proxy();\n    __syncwarp();", "__syncwarp();", Fault),
        "buffer reused early": ("wait_for_box_sources<1>()", "wait_for_box_sources<2>()", Fault),
        "arrival missing": ("if (lane == 0) ring.empty().arrive();", "", (Deadlock, Trap)),
    },
}


def run_under_every_schedule(sim, kernel):
    backend().multiprocessors = 1
    for sim.schedule in SCHEDULES:
        run_and_check(sim, kernel, Case(sim, 8, 104, [330]))


@pytest.mark.parametrize("kernel", OURS)
def test_the_sound_kernels_pass_the_same_trial(sim, kernel):
    run_under_every_schedule(sim, kernel)


@pytest.mark.parametrize(
    ("kernel", "bug"), [(kernel, bug) for kernel in BUGS for bug in BUGS[kernel]]
)
def test_a_planted_bug_is_caught(simulator, monkeypatch, kernel, bug):
    sound, broken, error = BUGS[kernel][bug]
    sim = simulator(arch=90 if kernel == "wgmma" else 80)
    compiler = module("compiler")
    source = compiler.source

    def edited(filename, **defines):
        code = source(filename, **defines)
        if filename == f"grad_add_{kernel}.cu" and code.count(sound) != 1:
            pytest.fail(f"{sound!r} is not in {filename} exactly once")
        return code.replace(sound, broken)

    monkeypatch.setattr(compiler, "source", edited)
    with pytest.raises(error):
        run_under_every_schedule(sim, kernel)
