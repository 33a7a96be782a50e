"""Grad-add jobs in the form of grad_add_table.cuh, with blanks for their addresses and rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cuaccum.arrays import DTYPE_CODES, FLOAT32, FLOAT64, Dtype
from cuaccum.cuda.grad_add.recipe import Blank
from cuaccum.tables import OUTPUT_NUMBERS, TERM_NUMBERS, GradAdd

Operand = tuple[int, int, int]  # address, row stride, column stride; in bytes
Term = tuple[Operand, Operand, int]  # left, right, rows
Output = tuple[int, int, bool]  # address, dtype code, overwrite

NO_OPERAND: Operand = (0, 0, 0)
NO_OUTPUT: Output = (0, 0, False)

# What is added to a number, and then the bits that are kept, to leave all that a recipe depends on.
_EXACT, _ALIGNMENT = (0, -1), (0, 15)


@dataclass(slots=True)
class Job:
    """A `GradAdd` with no empty term. One without a matrix sums its right operands."""

    terms: list[Term]
    p: int
    q: int
    matrix: Output
    bias: Output
    bias_of_left: bool


@dataclass(slots=True)
class Work:
    """All that one call has to do: jobs with a matrix, and biases that come alone."""

    dtype: Dtype
    products: list[Job]
    biases: list[Job]


def rounding(dtype: Dtype, jobs: Sequence[GradAdd]) -> tuple[tuple[int, ...], ...]:
    """Addends and masks for the jobs' numbers. A lone term's rows round up to a kernel's step."""
    step = 32 if dtype.itemsize == 2 else 8
    lone = len(jobs) == 1 and [term[1::2] for term in jobs[0].terms] == [(dtype.itemsize,) * 2]
    term = [(step - 1, -step) if lone else _EXACT, _ALIGNMENT, _ALIGNMENT]
    pairs = [pair for job in jobs for pair in [_ALIGNMENT, _EXACT] * 2 + term * len(job.terms)]
    return tuple(zip(*pairs, strict=True))


def describe(dtype: Dtype, jobs: Sequence[GradAdd], numbers: Sequence[int]) -> Work:
    """It is the same for all numbers that round alike."""
    numbers = [(n + a) & mask for n, a, mask in zip(numbers, *rounding(dtype, jobs), strict=True)]

    def address(at: int) -> Blank:
        return Blank(16 + numbers[at], at)

    def output(at: int, stored: Dtype | None) -> Output:
        if stored is None or not (terms or numbers[at + 1]):
            return NO_OUTPUT
        return address(at), DTYPE_CODES[stored], bool(numbers[at + 1])

    work, end = Work(dtype, [], []), 0
    for p, q, strides, matrix, bias, bias_of_left in jobs:
        start, end = end, end + OUTPUT_NUMBERS + TERM_NUMBERS * len(strides)
        terms: list[Term] = [
            ((address(at + 1), a, b), (address(at + 2), c, d), Blank(numbers[at], at))
            for at, (a, b, c, d) in zip(range(start + OUTPUT_NUMBERS, end, TERM_NUMBERS), strides)  # noqa: B905
            if numbers[at]
        ]
        job = Job(terms, p, q, output(start, matrix), output(start + 2, bias), bias_of_left)
        if job.matrix[0]:
            work.products.append(job)
        elif job.bias[0]:
            work.biases.append(bias_alone(job))
    return work


def column_sums(operands: Iterable[tuple[Operand, int]], columns: int, target: Output) -> Job:
    """The job that adds the columns of some (operand, rows) to `target`."""
    terms = [(NO_OPERAND, operand, rows) for operand, rows in operands]
    return Job(terms, 1, columns, NO_OUTPUT, target, False)


def bias_alone(job: Job) -> Job:
    side, columns = (0, job.p) if job.bias_of_left else (1, job.q)
    return column_sums(((term[:2][side], term[2]) for term in job.terms), columns, job.bias)


def is_16_bit(output: Output) -> bool:
    return output[1] not in (DTYPE_CODES[FLOAT32], DTYPE_CODES[FLOAT64])
