"""Bugs planted in the step's real kernels, to show that the simulator and the tests can fail."""

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.testing import equations
from tests.simulator.ptx import Fault
from tests.simulator.standin import Hazard
from tests.support import BF16, assert_close, give, parameter

BUGS = {
    "no barrier before the sum": ("= value;\n  __syncthreads();", "= value;", Fault),
    "no barrier after the sum": ("__syncthreads();  // the next call", "//", Fault),
    "no bound on the last tile": ("if (offset(i) >= count) continue;", "", Fault),
    "alignment taken for granted": ("% 16 == 0;", "% 1 == 0;", Fault),
    "an argument of the wrong size": ("int used_count,", "i64 used_count,", Hazard),
    "halves traded wrongly": ("odd ? bits.y : bits.w", "odd ? bits.w : bits.y", AssertionError),
    "a partial sum left unset": ("first = gridDim.x +", "first = 1 + gridDim.x +", AssertionError),
}


def lamb_matches_float64(sim):
    rng = np.random.default_rng(0)
    weights, grads = ([rng.normal(size=n).astype(BF16) for n in (1003, 513)] for _ in range(2))
    params = [parameter(sim, weights[0], BF16), ca.Parameter(sim.array(weights[1])[1:])]
    weights[1], grads[1] = weights[1][1:], grads[1][1:]
    options = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.1}
    opt, expected = (
        ca.Lamb(params, **options),
        equations.Reference(equations.lamb, weights, **options),
    )
    give(sim, params, grads)
    opt.step()
    expected.step(grads)
    for p, weight in zip(params, expected.weights, strict=True):
        assert_close(sim, opt.master(p), weight)


def test_the_real_kernels_pass(sim):
    lamb_matches_float64(sim)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(sim, bug, monkeypatch):
    from cuaccum.cuda import compiler

    (right, wrong, failure), source = BUGS[bug], compiler.source
    monkeypatch.setattr(compiler, "source", lambda *a, **k: source(*a, **k).replace(right, wrong))
    with pytest.raises(failure):
        lamb_matches_float64(sim)
