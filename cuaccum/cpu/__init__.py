"""The CPU back end: the same operations as the CUDA one, in Numba."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from cuaccum.arrays import CPU, FLOAT32, Array, Dtype, address, shaped_like
from cuaccum.backend import Backend, Launch, Scalar, StepKernels
from cuaccum.cpu import convert, grad_add, multi_tensor, scatter, tape_kernels, threads
from cuaccum.cpu.step import CpuStep
from cuaccum.rules import Rule
from cuaccum.tables import GradAdd, Span, StepArrays, Table, span_table

_ALIGNMENT = 128


class CpuBackend(tape_kernels.TapeOps):
    xp: Any = np
    index = CPU

    def __init__(self, torch: bool) -> None:
        self.torch = torch
        self.name = f"CPU, {threads.thread_count()} thread{'s' * (threads.thread_count() > 1)}"

    def activated(self) -> AbstractContextManager[object]:
        return threads.on_torchs_threads() if self.torch else nullcontext()

    # Work on the CPU is done when its call returns, so there is nothing to order or to hold.
    def stream(self) -> None: ...

    def new_stream(self) -> None: ...

    def using(self, stream: None) -> AbstractContextManager[object]:
        return self.activated()

    def follow(self, stream: None) -> None: ...

    def record(self, stream: None) -> None: ...

    def wait(self, event: None) -> None: ...

    def keep_until_done(self, owner: object) -> None: ...

    def guard(self, owner: object) -> None: ...

    def capturing(self) -> bool:
        return False

    def empty(self, shape: int | tuple[int, ...], dtype: Dtype) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Dtype) -> Array:
        # Aligned, so that no vector access to an optimizer's state straddles two cache lines.
        size = (shape if isinstance(shape, int) else math.prod(shape)) * dtype.itemsize
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        return memory[-address(memory) % _ALIGNMENT :][:size].view(dtype).reshape(shape)

    def mailbox(self, cells: int) -> Array:
        return np.zeros(cells, np.int64)

    def upload(self, target: Array, host: Array) -> None:
        target[...] = host.reshape(target.shape)

    def download(self, array: Array) -> Array:
        return array.copy()

    def plan(self, dtype: Dtype, jobs: tuple[GradAdd, ...], kernel: str) -> Launch:
        if kernel != "auto":
            raise ValueError(f"kernel must be 'auto' for arrays on the CPU, not {kernel!r}")
        return grad_add.plan(self, dtype, jobs)

    def sum_at(self, start: int, like: Array) -> Array:
        return shaped_like(grad_add.array_at(start, FLOAT32, (like.size,)), like)

    def scatter_rows(
        self, table: Array, indexes: Array, rows: Array, overwrite: bool, skip: int = -1
    ) -> None:
        if overwrite:
            self.accumulate(span_table([Span(table, None)]))
        scatter.add_rows(table, indexes, rows, skip)

    def accumulate(self, spans: Table, scale: Scalar = 1.0) -> None:
        multi_tensor.accumulate(spans, float(scale))

    def copy_unless(self, spans: Table, veto: Array) -> None:
        if not veto[0]:
            multi_tensor.accumulate(spans, 1.0)

    def fingerprint(self, spans: Table, stride: int, turn: Array, total: Array) -> None:
        total[...] = multi_tensor.fingerprint(spans, stride, int(turn[0]))

    def norm(self, spans: Table) -> Array:
        return multi_tensor.norm(spans)

    def unscale(self, spans: Table, loss_scale: Scalar) -> Array:
        return multi_tensor.unscale(spans, float(loss_scale))

    def cast(self, array: Array, dtype: Dtype) -> Array:
        return convert.cast(np.asarray(array), dtype)

    def step_kernels(self, rule: Rule, arrays: StepArrays) -> StepKernels:
        return CpuStep(rule, arrays)


@cache
def backend(device: int, torch: bool) -> Backend:
    return CpuBackend(torch)
