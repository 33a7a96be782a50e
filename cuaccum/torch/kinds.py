"""One autograd function for every kind of fused layer. A kind is only its arithmetic."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cuaccum import torch_private
from cuaccum.torch.routing import IN_PLACE, NOWHERE, RETURNED, is_ordinary, route


class Kind(Protocol):
    """`option` and `ends` are a kind's own: a padding index, and where each expert's rows stop."""

    def forward(self, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int) -> Tensor:
        """The result, in differentiable operations of torch's."""

    def weight_gradient(self, step: "Backward", weight: Tensor) -> Tensor:
        """As torch would make it: dense, and differentiable."""

    def add(self, step: "Backward", weight: Tensor, bias: Tensor | None) -> None:
        """Add both gradients to their fp32 sums."""


class Affine(Kind, Protocol):
    """A kind whose input is differentiable, and that may have a bias."""

    def input_gradient(self, dy: Tensor, weight: Tensor, ends: Any) -> Tensor: ...

    def bias_gradient(self, step: "Backward") -> Tensor: ...


KINDS: dict[str, Kind] = {}  # by name, since a compiled graph can hold nothing else
AFFINE: dict[str, Affine] = {}  # some of those


def register_affine(name: str, kind: Affine) -> None:
    KINDS[name] = AFFINE[name] = kind


class Backward(NamedTuple):
    """What one layer's backward pass knows."""

    kind: str
    x: Tensor
    dy: Tensor
    ends: Any
    option: int

    def settle(self, weight: Tensor, bias: Any, nodes: Any) -> tuple[Tensor | None, Tensor | None]:
        """Add the gradients that can go straight to their sums, and return those that cannot."""
        kind = KINDS[self.kind]
        in_place = not torch.is_grad_enabled() and is_ordinary(self.x) and is_ordinary(self.dy)
        weight_route = route(weight, nodes[0], in_place and weight.numel() > 0)
        together = weight_route == IN_PLACE and bias is not None and bias.is_contiguous()
        bias_route = NOWHERE if bias is None else route(bias, nodes[1], together)
        if weight_route == IN_PLACE:
            kind.add(self, weight, bias if bias_route == IN_PLACE else None)
        return (
            kind.weight_gradient(self, weight) if weight_route == RETURNED else None,
            AFFINE[self.kind].bias_gradient(self) if bias_route == RETURNED else None,
        )


def plain(kind: str, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int) -> Tensor:
    """A kind's result, with torch's own backward. Under autocast, `x` has already been cast."""
    if kind in AFFINE:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return KINDS[kind].forward(x, weight, bias, ends, option)


def fresh(y: Tensor) -> Tensor:
    """A view that is made inside an autograd function cannot be changed in place."""
    return y if torch_private.base(y) is None else y.detach()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: str, x: Tensor, weight: Tensor, bias: Any, ends: Any, option: int
    ) -> Tensor:
        # Checkpointing and offloading hand back copies of saved tensors, so this has the real.
        ctx.layer = kind, weight, bias, option
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight if x.requires_grad else None, ends)
        return fresh(plain(kind, x, weight, bias, ends, option))

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 6
        (kind, weight, bias, option), (x, w, ends) = ctx.layer, ctx.saved_tensors
        dy, nodes = dy.to_dense(), [node for node, _ in ctx.next_functions[1:]]
        dx = None if w is None else AFFINE[kind].input_gradient(dy, w.to(dy.dtype), ends)
        gradients = Backward(kind, x, dy, ends, option).settle(weight, bias, nodes)
        return None, dx, *gradients, None, None


fused = torch_private.bare_apply(Fused)
