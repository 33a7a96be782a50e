"""What the adapter must know of torch's data-parallel wrappers."""

from weakref import ref

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

_USE_COMM = "Do not wrap the model: give the optimizer comm=cuaccum.dist.TorchCommunicator()"

# Each weight's wrapper is remembered, since a checkpoint's second forward runs outside DDP's.
_wrappers = WeakIdKeyDictionary()


def note_ddp(ddp: DistributedDataParallel, weight: Tensor) -> None:
    _wrappers[weight] = ref(ddp)
    if weight.itemsize == 2 and ddp.require_backward_grad_sync and torch.is_grad_enabled():
        raise RuntimeError(
            f"DistributedDataParallel cannot reduce the float32 gradient of a {weight.dtype} "
            f"weight. {_USE_COMM}"
        )


def refuse_deferral_under_ddp(weight: Tensor) -> None:
    if weight in _wrappers and _wrappers[weight]() is not None:
        raise RuntimeError(
            "DistributedDataParallel reduces during backward, so it would miss deferred gradients. "
            + _USE_COMM
        )
