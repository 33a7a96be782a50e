"""Pieces: runs of a tensor's elements in its memory order, and copying between two orders."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cuaccum.arrays import BFLOAT16, FLOAT16, FLOAT32, Array

DTYPE_NAMES = {FLOAT16: "F16", BFLOAT16: "BF16", FLOAT32: "F32"}  # as safetensors has them
DTYPE_NAMES |= {np.dtype("i2"): "I16", np.dtype("i1"): "I8", np.dtype("u1"): "U8"}
PIECE_ELEMENTS = 1 << 21  # the most that is converted or copied at a time


def piece_name(key: str | int, field: str, start: int) -> str:
    return f"{key}:{field}:{start}"


def copy_name(field: str, rank: int) -> str:
    """Of a field that each rank has for itself."""
    return f"{field}@{rank}"


def steps(run: range) -> Iterator[range]:
    return (run[low : low + PIECE_ELEMENTS] for low in range(0, len(run), PIECE_ELEMENTS))


def same_order(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return [a for a in first if shape[a] > 1] == [a for a in second if shape[a] > 1]


class Box(NamedTuple):
    """A view of `tensor[corner[0] : corner[0] + values.shape[0], ...]`."""

    corner: list[int]
    values: Array


def boxes(run: Array, start: int, shape: Sequence[int], order: Sequence[int]) -> Iterator[Box]:
    """A run that begins at element `start`, as at most two boxes for each axis."""
    lengths = [shape[axis] for axis in order]
    strides = [math.prod(lengths[i + 1 :]) for i in range(len(lengths))]
    back = tuple(order.index(axis) for axis in range(len(order)))
    while run.size:
        corner = [start // stride % n for stride, n in zip(strides, lengths, strict=True)]
        i = next(i for i, s in enumerate(strides) if start % s == 0 and s <= run.size)
        rows = min(run.size // strides[i], lengths[i] - corner[i])
        size = rows * strides[i]
        values = run[:size].reshape((*[1] * i, rows, *lengths[i + 1 :]))
        yield Box([corner[axis] for axis in back], values.transpose(back))
        run, start = run[size:], start + size


def copy_overlap(target: Box, source: Box) -> None:
    into, out_of = [], []
    for axis, (here, there) in enumerate(zip(target.corner, source.corner, strict=True)):
        low = max(here, there)
        high = min(here + target.values.shape[axis], there + source.values.shape[axis])
        if low >= high:
            return
        into.append(slice(low - here, high - here))
        out_of.append(slice(low - there, high - there))
    target.values[tuple(into)] = source.values[tuple(out_of)]
