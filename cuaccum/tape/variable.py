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
            add_to_sum(backend, self.leaf, grad)
        elif self.needed:
            if self.grad is None:
                self.grad = backend.cast(grad, self.dtype)
            else:
                self.grad = backend.add(self.grad, grad, self.dtype)
            if self.watched and self.grad is grad:  # other nodes may have been given it too
                self.grad = grad.copy()


def add_to_sum(backend: Backend, parameter: Parameter, grad: Array) -> None:
    """`accumulate`, for a backward pass, which holds the locks and has made `grad` itself."""
    if parameter.requires_grad:
        total, empty = parameter.sums.open(parameter.index, backend)
        if empty:
            total[...] = grad
        else:
            total += backend.cast(grad, FLOAT32)
        parameter.sums.commit(parameter.index)
