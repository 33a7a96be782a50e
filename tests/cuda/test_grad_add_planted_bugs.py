"""Faults put into the real kernels, which the simulator and our checks must notice."""

import re

import pytest

from tests.cli.processes import plant_bug
from tests.cuda import test_huge
from tests.cuda.grad_add_cases import (
    WITH_PAIR,
    Case,
    backend,
    launch,
    module,
    run_and_check,
)
from tests.cuda.variants import grad_add_variants
from tests.simulator import nvrtc
from tests.simulator.ptx import SCHEDULES, BadAccess, Deadlock, Fault, Race, Trap
from tests.simulator.standin import Hazard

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
        "stage freed in use": ("step > 0) ring.release(1)", "step > 0) ring.release(0)", Fault),
        "no proxy fence": ("fence_async_proxy();\n    __syncwarp();", "__syncwarp();", Fault),
        "buffer reused early": ("wait_for_box_sources<1>()", "wait_for_box_sources<2>()", Fault),
        "arrival missing": ("ring.release();", "", (Deadlock, Trap)),
    },
    "wgmma_pair": {
        "early exit": ("if (CLUSTER > 1) end_cluster();", "", Race),
        "early start": ("if (CLUSTER > 1) start_cluster();", "", Fault),
        "barriers not fenced": ("if (CLUSTER > 1) fence_barrier_inits();", "", Race),
        "one block's count": (".init(CLUSTER *", ".init(", Fault),
        "no multicast": ('"h"(u16(3))', '"h"(u16(1 << blockIdx.x % 2))', (Deadlock, Trap)),
    },
}


def run_under_every_schedule(sim, kernel):
    backend().multiprocessors = 1
    for sim.schedule in SCHEDULES:
        run_and_check(sim, kernel, Case(sim, 8, 104, [330]))


@pytest.mark.parametrize("kernel", WITH_PAIR)
def test_the_sound_kernels_pass_the_same_trial(sim, kernel):
    run_under_every_schedule(sim, kernel)


@pytest.mark.parametrize(
    ("kernel", "bug"), [(kernel, bug) for kernel in BUGS for bug in BUGS[kernel]]
)
def test_a_planted_bug_is_caught(simulator, monkeypatch, kernel, bug):
    sound, broken, error = BUGS[kernel][bug]
    sim = simulator(arch=90 if "wgmma" in kernel else 80)
    compiler = module("compiler")
    source = compiler.source

    def edited(filename, **defines):
        code = source(filename, **defines)
        if filename == module("grad_add.kernels").OURS[kernel].filename and code.count(sound) != 1:
            pytest.fail(f"{sound!r} is not in {filename} exactly once")
        return code.replace(sound, broken)

    monkeypatch.setattr(compiler, "source", edited)
    with pytest.raises(error):
        run_under_every_schedule(sim, kernel)


def test_a_row_offset_cut_to_32_bits_is_caught(sim, monkeypatch):
    offset = "(row + threadIdx.x / 16) * operand.row_stride"
    plant_bug(monkeypatch, "grad_add_mma.cu", offset, f"u32({offset})")
    with pytest.raises(WRONG, match="Mismatch"):
        test_huge.test_an_input_whose_rows_span_over_4_gib(sim, "mma", 0)


@pytest.mark.sim(cublas=True)
def test_cublas_in_its_default_math_mode_is_caught(sim, monkeypatch):
    monkeypatch.setattr(module("grad_add.blas"), "_DISALLOW_REDUCED_PRECISION_REDUCTION", 0)
    with pytest.raises(Hazard, match="round partial sums"):
        run_and_check(sim, "cublas", Case(sim, 8, 8, [8], narrow=True))


def test_new_barriers_are_fenced_before_any_other_thread_goes_on(sim):
    """The interpreter does not model this need, so the PTX is read."""
    for filename, defines, _, exact in grad_add_variants():
        if exact:
            text = nvrtc.compile_ptx(module("compiler").source(filename, **defines), exact)
            after_init = text[text.rindex("mbarrier.init") :]
            assert "fence.proxy.async" in re.split(r"\bbar(?:rier)?\.", after_init)[0]


@pytest.mark.sim(cublas=True)
def test_cublas_with_no_workspace_is_caught_in_a_capture(sim, monkeypatch):
    monkeypatch.setattr(module("grad_add.blas")._library(), "cublasSetWorkspace_v2", lambda *_: 0)
    job = Case(sim, 8, 8, [8]).job
    with sim.xp.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(Hazard, match="no workspace"):
            launch([job], "cublas")
