"""Clipped optimizer steps on a GPU, with bf16 weights and fp32 masters, and a plain copy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cuaccum as ca
from benchmarks.shapes import bert_shapes
from cuaccum.arrays import BFLOAT16, FLOAT32, FLOAT64
from cuaccum.backend import to_device
from cuaccum.cli.devices import require_gpu
from cuaccum.testing.check_tensors import RULES
from cuaccum.testing.compare import expect
from cuaccum.testing.equations import Reference
from cuaccum.testing.timing import Timer, Times, l2_bytes

MODELS = {"BERT-base": bert_shapes(), "BERT-large": bert_shapes(1024, 24)}
TOY_MODELS = {"toy": [(96, 128), (96,), (40, 8)]}
OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
MAX_NORM = 1.0
# What our step moves for each parameter. Both read the gradient for its norm (4), and then it, the
# master, the moments and the weight (18), and write the last three (14). LAMB must know its
# norms before it writes the master, so it reads that and the moments again (12).
BYTES = {"Lamb": 48, "AdamW": 36}

_STEPS_IN_A_ROUND = 3
_COPY_IN_L2S = 20
_SAMPLES = 12


class Stepper(NamedTuple):
    step: Callable  # queues one step, from gradients that are in place
    read: Callable  # tensor's index -> its master and its weight, on the host
    wait: Callable | None = None  # for work on another stream


def parameter_count(shapes):
    return sum(map(math.prod, shapes))


class Problem:
    """Host weights and gradients. They are windows on two arrays, which saves seconds."""

    def __init__(self, shapes):
        rng, size = np.random.default_rng(0), max(map(math.prod, shapes)) + len(shapes)
        weights = (0.02 * rng.standard_normal(size, FLOAT32)).astype(BFLOAT16)
        grads = 0.01 * rng.standard_normal(size, FLOAT32)
        self.weights, self.grads = (
            [values[i : i + math.prod(shape)].reshape(shape) for i, shape in enumerate(shapes)]
            for values in (weights, grads)
        )

    def verify(self, rule, stepper):
        """Take the first step, and compare a sample of the tensors with float64."""
        stepper.step()
        norm = math.sqrt(sum(np.square(grad).sum(dtype=FLOAT64) for grad in self.grads))
        last = len(self.weights) - 1
        for i in sorted({round(place) for place in np.linspace(1, last, _SAMPLES)}):
            start = self.weights[i].astype(FLOAT64)
            grad = min(1, MAX_NORM / norm) * self.grads[i].astype(FLOAT64)
            reference = Reference(RULES[rule][0], [start], **OPTIONS)
            reference.step([grad])
            (want,) = reference.weights
            master, weight = stepper.read(i)
            expect(f"master {i}", master, want, 2e-3 * abs(want - start) + 3e-8)
            expect(f"weight {i}", weight, master.astype(BFLOAT16))


def our_stepper(gpu, rule, problem):
    params = [ca.Parameter(to_device(gpu, weight)) for weight in problem.weights]
    optimizer = getattr(ca, rule)(params, **OPTIONS, max_grad_norm=MAX_NORM)
    ca.accumulate(params, [to_device(gpu, grad) for grad in problem.grads])

    filled = [True] * len(params)

    def step():
        optimizer.shard.sums.adopt(filled)  # a step leaves the gradients' memory as it was
        return optimizer.step()

    def read(i):
        return gpu.download(optimizer.master(params[i])), gpu.download(params[i].data)

    return Stepper(step, read)


def _measure(rule, make_stepper, models, rounds, is_ours=False):
    timer = Timer(require_gpu(0), rounds)
    for model, shapes in models.items():
        problem = Problem(shapes)
        stepper = make_stepper(problem)
        problem.verify(rule, stepper)
        calls = [stepper.step] * _STEPS_IN_A_ROUND
        if stepper.wait:
            times = Times(timer.eager(calls, stepper.wait))
        else:
            times = timer.times(calls, capturable=is_ours)
        if is_ours:  # a skipped step would be very fast
            expect("updated", stepper.step().updated, True)
        yield model, times, ""
        del stepper, calls


def ours(rule, models, rounds):
    gpu = require_gpu(0)
    return _measure(rule, lambda problem: our_stepper(gpu, rule, problem), models, rounds, True)


def in_torch(rule, models, rounds):
    from benchmarks import gpu_torch

    gpu_torch.require_cuda()
    make_stepper = gpu_torch.timm_lamb if rule == "Lamb" else gpu_torch.fused_adamw
    return _measure(rule, make_stepper, models, rounds)


def in_optax(models, rounds):
    from benchmarks import gpu_optax

    return _measure("Lamb", gpu_optax.lamb, models, rounds)


def copy_bytes(gpu):
    """What `copy` reads and writes, together."""
    return 2 * _COPY_IN_L2S * l2_bytes(gpu)


def copy(cases, rounds):
    gpu = require_gpu(0)
    size = copy_bytes(gpu) // 2
    values = np.random.default_rng(0).integers(1, 256, size // _COPY_IN_L2S, np.uint8)
    source = gpu.xp.concatenate([to_device(gpu, values)] * _COPY_IN_L2S)
    target = gpu.zeros(size, source.dtype)

    def call():
        target.data.copy_from_device_async(source.data, size)

    call()
    expect("the copy equals its source", gpu.download((target == source).all()), True)
    (case,) = cases
    yield case, Timer(gpu, rounds).times([call] * _STEPS_IN_A_ROUND, capturable=False), ""
