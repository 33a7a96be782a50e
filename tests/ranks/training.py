"""A small mixed-dtype model whose gradients follow from the step and the rank."""

import numpy as np

import cuaccum as ca
from cuaccum.testing.equations import Reference
from tests.checkpoint.runs import bits, draw
from tests.support import BF16, FP16, FP32, give
from tests.test_rules import RULES

TENSORS = [((), BF16), ((0,), FP32), ((37,), FP16), ((30, 31), BF16), ((3, 5, 7), FP32)]
TENSORS += [((200,), FP32), ((70,), BF16)]
ON_LAST_RANK, NEVER_USED = 4, 6
STEPS = 3


def weights(seed=0):
    return [draw(shape, dtype, seed, i) for i, (shape, dtype) in enumerate(TENSORS)]


def gradients(step, rank, size, seed=0):
    """Multiples of 1/8 up to 4, so that sums over four ranks are exact even in bf16."""
    rng = np.random.default_rng([step, rank, seed])
    grads = [rng.integers(-32, 33, shape) / 8 for shape, _ in TENSORS]
    grads[NEVER_USED] = None
    if rank < size - 1 or step == 1:
        grads[ON_LAST_RANK] = None
    return grads


def summed(per_rank):
    present = ([g for g in grads if g is not None] for grads in zip(*per_rank, strict=True))
    return [sum(grads) if grads else None for grads in present]


def all_gradients(step, size, seed=0):
    return [gradients(step, rank, size, seed) for rank in range(size)]


def scaled(grads, factor):
    return [None if g is None else g * factor for g in grads]


def clipped(grads, limit):
    norm = np.sqrt(sum(np.sum(g**2) for g in grads if g is not None))
    return scaled(grads, limit / max(norm, limit))


def reference(rule="lamb", limit=None, seeds=(0,)):
    _, equations, options = RULES[rule]
    return Reference(equations, [w for seed in seeds for w in weights(seed)], limit, **options)


class Model:
    """Only rank 0 starts from `weights(seed)`: the optimizer must pass them on."""

    def __init__(self, device, comm, rule="lamb", seed=0, **common):
        self.device, self.norms = device, []
        self.rank, self.size = (comm.rank, comm.size) if comm else (0, 1)
        self.params = [ca.Parameter(device.array(w)) for w in weights(seed + 100 * self.rank)]
        kind, _, options = RULES[rule]
        self.opt = kind(self.params, **options | common, comm=comm)

    def step(self, grads, multiplier=1.0):
        give(self.device, self.params, grads)
        return self.opt.step(multiplier)

    def train(self, steps=range(STEPS), factor=1, seed=0):
        for step in steps:
            result = self.step(scaled(gradients(step, self.rank, self.size, seed), factor))
            self.norms.append(result.grad_norm)
        return self

    def snapshot(self):
        host_weights = {i: self.device.host(p.data) for i, p in enumerate(self.params)}
        return {"weights": host_weights, "state": self.opt.state_dict()}

    def report(self):
        return self.snapshot() | {"norms": self.norms}


def alike(reports):
    """The one value that every rank has, bit for bit."""
    assert all(bits(report) == bits(reports[0]) for report in reports)
    return reports[0]


def assert_matches(report, expected, norms=None, first=0):
    """`expected` is a Reference. Moments too, as Adam's weights hardly show a wrong scale."""
    for i, entry in report["state"]["parameters"].items():
        weight, state = report["weights"][i], expected.states[first + i]
        master = entry.get("master", weight)
        np.testing.assert_allclose(master, expected.weights[first + i], rtol=1e-5, atol=1e-6)
        assert bits(master.astype(weight.dtype)) == bits(weight)
        assert entry["step_count"] == state.t
        if "moment1" in entry:
            np.testing.assert_allclose(entry["moment1"], state.m, rtol=1e-5, atol=1e-6)
    if norms:
        np.testing.assert_allclose(report["norms"], norms, rtol=1e-6)
