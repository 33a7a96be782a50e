"""What a compiled fused layer calls when it runs.

A compiled backward has one shape for every caller, and only when it runs do we learn whether
`.grad` is to be written. So `add_gradients` decides that as an eager layer does, and returns a zero
that the graph spreads over the parameter's shape. Hooks that last for the pass then drop those
zeros, or add the product to them if `autograd.grad` or a tensor hook wants to see it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor, nn

from cuaccum import torch_private
from cuaccum.torch import fsdp, routing
from cuaccum.torch.kinds import Backward


class _Pass:
    """The hooks of one backward pass. The engine holds this until the pass ends, or fails."""

    def __init__(self, number: int) -> None:
        self._number, self._undo, self._dropping = number, ExitStack(), set[int]()
        self._finish = finalize(self, self._undo.close)
        torch_private.after_backward(self._end)

    def _end(self) -> None:
        self._finish()

    def deliver(self, parameter: Tensor, product: Tensor) -> None:
        hook = partial(_add_product, self._number, product)
        self._undo.enter_context(torch_private.hook_first(parameter, hook))

    def drop_zeros(self, parameter: Tensor, accumulator: Any) -> None:
        if id(parameter) not in self._dropping:
            self._dropping.add(id(parameter))
            hook = partial(_drop_zeros, self._number, parameter)
            self._undo.enter_context(accumulator.register_prehook(hook))
            self._undo.callback(_expect_fp32, parameter)
        if parameter.dtype is not torch.float32:
            parameter.grad_dtype = None  # until the hook runs, as a cast would make them dense


_passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()


def _expect_fp32(parameter: Tensor) -> None:
    if parameter.grad_dtype is None:
        parameter.grad_dtype = torch.float32
    elif parameter.grad_dtype is not torch.float32:  # it is a copy, or FSDP has just made it
        fsdp.sum_in_fp32(parameter)


def _drop_zeros(number: int, parameter: Tensor, gradients: Any) -> tuple[Tensor | None]:
    """Had anything been added to our zeros, they would be dense."""
    _expect_fp32(parameter)
    (grad,) = gradients
    if grad is not None and grad.layout is torch.strided and torch_private.this_pass() == number:
        strides = [s for s, length in zip(grad.stride(), grad.shape, strict=True) if length > 1]
        if strides and not any(strides):
            return (None,)
    if grad is not None and parameter.grad is None:  # a hook may not change the dtype
        parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
    return (grad,)


def _add_product(number: int, product: Tensor, grad: Tensor | None) -> Tensor | None:
    if grad is None or torch_private.this_pass() != number:
        return None
    return (product + grad).to(grad.dtype)


def _name_parameters(parameters: list[Tensor]) -> Tensor:
    """A tensor, so that equal blocks share a graph. A saved parameter may come back as a copy."""
    return torch.tensor([(id(p), p.data_ptr()) for p in parameters], device="cpu")


def _accumulator(node: Any, identity: int, address: int) -> Any:
    """By address if checkpointing has named an alias of the parameter."""
    if (known := node.metadata.get(__name__)) is None:
        leaves = ((getattr(edge, "variable", None), edge) for edge, _ in node.next_functions)
        known = {id(leaf): edge for leaf, edge in leaves if type(leaf) is nn.Parameter}
        node.metadata[__name__] = known
    if identity in known:
        return known[identity]
    aliases = [edge for edge in known.values() if edge.variable.data_ptr() == address]
    if len(aliases) != 1:
        raise RuntimeError(
            "a compiled fused layer was handed a copy of its parameter, and cannot tell whose "
            "gradient to add to: have saved-tensor hooks leave parameters where they are"
        )
    return aliases[0]


def _add_gradients(
    kind: str, x: Tensor, dy: Tensor, ends: Any, option: int, names: Tensor, _use: int
) -> Tensor:
    number, node = torch_private.this_pass(), torch_private.this_node()
    if node is None:
        raise RuntimeError(
            "a compiled fused layer's backward was run outside autograd's engine: for compiled "
            "autograd, set torch._dynamo.config.compiled_autograd before the forward pass"
        )
    accumulators = [_accumulator(node, *name) for name in names.tolist()]
    parameters = [accumulator.variable for accumulator in accumulators]
    for parameter in parameters:
        _expect_fp32(parameter)
    routing.note_own_layer(*parameters)
    weight, bias, *_ = *parameters, None
    products = Backward(kind, x, dy, ends, option).settle(weight, bias, accumulators)

    if (this := _passes.get(number)) is None:
        this = _passes[number] = _Pass(number)
    for parameter, accumulator, product in zip(parameters, accumulators, products, strict=False):
        if product is None:
            this.drop_zeros(parameter, accumulator)
        else:
            this.deliver(parameter, product)
    return dy.new_zeros(())


def _define(name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """`custom_op` would cost the host several times as much for each call."""
    # A CUDA graph's replay would skip the Python.
    torch.library.define(f"cuaccum::{name}", schema, tags=(torch.Tag.cudagraph_unsafe,))
    torch.library.impl(f"cuaccum::{name}", "default", torch_private.not_compiled(run))
    torch.library.register_fake(f"cuaccum::{name}", fake)
    return getattr(torch.ops.cuaccum, name).default


name_parameters = _define(
    "name_parameters",
    "(Tensor[] parameters) -> Tensor",
    _name_parameters,
    lambda parameters: torch.empty(len(parameters), 2, dtype=torch.int64, device="cpu"),
)
torch.fx.node.has_side_effect(name_parameters)  # which keeps it in the forward pass
add_gradients = _define(
    "add_gradients",
    "(str kind, Tensor x, Tensor dy, Tensor? ends, int option, Tensor names, int use) -> Tensor",
    _add_gradients,
    lambda kind, x, dy, *_: dy.new_zeros(()),
)
