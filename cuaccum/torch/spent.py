"""Gradients that stay readable, but that the next backward pass drops before it adds."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from cuaccum import torch_private

KEY = "cuaccum"  # of our entry among a tensor's hooks


class Cause(Enum):
    STEPPED = 1  # a further step does not use them either
    LOADED = 2
    INSPECTED = 3  # by a GradScaler, which may skip the step: they go if they are not finite


class Spent:
    """One optimizer's. Each of its tensors has this as a hook until they are dropped or released.

    A gradient that is assigned or written to meanwhile is the caller's again, and stays.
    """

    __torch_unserializable__ = True  # so that pickling a tensor leaves it out in silence

    def __init__(self, observers: Sequence[Any], lock: Any, cause: Cause) -> None:
        self._observers, self._lock, self.cause = observers, lock, cause
        # A reference to a home would make it look kept.
        self._marks = [
            (o, None if grad is o.home else grad, torch_private.version(grad), _address(grad))
            for o in observers
            if (grad := o.tensor.grad) is not None
        ]
        for observer in observers:
            observer.spent, tensor = self, observer.tensor
            if (hooks := torch_private.tensor_hooks(tensor)) is not None:
                hooks[KEY] = self
            elif tensor.requires_grad:
                torch_private.set_tensor_hooks(tensor, {KEY: self})

    @property
    def count(self) -> int:
        return len(self._marks)

    def unchanged(self) -> list[Tensor]:
        """The tensors whose gradients are as they were, as far as torch can tell."""
        return [
            o.tensor
            for o, stray, version, address in self._marks
            if (grad := o.tensor.grad) is (o.home if stray is None else stray)
            and grad is not None
            and torch_private.version(grad) == version
            # `Module.to` gives both new memory.
            and (_address(grad) == address or o.tensor.data_ptr() != o.address)
        ]

    def __call__(self, _: object = None) -> None:
        """Drop them."""
        with self._lock:
            tensors = self._overflowed() if self.cause is Cause.INSPECTED else self.unchanged()
            for tensor in tensors:
                tensor.grad = None
            self.release()

    def _overflowed(self) -> list[Tensor]:
        tensors = [o.tensor for o, *_ in self._marks if o.tensor.grad is not None]
        values = (t.grad.coalesce().values() if t.grad.is_sparse else t.grad for t in tensors)
        return [] if all(torch.isfinite(grad).all() for grad in values) else tensors

    def release(self) -> None:
        """Leave them as ordinary gradients."""
        self._marks = []
        for observer in self._observers:
            if observer.spent is self:
                if hooks := torch_private.tensor_hooks(observer.tensor):
                    hooks.pop(KEY, None)
                observer.spent = None
        self._observers = ()


def _address(grad: Tensor) -> int:
    return grad.data_ptr() if grad.layout is torch.strided else 0
