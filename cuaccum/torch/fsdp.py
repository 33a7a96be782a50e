"""Has FSDP2 (`fully_shard`) sum and reduce gradients in fp32.

FSDP makes new parameters for the shards and for what it gathers, and they keep none of our
settings. So each of its units gets those again as its backward pass begins.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet, ref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cuaccum import torch_private
from cuaccum.torch import grads

GATHERED: Any = WeakIdKeyDictionary()  # each one's shard
SHARDS_OF_PLAIN = WeakIdKeyDictionary()  # as a set: those that are gathered into no DTensor

_units: Any = WeakIdKeyDictionary()  # of the gathered
_followed: WeakSet[Any] = WeakSet()


def follow() -> None:
    """Take on all the units that there are by now, also in the middle of a pass."""
    for unit in torch_private.fsdp_units():
        if unit not in _followed:
            _followed.add(unit)
            unit.pre_backward = partial(_before_backward, unit, unit.pre_backward)
            _widen(unit)


def sum_in_fp32(tensor: Any) -> None:
    """For a fused layer's parameter: if FSDP has made it, the rest of its unit must follow."""
    grads.sum_in_fp32(tensor)
    follow()
    if tensor in _units and (unit := _units[tensor]()):
        _widen(unit)


def _before_backward(unit: Any, theirs: Callable[..., None], *args: Any, **named: Any) -> None:
    theirs(*args, **named)
    for shard, _, _ in torch_private.fsdp_parameters(unit):
        grads.drop_spent(shard)  # FSDP adds to it with no hook before
    widened = _widen(unit)
    for whole in widened if getattr(unit, "reduce_scatter_unused_params", False) else ():
        if whole.grad is None:  # else FSDP would make 16-bit zeros
            whole.grad = torch.zeros_like(whole, dtype=torch.float32)


def _widen(unit: Any) -> list[Any]:
    """A unit's gradients must have one dtype. Returns its gathered parameters if that is ours."""
    shards, wholes = [], []
    for shard, whole, stays_spread in torch_private.fsdp_parameters(unit):
        if not stays_spread:
            SHARDS_OF_PLAIN[shard] = None
        if whole is not None:
            GATHERED[whole], _units[whole] = shard, ref(unit)
        if shard.requires_grad and shard.dtype in grads.DTYPES:
            shards.append(shard)
            wholes += [] if whole is None else [whole]
    if any(map(_is_widened, shards)):
        _sum_in_fp32(shards)
        torch_private.fsdp_keeps_fp32(unit)
    if not any(map(grads.is_owned, shards)) and not any(map(_is_widened, shards + wholes)):
        return []
    _sum_in_fp32(wholes)
    return wholes


def _is_widened(tensor: Any) -> bool:
    return tensor.grad_dtype is torch.float32 and tensor.dtype is not torch.float32


def _sum_in_fp32(tensors: list[Any]) -> None:
    for tensor in tensors:
        if tensor.grad_dtype is not torch.float32:
            grads.sum_in_fp32(tensor)
