"""Has DistributedDataParallel reduce the fp32 gradients of 16-bit weights.

A wrapper may be built before our optimizer or after, and by a library, so each is looked at when it
runs a training pass.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn
from torch.futures import Future

from cuaccum import torch_private
from cuaccum.torch import grads

_USE_COMM = "or do not wrap the model, and give the optimizer comm=cuaccum.dist.TorchCommunicator()"
_EITHER = "turn one of them off"
_passes = count(1)


class Wrapper:
    """What is known of one that has run a training pass."""

    def __init__(self, ddp: Any) -> None:
        self.parameters = [p for p in torch_private.ddp_parameters(ddp) if p.requires_grad]
        self.ids, self.ranks = set(map(id, self.parameters)), ddp.process_group.size()
        self.reducer = id(ddp.reducer)
        self.narrow = [p for p in self.parameters if p.dtype in grads.DTYPES[:2]]  # not yet in fp32
        self.reducing_pass = 0  # a number for its latest pass, unless that was under `no_sync`
        self.averages = False  # through our hook
        self.held: list[grads.Grad] = []  # by a window, and free to move during a forward pass


_wrappers: WeakKeyDictionary[nn.Module, Wrapper] = WeakKeyDictionary()


def wrapper_of(tensor: Tensor) -> Wrapper | None:
    found = [wrapper for wrapper in list(_wrappers.values()) if id(tensor) in wrapper.ids]
    return max(found, key=lambda wrapper: wrapper.reducing_pass, default=None)


def now() -> int:
    return next(_passes)


def averaged(tensors: Sequence[Tensor], ranks: int, since: int) -> list[bool]:
    """Whether DDP has averaged each one's gradient over so many ranks, `since` a moment."""
    wrappers = [w for w in list(_wrappers.values()) if w.ranks == ranks and w.reducing_pass > since]
    return [any(id(tensor) in wrapper.ids for wrapper in wrappers) for tensor in tensors]


def _before_forward(ddp: Any) -> None:
    """DDP may move a spent gradient, and so make it look assigned, or send one that it finds."""
    for parameter in torch_private.ddp_delayed(ddp) if torch.is_grad_enabled() else ():
        grads.drop_spent(parameter)
    looks = ddp.gradient_as_bucket_view or ddp.find_unused_parameters or ddp.static_graph
    if looks and torch.is_grad_enabled() and (wrapper := _wrappers.get(ddp)):
        for parameter in wrapper.parameters:
            grads.drop_spent(parameter)
        found = map(grads.find, wrapper.parameters if ddp.gradient_as_bucket_view else ())
        wrapper.held = [o for p in found if p and (o := grads.observer_of(p)).held is not None]
        for observer in wrapper.held:
            observer.notice(observer.tensor.grad)


def _after_forward(ddp: Any) -> None:
    """By now, each fused layer has asked for its fp32 gradient."""
    if torch.is_grad_enabled():
        wrapper = _wrappers.get(ddp)
        if wrapper is None or wrapper.reducer != id(ddp.reducer):
            wrapper = _wrappers[ddp] = Wrapper(ddp)
        _widen(ddp, wrapper)
        if wrapper.averages and not torch_private.ddp_divides_by_all(ddp):
            _refuse("find_unused_parameters and divide_by_initial_world_size=False", _EITHER)
        while wrapper.held:
            wrapper.held.pop().hold()
        wrapper.reducing_pass = now() if ddp.require_backward_grad_sync else 0


def _widen(ddp: Any, wrapper: Wrapper) -> None:
    if not any(p.grad_dtype is torch.float32 for p in wrapper.narrow):
        return
    parameters = wrapper.parameters
    rebuilds = not ddp.find_unused_parameters or ddp.static_graph  # else DDP keeps its buckets
    if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in ddp.modules()):
        _refuse("sparse gradients", "make the embeddings dense")
    if not all(p.dtype in grads.DTYPES for p in parameters):
        _refuse("float64 or complex parameters", "cast those to float32")
    if not rebuilds and (ddp.gradient_as_bucket_view or torch_private.ddp_hooks(ddp)):
        _refuse(
            "find_unused_parameters and also gradient_as_bucket_view or a communication hook",
            _EITHER,
        )
    for parameter in parameters:
        grads.sum_in_fp32(parameter)
    if not rebuilds:
        ddp.register_comm_hook(ddp.process_group, _average)
        torch_private.ddp_hooks(ddp).pop()  # only a record, which copies must not inherit
        wrapper.averages = True
    torch_private.ddp_sums_in_fp32(ddp, rebuilds)
    wrapper.narrow = []


def _refuse(cause: str, advice: str) -> None:
    raise RuntimeError(
        f"DistributedDataParallel cannot reduce the float32 gradients of 16-bit weights with "
        f"{cause}: {advice}, {_USE_COMM}"
    )


def _average(group: Any, bucket: distributed.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    """DDP has filled a 16-bit copy of the bucket, and left this one unwritten."""
    buffer, has_joined = bucket.buffer(), torch_private.this_pass() < 0  # and so has no batch
    for parameter, place in zip(bucket.parameters(), bucket.gradients(), strict=True):
        part = buffer.as_strided(parameter.shape, parameter.stride(), place.storage_offset())
        if parameter.grad is None or has_joined:
            part.zero_()
        else:
            torch.div(parameter.grad.detach(), group.size(), out=part)
    work = distributed.all_reduce(buffer, group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


torch_private.around_ddp_forward(_before_forward, _after_forward)
