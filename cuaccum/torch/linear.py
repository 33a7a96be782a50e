"""A linear layer whose backward adds the weight's gradient straight into its fp32 `.grad`.

All of this runs for each layer of each pass, with cold caches, where a Python call costs the host
about a microsecond. So the eager case has an autograd function of its own, which calls few helpers.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from cuaccum import torch_private
from cuaccum.grads.parameter import locked
from cuaccum.grads.products import PLANS, Product
from cuaccum.torch import grads
from cuaccum.torch.deferral import this_thread
from cuaccum.torch.kinds import AFFINE, Backward, register_affine
from cuaccum.torch.routing import (
    IN_PLACE,
    NOWHERE,
    RETURNED,
    UNOWNED,
    autocast_input,
    is_ordinary,
    may_fuse,
    note_own_layer,
    route,
)


def forward(module: Any, input: Tensor, layout: str = "out_in") -> Tensor:
    """The layer's usual result, with the fused backward wherever that is known to be right."""
    if is_dynamo_compiling():
        return _traced(input, module.weight, module.bias, layout)
    # Pruning and parametrizations leave no Parameter here. It is also quicker than an attribute.
    x, own = input, torch_private.own_parameters(module)
    weight: Any = own.get("weight")
    bias: Any = own.get("bias", False)
    if not may_fuse(x, weight, bias):
        return _affine(x, module.weight, module.bias, layout)
    autocast = torch_private.any_autocast() and torch.is_autocast_enabled(weight.device.type)
    if autocast and x.dtype in grads.DTYPES:  # out here, so that a second derivative passes it
        x = x.to(torch.get_autocast_dtype(weight.device.type))
    elif autocast:
        return _affine(x, weight, bias, layout)
    return _apply(x, weight, bias, (weight, bias, layout, autocast))


class FusedLinear(nn.Linear):
    """What `fuse_linears` turns an `nn.Linear` into."""

    forward = forward


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, whose backward adds straight into the fp32 `.grad` of `weight` and `bias`.

    They must be `nn.Parameter`s, [out, in] and [out]. With anything else it is just `F.linear`.
    """
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return linear(x, weight, bias)
    if is_dynamo_compiling():
        return _traced(x, weight, bias, "out_in")
    if not may_fuse(x, weight, bias) or (cast := autocast_input(x, weight, bias)) is None:
        return linear(x, weight, bias)
    note_own_layer(weight, bias)
    return _apply(cast, weight, bias, (weight, bias, "out_in", True))


def _traced(x: Tensor, weight: Tensor, bias: Any, layout: str) -> Tensor:
    from cuaccum.torch import compiled

    if compiled.may_fuse(x, weight, bias) and (cast := autocast_input(x, weight, bias)) is not None:
        return compiled.fused(layout, cast, weight, bias, None, 0)
    return _affine(x, weight, bias, layout)


def _affine(x: Tensor, weight: Tensor, bias: Any, layout: str) -> Tensor:
    """The very operations of `nn.Linear` and of `Conv1D`, so that no bit of the result changes."""
    if layout == "out_in":
        return linear(x, weight, bias)
    return torch.addmm(bias, x.view(-1, x.size(-1)), weight).view(*x.size()[:-1], weight.size(1))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.size(-1))


class _Affine:
    def __init__(self, layout: str) -> None:
        self.layout = layout

    def forward(self, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int) -> Tensor:
        return _affine(x, weight, bias, self.layout)

    def input_gradient(self, dy: Tensor, weight: Tensor, ends: Any) -> Tensor:
        return dy.matmul(weight) if self.layout == "out_in" else linear(dy, weight)

    def weight_gradient(self, step: Backward, weight: Tensor) -> Tensor:
        x, dy = _rows(step.x), _rows(step.dy)
        return dy.t().mm(x) if self.layout == "out_in" else x.t().mm(dy)

    def bias_gradient(self, step: Backward) -> Tensor:
        return _rows(step.dy).sum(0, dtype=torch.float32)

    def add(self, step: Backward, weight: Tensor, bias: Tensor | None) -> None:
        x, dy = step.x, step.dy
        dense = all(t.is_contiguous() and not t.is_neg() and t.data_ptr() for t in (x, dy))
        x, dy = (x, dy) if dense else (_rows(x), _rows(dy))
        _add(weight, bias, self.layout, x, dy, dense)


register_affine("out_in", _Affine("out_in"))
register_affine("in_out", _Affine("in_out"))


class _FusedAffine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, layer: Any) -> Tensor:
        # Checkpointing and offloading hand back copies of saved tensors, so `layer` has the real.
        ctx.layer = _, _, layout, autocast = layer
        ctx.materialize_grads, ctx.to_save = False, (x, weight if x.requires_grad else None)
        if autocast:  # autocast itself would cache these casts, which have no graph
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        y = linear(x, weight, bias) if layout == "out_in" else _affine(x, weight, bias, layout)
        return y if torch_private.base(y) is None else y.detach()  # a view cannot change in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        (x, w), nodes = ctx.saved_tensors, ctx.next_functions
        weight, bias, layout, autocast = ctx.layer
        in_place, dense, shape = not torch.is_grad_enabled(), False, None
        weight_route = route(weight, nodes[1][0], in_place)
        bias_route = NOWHERE if bias is None else route(bias, nodes[2][0], in_place)
        if weight_route == IN_PLACE and type(dy) is type(x) is Tensor and (dy.is_cuda or dy.is_cpu):
            dense = dy.layout is torch.strided and dy.is_contiguous() and x.is_contiguous()
            dense = dense and not (dy.is_neg() or x.is_neg()) and all((dy.data_ptr(), x.data_ptr()))
        if not dense:
            if weight_route == IN_PLACE and not (is_ordinary(x) and is_ordinary(dy)):
                weight_route = RETURNED
            shape, rows = x.shape, x.shape[:-1].numel()
            x, dy = x.reshape(rows, shape[-1]), dy.to_dense().reshape(rows, dy.size(-1))

        dx = dweight = dbias = None
        if w is not None:
            w = w.to(dy.dtype) if autocast else w
            dx = dy.matmul(w) if layout == "out_in" else linear(dy, w)
            dx = dx if shape is None else dx.view(shape)
        if weight_route == IN_PLACE:
            summed, deferral = bias if bias_route == IN_PLACE else None, this_thread.deferral
            # A hook that runs after accumulation, such as an optimizer's step, must find it.
            if deferral and not grads.has_accumulation_hooks(weight, summed):
                deferral.refuse_if_reduced(weight)
                sums = grads.lasting(weight), None if summed is None else grads.lasting(summed)
                deferral.store.put(x, dy, *sums, layout=layout, copy=deferral.copy)
            else:
                _add(weight, summed, layout, x, dy, dense)
        elif weight_route == RETURNED:
            dweight = AFFINE[layout].weight_gradient(Backward(layout, x, dy, None, 0), weight)
        if bias_route != NOWHERE and not bias_route == weight_route == IN_PLACE:
            dbias = AFFINE[layout].bias_gradient(Backward(layout, x, dy, None, 0))
        return dx, dweight, dbias, None


_apply = torch_private.bare_apply(_FusedAffine)


def _add(weight: Tensor, bias: Any, layout: str, x: Tensor, dy: Tensor, dense: bool) -> None:
    form = weight.device, weight.shape, weight.stride()
    matrix: Any = grads.find(weight, form)
    vector: Any = None if bias is None else grads.find(bias)
    # Autograd has checked dy against the forward pass, so a shorter key than Product's will do.
    key = form, x.device, x.dtype, dy.dtype, layout, bias is None
    plan = PLANS.get(key) if dense else None
    if plan and x.numel() == (rows := dy.numel() // plan.outputs) * plan.inputs:
        if matrix and (vector or bias is None):
            plan.add(x.data_ptr(), dy.data_ptr(), rows, matrix, vector or 0, False, False)
            return
        if not (matrix or vector):
            with UNOWNED:
                # One launch adds to both, or one statement publishes both: no signal parts them.
                empty = weight.grad is None
                if bias is None or (bias.grad is None) == empty:
                    if empty:
                        matrix = torch.empty_like(weight, dtype=torch.float32)
                        vector = (
                            None if bias is None else torch.empty_like(bias, dtype=matrix.dtype)
                        )
                    else:
                        matrix = grads.own_target(weight)[0]
                        vector = None if bias is None else grads.own_target(bias)[0]
                        torch_private.mark_written((matrix,) if bias is None else (matrix, vector))
                    sums = matrix.data_ptr(), 0 if bias is None else vector.data_ptr()
                    plan.add(x.data_ptr(), dy.data_ptr(), rows, *sums, empty, empty)
                    if empty and bias is None:
                        weight.grad = matrix
                    elif empty:
                        weight.grad, bias.grad = matrix, vector
                    return
    product = _check_and_add(weight, bias, matrix, vector, layout, x, dy)
    if dense and not product.borrowed and product.plan.outputs:
        product.plan.keep(key)


def _check_and_add(
    weight: Tensor, bias: Any, matrix: Any, vector: Any, layout: str, x: Tensor, dy: Tensor
) -> Product:
    """`matrix` and `vector` are the Parameters of `weight` and `bias`, where they have them."""
    owned = matrix and (vector or bias is None)
    with locked(filter(None, (matrix, vector))), nullcontext() if owned else UNOWNED:
        own_matrix, set_matrix = (None, False) if matrix else grads.own_target(weight)
        own_vector, set_vector = (None, False) if vector or bias is None else grads.own_target(bias)
        product = Product(x, dy, matrix or own_matrix, vector or own_vector, layout)
        product.add("auto", set_matrix, set_vector)
        for tensor, grad in (weight, own_matrix), (bias, own_vector):
            if grad is not None:
                grads.publish(tensor, grad)
    return product
