"""A linear layer whose backward adds the weight's gradient straight into its fp32 `.grad`.

All of this runs for each layer of each pass, with cold caches, where a Python call costs the host
about a microsecond. So the usual case calls few helpers.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from cuaccum import torch_private
from cuaccum.grads.products import PLANS, Product
from cuaccum.torch import grads, parallel
from cuaccum.torch.deferral import this_thread
from cuaccum.torch.grads import DTYPES

# Where a parameter's gradient goes in a backward pass.
_NOWHERE, _IN_PLACE, _RETURNED = range(3)
_PLAIN = (Tensor, nn.Parameter)


def forward(module: Any, input: Tensor, layout: str = "out_in") -> Tensor:
    """The layer's usual result, with the fused backward wherever that is known to be right."""
    if is_dynamo_compiling():
        return _affine(input, module.weight, module.bias, layout)
    # Pruning and parametrizations leave no Parameter here. It is also quicker than an attribute.
    x, own = input, torch_private.own_parameters(module)
    weight: Any = own.get("weight")
    bias: Any = own.get("bias", False)
    real = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    if not real or not weight.requires_grad:
        return _affine(x, module.weight, module.bias, layout)
    if (ddp := torch_private.active_ddp()) is not None:
        parallel.note_ddp(ddp, module, weight)
    if not torch.is_grad_enabled() or torch_private.is_transformed():
        return _affine(x, weight, bias, layout)

    if weight.dtype is torch.float64:
        for parameter in weight, bias:  # left over from before `model.double()`
            if parameter is not None and parameter.grad_dtype is torch.float32:
                parameter.grad_dtype = torch.float64
        return _affine(x, weight, bias, layout)
    if weight.grad_dtype is not torch.float32:  # a copy of the model has lost the setting
        grads.sum_in_fp32(weight)
    if bias is not None and bias.grad_dtype is not torch.float32:
        grads.sum_in_fp32(bias)
    if type(x) not in _PLAIN or x.layout is not torch.strided or x.is_nested:
        return _affine(x, weight, bias, layout)
    autocast = torch_private.any_autocast() and torch.is_autocast_enabled(weight.device.type)
    if autocast and x.dtype in DTYPES:  # out here, so that a second derivative passes the cast
        x = x.to(torch.get_autocast_dtype(weight.device.type))
    elif autocast:
        return _affine(x, weight, bias, layout)
    return _apply(x, weight, bias, (weight, bias, module, layout, autocast))


class FusedLinear(nn.Linear):
    """What `fuse_linears` turns an `nn.Linear` into."""

    forward = forward


def _affine(x: Tensor, weight: Tensor, bias: Any, layout: str) -> Tensor:
    """The very operations of `nn.Linear` and of `Conv1D`, so that no bit of the result changes."""
    if layout == "out_in":
        return linear(x, weight, bias)
    return torch.addmm(bias, x.view(-1, x.size(-1)), weight).view(*x.size()[:-1], weight.size(1))


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are in memory that a back end can read."""
    readable = type(tensor) in _PLAIN and (tensor.is_cuda or tensor.is_cpu)
    return readable and tensor.layout is torch.strided and not torch_private.is_lazy_zero(tensor)


def _route(parameter: Tensor, node: object, in_place: bool) -> int:
    try:
        if node is None or not parameter.requires_grad or not torch_private.will_execute(node):
            return _NOWHERE
    except RuntimeError:  # `autograd.grad` wants this gradient, and `.grad` left alone
        return _RETURNED
    dense = parameter.is_contiguous() or parameter.t().is_contiguous()
    watched = torch_private.tensor_hooks(parameter) and grads.is_watched(parameter)
    return _IN_PLACE if in_place and dense and not watched else _RETURNED


class _FusedAffine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, layer: Any) -> Tensor:
        # Checkpointing and offloading hand back copies of saved tensors, so `layer` has the real.
        ctx.layer = _, _, _, layout, autocast = layer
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
        weight, bias, _, layout, autocast = layer = ctx.layer
        in_place, dense, shape = not torch.is_grad_enabled(), False, None
        weight_route = _route(weight, nodes[1][0], in_place)
        bias_route = _NOWHERE if bias is None else _route(bias, nodes[2][0], in_place)
        if (
            weight_route == _IN_PLACE
            and type(dy) is type(x) is Tensor
            and (dy.is_cuda or dy.is_cpu)
        ):
            dense = dy.layout is torch.strided and dy.is_contiguous() and x.is_contiguous()
            dense = dense and not (dy.is_neg() or x.is_neg()) and all((dy.data_ptr(), x.data_ptr()))
        if not dense:
            if weight_route == _IN_PLACE and not (_is_ordinary(x) and _is_ordinary(dy)):
                weight_route = _RETURNED
            shape, rows = x.shape, x.shape[:-1].numel()
            x, dy = x.reshape(rows, shape[-1]), dy.to_dense().reshape(rows, dy.size(-1))

        dx = dweight = dbias = None
        if w is not None:
            w = w.to(dy.dtype) if autocast else w
            dx = dy.matmul(w) if layout == "out_in" else linear(dy, w)
            dx = dx if shape is None else dx.view(shape)
        if weight_route == _IN_PLACE:
            _add(layer, x, dy, bias if bias_route == _IN_PLACE else None, dense)
        elif weight_route == _RETURNED:
            dweight = dy.t().mm(x) if layout == "out_in" else x.t().mm(dy)
        if bias_route != _NOWHERE and not bias_route == weight_route == _IN_PLACE:
            dbias = dy.reshape(dy.shape[:-1].numel(), dy.size(-1)).sum(0, dtype=torch.float32)
        return dx, dweight, dbias, None


_apply = torch_private.bare_apply(_FusedAffine)


def _add(layer: Any, x: Tensor, dy: Tensor, bias: Any, dense: bool) -> None:
    (weight, _, module, layout, _), deferral = layer, this_thread.deferral
    # A hook that runs after accumulation, such as an optimizer's step, must find the gradient.
    if deferral and not grads.has_accumulation_hooks(weight, bias):
        parallel.refuse_deferral_under_ddp(module)
        sums = grads.lasting(weight), None if bias is None else grads.lasting(bias)
        deferral.store.put(x, dy, *sums, layout=layout, copy=deferral.copy)
        return
    form = weight.device, weight.shape, weight.stride()
    matrix: Any = grads.find(weight, form)
    vector: Any = None if bias is None else grads.find(bias)
    own_matrix, set_matrix = (None, False) if matrix else grads.own_target(weight)
    own_vector, set_vector = (None, False) if vector or bias is None else grads.own_target(bias)
    # Autograd has checked dy against the forward pass, so a shorter key than Product's will do.
    key = form, x.device, x.dtype, dy.dtype, layout, bias is None
    plan = PLANS.get(key) if dense else None
    if plan and x.numel() == (rows := dy.numel() // plan.outputs) * plan.inputs:
        matrix = matrix if own_matrix is None else own_matrix.data_ptr()
        vector = (vector or 0) if own_vector is None else own_vector.data_ptr()
        plan.add(x.data_ptr(), dy.data_ptr(), rows, matrix, vector, set_matrix, set_vector)
    else:
        product = Product(x, dy, matrix or own_matrix, vector or own_vector, layout)
        product.add("auto", set_matrix, set_vector)
        if dense and not product.borrowed:
            product.plan.keep(key)
    if own_matrix is not None:
        grads.publish(weight, own_matrix)
    if own_vector is not None:
        grads.publish(bias, own_vector)
