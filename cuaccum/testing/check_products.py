"""Checks a grad-add kernel. Like every check, it yields each case's name before it runs it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuaccum.arrays import FLOAT64, Array, Dtype, sum_dtype
from cuaccum.backend import Backend
from cuaccum.grads.grouped import add_all
from cuaccum.grads.products import Product
from cuaccum.testing.compare import Fenced, WrongResult, expect, finfo, sum_tolerance
from cuaccum.testing.workload import LAYOUTS


class Layer(NamedTuple):
    """Micro-batches that share a weight and a bias."""

    rows: tuple[int, ...]
    inputs: int
    outputs: int
    weight: bool = True
    bias: bool = True
    sliced: bool = False  # the inputs' rows have gaps, and are not aligned
    narrow: bool = False  # the accumulators have the inputs' dtype


def _cases(multiprocessors: int, kernel: str, dtype: Dtype) -> dict[str, list[Layer]]:
    cases = {
        "whole tiles": [Layer((64,), 128, 256)],
        # Enough rows to go round every ring of stages.
        "ragged edges": [Layer((333,), 136, 72)],
        "an odd number of tiles": [Layer((9,), 264, 8)],
        "no bias": [Layer((9,), 24, 264, bias=False)],
        "unaligned inputs": [Layer((21,), 36, 20, sliced=True)],
        "rows split among blocks": [Layer((1100,), 16, 24)],
        "more tiles than multiprocessors": [Layer((72,), 8, 256 * (2 * multiprocessors + 1))],
        "no rows": [Layer((0,), 8, 16)],
        "frozen weight": [Layer((70,), 8, 41, weight=False)],
        "grouped": [Layer((70, 0, 1, 40), 40, 24), Layer((5,), 8, 136), Layer((0,), 8, 8)],
    }
    if not kernel.startswith("wgmma"):  # they need fp32 accumulators with aligned rows
        cases["odd sizes"] = [Layer((19,), 37, 11)]
        if dtype.itemsize == 2:
            cases["16-bit accumulators"] = [Layer((33,), 24, 40, narrow=True)]
    return cases


class _Sum:
    """An accumulator on the device, and what it should hold after it gets leftᵀ·right."""

    def __init__(
        self, backend: Backend, left: Array, right: Array, dtype: Dtype, overwrite: bool
    ) -> None:
        added, magnitude = left.T @ right, abs(left).T @ abs(right)
        start = np.random.default_rng(1).standard_normal(added.shape).astype(dtype)
        self.fenced = Fenced(backend, np.full_like(start, np.nan) if overwrite else start)
        kept = 0.0 if overwrite else start.astype(FLOAT64)
        self.want = kept + added
        self.tolerance = sum_tolerance(len(left), magnitude + abs(kept), sum_dtype(dtype))
        if dtype.itemsize == 2:  # one rounding
            limits = finfo(dtype)
            self.tolerance += float(limits.eps) / 2 * np.maximum(abs(self.want), float(limits.tiny))

    def verify(self, what: str) -> bytes:
        got = self.fenced.read(what)
        expect(what, got, self.want, self.tolerance)
        return bytes(got.tobytes())


def _operand(backend: Backend, host: Array, sliced: bool) -> Array:
    if not sliced:
        return Fenced(backend, host).array
    wider = np.full((len(host), host.shape[1] + 3), np.nan, host.dtype)
    wider[:, 1:-2] = host
    return Fenced(backend, wider).array[:, 1:-2]


def _trial(
    backend: Backend, kernel: str, dtype: Dtype, layers: list[Layer], layout: str, overwrite: bool
) -> list[bytes]:
    """Run the layers in one call and verify them. Returns the results' bits."""
    rng = np.random.default_rng(0)
    products, sums = [], []
    for layer in layers:
        x, dy = (
            rng.standard_normal((sum(layer.rows), width)).astype(dtype)
            for width in (layer.inputs, layer.outputs)
        )
        wide_x, wide_dy = x.astype(FLOAT64), dy.astype(FLOAT64)
        stored = dtype if layer.narrow else sum_dtype(dtype)
        dweight = dbias = None
        if layer.weight:
            sides = (wide_x, wide_dy) if layout == "in_out" else (wide_dy, wide_x)
            sums.append(("dweight", _Sum(backend, *sides, stored, overwrite)))
            dweight = sums[-1][1].fenced.array
        if layer.bias:
            sums.append(("dbias", _Sum(backend, np.ones(len(dy)), wide_dy, stored, overwrite)))
            dbias = sums[-1][1].fenced.array
        cuts = np.cumsum(layer.rows)[:-1]
        for parts in zip(np.split(x, cuts), np.split(dy, cuts), strict=True):
            x_part, dy_part = (_operand(backend, part, layer.sliced) for part in parts)
            products.append(Product(x_part, dy_part, dweight, dbias, layout, not layer.narrow))
    add_all(products, kernel, overwrite)
    return [total.verify(name) for name, total in sums]


def grad_add(backend: Backend, kernel: str, dtype: Dtype) -> Iterator[str]:
    cases = _cases(getattr(backend, "multiprocessors", 1), kernel, dtype)
    for name, layers in cases.items():
        for layout in LAYOUTS:
            for overwrite in False, True:
                yield f"{name}, {layout}, {'overwrite' if overwrite else 'add'}"
                bits = _trial(backend, kernel, dtype, layers, layout, overwrite)
        yield f"{name}, again"
        if _trial(backend, kernel, dtype, layers, layout, overwrite) != bits:
            raise WrongResult("the same call gave other bits")
