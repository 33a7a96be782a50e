"""transformers' stacked experts. Only a model that has some imports this.

They run transformers' own grouped forward with our product in it, so its routing and its rounding
stay as they are, in any version.
"""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from cuaccum.torch.grouped import grouped_linear

_PRODUCT = "_grouped_linear"
_THEIRS: Any = getattr(moe, "grouped_mm_experts_forward", None)


def _product(
    input: Tensor, weight: Tensor, offs: Tensor, bias: Any = None, is_transposed: bool = False
) -> Tensor:
    """`bias` has a row for each of the input's."""
    layout = "in_out" if is_transposed else "out_in"
    y = grouped_linear(input.to(weight.dtype), weight, None, offs, layout)
    return y if bias is None else y.add_(bias)


def _with_our_product() -> Any:
    """None if this transformers has no grouped forward of the form that we know."""
    if _THEIRS is None or _PRODUCT not in _THEIRS.__code__.co_names:
        return None
    theirs, ours = (inspect.signature(f).parameters for f in (getattr(moe, _PRODUCT), _product))
    if list(theirs) != list(ours):
        return None
    # With the module's name, dynamo would look the product up in the module.
    names = {name: value for name, value in vars(moe).items() if name != "__name__"}
    return FunctionType(_THEIRS.__code__, names | {_PRODUCT: _product}, None, _THEIRS.__defaults__)


_grouped_forward = _with_our_product()


def keeps_transformers_forward(kind: type[nn.Module]) -> bool:
    if _grouped_forward is None or getattr(kind.forward, "__globals__", None) is not vars(moe):
        return False
    interface = inspect.getclosurevars(kind.forward).nonlocals.get("experts_interface", {})
    return interface.get("grouped_mm") is _THEIRS


def weights(module: Any) -> list[Any]:
    """Those that its forward would now fuse. Other implementations round in other ways."""
    if getattr(module.config, "_experts_implementation", None) not in ("auto", "grouped_mm"):
        return []
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    return [getattr(module, first, None), getattr(module, "down_proj", None)]


def forward(module: Any, *args: Any, **named: Any) -> Any:
    stacks = weights(module)
    trains = torch.is_grad_enabled() and all(type(w) is nn.Parameter for w in stacks)
    trains = trains and any(w.requires_grad for w in stacks)
    # Our backward reads the counts on the host, which a CUDA graph cannot capture.
    if trains and not (
        stacks[0].is_cuda
        and not torch.compiler.is_dynamo_compiling()
        and torch.cuda.is_current_stream_capturing()
    ):
        return _grouped_forward(module, *args, **named)
    return module.unfused_forward(*args, **named)
