"""The CUDA back end: builds and launches raw_kernels/ through CuPy."""

from functools import cache

from cuaccum.arrays import FLOAT32, Array, Dtype, shaped_like
from cuaccum.backend import Backend, Launch, Scalar, StepKernels
from cuaccum.cuda import grad_add, multi_tensor, scatter, tape_ops
from cuaccum.cuda.device import Gpu
from cuaccum.cuda.step import CudaStep
from cuaccum.rules import Rule
from cuaccum.tables import GradAdd, Span, StepArrays, Table, span_table


class CudaBackend(Gpu, tape_ops.TapeOps):
    def plan(self, dtype: Dtype, jobs: tuple[GradAdd, ...], kernel: str) -> Launch:
        return grad_add.Replay(self, dtype, jobs, kernel)

    def sum_at(self, start: int, like: Array) -> Array:
        cuda = self.xp.cuda
        memory = cuda.MemoryPointer(cuda.UnownedMemory(start, 4 * like.size, None, self.index), 0)
        return shaped_like(self.xp.ndarray((like.size,), FLOAT32, memory), like)

    def scatter_rows(
        self, table: Array, indexes: Array, rows: Array, overwrite: bool, skip: int = -1
    ) -> None:
        if overwrite:
            self.accumulate(span_table([Span(table, None)]))
        scatter.add_rows(self, table, indexes, rows, skip)

    def accumulate(self, spans: Table, scale: Scalar = 1.0) -> None:
        multi_tensor.accumulate(spans, scale)

    def copy_unless(self, spans: Table, veto: Array) -> None:
        multi_tensor.copy_unless(spans, veto)

    def fingerprint(self, spans: Table, stride: int, turn: Array, total: Array) -> None:
        multi_tensor.fingerprint(spans, stride, turn, total)

    def norm(self, spans: Table) -> Array:
        return multi_tensor.norm(self, spans)

    def unscale(self, spans: Table, loss_scale: Scalar) -> Array:
        return multi_tensor.unscale(self, spans, loss_scale)

    def cast(self, array: Array, dtype: Dtype) -> Array:
        return array.astype(dtype, copy=False)

    def step_kernels(self, rule: Rule, arrays: StepArrays) -> StepKernels:
        return CudaStep(self, rule, arrays)


@cache
def backend(device: int, torch: bool) -> Backend:
    return CudaBackend(device, torch)
