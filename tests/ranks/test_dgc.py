"""Deep Gradient Compression, against its equations in float64."""

import numpy as np
import pytest

import cuaccum as ca
from tests.checkpoint.runs import bits
from tests.ranks.costs import Metered
from tests.ranks.training import alike
from tests.support import BF16, FP16, FP32, Prescaled, on, parameter

TENSORS = [((40, 30), BF16), ((9,), FP32), ((9001,), FP32), ((20, 32), FP16)]
OPTIONS = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.05, "min_elements": 500}
RAMP = {"rampup_begin_step": 1, "rampup_step": 2, "sparsity": [0.75, 0.99]}


def weights():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape, dtype in TENSORS]


def gradients(step, rank):
    """The last tensor has none on rank 0, nor anywhere in step 2."""
    rng = np.random.default_rng([step, rank])
    grads = [rng.normal(size=shape).astype(FP32) for shape, _ in TENSORS]
    return [*grads[:-1], grads[-1] if rank and step != 2 else None]


def expected_masters(ranks, steps, nesterov, clip):
    masters, mu = [w.astype(float).ravel() for w in weights()], OPTIONS["momentum"]
    for i, p in enumerate(masters):
        u, v = np.zeros((2, ranks, p.size))
        for t in range(steps):
            given = [gradients(t, rank)[i] for rank in range(ranks)]
            if all(g is None for g in given):
                continue
            g = np.array([0 * p if g is None else g.ravel() for g in given], float)
            is_large = p.size >= OPTIONS["min_elements"]
            limit = clip * ranks**0.5 if is_large else clip
            if not (is_large and t >= 1):
                g, limit = g.mean(0, keepdims=True), np.inf if is_large else limit
            g = g * np.minimum(
                1, limit / np.maximum(np.linalg.norm(g, axis=1, keepdims=True), 1e-30)
            )
            g = g + OPTIONS["weight_decay"] * p
            if not (is_large and t >= 1):
                u = mu * u + g
                p -= OPTIONS["lr"] * (g + mu * u if nesterov else u)[0]
                continue
            u = mu * (u + g) if nesterov else mu * u + g
            v += u + g if nesterov else u
            k = int(np.float32(p.size) * (1 - np.float32(RAMP["sparsity"][min(t - 1, 1)])))
            for rank in range(ranks):
                chosen = np.argsort(-abs(v[rank]), kind="stable")[:k]
                p[chosen] -= OPTIONS["lr"] * v[rank, chosen] / ranks
                u[rank, chosen] = v[rank, chosen] = 0
    return masters


class Run:
    def __init__(self, device, comm, **options):
        self.device, self.rank = device, comm.rank if comm else 0
        self.params = [ca.Parameter(device.array(w)) for w in weights()]
        self.opt = ca.DgcMomentum(self.params, **OPTIONS, **RAMP, comm=comm, **options)

    def train(self, *steps, factor=1):
        for step in steps:
            for p, grad in zip(self.params, gradients(step, self.rank), strict=True):
                if grad is not None:
                    p.accumulate(on(self.device, factor * grad))
            self.result = self.opt.step()
        return self

    def masters(self):
        masters = [self.device.host(self.opt.master(p)) for p in self.params]
        for p, master in zip(self.params, masters, strict=True):
            assert bits(self.device.host(p.data)) == bits(master.astype(p.data.dtype))
        return dict(enumerate(masters))


@pytest.mark.parametrize(("nesterov", "clip"), [(False, None), (True, 2.0)])
def test_the_equations_with_a_ramp_and_a_scaler(ranks, nesterov, clip):
    def rank(comm):
        run = Run(ranks.device, comm, nesterov=nesterov, clip_norm=clip, scaler=Prescaled(8.0))
        return run.train(*range(4), factor=8).masters()

    expected = expected_masters(ranks.size, 4, nesterov, clip or np.inf)
    for found, master in zip(alike(ranks.run(rank)).values(), expected, strict=True):
        np.testing.assert_allclose(found.ravel(), master, rtol=1e-5, atol=1e-5)


def test_one_ranks_overflow_touches_no_ranks_state(ranks):
    def rank(comm):
        run = Run(ranks.device, comm).train(0, 1)
        before = bits(run.opt.state_dict()["parameters"]), bits(run.masters())
        assert run.train(3, factor=np.inf if comm.rank == 1 else 1).result.found_inf
        assert (bits(run.opt.state_dict()["parameters"]), bits(run.masters())) == before

    ranks.run(rank)


@pytest.mark.parametrize("form", ["folder", "state dict"])
def test_resuming_is_exact_and_other_ranks_keep_the_pending_update(ranks, folder, form):
    def rank(comm):
        whole = Run(ranks.device, comm).train(0, 1)
        resumed, alone, state = (
            Run(ranks.device, comm),
            Run(ranks.device, None),
            whole.opt.state_dict(),
        )
        ca.save(folder, whole.opt)
        for run in resumed, alone:
            if form == "folder":
                ca.load(folder, run.opt)
            else:
                run.opt.load_state_dict(state)
                for p, q in zip(run.params, whole.params, strict=True):
                    p.data[...] = q.data
        assert bits(resumed.train(2, 3).masters()) == bits(whole.train(2, 3).masters())
        pending = state["parameters"][0]["residual"]
        assert (pending[0] != pending[1]).any()
        (kept,) = alone.opt.state_dict()["parameters"][0]["residual"]
        np.testing.assert_allclose(kept, pending.mean(0), atol=1e-6)

    ranks.run(rank)


def test_what_a_step_sends(ranks):
    def rank(world):
        on_cpu = ranks.device.xp is np
        metered = on_cpu and Metered(world)
        size = 1_000_000 if on_cpu else 20_000
        p = parameter(ranks.device, np.zeros(size))
        opt = ca.DgcMomentum([p], 1.0, sparsity=[0.9], comm=metered.comm if on_cpu else world)
        p.accumulate(on(ranks.device, np.random.default_rng(world.rank).normal(size=size)))
        before = on_cpu and metered.sent
        opt.step()
        kept = int(np.float32(size) * (1 - np.float32(0.9)))
        assert kept < np.count_nonzero(ranks.device.host(p.data)) <= world.size * kept
        if on_cpu:
            assert metered.sent - before == pytest.approx(8 * kept * (world.size - 1), rel=0.03)

    ranks.run(rank)
