"""A linear layer's gradient products: checked once for each form, and then run by address."""

import threading
from collections.abc import Hashable
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

from cuaccum import arrays
from cuaccum.arguments import Arguments, Extent, expect_shape, refuse_overlaps
from cuaccum.arrays import FLOAT32, FLOAT64, FLOATS, Array, Dtype, sum_dtype
from cuaccum.backend import Backend, Launch, Stream
from cuaccum.grads.parameter import Parameter, check_accumulator, tear
from cuaccum.grads.sums import Sums
from cuaccum.outlines import READERS
from cuaccum.tables import GradAdd

Names: TypeAlias = tuple[str, str, str, str]  # the caller's, for x, dy and the two accumulators
Output: TypeAlias = tuple[Array, Dtype]  # an array of its shape and axis order, and its dtype

_NAMES = "x", "dy", "weight", "bias"
MOST_PLANS = 1024
PLANS: dict[Hashable, "Plan"] = {}
READERS[Parameter] = Parameter.outline


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.sums = Sums()  # stands in for the owner that plain arrays lack


_this_thread = _PerThread()


def weight_shape(inputs: int, outputs: int, layout: str) -> tuple[int, int]:
    if layout not in ("in_out", "out_in"):
        raise ValueError(f"layout must be 'in_out' or 'out_in', not {layout!r}")
    return (inputs, outputs) if layout == "in_out" else (outputs, inputs)


def as_rows(array: Array) -> Array:
    """[..., n] as [rows, n]."""
    return array if array.ndim == 2 else array.reshape(prod(array.shape[:-1]), array.shape[-1])


@lru_cache(MOST_PLANS)
def launch_for(backend: Backend, dtype: Dtype, jobs: tuple[GradAdd, ...], kernel: str) -> Launch:
    return backend.plan(dtype, jobs, kernel)


def row_strides(matrix: Array) -> tuple[int, int]:
    """In bytes. Where the stride of an axis of length 1 is arbitrary, one that kernels take."""
    columns, size = matrix.shape[1], matrix.itemsize
    if matrix.flags.c_contiguous:
        return columns * size, size
    return matrix.strides[0], size if columns == 1 else matrix.strides[1]


class Plan:
    """What the checks have found, which holds for all products of the same forms."""

    def __init__(
        self, backend: Backend, x: Array, dy: Array, outputs: list[Output | None], layout: str
    ) -> None:
        """The inputs are 2-D."""
        self.backend, self.dtype = backend, x.dtype
        self.inputs, self.outputs = x.shape[1], dy.shape[1]
        self.x, self.dy = row_strides(x), row_strides(dy)
        self.dense = x.flags.c_contiguous and dy.flags.c_contiguous
        sizes = [out[0].size * out[1].itemsize if out else 0 for out in outputs]
        self.matrix_bytes, self.bias_bytes = sizes
        matrix, bias = (out if size else None for out, size in zip(outputs, sizes, strict=True))
        stored = bias[1] if bias else None
        self.job = self.bias_job = GradAdd(1, self.outputs, (self.dy * 2,), None, stored)
        self.dy_left = self.dy_right = True
        if matrix:
            self.dy_left = (layout == "out_in") == matrix[0].flags.c_contiguous
            self.dy_right, order = not self.dy_left, -1 if self.dy_left else 1
            (p, q), (a, b) = (self.inputs, self.outputs)[::order], (self.x, self.dy)[::order]
            self.job = GradAdd(p, q, (a + b,), matrix[1], stored, self.dy_left)
        self.written_tensors: list[int] = []  # which of a product's values
        self.launches: dict[str, Launch] = {}

    def keep(self, key: Hashable) -> None:
        if len(PLANS) >= MOST_PLANS:
            PLANS.clear()
        PLANS[key] = self

    def extents(
        self, x: int, dy: int, rows: int, matrix: int, bias: int, names: Names
    ) -> list[Extent]:
        found = [(matrix, matrix + self.matrix_bytes, True, names[2])]
        found.append((bias, bias + self.bias_bytes, True, names[3]))
        inputs = (x, self.inputs, self.x, names[0]), (dy, self.outputs, self.dy, names[1])
        for start, columns, (down, across), name in inputs:
            ends = (rows - 1) * down, (columns - 1) * across
            low = start + min(ends[0], 0) + min(ends[1], 0)
            high = start + max(ends[0], 0) + max(ends[1], 0) + self.dtype.itemsize
            found += [(low, high, False, name)] if rows and columns else []
        return [extent for extent in found if extent[0] < extent[1]]

    def add(
        self, x: int, dy: int, rows: int, weight: Any, bias: Any, set_matrix: bool, set_bias: bool,
        kernel: str = "auto", names: Names = _NAMES,
    ) -> None:  # fmt: skip
        """On addresses. An output may instead be a Parameter, which knows when it is to be set."""
        # What `locked` and `writing` do, at a tenth of the cost. An interrupt is not held back.
        if type(weight) is not int:
            first, second = weight.sums, weight.sums if type(bias) is int else bias.sums
            if first is not second and id(first) > id(second):
                first, second = second, first
        else:
            first = second = _this_thread.sums if type(bias) is int else bias.sums
        backend, matrix_at, bias_at, launched = self.backend, weight, bias, False
        stream = backend.stream()
        with first.lock, second.lock:
            if first.writing or second.writing:
                (first if first.writing else second).refuse_reentry()
            try:
                first.writing = second.writing = True
                if type(weight) is not int:
                    matrix_at, set_matrix = weight.sums.begin(weight.index, backend, stream)
                if type(bias) is not int:
                    bias_at, set_bias = bias.sums.begin(bias.index, backend, stream)

                # A quick test that dense inputs are clear of the outputs.
                x_end, dy_end = x + rows * self.x[0], dy + rows * self.dy[0]
                end = matrix_at + self.matrix_bytes
                clear = (x_end <= matrix_at or end <= x) and (dy_end <= matrix_at or end <= dy)
                if not self.bias_bytes:
                    bias_at = 0
                elif clear:
                    last = bias_at + self.bias_bytes
                    clear = (x_end <= bias_at or last <= x) and (dy_end <= bias_at or last <= dy)
                    clear = clear and (end <= bias_at or last <= matrix_at)
                if not (clear and self.dense):
                    refuse_overlaps(self.extents(x, dy, rows, matrix_at, bias_at, names))

                if kernel not in self.launches:
                    self.launches[kernel] = launch_for(backend, self.dtype, (self.job,), kernel)
                left, right = dy if self.dy_left else x, dy if self.dy_right else x
                launched = True
                if bias_at or self.matrix_bytes:
                    numbers = matrix_at, set_matrix, bias_at, set_bias, rows, left, right
                    self.launches[kernel](stream, numbers)
                if type(weight) is not int:
                    weight.sums.commit(weight.index)
                if type(bias) is not int:
                    bias.sums.commit(bias.index)
            except BaseException as error:
                # A launch refuses and allocates before it writes.
                if launched and not isinstance(error, ValueError | MemoryError):
                    tear(weight, bias)
                raise
            finally:
                first.writing = second.writing = False


class Product:
    """`weight += xᵀ·dy` and `bias += Σ dy`, checked and ready to add.

    An accumulator is an array, a Parameter or None. A frozen Parameter counts as None.
    """

    __slots__ = ("borrowed", "dy_at", "names", "outputs", "plan", "rows", "values", "x_at")

    def __init__(
        self,
        x: Any,
        dy: Any,
        weight: Any,
        bias: Any,
        layout: str,
        multi_precision: bool = True,
        names: Names = _NAMES,
    ) -> None:
        self.values, self.names = (x, dy, weight, bias), names
        self.borrowed: tuple[Stream, list[Array]] | None = None
        try:
            self.x_at, lead, x_form = READERS[type(x)](x)
            self.dy_at, dy_lead, dy_form = READERS[type(dy)](dy)
            weight_at, height, weight_form = READERS[type(weight)](weight)
            bias_at, extra, bias_form = (0, (), 0) if bias is None else READERS[type(bias)](bias)
            key = x_form, dy_form, weight_form, bias_form, layout, multi_precision, *height
            # Only the checks can tell whether strided axes merge into rows, and a single row
            # shows nothing of the strides between rows.
            merges = x_form[0] is dy_form[0] is None or (len(lead) == 1 and lead[0] > 1)
            if lead != dy_lead or extra or not merges:
                key = ()
            self.plan, self.rows = PLANS[key], prod(lead)
            self.outputs: Any = weight_at, bias_at  # each an address or a Parameter
            return
        except KeyError:
            pass
        except (TypeError, ValueError, RuntimeError, IndexError):
            key = ()
        self._check(key, layout, multi_precision)

    def _check(self, key: Hashable, layout: str, multi_precision: bool) -> None:
        call, (x_name, dy_name, *names) = Arguments(), self.names
        x = call.read(x_name, self.values[0], (*FLOATS, FLOAT64))
        dy = call.read(dy_name, self.values[1], (*FLOATS, FLOAT64))
        if dy.dtype != x.dtype:
            raise TypeError(f"{dy_name} has dtype {dy.dtype}, but must be {x.dtype} like {x_name}")
        if not (x.ndim and dy.ndim) or x.shape[:-1] != dy.shape[:-1]:
            raise ValueError(
                f"{x_name} and {dy_name} must be [..., in] and [..., out] with the same leading "
                f"axes, but have shapes {x.shape} and {dy.shape}"
            )
        wide = sum_dtype(x.dtype)
        dtypes = (wide,) if multi_precision or x.dtype == wide else (wide, x.dtype)
        shapes = weight_shape(x.shape[-1], dy.shape[-1], layout), dy.shape[-1:]
        reason = f"for {x_name} {x.shape}, {dy_name} {dy.shape} and layout={layout!r}"
        outputs: list[Output | None] = [None, None]
        targets: list[int | Parameter] = [0, 0]
        for i, (name, value, shape) in enumerate(zip(names, self.values[2:], shapes, strict=True)):
            if isinstance(value, Parameter):
                if wide != FLOAT32:
                    raise TypeError(
                        f"{name} is a Parameter and sums in float32, but {x_name} is {wide}"
                    )
                expect_shape(name, check_accumulator(call, name, value), shape, reason)
                if value.requires_grad:
                    outputs[i], targets[i] = (value.view.array, FLOAT32), value
            elif value is not None:
                array = call.write(name, value, dtypes)
                expect_shape(name, array, shape, reason)
                outputs[i], targets[i] = (array, array.dtype), arrays.address(array)

        with call.running() as backend:
            rows = as_rows(x), as_rows(dy)
            self.borrowed = backend.stream(), [*rows, *call.borrowed]
        self.plan, self.rows = Plan(backend, *rows, outputs, layout), len(rows[0])
        self.plan.written_tensors = [i for i in (2, 3) if arrays.is_tensor(self.values[i])]
        self.outputs, starts = tuple(targets), tuple(map(arrays.address, rows))
        if key and starts == (self.x_at, self.dy_at):  # else they are of copies
            self.plan.keep(key)
            self.borrowed = None
        self.x_at, self.dy_at = starts

    def add(self, kernel: str = "auto", set_matrix: bool = False, set_bias: bool = False) -> None:
        weight, bias = self.outputs
        where = self.x_at, self.dy_at, self.rows, weight, bias
        self.plan.add(*where, set_matrix, set_bias, kernel, self.names)
        self.finish(self.plan.backend)

    def finish(self, backend: Backend) -> None:
        """Tell the arrays' owners of the write, which `backend` has launched."""
        if self.plan.written_tensors:
            arrays.mark_written([self.values[i] for i in self.plan.written_tensors])
        if self.borrowed and self.borrowed[0] is not None:
            with backend.activated():
                backend.keep_until_done(self.borrowed)
