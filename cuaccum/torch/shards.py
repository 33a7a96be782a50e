"""DTensors: an optimizer steps each rank's part, and sums only the norms over their mesh."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, distributed

from cuaccum.arrays import FLOAT64
from cuaccum.backend import Backend, to_device
from cuaccum.dist.topology import Mesh
from cuaccum.dist.torch import TorchCommunicator
from cuaccum.torch_private import local

_communicators: WeakKeyDictionary[Any, TorchCommunicator] = WeakKeyDictionary()


def is_spread(tensor: object) -> bool:
    return local(tensor) is not tensor


def is_placed_like(tensor: Any, value: Any) -> bool:
    return not is_spread(tensor) or getattr(value, "placements", None) == tensor.placements


def part_like(tensor: Any, value: Any) -> Any:
    """The inverse. It is collective if `value` is a DTensor with other placements."""
    if not is_spread(tensor) or not isinstance(value, Tensor):
        return value
    if value.shape != tensor.shape:
        raise ValueError(
            f"a value for a DTensor of shape {tuple(tensor.shape)} has shape {tuple(value.shape)}: "
            "pass a DTensor, or the whole value"
        )
    layout, value = (tensor.device_mesh, tensor.placements), value.detach()
    if not is_spread(value):
        return local(distributed.tensor.distribute_tensor(value, *layout, src_data_rank=None))
    if not is_placed_like(tensor, value):
        value = value.redistribute(*layout)
    part = local(value)
    return part.wait() if hasattr(part, "wait") else part


def mesh_of(tensors: Sequence[Any], backend: Backend) -> Mesh | None:
    """Not collective, as the parameters may move on some ranks alone."""
    groups: dict[frozenset[int], Any] = {}
    for mesh in dict.fromkeys(tensor.device_mesh for tensor in tensors if is_spread(tensor)):
        for group in mesh.get_all_groups():
            groups.setdefault(frozenset(distributed.get_process_group_ranks(group)), group)
    if not groups:
        return None
    groups = {ranks: g for ranks, g in groups.items() if not any(ranks < other for other in groups)}
    # The first axis is the one along which HSDP replicates. Summed last, it keeps its copies alike.
    axes = list(reversed(groups.values()))
    terms = math.prod(map(len, groups))
    apart = sum(len(ranks) - 1 for ranks in groups) == len(frozenset().union(*groups)) - 1
    if apart and terms == distributed.get_world_size() and len(axes) > 1:
        axes = [distributed.group.WORLD]
    for group in axes:
        if group not in _communicators:
            _communicators[group] = TorchCommunicator(group)
        _communicators[group].check(backend.index, FLOAT64)
    shares = [_distinct_parts(tensor) / terms for tensor in tensors]
    column = to_device(backend, np.array(shares, FLOAT64)[:, None])
    return Mesh([_communicators[group] for group in axes], shares, column)


def _distinct_parts(tensor: Any) -> int:
    if not is_spread(tensor):
        return 1
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            "a parameter with a Partial placement cannot be optimized: redistribute it"
        )
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())
