"""Weight and bias gradients. Each contestant's first sum is checked against one in fp64."""

from statistics import geometric_mean

import numpy as np
import torch

import cuaccum as ca
from benchmarks.harness import Result, busy_neighbour, race

SHAPES = (64, 1024, 4096), (512, 1024, 4096), (2048, 1024, 1024)  # rows, inputs, outputs


def _operands(rows, inputs, outputs, dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, n, generator=generator).to(dtype) for n in (inputs, outputs)]


def _check(x, dy, dweight, dbias):
    np.testing.assert_allclose(dweight, x.double().T @ dy.double(), rtol=0, atol=1e-6 * len(x))
    np.testing.assert_allclose(dbias, dy.double().sum(0), rtol=0, atol=1e-6 * len(x))


def _torch_grad_add(x, dy, dweight, dbias):
    wide = dy.float()
    dweight.addmm_(x.float().T, wide)
    dbias += wide.sum(0)


def _checked(grad_add, shape, dtype=torch.bfloat16):
    arguments = *_operands(*shape, dtype), torch.zeros(shape[1:]), torch.zeros(shape[2])
    grad_add(*arguments)
    _check(*arguments)
    return lambda: grad_add(*arguments)


def _beside_torch(shape, note=""):
    seconds = race(_checked(ca.linear_grad_add, shape), _checked(_torch_grad_add, shape), rounds=15)
    work = "grad-add, bf16, {} rows, {} x {}".format(*shape) + note
    return Result(work, "torch: upcast, addmm_, sum", *seconds)


def grad_add():
    results = [_beside_torch(shape) for shape in SHAPES]
    means = geometric_mean(r.ours for r in results), geometric_mean(r.theirs for r in results)
    return [*results, Result("grad-add, bf16, geometric mean", results[0].peer, *means, 0.95)]


def busy_grad_add():
    with busy_neighbour():
        return [_beside_torch(SHAPES[0], ", busy")]


def fp16_grad_add():
    dtypes = torch.float16, torch.bfloat16
    seconds = race(*(_checked(ca.linear_grad_add, SHAPES[0], dtype) for dtype in dtypes))
    return [Result("grad-add, fp16, 64 rows", "our bf16", *seconds, 0.9)]


def drain():
    x, dy = _operands(16 * 16, 1024, 4096, torch.bfloat16)
    micro_batches = list(zip(x.split(16), dy.split(16), strict=True))
    weight, bias = (ca.Parameter(np.zeros(shape, "bfloat16")) for shape in ((1024, 4096), 4096))
    store = ca.WeightGradStore()

    def deferred():
        for micro_batch in micro_batches:
            store.put(*micro_batch, weight, bias, copy=False)
            store.flush()
        store.drain()

    def separate():
        for micro_batch in micro_batches:
            ca.linear_grad_add(*micro_batch, weight, bias)

    for contestant in deferred, separate:
        weight.main_grad = bias.main_grad = None
        contestant()
        _check(x, dy, weight.main_grad, bias.main_grad)
    work = "drain of 16 x 16 rows, 1024 x 4096"
    return [Result(work, "our 16 separate calls", *race(deferred, separate, rounds=15), 1.5)]
