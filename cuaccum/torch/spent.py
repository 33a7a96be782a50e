"""Hooks for the start of a backward pass: above all, to drop gradients that were left readable."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

from cuaccum import torch_private
from cuaccum.torch_private import local

KEY = "cuaccum"  # of our entry among a tensor's hooks


class Cause(Enum):
    STEPPED = 1  # a further step does not use them either
    LOADED = 2
    INSPECTED = 3  # by a GradScaler, which may skip the step: they go if they are not finite


def _hook(tensor: Tensor, hook: object) -> None:
    if (hooks := torch_private.tensor_hooks(tensor)) is not None:
        hooks[KEY] = hook
    elif tensor.requires_grad:
        torch_private.set_tensor_hooks(tensor, {KEY: hook})


class Alarm:
    """Calls a method once, when a backward pass first reaches any of the tensors."""

    __torch_unserializable__ = True

    def __init__(self, method: Callable[[], None], tensors: Sequence[Tensor]) -> None:
        self._method = WeakMethod(method)
        for tensor in tensors:
            _hook(tensor, self)
        self._hooks = [hooks for hooks in map(torch_private.tensor_hooks, tensors) if hooks]

    def cancel(self) -> None:
        for hooks in self._hooks:
            if hooks.get(KEY) is self:
                del hooks[KEY]

    def __call__(self, _: object = None) -> None:
        self.cancel()
        if method := self._method():
            method()


class Spent:
    """One optimizer's. Each of its tensors has this as a hook until they are dropped or released.

    A gradient that is assigned or written to meanwhile is the caller's again, and stays.
    """

    __torch_unserializable__ = True  # so that pickling a tensor leaves it out in silence

    def __init__(self, observers: Sequence[Any], lock: Any, cause: Cause) -> None:
        self._observers, self._lock, self.cause = observers, lock, cause
        # A reference to a home would make it look kept.
        self._marks = [
            (o, None if grad is o.home else grad, _version(grad), _address(grad))
            for o in observers
            if (grad := o.tensor.grad) is not None
        ]
        for observer in observers:
            observer.spent = self
            _hook(observer.tensor, self)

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
            and _version(grad) == version
            and (_address(grad) == address or _was_converted(o, grad))
        ]

    @torch_private.not_compiled  # type: ignore[untyped-decorator]
    def __call__(self, _: object = None) -> None:
        """Drop them."""
        with self._lock:
            tensors = self._overflowed() if self.cause is Cause.INSPECTED else self.unchanged()
            taken = torch_private.in_compiled_autograd()  # which has them already, and will add
            in_backward = torch_private.this_pass() >= 0
            for tensor in tensors:
                stays = in_backward and _is_in_a_buffer(tensor.grad)
                if taken or stays:
                    tensor.grad.zero_()  # type: ignore[union-attr]
                if not stays:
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


def _is_in_a_buffer(grad: Any) -> bool:
    """After `.grad.data = flat[...]` no write to `flat` is counted, yet its owner goes on."""
    is_plain = type(grad) is Tensor and grad.layout is torch.strided
    return is_plain and grad.untyped_storage().nbytes() > grad.nbytes


def _was_converted(observer: Any, grad: Tensor) -> bool:
    """`Module.to` gives the weight new memory too, unless it has that dtype already."""
    return grad.dtype is not torch.float32 or local(observer.tensor).data_ptr() != observer.address


def _version(grad: Tensor) -> int:
    return torch_private.version(grad) + torch_private.version(local(grad))


def _address(grad: Tensor) -> int:
    return local(grad).data_ptr() if grad.layout is torch.strided else 0
