"""Has DistributedDataParallel reduce the fp32 gradients of 16-bit weights.

A wrapper may be built before our optimizer or after, and by a library, so each is noticed as it is
built, and looked at when it starts a training pass.
"""

import gc
from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn
from torch.futures import Future
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from cuaccum import torch_private
from cuaccum.torch import grads

_USE_COMM = "or do not wrap the model, and give the optimizer comm=cuaccum.dist.TorchCommunicator()"
_passes = count(1)


class Wrapper:
    """What is known of one that has run a training pass."""

    def __init__(self, ddp: Any) -> None:
        self.parameters = [p for p in torch_private.ddp_parameters(ddp) if p.requires_grad]
        self.ids, self.ranks = set(map(id, self.parameters)), ddp.process_group.size()
        self.reducer = id(ddp.reducer)
        self.narrow = [p for p in self.parameters if p.dtype in grads.DTYPES[:2]]  # not yet in fp32
        self.reducing_pass = 0  # a number for its latest pass, unless that was under `no_sync`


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


@torch_private.not_compiled  # type: ignore[untyped-decorator]
def before_forward(ddp: Any, _: object) -> None:
    """A pickled wrapper names this function, and the next."""
    if not torch.is_grad_enabled():
        return
    wrapper = _wrappers.get(ddp)
    if wrapper is None or wrapper.reducer != id(ddp.reducer):
        wrapper = _wrappers[ddp] = Wrapper(ddp)
    _widen(ddp, wrapper, rebuilds=not ddp.find_unused_parameters or ddp.static_graph)
    for parameter in wrapper.parameters if ddp.gradient_as_bucket_view else ():
        grads.drop_spent(parameter)  # which DDP may now move, and so make look assigned
    wrapper.reducing_pass = now() if ddp.require_backward_grad_sync else 0


@torch_private.not_compiled  # type: ignore[untyped-decorator]
def after_forward(ddp: Any, *_: object) -> None:
    """With no optimizer of ours, it may take a fused layer's first pass to ask for fp32."""
    if wrapper := _wrappers.get(ddp):
        _widen(ddp, wrapper, rebuilds=False)


def _widen(ddp: Any, wrapper: Wrapper, rebuilds: bool) -> None:
    """`rebuilds` is whether DDP's buckets can now be built again."""
    if not any(p.grad_dtype is torch.float32 for p in wrapper.narrow):
        return
    parameters = wrapper.parameters
    if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in ddp.modules()):
        _refuse("sparse gradients", "make the embeddings dense")
    if not all(p.dtype in grads.DTYPES for p in parameters):
        _refuse("float64 or complex parameters", "cast those to float32")
    if not rebuilds and (ddp.gradient_as_bucket_view or torch_private.ddp_has_hook(ddp)):
        _refuse(
            "gradient_as_bucket_view or a communication hook",
            "leave those or find_unused_parameters off, and build the optimizer before any pass",
        )
    for parameter in parameters:
        grads.sum_in_fp32(parameter)
    if not rebuilds:
        ddp.register_comm_hook(ddp.process_group, _average)
    torch_private.ddp_sums_in_fp32(ddp, rebuilds)
    wrapper.narrow = []


def _refuse(cause: str, advice: str) -> None:
    raise RuntimeError(
        f"DistributedDataParallel cannot reduce the float32 gradients of 16-bit weights with "
        f"{cause}: {advice}, {_USE_COMM}"
    )


def _average(group: Any, bucket: distributed.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    """DDP has filled a 16-bit copy of the bucket, and left this one unwritten."""
    buffer = bucket.buffer()
    for parameter, place in zip(bucket.parameters(), bucket.gradients(), strict=True):
        part = buffer.as_strided(parameter.shape, parameter.stride(), place.storage_offset())
        if parameter.grad is None:
            part.zero_()
        else:
            torch.div(parameter.grad.detach(), group.size(), out=part)
    work = distributed.all_reduce(buffer, group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def _notice(parent: nn.Module, name: str = "module", _: object = None) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel):
        parent.register_forward_pre_hook(before_forward)
        parent.register_forward_hook(after_forward)


register_module_module_registration_hook(_notice)
if (
    distributed.is_available() and distributed.is_initialized()
):  # some may be older than this import
    for each in gc.get_objects():
        if issubclass(type(each), DistributedDataParallel):
            _notice(each)
