"""A small reverse-mode autograd tape. Each op has its derivative beside its forward rule.

Ops compute in fp32 and round their result to their input's dtype. A gradient has the dtype of its
value, as in other frameworks, except that Parameters' gradients go straight into fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cuaccum.arguments import Arguments, as_fp32, expect_shape, number
from cuaccum.arrays import FLOAT32, FLOAT64, FLOATS, INTEGERS, Array
from cuaccum.backend import Backend
from cuaccum.grads.deferred import WeightGradStore
from cuaccum.grads.parameter import Parameter
from cuaccum.grads.products import Product, as_rows, weight_shape
from cuaccum.grads.sums import Sums
from cuaccum.variable import Node, Variable


class Tape:
    """Records ops, then runs their derivatives once, last first.

    An op's `x` is an fp16, bf16 or fp32 array, a Parameter, or an earlier op's result. Arrays must
    not change until `backward` has run.
    """

    def __init__(self) -> None:
        self._token = object()  # nodes name their tape by this, so there is no reference cycle
        self._records: list[tuple[Node, Callable[[Array], None]]] = []
        self._stores: list[WeightGradStore] = []  # holds one during a split backward
        self._backend: Backend | None = None
        self._weights: list[tuple[Parameter, Sums, int]] = []  # and their step counts
        self._finished = False

    def _call(self) -> Arguments:
        if self._finished:
            raise RuntimeError(
                "this tape has run backward already: record the next pass on a new one"
            )
        call = Arguments()
        if self._backend:
            call.place("the tape", self._backend.index, self._backend.torch)
        return call

    @contextmanager
    def _running(self, call: Arguments) -> Iterator[Backend]:
        # An overflow is no mistake here: it is how a loss scaler finds its scale.
        with call.running() as backend, np.errstate(all="ignore"):
            yield backend
        self._backend = backend

    def _input(self, call: Arguments, name: str, x: Any) -> tuple[Array, Node]:
        if isinstance(x, Variable):
            if x.node.tape is not self._token:
                raise ValueError(f"{name} is from another tape: pass its .data, or watch that")
            return x.data, x.node
        if isinstance(x, Parameter):
            data = self._weight(call, name, x, ndim=None)
            return data, Node(self._token, data.dtype, x.requires_grad, x)
        data = call.read(name, x, (*FLOATS, FLOAT64))
        return data, Node(self._token, data.dtype, needed=False)

    def _weight(self, call: Arguments, name: str, parameter: Any, ndim: int | None = 1) -> Array:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"{name} must be a Parameter, not {type(parameter).__name__}")
        array, sums = call.join(name, parameter.view), parameter.sums
        if ndim not in (None, array.ndim):
            raise ValueError(f"{name} has shape {array.shape}, but must be {ndim}-D")
        self._weights.append((parameter, sums, sums.steps))
        return array

    def _record(self, data: Array, needed: bool, derive: Callable[[Array], None]) -> Variable:
        node = Node(self._token, data.dtype, needed)
        if needed:
            self._records.append((node, derive))
        return Variable(data, node)

    def watch(self, array: Any) -> Variable:
        """Use `array` as an input whose `.grad`, of its shape and dtype, `backward` will set."""
        call = self._call()
        data = call.read("array", array)
        node = Node(self._token, data.dtype, needed=True)
        node.watched = True
        with self._running(call):
            return Variable(data, node)

    def backward(
        self,
        output: Variable,
        scale: Any = 1.0,
        store: WeightGradStore | None = None,
        *,
        grad: Any = None,
    ) -> None:
        """Add the gradients of `scale * output` to the Parameters' `main_grad`s.

        `output` is a 0-d loss, or has any shape if `grad` gives its gradient. `scale` is a number
        or a device scalar. With a `store`, linear layers put their weight and bias gradients there.
        """
        call = self._call()
        if not isinstance(output, Variable):
            raise TypeError(f"output must be the result of an op, not {type(output).__name__}")
        if not isinstance(store, WeightGradStore | None):
            raise TypeError(f"store must be a WeightGradStore or None, not {type(store).__name__}")
        data, node = self._input(call, "output", output)
        scale = call.scalar("scale", scale)
        if grad is not None:
            grad = call.read("grad", grad, (*FLOATS, FLOAT64))
            expect_shape("grad", grad, data.shape, "like output")
        elif data.ndim:
            raise ValueError(f"output has shape {data.shape}: give a 0-d loss, or its grad=")
        for parameter, sums, steps in self._weights:
            if sums.steps != steps and parameter.requires_grad:
                raise RuntimeError(f"{parameter} has been through a step since the forward pass")
        self._finished = True
        self._stores += [] if store is None else [store]
        with self._running(call) as backend:
            start = backend.xp.ones((), FLOAT32) if grad is None else backend.cast(grad, FLOAT32)
            node.add(backend, start * as_fp32(backend, scale))
            while self._records:
                node, derive = self._records.pop()
                dy, node.grad = node.grad, None
                if dy is not None:
                    derive(dy)
        self._stores.clear()

    def linear(
        self, x: Any, weight: Parameter, bias: Parameter | None = None, *, layout: str = "in_out"
    ) -> Variable:
        """`x @ weight + bias`, [..., in] to [..., out] in the weight's dtype, to which `x` is cast.

        `weight` is [in, out], or [out, in] with `layout="out_in"`.
        """
        call, stores = self._call(), self._stores
        x, node = self._input(call, "x", x)
        w = self._weight(call, "weight", weight, ndim=2)
        inputs, outputs = weight_shape(w.shape[0], w.shape[1], layout)
        w = w if layout == "in_out" else w.T
        expect_shape("x", x, (*x.shape[:-1], inputs), f"for this weight and layout={layout!r}")
        b = None if bias is None else self._weight(call, "bias", bias)
        if b is not None:
            expect_shape("bias", b, (outputs,), "for this weight")
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)

        def derive(dy: Array) -> None:
            if node.needed:
                wide = bool(node.leaf) or node.grad is not None or node.dtype != w.dtype
                node.add(backend, _matmul(backend, dy, w.T, None, wide))
            if stores:
                stores[0].put(x, dy, weight, bias, layout=layout, copy=False)
            elif trains:
                Product(x, dy, weight, bias, layout).add()

        with self._running(call) as backend:
            x = backend.cast(x, w.dtype)
            y = _matmul(backend, x, w, b, wide=b is not None and b.dtype != w.dtype)
            return self._record(backend.cast(y, w.dtype), node.needed or trains, derive)

    def embedding(self, indexes: Any, weight: Parameter) -> Variable:
        """The rows of `weight` [count, width] at integer `indexes` [...], as [..., width]."""
        call = self._call()
        indexes = call.read("indexes", indexes, INTEGERS)
        table = self._weight(call, "weight", weight, ndim=2)

        def derive(dy: Array) -> None:
            if weight.requires_grad:
                rows = backend.xp.ascontiguousarray(as_rows(backend.cast(dy, FLOAT32)))
                total, empty = weight.sums.open(weight.index, backend)
                backend.scatter_rows(total, positions, rows, empty)
                weight.sums.commit(weight.index)

        with self._running(call) as backend:
            positions = _positions(backend, "indexes", indexes, len(table))
            y = table[positions].reshape(*indexes.shape, table.shape[1])
            return self._record(y, weight.requires_grad, derive)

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
        given = {name: p for name, p in (("weight", weight), ("bias", bias)) if p is not None}
        for name, parameter in given.items():
            expect_shape(
                name, self._weight(call, name, parameter), x.shape[-1:], "like x's last axis"
            )

        def derive(dy: Array) -> None:
            dy = backend.cast(dy, FLOAT32)
            if weight and weight.requires_grad:
                weight.accumulate(as_rows(dy * normal).sum(axis=0))
            if bias and bias.requires_grad:
                bias.accumulate(as_rows(dy).sum(axis=0))
            if node.needed:
                d = dy * gain if weight else dy
                d = d - _row_mean(d)
                d -= normal * _row_mean(d * normal)
                d *= inverse_deviation
                node.add(backend, d)

        with self._running(call) as backend:
            wide = backend.cast(x, FLOAT32)
            y = normal = wide - _row_mean(wide)
            inverse_deviation = 1 / backend.xp.sqrt(_row_mean(normal * normal) + eps)
            normal *= inverse_deviation
            if weight:
                gain = backend.cast(weight.view.array, FLOAT32)
                y = y * gain
            if bias:
                y = y + backend.cast(bias.view.array, FLOAT32)
            needed = node.needed or any(p.requires_grad for p in given.values())
            return self._record(backend.cast(y, x.dtype), needed, derive)

    def _activation(
        self, x: Any, rule: Callable[[Backend, Array], tuple[Array, Callable[[Array], Array]]]
    ) -> Variable:
        """`rule` gives the fp32 result, and a function from its gradient to the input's."""
        call = self._call()
        x, node = self._input(call, "x", x)
        with self._running(call) as backend:
            y, chain = rule(backend, backend.cast(x, FLOAT32))
            return self._record(
                backend.cast(y, x.dtype),
                node.needed,
                lambda dy: node.add(backend, chain(backend.cast(dy, FLOAT32))),
            )

    def relu(self, x: Any) -> Variable:
        """`max(x, 0)`, in the shape and dtype of `x`."""

        def rule(backend: Backend, x: Array) -> Any:
            off = x <= 0
            return backend.xp.maximum(x, 0), lambda dy: backend.xp.where(off, np.float32(0), dy)

        return self._activation(x, rule)

    def gelu(self, x: Any) -> Variable:
        """`x·Φ(x)` with the exact normal distribution function, in the shape and dtype of `x`."""

        def rule(backend: Backend, x: Array) -> Any:
            cdf, slope = backend.normal_distribution(x)
            slope *= x
            slope += cdf
            return x * cdf, lambda dy: dy * slope

        return self._activation(x, rule)

    def tanh(self, x: Any) -> Variable:
        """The hyperbolic tangent, in the shape and dtype of `x`."""

        def rule(backend: Backend, x: Array) -> Any:
            y = backend.xp.tanh(x)
            return y, lambda dy: dy * (1 - y * y)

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
            y = backend.cast(a, FLOAT32) + backend.cast(b, FLOAT32)
            y = backend.cast(y, a.dtype if a.dtype == b.dtype else FLOAT32)
            return self._record(y, a_node.needed or b_node.needed, derive)

    def reshape(self, x: Any, shape: int | Sequence[int]) -> Variable:
        """`x` in another shape, of which one length may be -1."""
        call = self._call()
        x, node = self._input(call, "x", x)
        before = x.shape
        with self._running(call) as backend:
            y = x.reshape(shape)
            return self._record(y, node.needed, lambda dy: node.add(backend, dy.reshape(before)))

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
            xp, z = backend.xp, as_rows(backend.cast(logits, FLOAT32))
            chosen = xp.arange(len(z)), _positions(backend, "labels", labels, shape[-1])
            z = z - z.max(axis=1, keepdims=True)
            log_p = z - xp.log(xp.exp(z).sum(axis=1, keepdims=True))
            return self._record(backend.cast(-log_p[chosen].mean(), FLOAT32), node.needed, derive)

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
            return self._record(loss, node.needed or target_node.needed, derive)


def _matmul(backend: Backend, x: Array, w: Array, bias: Array | None, wide: bool) -> Array:
    """`x @ w + bias`, as a grad-add whose rows are the inputs. It is summed in fp32, and rounded
    once to the dtype of `w` unless `wide`.
    """
    rows = as_rows(x)
    y = backend.empty((len(rows), w.shape[1]), FLOAT32 if wide else w.dtype)
    if bias is not None:
        y[...] = bias
    Product(rows.T, w, y, None, "in_out", multi_precision=False).add(set_matrix=bias is None)
    return y.reshape(*x.shape[:-1], w.shape[1])


def _row_mean(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True) / x.shape[-1]


def _positions(backend: Backend, name: str, values: Array, limit: int) -> Array:
    """A flat int64 copy. The range check waits for a GPU, so a captured graph goes without it."""
    if values.size and not backend.capturing():
        low, high = int(values.min()), int(values.max())
        if low < 0 or high >= limit:
            raise ValueError(
                f"{name} holds {low if low < 0 else high}, but must be in [0, {limit})"
            )
    return values.astype(np.int64, order="C").reshape(-1)
