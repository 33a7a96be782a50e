"""The tape's own ops, each with its derivative beside its forward rule.

Ops compute in fp32 and round their result to their input's dtype. A gradient has the dtype of its
value, as in other frameworks, except that Parameters' gradients go straight into fp32. The caller
can write to any result's `data`, so derivatives read no result, and inputs only through `_keep`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuaccum import arrays
from cuaccum.arguments import expect_shape, number
from cuaccum.arrays import FLOAT32, INTEGERS, Array, address
from cuaccum.backend import Backend
from cuaccum.grads.parameter import Parameter
from cuaccum.grads.products import Product, as_rows, launch_for, row_strides, weight_shape
from cuaccum.tables import GradAdd
from cuaccum.tape.recorder import Recorder
from cuaccum.tape.variable import Variable, add_to_sum


class Tape(Recorder):
    """Records ops, then runs their derivatives once, last first.

    An op's `x` is an fp16, bf16 or fp32 array, a Parameter, or an earlier op's result. `backward`
    uses the values that an op's inputs and weights had at its call, or raises. For that the tape
    copies those that it will read again, unless they cannot change or torch counts their changes.
    `copy=True` always copies, and `copy=False` is a promise to change none of them.
    """

    def linear(
        self, x: Any, weight: Parameter, bias: Parameter | None = None, *, layout: str = "in_out"
    ) -> Variable:
        """`x @ weight + bias`, [..., in] to [..., out] in the weight's dtype, to which `x` is cast.

        `weight` is [in, out], or [out, in] with `layout="out_in"`.
        """
        call, stores, given = self._call(), self._stores, x
        x, node = self._input(call, "x", x)
        w = self._weight(call, "weight", weight, ndim=2)
        inputs, outputs = weight_shape(w.shape[0], w.shape[1], layout)
        expect_shape("x", x, (*x.shape[:-1], inputs), f"for this weight and layout={layout!r}")
        b = None if bias is None else self._weight(call, "bias", bias)
        if b is not None:
            expect_shape("bias", b, (outputs,), "for this weight")
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)

        def derive(dy: Array) -> None:
            if node.needed:
                wide = bool(node.leaf) or node.grad is not None or node.dtype != w.dtype
                transposed = _oriented(arrays.view("weight", kept_weight).array, layout).T
                node.add(backend, _matmul(backend, dy, transposed, None, wide))
            if trains and stores:
                stores[0].put(kept_x, dy, weight, bias, layout=layout, copy=False)
            elif trains:
                Product(kept_x, dy, weight, bias, layout).add()

        with self._running(call) as backend:
            rows = backend.cast(x, w.dtype)
            if trains:
                kept_x = self._keep(backend, "x", given, x) if rows is x else rows
            if node.needed:
                kept_weight = self._keep(backend, "weight", weight, w)
            wide = b is not None and b.dtype != w.dtype
            y = backend.cast(_matmul(backend, rows, _oriented(w, layout), b, wide), w.dtype)
            return self._record(y, derive, [node], trains)

    def embedding(self, indexes: Any, weight: Parameter) -> Variable:
        """The rows of `weight` [count, width] at integer `indexes` [...], as [..., width]."""
        call = self._call()
        indexes = call.read("indexes", indexes, INTEGERS)
        table = self._weight(call, "weight", weight, ndim=2)

        def derive(dy: Array) -> None:
            if weight.requires_grad:
                rows = backend.xp.ascontiguousarray(spoil(as_rows(backend.cast(dy, FLOAT32))))
                total, empty = weight.sums.open(weight.index, backend)
                backend.scatter_rows(total, positions, rows, empty)
                weight.sums.commit(weight.index)

        with self._running(call) as backend:
            positions, spoil = _positions(backend, "indexes", indexes, len(table))
            y = spoil(table.take(positions, axis=0)).reshape(*indexes.shape, table.shape[1])
            return self._record(y, derive, [], weight.requires_grad)

    def layer_norm(
        self,
        x: Any,
        weight: Parameter | None = None,
        bias: Parameter | None = None,
        eps: float = 1e-5,
    ) -> Variable:
        """Normalise the last axis of `x` [..., n], scale by `weight` [n] and add `bias` [n]."""
        call, eps = self._call(), number("eps", eps, "[0, inf)")
        x, node = self._input(call, "x", x)
        if not x.ndim or not x.shape[-1]:
            raise ValueError(f"x has shape {x.shape}, but needs a last axis with elements")
        vectors = []
        for name, parameter in ("weight", weight), ("bias", bias):
            vectors.append(None if parameter is None else self._weight(call, name, parameter))
            if parameter is not None:
                expect_shape(name, parameter.view.array, x.shape[-1:], "like x's last axis")

        def derive(dy: Array) -> None:
            dx, *sums = chain(as_rows(dy))
            for parameter, grad in zip((weight, bias), sums, strict=True):
                if parameter:
                    add_to_sum(backend, parameter, grad)
            if node.needed:
                node.add(backend, dx.reshape(dy.shape))

        with self._running(call) as backend:
            y, chain = backend.layer_norm(as_rows(x), vectors[0], vectors[1], eps)
            trains = any(p and p.requires_grad for p in (weight, bias))
            return self._record(backend.cast(y, x.dtype).reshape(x.shape), derive, [node], trains)

    def _activation(
        self, x: Any, rule: Callable[[Backend, Array], tuple[Array, Callable[[Array], Array]]]
    ) -> Variable:
        """`rule` gives the result, and a function from its gradient to the input's."""
        call = self._call()
        x, node = self._input(call, "x", x)
        with self._running(call) as backend:
            y, chain = rule(backend, x)
            y = backend.cast(y, x.dtype)
            return self._record(y, lambda dy: node.add(backend, chain(dy)), [node])

    def relu(self, x: Any) -> Variable:
        """`max(x, 0)`, in the shape and dtype of `x`."""

        def rule(backend: Backend, x: Array) -> Any:
            x, where = backend.cast(x, FLOAT32), backend.xp.where
            off, y = x <= 0, backend.xp.maximum(x, 0)
            return y, lambda dy: where(off, np.float32(0), backend.cast(dy, FLOAT32))

        return self._activation(x, rule)

    def gelu(self, x: Any) -> Variable:
        """`x·Φ(x)` with the exact normal distribution function, in the shape and dtype of `x`."""
        return self._activation(x, lambda backend, x: backend.gelu(x))

    def tanh(self, x: Any) -> Variable:
        """The hyperbolic tangent, in the shape and dtype of `x`."""

        def rule(backend: Backend, x: Array) -> Any:
            y = backend.xp.tanh(backend.cast(x, FLOAT32))
            slope = 1 - y * y
            return y, lambda dy: backend.cast(dy, FLOAT32) * slope

        return self._activation(x, rule)

    def add(self, a: Any, b: Any) -> Variable:
        """`a + b` with broadcasting, in their dtype if they share one and otherwise in fp32."""
        call = self._call()
        (a, a_node), (b, b_node) = self._input(call, "a", a), self._input(call, "b", b)
        terms = (a.shape, a_node), (b.shape, b_node)
        if any(
            m != n and 1 not in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)
        ):
            raise ValueError(f"a and b have shapes {a.shape} and {b.shape}, which do not broadcast")

        def derive(dy: Array) -> None:
            for shape, node in terms:
                if node.needed:
                    padded = (1,) * (dy.ndim - len(shape)) + shape
                    axes = tuple(i for i, n in enumerate(padded) if n != dy.shape[i])
                    part = backend.cast(dy, FLOAT32).sum(axis=axes) if axes else dy
                    node.add(backend, part.reshape(shape))

        with self._running(call) as backend:
            y = backend.add(a, b, a.dtype if a.dtype == b.dtype else FLOAT32)
            return self._record(y, derive, [a_node, b_node])

    def reshape(self, x: Any, shape: int | Sequence[int]) -> Variable:
        """`x` in another shape, of which one length may be -1."""
        call = self._call()
        x, node = self._input(call, "x", x)
        before = x.shape
        with self._running(call) as backend:
            y = self._own(backend, x).reshape(shape)
            return self._record(y, lambda dy: node.add(backend, dy.reshape(before)), [node])

    def cross_entropy(self, logits: Any, labels: Any) -> Variable:
        """The mean loss of `logits` [..., classes] for integer `labels` [...], as 0-d fp32."""
        call = self._call()
        logits, node = self._input(call, "logits", logits)
        labels, shape = call.read("labels", labels, INTEGERS), logits.shape
        if not logits.ndim or not logits.size:
            raise ValueError(f"logits has shape {shape}, but must be [..., classes] and not empty")
        expect_shape("labels", labels, shape[:-1], f"for logits of shape {shape}")

        def derive(dloss: Array) -> None:
            error = backend.xp.exp(log_p)
            error[chosen] -= 1
            node.add(backend, (error * (dloss / len(error))).reshape(shape))

        with self._running(call) as backend:
            positions, spoil = _positions(backend, "labels", labels, shape[-1])
            xp, z = backend.xp, spoil(as_rows(backend.cast(logits, FLOAT32)))
            chosen = xp.arange(len(z)), positions
            z = z - z.max(axis=1, keepdims=True)
            log_p = z - xp.log(xp.exp(z).sum(axis=1, keepdims=True))
            return self._record(backend.cast(-log_p[chosen].mean(), FLOAT32), derive, [node])

    def mse(self, prediction: Any, target: Any) -> Variable:
        """The mean squared difference of two values of one shape, as 0-d fp32."""
        call = self._call()
        prediction, node = self._input(call, "prediction", prediction)
        target, target_node = self._input(call, "target", target)
        expect_shape("target", target, prediction.shape, "like prediction")
        if not target.size:
            raise ValueError(f"prediction has shape {target.shape}, and so no mean")

        def derive(dloss: Array) -> None:
            slope = error * (2 * dloss / error.size)
            for side, sign in (node, 1), (target_node, -1):
                if side.needed:
                    side.add(backend, sign * slope)

        with self._running(call) as backend:
            error = backend.cast(prediction, FLOAT32) - backend.cast(target, FLOAT32)
            loss = backend.cast((error * error).mean(), FLOAT32)
            return self._record(loss, derive, [node, target_node])


def _oriented(weight: Array, layout: str) -> Array:
    """As [in, out]."""
    return weight if layout == "in_out" else weight.T


def _matmul(backend: Backend, x: Array, w: Array, bias: Array | None, wide: bool) -> Array:
    """`x @ w + bias`, as a grad-add whose rows are the inputs. It is summed in fp32, and rounded
    once to the dtype of `w` unless `wide`.
    """
    rows = as_rows(x)
    y = backend.empty((len(rows), w.shape[1]), FLOAT32 if wide else w.dtype)
    if bias is not None:
        y[...] = bias
    if y.size:  # the op has checked its arrays, and `y` is new
        job = GradAdd(len(y), w.shape[1], (row_strides(rows.T) + row_strides(w),), y.dtype)
        numbers = address(y), bias is None, 0, False, len(w), address(rows), address(w)
        launch_for(backend, w.dtype, (job,), "auto")(backend.stream(), numbers)
    return y.reshape(*x.shape[:-1], w.shape[1])


def _positions(
    backend: Backend, name: str, values: Array, limit: int
) -> tuple[Array, Callable[[Array], Array]]:
    """A flat int64 copy in [0, limit), and a function to put the rows that go with it through.

    The range check waits for a GPU, which a graph cannot. There the function turns the row of a
    bad value into NaN, so that the loss shows it and the step is skipped.
    """
    xp, positions = backend.xp, values.astype(np.int64, order="C").reshape(-1)
    if backend.capturing():
        good = (positions >= 0) & (positions < limit)
        factors = xp.where(good, np.float32(1), np.float32("nan"))[:, None]
        return positions * good, lambda rows: backend.cast(rows * factors, rows.dtype)
    if values.size:
        low, high = int(values.min()), int(values.max())
        if low < 0 or high >= limit:
            raise ValueError(
                f"{name} holds {low if low < 0 else high}, but must be in [0, {limit})"
            )
    return positions, lambda rows: rows
