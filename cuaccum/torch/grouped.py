"""Stacked experts: a linear layer for each run of rows, with all their gradients in one launch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuaccum import arrays, torch_private
from cuaccum.arrays import FLOAT32
from cuaccum.backend import backend_for
from cuaccum.grads.products import launch_for
from cuaccum.tables import GradAdd
from cuaccum.torch import kinds
from cuaccum.torch.grads import DTYPES
from cuaccum.torch.kinds import Backward, register_affine
from cuaccum.torch.routing import adding_to, autocast_input, may_fuse, note_own_layer

_READS_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


def fused_grouped_linear(
    x: Tensor, weight: Tensor, counts: Tensor | Sequence[int], bias: Tensor | None = None
) -> Tensor:
    """`F.linear` by expert: the first `counts[0]` rows of `x` go through `weight[0]`, and so on.

    `x` is [rows, in], `weight` [experts, out, in] and `bias` [experts, out]. `counts` sums to
    `rows`, and may hold zeros. The host reads it, and so waits for it if it is on a GPU.
    """
    if x.ndim != 2 or weight.ndim != 3 or x.size(1) != weight.size(2) or not len(weight):
        raise ValueError(
            "x and weight must be [rows, in] and [experts, out, in], but have shapes "
            f"{tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:2]:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}, but must be {tuple(weight.shape[:2])}"
        )
    counts = counts if isinstance(counts, Tensor) else torch.tensor(counts, device="cpu")
    if counts.is_floating_point() or counts.is_complex() or counts.dtype is torch.bool:
        raise TypeError(f"counts must be integers, not {counts.dtype}")
    if counts.shape != weight.shape[:1]:
        raise ValueError(
            f"counts has shape {tuple(counts.shape)}, but there are {len(weight)} experts"
        )
    if (cast := autocast_input(x, weight, bias)) is None:
        raise TypeError(f"weight and bias must have the dtype of x, {x.dtype}")
    if not is_dynamo_compiling() and may_fuse(cast, weight, bias):
        note_own_layer(weight, bias)
    return grouped_linear(cast, weight, bias, _ends(counts, x.size(0)), "out_in")


def grouped_linear(x: Tensor, weight: Tensor, bias: Any, ends: Tensor, layout: str) -> Tensor:
    """`ends` is int32: where each expert's rows stop. Rows past the last have no defined result."""
    layer = f"experts {layout}", x, weight, bias, ends, 0
    if is_dynamo_compiling():
        from cuaccum.torch import compiled

        if compiled.may_fuse(x, weight, bias):
            return compiled.fused(*layer)
    elif may_fuse(x, weight, bias):
        return kinds.fused(*layer)
    return kinds.plain(*layer)


@torch.library.custom_op("cuaccum::ends", mutates_args=(), tags=_READS_ON_THE_HOST)
def _ends(counts: Tensor, rows: int) -> Tensor:
    listed = counts.tolist()
    if min(listed) < 0 or sum(listed) != rows:
        raise ValueError(
            f"counts must be at least 0 and sum to the {rows} rows of x, but the least is "
            f"{min(listed)} and the sum is {sum(listed)}"
        )
    return torch.tensor(listed, device="cpu").cumsum(0, dtype=torch.int32)


def _runs(ends: Tensor) -> list[slice]:
    return [slice(*run) for run in pairwise([0, *ends.tolist()])]


def _suits_grouped_mm(x: Tensor, weight: Tensor) -> bool:
    capable = x.is_cpu or (x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0))
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    lengths = [length * x.itemsize for length in weight.shape[1:]]
    aligned = not any(number % 16 for number in (x.data_ptr(), weight.data_ptr(), *lengths))
    return bool(capable and dense and aligned and x.dtype in DTYPES and x.numel() and all(lengths))


@torch.library.custom_op("cuaccum::grouped_mm", mutates_args=(), tags=_READS_ON_THE_HOST)
def _grouped_mm(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """`weight` is [experts, in, out]. torch's operator takes only some shapes and dtypes."""
    x = x.contiguous()
    if bias is None and _suits_grouped_mm(x, weight):
        offsets = ends.to(x.device, non_blocking=ends.is_cpu)
        return torch.nn.functional.grouped_mm(x, weight, offs=offsets)
    y = x.new_zeros(len(x), weight.size(2))
    for expert, run in enumerate(_runs(ends)):
        if bias is None:
            torch.mm(x[run], weight[expert], out=y[run])
        else:
            torch.addmm(bias[expert], x[run], weight[expert], out=y[run])
    return y


@torch.library.custom_op("cuaccum::grouped_outer", mutates_args=(), tags=_READS_ON_THE_HOST)
def _grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`leftᵀ·right` for each run of rows."""
    products = left.new_empty(len(ends), left.size(1), right.size(1))
    for product, run in zip(products, _runs(ends), strict=True):
        torch.mm(left[run].t(), right[run], out=product)
    return products


def _save_tensors(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _derive_mm(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, bias, ends), needed = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _grouped_mm(dy, weight.mT, None, ends) if needed[0] else None,
        _grouped_outer(x, dy, ends) if needed[1] else None,
        _column_sums(dy, ends) if bias is not None and needed[2] else None,
        None,
    )


def _derive_outer(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return _grouped_mm(right, grad.mT, None, ends), _grouped_mm(left, grad, None, ends), None


def _column_sums(dy: Tensor, ends: Tensor) -> Tensor:
    sums: Tensor = _grouped_outer(dy.new_ones(dy.size(0), 1), dy, ends)
    return sums.squeeze(1)


_ends.register_fake(lambda counts, _: torch.empty(counts.shape, dtype=torch.int32, device="cpu"))
_grouped_mm.register_fake(lambda x, weight, *_: x.new_empty(x.size(0), weight.size(2)))
_grouped_outer.register_fake(lambda a, b, ends: a.new_empty(ends.size(0), a.size(1), b.size(1)))
_grouped_mm.register_autograd(_derive_mm, setup_context=_save_tensors)
_grouped_outer.register_autograd(_derive_outer, setup_context=_save_tensors)


class _Experts:
    def __init__(self, out_in: bool) -> None:
        self.out_in = out_in

    def forward(self, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int) -> Tensor:
        weight = weight.mT if self.out_in else weight
        if not is_dynamo_compiling() and (
            torch_private.in_torch_func() or torch_private.dual_level() >= 0
        ):  # which know no rules for our operators
            parts = [x[run] @ weight[expert] for expert, run in enumerate(_runs(ends))]
            return torch.cat(parts if bias is None else list(map(torch.add, parts, bias)))
        y: Tensor = _grouped_mm(x, weight, bias, ends)
        return y

    def input_gradient(self, dy: Tensor, weight: Tensor, ends: Any) -> Tensor:
        dx: Tensor = _grouped_mm(dy, weight if self.out_in else weight.mT, None, ends)
        return dx

    def _sides(self, step: Backward) -> tuple[Tensor, Tensor]:
        return (step.dy, step.x) if self.out_in else (step.x, step.dy)

    def weight_gradient(self, step: Backward, weight: Tensor) -> Tensor:
        gradient: Tensor = _grouped_outer(*self._sides(step), step.ends)
        return gradient

    def bias_gradient(self, step: Backward) -> Tensor:
        return _column_sums(step.dy.float(), step.ends)

    def add(self, step: Backward, weight: Tensor, bias: Tensor | None) -> None:
        left, right = (side.resolve_neg().contiguous() for side in self._sides(step))
        (experts, p, q), runs, size = weight.shape, _runs(step.ends), left.itemsize
        fits = (left.shape, right.shape) == ((len(left), p), (len(left), q))
        fits &= left.dtype == right.dtype and left.device == right.device == weight.device
        if not (
            fits and len(runs) == experts and all(r.start <= r.stop <= len(left) for r in runs)
        ):
            raise ValueError("x, dy and the experts' counts do not fit those of the forward pass")
        view = arrays.view("dy", step.dy)
        backend = backend_for(view.device, torch=True)
        terms = ((p * size, size, q * size, size),)
        job = GradAdd(p, q, terms, FLOAT32, None if bias is None else FLOAT32, self.out_in)
        tensors = [weight] if bias is None else [weight, bias]
        with adding_to(backend, tensors, {"x or dy": left, "dy or x": right}) as places:
            (matrix, set_matrix), (vector, set_vector) = [*places, (0, False)][:2]
            vector_bytes = 0 if bias is None else 4 * bias.size(1)
            jobs, numbers = 0, list[int]()
            for expert, run in enumerate(runs):
                if run.start < run.stop or set_matrix or set_vector:  # no rows sets zeros
                    numbers += matrix + expert * 4 * p * q, set_matrix
                    numbers += vector + expert * vector_bytes, set_vector, run.stop - run.start
                    numbers += (t.data_ptr() + run.start * t.size(1) * size for t in (left, right))
                    jobs += 1
            if jobs:
                launch = launch_for(backend, view.array.dtype, (job,) * jobs, "auto")
                launch(backend.stream(), numbers)


register_affine("experts out_in", _Experts(True))
register_affine("experts in_out", _Experts(False))
