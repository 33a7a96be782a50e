"""Grad-add on a GPU: ours and cuBLAS's, each as a `Prepare` of cuaccum.testing.workload."""

from functools import partial

import numpy as np

import cuaccum as ca
from cuaccum.arrays import BFLOAT16, FLOAT32, address
from cuaccum.backend import to_device
from cuaccum.cli.devices import kernel_obstacles, require_gpu
from cuaccum.testing.timing import Timer
from cuaccum.testing.workload import Shape, Workload, pinned

LAYOUT = "out_in"  # as in torch, Megatron and Apex
SHAPES = {
    "GPT-2 attention": Shape(8192, 768, 2304),
    "GPT-2 output head": Shape(4096, 768, 50304, bias=False),
    "BERT-large MLP": Shape(4096, 1024, 4096),
    "BERT-large projection": Shape(16384, 1024, 1024),
    "Llama 3 8B attention": Shape(4096, 4096, 6144, bias=False),
    "Llama 3 8B MLP": Shape(8192, 14336, 4096, bias=False),
    "Llama 3 8B, short batch": Shape(512, 4096, 4096, bias=False),
    "ViT-B MLP, ragged": Shape(32 * 197, 768, 3072),
    "BERT-large MLP, 16 x 128": Shape(128, 1024, 4096, 16),
    "BERT-large MLP, 8 x 512": Shape(512, 1024, 4096, 8),
    "Llama 3 8B MLP, 16 x 128": Shape(128, 4096, 14336, 16, bias=False),
    "Llama 3 8B MLP, 8 x 512": Shape(512, 4096, 14336, 8, bias=False),
}
TOY_SHAPES = {"toy": Shape(40, 24, 72, bias=False), "toy, 4 x 16": Shape(16, 24, 72, 4)}


def drained(operands):
    """The micro-batches through a WeightGradStore, as a pipeline stage would add them."""
    weight, bias = ca.Parameter(operands.dweight), None
    weight.accumulate(operands.dweight)
    operands.dweight = weight.main_grad
    if operands.dbias is not None:
        bias = ca.Parameter(operands.dbias)
        bias.accumulate(operands.dbias)
        operands.dbias = bias.main_grad
    store = ca.WeightGradStore()

    def call():
        for x, dy in zip(operands.xs, operands.dys, strict=True):
            store.put(x, dy, weight, bias, layout=operands.layout, copy=False)
            store.flush()
        store.drain()

    return call


def bare_cublas(gpu, operands):
    """gemmEx with beta 1, and another with a row of ones for the bias. It checks nothing, and
    its arguments are ready, so it takes as little of the host's time as Python can.
    """
    cuda = gpu.xp.cuda
    cublas, narrow, wide = cuda.cublas, cuda.runtime.CUDA_R_16BF, cuda.runtime.CUDA_R_32F
    (rows, inputs), outputs = operands.xs[0].shape, operands.dys[0].shape[1]
    one, ones = np.ones(1, FLOAT32), to_device(gpu, np.ones(rows, BFLOAT16))

    def arguments(a, m, b, n, out):
        """Column-major: out [m, n] += a [m, rows] · b [n, rows]ᵀ."""
        # A transposed vector would have a pitch of 1, which rules out cuBLAS's aligned kernels.
        operation, pitch = (cublas.CUBLAS_OP_T, n) if n > 1 else (cublas.CUBLAS_OP_N, rows)
        return (
            *(cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_N, operation, m, n, rows),
            *(address(one), address(a), narrow, m, address(b), narrow, pitch),
            *(address(one), address(out), wide, m),
            *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
        )

    products = []
    for x, dy in zip(operands.xs, operands.dys, strict=True):
        products.append(arguments(x, inputs, dy, outputs, operands.dweight))
        if operands.dbias is not None:
            products.append(arguments(dy, outputs, ones, 1, operands.dbias))

    def call(keep_alive=(one, ones, operands)):
        for product in products:
            cublas.gemmEx(*product)

    return call


def _measure(shapes, rounds, contestant, slack=0.0):
    """`contestant(gpu, shape)` gives a `Prepare`, whether a graph can capture it, and a note."""
    gpu = require_gpu(0)
    timer = Timer(gpu, rounds)
    for case, shape in shapes.items():
        prepare, capturable, note = contestant(gpu, shape)
        workload = Workload(gpu, shape, BFLOAT16, LAYOUT, gpu.l2_bytes)
        yield case, timer.times(workload.verified_calls(prepare, slack), capturable), note


def obstacle(kernel):
    return kernel_obstacles(require_gpu(0), BFLOAT16).get(kernel)


def ours(kernel, shapes, rounds):
    from cuaccum.cuda.grad_add import choose, describe

    def contestant(gpu, shape):
        if kernel != "auto":
            return partial(pinned, kernel), True, ""
        choice = choose(gpu, describe(BFLOAT16, *shape.job(BFLOAT16, LAYOUT)))
        prepare = drained if shape.micro_batches > 1 else partial(pinned, kernel)
        return prepare, True, f"chose {choice}"

    return _measure(shapes, rounds, contestant)


def cublas(shapes, rounds):
    return _measure(shapes, rounds, lambda gpu, _: (partial(bare_cublas, gpu), False, ""))


def in_torch(name, shapes, rounds):
    from benchmarks import gpu_torch

    gpu_torch.require_cuda()
    prepare, slack = gpu_torch.PRODUCTS[name]
    return _measure(shapes, rounds, lambda *_: (prepare, False, ""), slack)
