"""Stops one of torch's own optimizers where our gradients would make its step wrong."""

from functools import cache
from typing import Any
from weakref import WeakSet

from torch.optim.optimizer import register_optimizer_step_pre_hook

from cuaccum import torch_private
from cuaccum.grads.deferred import WeightGradStore

stores: WeakSet[WeightGradStore] = WeakSet()  # those that fused layers have deferred to


@cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)


@torch_private.not_compiled  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, *_: object) -> None:
    if hasattr(optimizer, "lend"):  # ours, or built on ours
        return
    waiting = {
        id(observer.tensor)  # type: ignore[attr-defined]
        for store in list(stores)
        for parameter in store.waiting()
        if (observer := parameter.sums.observers[parameter.index])
    }
    for group in optimizer.param_groups:
        for tensor in group["params"] if waiting or group.get("fused") else ():
            if id(tensor) in waiting:
                raise RuntimeError(
                    f"cannot step while a gradient of a parameter of shape {tuple(tensor.shape)} "
                    "waits in a WeightGradStore: drain() or clear() the store first"
                )
            grad = tensor.grad
            if group.get("fused") and grad is not None and grad.dtype is not tensor.dtype:
                raise RuntimeError(
                    f"torch's {type(optimizer).__name__} with fused=True would read the "
                    f"{grad.dtype} gradient of a {tensor.dtype} weight as another dtype: use its "
                    "namesake in cuaccum.torch"
                )
