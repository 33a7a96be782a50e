"""Sending fused layers' weight gradients to a store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from cuaccum.arguments import flag
from cuaccum.grads.deferred import WeightGradStore
from cuaccum.torch import ddp, fsdp, stock


class Deferral(NamedTuple):
    store: WeightGradStore
    copy: bool | None

    def refuse_if_reduced(self, weight: torch.Tensor) -> None:
        if (wrapped := ddp.wrapper_of(weight)) or weight in fsdp.GATHERED:
            raise RuntimeError(
                f"{'DistributedDataParallel' if wrapped else 'FSDP'} reduces during backward, so "
                "it would miss deferred gradients. Do not wrap the model: give the optimizer "
                "comm=cuaccum.dist.TorchCommunicator()"
            )


class _PerThread(threading.local):
    deferral: Deferral | None = None


this_thread = _PerThread()


@contextmanager
def deferred(store: WeightGradStore, *, copy: bool | None = None) -> Iterator[None]:
    """In this thread's backward passes, fused layers `put` their weight gradients in `store`.

    The caller flushes. A gradient reaches `.grad` when the store pops or drains it, so do that
    before clipping or stepping. `copy` is as for `store.put`.
    """
    if not isinstance(store, WeightGradStore):
        raise TypeError(f"store must be a WeightGradStore, not {type(store).__name__}")
    stock.stores.add(store)
    fsdp.follow()
    outer = this_thread.deferral
    this_thread.deferral = Deferral(store, copy if copy is None else flag("copy", copy))
    try:
        # Else a GPU's backward runs on another thread. torch's own thread-local objects would
        # follow it there, but storing one crashes torch 2.10 and 2.11.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        this_thread.deferral = outer
