"""The peers that need torch. Their work goes to the default stream, which is also CuPy's."""

import torch

from benchmarks.cpu_peers import timm_lamb_class
from benchmarks.gpu_problem import MAX_NORM, OPTIONS, Stepper


def require_cuda():
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use the GPU")


def _shared(array):
    if array.dtype.name != "bfloat16":
        return torch.from_dlpack(array)
    return torch.from_dlpack(array.view("int16")).view(torch.bfloat16)


def _grad_add(add_product):
    def prepare(operands):
        dweight = _shared(operands.dweight)
        dbias = None if operands.dbias is None else _shared(operands.dbias)
        pairs = [(_shared(x), _shared(dy)) for x, dy in zip(operands.xs, operands.dys, strict=True)]

        def call():
            for x, dy in pairs:
                add_product(dweight, dy.T, x)
                if dbias is not None:
                    dbias.add_(dy.sum(0, dtype=torch.float32))

        return call

    return prepare


def _addmm(dweight, left, right):
    torch.addmm(dweight, left, right, out_dtype=torch.float32, out=dweight)


def _unfused(dweight, left, right):
    dweight.add_(left @ right)


# With the slack that each needs: the unfused route rounds each product to bf16.
PRODUCTS = {"addmm": (_grad_add(_addmm), 0.0), "unfused": (_grad_add(_unfused), 2**-6)}


def _stepper(problem, device, make_optimizer, clip):
    narrow = [_shared(weight).to(device, copy=True) for weight in problem.weights]
    masters = [torch.nn.Parameter(weight.float()) for weight in narrow]
    for master, grad in zip(masters, problem.grads, strict=True):
        master.grad = _shared(grad).to(device, copy=True)
    stages = [make_optimizer(masters).step, lambda: torch._foreach_copy_(narrow, masters)]
    if clip:
        stages.insert(0, lambda: torch.nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True))

    def step():
        with torch.no_grad():
            for stage in stages:
                stage()

    def read(i):
        return [tensor[i].detach().float().cpu().numpy() for tensor in (masters, narrow)]

    return Stepper(step, read)


def fused_adamw(problem, device="cuda"):
    return _stepper(problem, device, lambda p: torch.optim.AdamW(p, fused=True, **OPTIONS), True)


def timm_lamb(problem, device="cuda"):
    lamb = timm_lamb_class()
    return _stepper(problem, device, lambda p: lamb(p, max_grad_norm=MAX_NORM, **OPTIONS), False)
