"""Grad-add jobs with known answers, laid out among NaNs that show any stray read or write."""

import importlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from cuaccum.arrays import BFLOAT16, FLOAT32, FLOAT64
from cuaccum.grads.products import row_strides
from cuaccum.tables import GradAdd

# Each pinned kernel, on a simulator that has what it needs.
SIMT = pytest.param("simt")
MMA = pytest.param("mma")
WGMMA = pytest.param("wgmma", marks=pytest.mark.sim(arch=90))
WGMMA_PAIR = pytest.param("wgmma_pair", marks=pytest.mark.sim(arch=90))
CUBLAS = pytest.param("cublas", marks=pytest.mark.sim(cublas=True))
OURS = [SIMT, MMA, WGMMA]
WITH_PAIR = [*OURS, WGMMA_PAIR]

LAYOUTS = ("dense", "padded", "shifted", "transposed", "spaced", "reversed", "broadcast")
MARGIN = 64  # elements of NaN on either side of an accumulator


def module(name=""):
    """Looked up on each use, because every simulator imports the CUDA back end afresh."""
    return importlib.import_module(f"cuaccum.cuda.{name}".rstrip("."))


def backend():
    return module().backend(0, False)


@dataclass
class Job:
    """A GradAdd and its numbers, as arrays."""

    terms: list
    matrix: object
    bias: object = None
    bias_of_left: bool = False
    overwrite_matrix: bool = False
    overwrite_bias: bool = False


def described(jobs):
    """The dtype, the GradAdds and the numbers."""
    found, numbers = [], []
    for job in jobs:
        terms, of_left = job.terms, job.bias_of_left
        matrix, bias = (a if a is not None and a.size else None for a in (job.matrix, job.bias))
        if matrix is None and of_left:
            terms, of_left = [(right, left) for left, right in terms], False
        strides = tuple(row_strides(left) + row_strides(right) for left, right in terms)
        dtypes = (None if a is None else a.dtype for a in (matrix, bias))
        found.append(GradAdd(*(side.shape[1] for side in terms[0]), strides, *dtypes, of_left))
        for output, overwrite in (matrix, job.overwrite_matrix), (bias, job.overwrite_bias):
            numbers += 0 if output is None else output.data.ptr, overwrite
        for left, right in terms:
            numbers += left.shape[0], left.data.ptr, right.data.ptr
    return jobs[0].terms[0][0].dtype, tuple(found), numbers


def work_of(jobs):
    return module("grad_add").describe(*described(jobs))


def candidates(jobs):
    return module("grad_add").candidates(backend(), work_of(jobs))


def launch(jobs, kernel):
    dtype, found, numbers = described(jobs)
    backend().plan(dtype, found, kernel)(backend().stream(), numbers)


def place(gpu, values, layout):
    """`values` on the device in one of LAYOUTS, and what they then are."""
    rows, columns = values.shape
    if layout == "dense" or not values.size:
        return gpu.array(values), values
    if layout == "transposed":
        return gpu.array(np.ascontiguousarray(values.T)).T, values
    if layout == "broadcast":
        first = values[:1]
        on_device = gpu.xp.broadcast_to(gpu.array(first), values.shape)
        return on_device, np.broadcast_to(first, values.shape)
    width, window = {
        "padded": (-(-columns // 8) * 8 + 16, np.s_[1:-1, 8 : 8 + columns]),
        "shifted": (columns + 3, np.s_[1:-1, 1 : 1 + columns]),
        "spaced": (2 * columns, np.s_[1:-1, ::2]),
        "reversed": (columns, np.s_[-2:0:-1, ::-1]),
    }[layout]
    whole = np.full((rows + 2, width), np.nan, values.dtype)
    whole[window] = values
    return gpu.array(whole)[window], values


@dataclass
class Accumulator:
    whole: object
    array: object
    start: int
    want: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def of(cls, gpu, rng, dtype, added, magnitude, rows, overwrite, shift):
        old = rng.standard_normal(added.shape).astype(dtype)
        whole, start = np.full(added.size + 2 * MARGIN, np.nan, dtype), MARGIN + shift
        if overwrite:
            old[...] = 0
        else:
            whole[start : start + added.size] = old.ravel()
        whole = gpu.array(whole)
        want = old.astype(np.float64) + added
        # The worst case of a running sum, half a last place a row, which broadcast rows approach.
        # Tensor cores truncate instead, but lose only a few last places for every 16 rows.
        last_place = np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32).eps
        tolerance = (4 + rows / 2) * last_place * (magnitude + abs(old.astype(np.float64)))
        if dtype.itemsize == 2:  # and one rounding
            info = ml_dtypes.finfo(dtype)
            tolerance += float(info.eps) / 2 * np.maximum(abs(want), float(info.tiny))
        array = whole[start : start + added.size].reshape(added.shape)
        return cls(whole, array, start, want, tolerance)

    def check(self, gpu):
        whole = gpu.host(self.whole).astype(np.float64)
        end = self.start + self.want.size
        assert np.isnan(whole[: self.start]).all(), "wrote before the accumulator"
        assert np.isnan(whole[end:]).all(), "wrote after the accumulator"
        got = whole[self.start : end].reshape(self.want.shape)
        wrong = np.argwhere(~(abs(got - self.want) <= self.tolerance))
        assert not len(wrong), (
            f"{len(wrong)} of {got.size} wrong, first {wrong[0]}: "
            f"{got[tuple(wrong[0])]} for {self.want[tuple(wrong[0])]}"
        )


class Case:
    """A job of random terms. `bias` is "left", "right" or None; `shift` misaligns the outputs."""

    def __init__(
        self, gpu, p, q, rows, dtype=BFLOAT16, *, bias="right", matrix=True, narrow=False,
        layouts=("dense", "dense"), overwrite=(False, False), shift=0, seed=0,
    ):  # fmt: skip
        self.gpu = gpu
        rng = np.random.default_rng([seed, p, q, *rows])
        terms, lefts, rights = [], [], []
        for count in rows:
            left, on_left = place(gpu, rng.standard_normal((count, p)).astype(dtype), layouts[0])
            right, on_right = place(gpu, rng.standard_normal((count, q)).astype(dtype), layouts[1])
            terms.append((left, right))
            lefts.append(on_left.astype(np.float64))
            rights.append(on_right.astype(np.float64))
        left, right = np.concatenate(lefts), np.concatenate(rights)
        stored = dtype if narrow or dtype == FLOAT64 else FLOAT32

        def accumulator(added, magnitude, overwrite):
            return Accumulator.of(gpu, rng, stored, added, magnitude, sum(rows), overwrite, shift)

        self.matrix = self.bias = None
        if matrix:
            self.matrix = accumulator(left.T @ right, abs(left).T @ abs(right), overwrite[0])
        if bias:
            side = left if bias == "left" else right
            self.bias = accumulator(side.sum(0), abs(side).sum(0), overwrite[1])
        self.outputs = [output for output in (self.matrix, self.bias) if output]
        arrays = [output and output.array for output in (self.matrix, self.bias)]
        self.job = Job(terms, *arrays, bias == "left", *overwrite)

    def check(self):
        for output in self.outputs:
            output.check(self.gpu)

    def bits(self):
        return [self.gpu.host(output.whole).tobytes() for output in self.outputs]


def queue(gpu, kernel, jobs):
    """Skips only on a real card that lacks the kernel, whatever the shapes."""
    if gpu.name == "cuda" and kernel != "auto":
        plain = Case(gpu, 8, 8, [8], jobs[0].terms[0][0].dtype)
        if kernel not in candidates([plain.job]):
            pytest.skip(f"this card or installation has no {kernel}")
    launch(jobs, kernel)


def run_and_check(gpu, kernel, *cases):
    queue(gpu, kernel, [case.job for case in cases])
    for case in cases:
        case.check()
