"""The values on a tape, and how each collects its gradient."""

from typing import Any

from cuaccum.arrays import FLOAT32, Array
from cuaccum.backend import Backend
from cuaccum.grads.parameter import Parameter


class Variable:
    """An op's result or a watched array: `data`, and after `backward` a watched one's `grad`."""

    def __init__(self, data: Array, node: "Node") -> None:
        self.data, self.node = data, node

    @property
    def grad(self) -> Array | None:
        """In the shape and dtype of `data`. None unless it is watched and `backward` reached it."""
        return self.node.grad

    def __float__(self) -> float:
        return float(self.data)

    def __repr__(self) -> str:
        return f"Variable(shape={self.data.shape}, {self.data.dtype})"


class Node:
    """Where a value's gradient collects. It does not hold the value, which can go when unused."""

    def __init__(self, tape: object, dtype: Any, needed: bool, leaf: Parameter | None = None):
        self.tape, self.dtype, self.needed, self.leaf = tape, dtype, needed, leaf
        self.watched = False
        self.grad: Array | None = None

    def add(self, backend: Backend, grad: Array) -> None:
        if self.leaf:
            self.leaf.accumulate(grad)
        elif self.needed:
            total = grad
            if self.grad is not None:
                total = backend.cast(self.grad, FLOAT32) + backend.cast(grad, FLOAT32)
            self.grad = backend.cast(total, self.dtype)
            if self.watched and self.grad is grad:  # other nodes may have been given it too
                self.grad = grad.copy()
