"""Clipped optimizer steps on a GPU, with bf16 weights and fp32 masters, and a plain copy."""

import math
from functools import partial

import numpy as np

import cuaccum as ca
from benchmarks.gpu_problem import MAX_NORM, OPTIONS, Problem, Stepper
from benchmarks.shapes import bert_shapes
from cuaccum.backend import to_device
from cuaccum.cli.devices import require_gpu
from cuaccum.testing.compare import expect
from cuaccum.testing.timing import Timer, Times

MODELS = {"BERT-base": bert_shapes(), "BERT-large": bert_shapes(1024, 24)}
TOY_MODELS = {"toy": [(96, 128), (96,), (40, 8)]}
# What our step moves for each parameter. Both read the gradient for its norm (4), and then it, the
# master, the moments and the weight (18), and write the last three (14). LAMB must know its
# norms before it writes the master, so it reads that and the moments again (12).
BYTES = {"Lamb": 48, "AdamW": 36}
COMPACT_BYTES = {"bfloat16": 24, "int8": 20.25}  # AdamW's, with remainders for masters

_STEPS_IN_A_ROUND = 3
_COPY_IN_L2S = 20


def parameter_count(shapes):
    return sum(map(math.prod, shapes))


def our_stepper(gpu, rule, problem, **formats):
    params = [ca.Parameter(to_device(gpu, weight)) for weight in problem.weights]
    optimizer = getattr(ca, rule)(params, **OPTIONS, max_grad_norm=MAX_NORM, **formats)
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


def ours(rule, models, rounds, state_dtype=None):
    formats = {"master_dtype": "int16", "state_dtype": state_dtype} if state_dtype else {}
    make_stepper = partial(our_stepper, require_gpu(0), rule, **formats)
    return _measure(rule, make_stepper, models, rounds, True)


def cached_lamb(models, rounds):
    from cuaccum.cuda import lamb_order

    with lamb_order.pinned(require_gpu(0), lamb_order.CACHED):
        yield from ours("Lamb", models, rounds)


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
    return 2 * _COPY_IN_L2S * gpu.l2_bytes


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
