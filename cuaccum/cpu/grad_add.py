"""Grad-add on the CPU: what surrounds the fp32 kernel in gemm.py, and fp64."""

from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from cuaccum.arrays import FLOAT32, FLOAT64, Array, Dtype, address
from cuaccum.backend import Backend, Launch
from cuaccum.cpu.convert import cast, convert
from cuaccum.cpu.gemm import Gemm
from cuaccum.signals import SignalsHeld
from cuaccum.tables import OUTPUT_NUMBERS, TERM_NUMBERS, GradAdd

_FP64_BLOCK = 1 << 20  # elements in the temporary product


def plan(backend: Backend, dtype: Dtype, jobs: tuple[GradAdd, ...]) -> Launch:
    launches = [_plan_job(backend, dtype, job) for job in jobs]
    starts = [0, *accumulate(OUTPUT_NUMBERS + TERM_NUMBERS * len(job.terms) for job in jobs)]

    def launch_all(stream: None, numbers: Sequence[int]) -> None:
        for i, launch in enumerate(launches):
            launch(stream, numbers[starts[i] : starts[i + 1]])

    return launches[0] if len(jobs) == 1 else launch_all


def _plan_job(backend: Backend, dtype: Dtype, job: GradAdd) -> Launch:
    dense = all(dtype.itemsize in term[:2] and dtype.itemsize in term[2:] for term in job.terms)
    direct = dense and dtype != FLOAT64 and (job.bias is None or job.bias == FLOAT32)

    def through_arrays(stream: None, numbers: Sequence[int]) -> None:
        with SignalsHeld():
            _through_arrays(backend, dtype, job, stream, numbers)

    return Gemm(backend, dtype, job, through_arrays).launch if direct else through_arrays


def array_at(start: int, dtype: Dtype, shape: tuple[int, ...], *strides: int) -> Array:
    layout = {"shape": shape, "strides": strides or None, "typestr": f"|V{dtype.itemsize}"}
    memory = SimpleNamespace(__array_interface__={**layout, "data": (start, False), "version": 3})
    return np.asarray(memory).view(dtype)


def _through_arrays(
    backend: Backend, dtype: Dtype, job: GradAdd, stream: None, numbers: Sequence[int]
) -> None:
    """What the kernel cannot take as it is."""
    sides = zip(job.terms, *[iter(numbers[OUTPUT_NUMBERS:])] * TERM_NUMBERS, strict=True)
    terms = [
        (
            array_at(left, dtype, (count, job.p), *term[:2]),
            array_at(right, dtype, (count, job.q), *term[2:]),
        )
        for term, count, left, right in sides
        if count
    ]
    length = job.p if job.bias_of_left else job.q
    matrix = None if job.matrix is None else array_at(numbers[0], job.matrix, (job.p, job.q))
    bias = None if job.bias is None else array_at(numbers[2], job.bias, (length,))
    if not terms or dtype == FLOAT64:
        for out, overwrite in (matrix, numbers[1]), (bias, numbers[3]):
            if out is not None and overwrite:
                out.fill(0)
        for left, right in terms:
            _add_fp64(left, right, matrix, bias, job.bias_of_left)
        return
    terms = [(_with_dense_axis(left), _with_dense_axis(right)) for left, right in terms]
    wide = None if bias is None else cast(bias, FLOAT32)
    outputs = *numbers[:2], 0 if wide is None else address(wide), numbers[3]
    inputs = (n for left, right in terms for n in (len(left), address(left), address(right)))
    job = job._replace(terms=tuple(a.strides + b.strides for a, b in terms))
    Gemm(backend, dtype, job, None).launch(stream, (*outputs, *inputs))
    if wide is not None and bias is not None and wide is not bias:
        convert(bias, wide)


def _with_dense_axis(operand: Array) -> Array:
    return operand if operand.itemsize in operand.strides else operand.copy()


@np.errstate(all="ignore")
def _add_fp64(
    left: Array,
    right: Array,
    matrix: Array | None,
    bias: Array | None,
    bias_of_left: bool,
) -> None:
    if bias is not None:
        bias += (left if bias_of_left else right).sum(axis=0)
    if matrix is not None:
        height = max(1, _FP64_BLOCK // right.shape[1])
        for top in range(0, len(matrix), height):
            matrix[top : top + height] += left[:, top : top + height].T @ right
