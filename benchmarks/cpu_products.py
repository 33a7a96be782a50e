"""Weight and bias gradients. Each contestant's first sum is checked against one in fp64."""

import ctypes
from statistics import geometric_mean

import numpy as np
import torch

import cuaccum as ca
from benchmarks.harness import Result, busy_neighbour, race
from cuaccum.cpu import amx

# Rows, inputs and outputs.
SHAPES = (
    (64, 1024, 4096),
    (512, 1024, 4096),
    (1000, 777, 1531),
    (2048, 1024, 1024),
    (4096, 768, 3072),
)


def _operands(rows, inputs, outputs, dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, n, generator=generator).to(dtype) for n in (inputs, outputs)]


def _check(x, dy, dweight, dbias, rounded=False):
    for found, exact in (dweight, x.double().T @ dy.double()), (dbias, dy.double().sum(0)):
        np.testing.assert_allclose(found, exact, rtol=2**-7 * rounded, atol=1e-6 * len(x))


def _upcast(x, dy, dweight, dbias):
    wide = dy.float()
    dweight.addmm_(x.float().T, wide)
    dbias += wide.sum(0)


def _in_bf16(x, dy, dweight, dbias):
    """What autograd does. It rounds the product, which the others do not."""
    dweight += x.T @ dy
    dbias += dy.sum(0)


def _mkl(x, dy, dweight, dbias):
    row_major, plain, transposed, one = 101, 111, 112, ctypes.c_float(1)
    (rows, inputs), outputs = x.shape, dy.size(1)
    a, b, c = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, dy, dweight))
    sizes = inputs, outputs, rows
    _MKL(row_major, transposed, plain, *sizes, one, a, inputs, b, outputs, one, c, outputs)
    dbias += dy.sum(0, dtype=torch.float32)


_MKL = getattr(ctypes.CDLL(torch._C.__file__), "cblas_gemm_bf16bf16f32", None)
PEERS = {"torch: upcast, addmm_": _upcast, "torch: bf16 product, add": _in_bf16}
PEERS |= {"MKL's bf16 into fp32": _mkl} if _MKL else {}


def _checked(grad_add, shape, dtype=torch.bfloat16):
    arguments = *_operands(*shape, dtype), torch.zeros(shape[1:]), torch.zeros(shape[2])
    grad_add(*arguments)
    _check(*arguments, rounded=grad_add is _in_bf16)
    return lambda: grad_add(*arguments)


def _beside_torch(shape, note=""):
    contestants = (_checked(grad_add, shape) for grad_add in (ca.linear_grad_add, *PEERS.values()))
    ours, *theirs = race(*contestants, rounds=11)
    seconds, peer = min(zip(theirs, PEERS, strict=True))
    return Result("grad-add, bf16, {} rows, {} x {}".format(*shape) + note, peer, ours, seconds)


def grad_add():
    results = [_beside_torch(shape) for shape in SHAPES]
    means = geometric_mean(r.ours for r in results), geometric_mean(r.theirs for r in results)
    target = 1.5 if amx.is_usable() else 1.0
    return [
        *results,
        Result("grad-add, bf16, geometric mean", "torch's fastest route", *means, target),
    ]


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
