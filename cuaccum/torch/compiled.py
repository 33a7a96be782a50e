"""Fused layers under `torch.compile`. Tracing the first of them imports this.

This file is what runs while a graph is traced. The graph calls the operators of `operators.py`, and
gives each fused parameter a gradient of zeros that has one element behind it.
"""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from cuaccum import torch_private
from cuaccum.torch import grads, kinds, operators, routing
from cuaccum.torch.kinds import AFFINE


def may_fuse(x: Tensor, weight: Any, bias: Any) -> bool:
    """The part of `routing.may_fuse` that only dynamo can answer. It guards on all of it."""
    real = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    trains = real and weight.requires_grad and torch.is_grad_enabled()
    plain = type(x) in routing.PLAIN and x.layout is torch.strided and not x.is_nested
    return bool(trains and plain and weight.dtype in grads.DTYPES)


def _fused(kind: str, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int) -> Tensor:
    """Dynamo does not look inside. Whatever runs or traces its graph calls this."""
    if torch.compiler.is_exporting():  # torch 2.11's dynamo takes this to be always true
        return kinds.plain(kind, x, weight, bias, ends, option)
    if type(weight) is nn.Parameter:  # a back end that runs the graph as it is
        run = kinds.fused if routing.may_fuse(x, weight, bias) else kinds.plain
        return run(kind, x, weight, bias, ends, option)
    trained = [weight] if bias is None or not bias.requires_grad else [weight, bias]
    transformed = torch_private.in_torch_func() or torch_private.dual_level() >= 0
    traced = all(map(torch_private.is_traced_input, trained))
    if transformed or not traced or torch_private.replays_backward():
        return kinds.plain(kind, x, weight, bias, ends, option)
    layer = kind, weight, bias, trained, ends, option
    y: Tensor = _Traced.apply(layer, x, *map(_anchor, trained))  # type: ignore[no-untyped-call]
    return y


fused: Callable[..., Tensor] = torch.compiler.allow_in_graph(_fused)  # type: ignore[no-untyped-call]


class _Anchor(torch.autograd.Function):
    """One number that stands for a parameter, so that tied layers add no dense zeros together."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        ctx.shape = parameter.shape
        return parameter.new_zeros(())

    @staticmethod
    def backward(ctx: Any, zero: Tensor) -> Tensor:
        return zero.expand(ctx.shape)


# By the traced parameter's id. The layers that use an anchor hold it, and its parameter.
_anchors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def _anchor(parameter: Tensor) -> Tensor:
    if (anchor := _anchors.get(id(parameter))) is None:
        anchor = _anchors[id(parameter)] = _Anchor.apply(parameter)  # type: ignore[no-untyped-call]
    return anchor


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, x: Tensor, *anchors: Tensor) -> Tensor:
        kind, weight, bias, trained, ends, option = ctx.layer = layer
        # The compiler merges calls with equal arguments, as those of `f(x) + f(x)` would be.
        ctx.anchors, ctx.use = anchors, next(vars(anchors[0]).setdefault("uses", count()))
        ctx.save_for_backward(x, operators.name_parameters(trained))
        return kinds.fresh(kinds.plain(kind, x, weight, bias, ends, option))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (kind, weight, _, _, ends, option), (x, names) = ctx.layer, ctx.saved_tensors
        dx = None
        if ctx.needs_input_grad[1]:
            dx = AFFINE[kind].input_gradient(dy, weight.to(dy.dtype), ends)
        zero = operators.add_gradients(kind, x, dy, ends, option, names, ctx.use)
        return None, dx, *[zero] * len(ctx.anchors)
