"""What all fused layers share: when to fuse, where a gradient goes, and the write to `.grad`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from cuaccum import torch_private
from cuaccum.arguments import refuse_overlaps
from cuaccum.backend import Backend
from cuaccum.grads.parameter import locked, writing
from cuaccum.torch import fsdp, grads

NOWHERE, IN_PLACE, RETURNED = range(3)  # where a parameter's gradient goes in a backward pass
PLAIN = (Tensor, nn.Parameter)

# Guards each `.grad` that no optimizer of ours owns. Take it after any optimizer's lock.
UNOWNED = threading.RLock()

# By id, the parameters that were seen fused though no fused module need hold them.
OWN_LAYERS: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def note_own_layer(*parameters: Tensor | None) -> None:
    for parameter in parameters:
        if parameter is not None and id(parameter) not in OWN_LAYERS:
            OWN_LAYERS[id(parameter)] = parameter


def may_fuse(x: Tensor, weight: Any, bias: Any) -> bool:
    """Whether the fused backward is known to be right for this forward pass."""
    real = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    if not real or not weight.requires_grad:
        return False
    if not torch.is_grad_enabled() or torch_private.in_torch_func():
        return False
    if torch_private.dual_level() >= 0 or torch_private.in_jit_trace():
        return False
    if weight.dtype not in grads.DTYPES:
        for parameter in weight, bias:  # left over from before `model.double()`
            if parameter is not None and parameter.grad_dtype is torch.float32:
                parameter.grad_dtype = parameter.dtype
        return False
    if weight.grad_dtype is not torch.float32:  # it is a copy, or FSDP has just made it
        fsdp.sum_in_fp32(weight)
    if bias is not None and bias.grad_dtype is not torch.float32:
        grads.sum_in_fp32(bias)
    return type(x) in PLAIN and x.layout is torch.strided and not x.is_nested


def autocast_input(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`x` as autocast would hand it to a product. None if the dtypes would then not agree."""
    dtypes = [tensor.dtype for tensor in (x, weight, bias) if tensor is not None]
    device = weight.device.type
    eligible = not weight.is_meta and all(dtype in grads.DTYPES for dtype in dtypes)
    if eligible and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x if all(dtype == x.dtype for dtype in dtypes) else None


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are in memory that a back end can read."""
    readable = type(tensor) in PLAIN and (tensor.is_cuda or tensor.is_cpu)
    return readable and tensor.layout is torch.strided and not torch_private.is_lazy_zero(tensor)


def route(parameter: Tensor, node: object, in_place: bool) -> int:
    """`node` is the one that would accumulate this parameter's gradient."""
    try:
        if node is None or not parameter.requires_grad or not torch_private.will_execute(node):
            return NOWHERE
    except RuntimeError:  # `autograd.grad` wants this gradient, and `.grad` left alone
        return RETURNED
    dense = parameter.is_contiguous() or (parameter.ndim == 2 and parameter.t().is_contiguous())
    watched = torch_private.tensor_hooks(parameter) and grads.is_watched(parameter)
    return IN_PLACE if in_place and dense and not watched else RETURNED


@contextmanager
def adding_to(
    backend: Backend, tensors: Sequence[Tensor], inputs: dict[str, Tensor]
) -> Iterator[list[tuple[int, bool]]]:
    """The address of each tensor's sum, and whether to set it. The block's write counts as one.

    `inputs` are the contiguous tensors that it will read.
    """
    found = [grads.find(tensor) for tensor in tensors]
    owned = [parameter for parameter in found if parameter]
    with locked(owned), nullcontext() if all(found) else UNOWNED, backend.activated():
        places, unowned = [], []
        for tensor, parameter in zip(tensors, found, strict=True):
            if parameter:
                places.append(parameter.sums.begin(parameter.index, backend, backend.stream()))
            else:
                grad, empty = grads.own_target(tensor)
                places.append((grad.data_ptr(), empty))
                unowned.append((tensor, grad))
        extents = [(t.data_ptr(), t.data_ptr() + t.nbytes, False, k) for k, t in inputs.items()]
        for tensor, (start, _) in zip(tensors, places, strict=True):
            extents.append((start, start + 4 * tensor.numel(), True, "the gradient sum"))
        refuse_overlaps(extent for extent in extents if extent[0] < extent[1])
        with writing(owned):
            yield places
            for parameter in owned:
                parameter.sums.commit(parameter.index)
        for tensor, grad in unowned:
            grads.publish(tensor, grad)
