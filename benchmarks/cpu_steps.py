"""Optimizer steps. Every contestant's first step is checked against the equations in fp64."""

from functools import partial

import numpy as np
import torch

import cuaccum as ca
from benchmarks import cpu_peers
from benchmarks.cpu_peers import EPS, LR, MAX_NORM, OPTIONS, WEIGHT_DECAY, Stepper
from benchmarks.harness import Result, busy_neighbour, race
from benchmarks.shapes import bert_shapes

# Read: the gradient twice, the master and two moments. Written: those three, and a 16-bit weight.
FLOOR_BYTES = 34


class Problem:
    def __init__(self, shapes, dtype, layerwise, clipped):
        rng = np.random.default_rng(0)
        self.weights = [(0.02 * rng.standard_normal(s, np.float32)).astype(dtype) for s in shapes]
        self.grads = [0.01 * rng.standard_normal(shape, np.float32) for shape in shapes]
        self.layerwise, self.clipped = layerwise, clipped
        norm = np.sqrt(sum(np.square(grad, dtype=float).sum() for grad in self.grads))
        self.clip_factor = min(1, MAX_NORM / norm) if clipped else 1

    def first_move(self, i):
        p, g = self.weights[i].astype(float), self.grads[i].astype(float) * self.clip_factor
        direction = g / (abs(g) + EPS) + WEIGHT_DECAY * p
        trust = np.linalg.norm(p) / np.linalg.norm(direction) if self.layerwise else 1
        return -LR * trust * direction

    def checked(self, stepper, same_rule=True):
        """Take the first step, check a sample of the tensors, and return the step to time."""
        stepper.step()
        for i in range(1, len(self.weights), 7):
            move, expected = stepper.master(i) - self.weights[i].astype(float), self.first_move(i)
            if same_rule:
                np.testing.assert_allclose(move, expected, rtol=2e-3, atol=2e-8)
            else:
                assert np.corrcoef(move.ravel(), expected.ravel())[0, 1] > 0.9
        return stepper.step

    def ours(self, **formats):
        params = [ca.Parameter(weight.copy()) for weight in self.weights]
        checks = {"max_grad_norm": MAX_NORM} if self.clipped else {"skip_nonfinite": False}
        optimizer = (ca.Lamb if self.layerwise else ca.AdamW)(
            params, **OPTIONS, **checks, **formats
        )
        ca.accumulate(params, self.grads)

        def step():
            optimizer.shard.sums.adopt([True] * len(params))  # the gradients are still in place
            assert optimizer.step().updated

        return self.checked(Stepper(step, lambda i: optimizer.master(params[i])), not formats)

    def theirs(self, make_peer, same_rule=True):
        return self.checked(make_peer(self.weights, self.grads), same_rule)


def _bert(dtype="bfloat16", layerwise=True, clipped=True):
    return Problem(bert_shapes(), dtype, layerwise, clipped)


def lamb():
    problem, work = _bert(), "LAMB, clipped, bf16"
    ours = problem.ours()
    peers = {"optax (jit, donated)": cpu_peers.optax_lamb}
    for foreach, mode in (True, "foreach"), (False, "per tensor"):
        peers[f"timm ({mode})"] = partial(cpu_peers.timm_lamb, foreach=foreach)
        peers[f"pytorch_optimizer ({mode})"] = partial(
            cpu_peers.pytorch_optimizer_lamb, foreach=foreach
        )
    results = []
    for name, peer in peers.items():  # one at a time, as each holds some 2 GB
        # pytorch_optimizer corrects only one moment's bias, and caps the weight's norm.
        same_rule = not name.startswith("pytorch_optimizer")
        results.append(Result(work, name, *race(ours, problem.theirs(peer, same_rule), rounds=15)))
    closest, *others = sorted(results, key=lambda result: result.ratio)
    return [closest._replace(target=4.0), *others]


def floor():
    problem = _bert()
    values = torch.from_numpy(np.ones(sum(w.size for w in problem.weights), np.float32))
    ours, scale = race(problem.ours(), lambda: values.mul_(-1.0), rounds=15)
    peer = f"{FLOOR_BYTES} bytes each at {2e-9 * values.nbytes / scale:.0f} GB/s"
    return [Result("LAMB against the memory floor", peer, ours, scale * FLOOR_BYTES / 8, 0.75)]


def _beside_fused_adamw(work, problem, target):
    theirs = problem.theirs(partial(cpu_peers.torch_adamw, clip=problem.clipped))
    peer = "torch: clip, fused AdamW, copy" if problem.clipped else "torch: fused AdamW"
    return [Result(work, peer, *race(problem.ours(), theirs, rounds=15), target)]


def adamw():
    return _beside_fused_adamw("AdamW, clipped, bf16", _bert(layerwise=False), 1.6)


def adamw_fp32():
    problem = _bert("float32", layerwise=False, clipped=False)
    return _beside_fused_adamw("AdamW, fp32, unchecked", problem, 1.0)


def small_tensors():
    problem = Problem([(256,)] * 2000, "float32", layerwise=False, clipped=False)
    return _beside_fused_adamw("AdamW, 2000 tensors of 256", problem, 2.0)


def fp16_steps():
    return [
        Result(
            f"{name}, clipped, fp16",
            "our bf16",
            *race(_bert("float16", layerwise).ours(), _bert("bfloat16", layerwise).ours()),
            0.9,
        )
        for name, layerwise in (("LAMB", True), ("AdamW", False))
    ]


def busy_step():
    with busy_neighbour():
        return _beside_fused_adamw("AdamW, clipped, bf16, busy", _bert(layerwise=False), None)
