"""What the adapter must know of torch's data-parallel wrappers."""

from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_USE_COMM = "Do not wrap the model: give the optimizer comm=cuaccum.dist.TorchCommunicator()"

# Remembered, since a checkpoint's second forward runs outside DDP's.
_wrappers: WeakKeyDictionary[nn.Module, ref[DistributedDataParallel]] = WeakKeyDictionary()


def note_ddp(ddp: DistributedDataParallel, module: nn.Module, weight: Tensor) -> None:
    _wrappers[module] = ref(ddp)
    if weight.itemsize == 2 and ddp.require_backward_grad_sync and torch.is_grad_enabled():
        raise RuntimeError(
            f"DistributedDataParallel cannot reduce the float32 gradient of a {weight.dtype} "
            f"weight. {_USE_COMM}"
        )


def refuse_deferral_under_ddp(module: nn.Module) -> None:
    if module in _wrappers and _wrappers[module]() is not None:
        raise RuntimeError(
            "DistributedDataParallel reduces during backward, so it would miss deferred gradients. "
            + _USE_COMM
        )
