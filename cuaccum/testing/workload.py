"""A linear layer's gradients at full size, to verify and then time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cuaccum.arrays import FLOAT32, FLOAT64, Array, Dtype
from cuaccum.backend import Backend, to_device
from cuaccum.grads.grouped import add_all
from cuaccum.grads.ops import linear_grad_add
from cuaccum.grads.products import Product, weight_shape
from cuaccum.tables import GradAdd
from cuaccum.testing.compare import expect, sum_tolerance
from cuaccum.testing.timing import Calls

LAYOUTS = ("in_out", "out_in")

# Columns of x and dy repeat after these many, so the host needs only a small product to know
# every element of a large one. As they are primes, a tile in the wrong place still shows.
_PERIODS = 251, 257
_MOST_COPIES = 32
_FEWEST_PRODUCTS = 8  # in a round, so that the events' own cost is small


class Shape(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    micro_batches: int = 1
    bias: bool = True

    def __str__(self) -> str:
        count = f"{self.micro_batches}x" if self.micro_batches > 1 else ""
        return f"{count}{self.rows}x{self.inputs}x{self.outputs}"

    def job(self, dtype: Dtype, layout: str) -> tuple[list[GradAdd], list[int]]:
        """With its numbers, on no memory: for asking which kernels serve this shape."""
        p, q = weight_shape(self.inputs, self.outputs, layout)
        term = tuple(n * dtype.itemsize for n in (p, 1, q, 1))
        job = GradAdd(p, q, (term,) * self.micro_batches, FLOAT32)
        return [job], [0, 0, 0, 0, *[self.rows, 0, 0] * self.micro_batches]


@dataclass
class Operands:
    xs: list[Array]
    dys: list[Array]
    dweight: Array
    dbias: Array | None
    layout: str


Prepare = Callable[[Operands], Callable[[], object]]  # gives the call that adds to them


def pinned(kernel: str, operands: Operands) -> Callable[[], object]:
    """A `Prepare`, once its first argument is bound."""
    xs, dys, dweight, dbias, layout = vars(operands).values()
    if len(xs) == 1:
        return partial(linear_grad_add, xs[0], dys[0], dweight, dbias, layout=layout, kernel=kernel)
    products = [Product(x, dy, dweight, dbias, layout) for x, dy in zip(xs, dys, strict=True)]
    return partial(add_all, products, kernel)


class Workload:
    """Random inputs, in enough copies that a round of calls finds none of them in `cache_bytes`."""

    def __init__(
        self, backend: Backend, shape: Shape, dtype: Dtype, layout: str, cache_bytes: int
    ) -> None:
        self._backend, self._shape, self._layout = backend, shape, layout
        rows, widths = shape.rows * shape.micro_batches, (shape.inputs, shape.outputs)
        rng = np.random.default_rng(0)
        self._x, self._dy = (
            rng.standard_normal((rows, min(width, period)), FLOAT32).astype(dtype)
            for width, period in zip(widths, _PERIODS, strict=True)
        )
        size = rows * sum(widths) * dtype.itemsize + shape.inputs * shape.outputs * 4
        # With one copy that outgrows the cache, a call would still find its last part there.
        self.copies = max(2, min(-(-3 * cache_bytes // size), _MOST_COPIES))

    def _repeated(self, host: Array, shape: tuple[int, ...]) -> Array:
        array = to_device(self._backend, np.ascontiguousarray(host).view(f"i{host.itemsize}"))
        for axis, length in enumerate(shape):
            places = to_device(self._backend, np.arange(length) % host.shape[axis])
            array = array.take(places, axis)
        return array.view(host.dtype)

    def _operands(self) -> Operands:
        rows, inputs, outputs, count, has_bias = self._shape
        x = self._repeated(self._x, (count * rows, inputs))
        dy = self._repeated(self._dy, (count * rows, outputs))
        xs, dys = ([whole[i * rows : (i + 1) * rows] for i in range(count)] for whole in (x, dy))
        xp = self._backend.xp
        dweight = xp.ones(weight_shape(inputs, outputs, self._layout), FLOAT32)
        dbias = xp.ones(outputs, FLOAT32) if has_bias else None
        return Operands(xs, dys, dweight, dbias, self._layout)

    def verified_calls(self, prepare: Prepare, slack: float = 0.0) -> Calls:
        """A round of calls, once the first has added the right values to every element.

        `slack` is a further tolerance, as a share of the largest value.
        """
        copies = [self._operands() for _ in range(self.copies)]
        calls = [prepare(operands) for operands in copies]
        calls[0]()
        x, dy = self._x.astype(FLOAT64), self._dy.astype(FLOAT64)
        sides = (x, dy) if self._layout == "in_out" else (dy, x)
        self._verify("dweight", copies[0].dweight, *sides, slack)
        if copies[0].dbias is not None:
            self._verify("dbias", copies[0].dbias, np.ones(len(dy)), dy, slack)
        return calls * -(-_FEWEST_PRODUCTS // (self.copies * self._shape.micro_batches))

    def _verify(self, what: str, got: Array, left: Array, right: Array, slack: float) -> None:
        want = 1 + left.T @ right
        tolerance = sum_tolerance(len(left), 1 + abs(left).T @ abs(right), FLOAT32)
        tolerance += slack * abs(want).max()
        want, tolerance = (self._repeated(a.astype(FLOAT32), got.shape) for a in (want, tolerance))
        if not (self._backend.xp.abs(got - want) <= tolerance).all():
            expect(what, *map(self._backend.download, (got, want, tolerance)))
