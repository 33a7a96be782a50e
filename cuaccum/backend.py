"""What the CPU and CUDA back ends both implement."""

import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

from cuaccum.arrays import CPU, Array, Dtype, import_cupy
from cuaccum.rules import Rule
from cuaccum.tables import GradAdd, Selection, StepArrays, Table

Stream: TypeAlias = Any  # a cupy.cuda.Stream; None on the CPU
Event: TypeAlias = Any  # a cupy.cuda.Event; None on the CPU
Scalar: TypeAlias = float | Array  # a number, or one fp32 on the device
Launch: TypeAlias = Callable[[Stream, Sequence[int]], None]  # takes the numbers of its GradAdds


class Measure(IntEnum):
    """Whose gradients count towards the norm."""

    NONE = 0
    USED = 1
    ALL = 2  # after a reduction, when another rank may have had the gradient


class StepKernels(Protocol):
    """One rule's step over one set of `StepArrays`. Nothing here makes the host wait."""

    def measure(self, used: Array, which: Measure, decision: Table) -> None:
        """Set `totals`: the squared gradients, the checksum, and the host's bool flags `used`."""

    def decide(self, decision: Table) -> None:
        """From `totals`: skip or clip; set `coefficients` and the outcome; count; rescale."""

    def update(self, reduce_norms: Callable[[Array], None] | None) -> None:
        """Apply the rule. `reduce_norms` sums `tensor_norms` over the shards, in place."""

    def take_largest(self, selection: Selection) -> None:
        """Move each tensor's largest second states to `own_pairs`, and zero both states there."""

    def apply_pairs(self, selection: Selection) -> None:
        """Subtract lr times the mean of all the ranks' pairs from the masters."""


class Backend(Hashable, Protocol):
    """One device, on torch's streams and threads or on its own. Call it inside `activated`."""

    xp: Any  # the array module
    index: int
    torch: bool
    name: str

    def activated(self) -> AbstractContextManager[object]:
        """Make this the current device, and `stream()` the array module's current stream."""

    def stream(self) -> Stream:
        """The current one. This, `follow` and a `Launch` need no `activated`."""

    def new_stream(self) -> Stream: ...

    def using(self, stream: Stream) -> AbstractContextManager[object]:
        """As `activated`, on this stream. It is not for a back end that follows torch."""

    def follow(self, stream: Stream) -> None:
        """Order later work on the current stream after all work so far on `stream`."""

    def record(self, stream: Stream) -> Event:
        """Mark the work so far on `stream`."""

    def wait(self, event: Event) -> None:
        """Order later work on the current stream after `event`."""

    def keep_until_done(self, owner: object) -> None:
        """Hold memory from another stream or pool until the work so far has used it."""

    def guard(self, owner: object) -> None:
        """Let `owner` be dropped while work on any stream still uses its memory."""

    def capturing(self) -> bool:
        """Whether work is being recorded in a CUDA graph instead of run."""

    def empty(self, shape: int | tuple[int, ...], dtype: Dtype) -> Array: ...

    def zeros(self, shape: int | tuple[int, ...], dtype: Dtype) -> Array: ...

    def mailbox(self, cells: int) -> Array:
        """Host int64s, at zero, that kernels write by address and the host reads with no wait."""

    def upload(self, target: Array, host: Array) -> None:
        """Set a C-contiguous array to a host array of its size and dtype."""

    def download(self, array: Array) -> Array:
        """A host copy, once the work on all of the device's streams is done."""

    def plan(self, dtype: Dtype, jobs: tuple[GradAdd, ...], kernel: str) -> Launch:
        """The jobs, on inputs of `dtype`. Each launch must give them distinct accumulators."""

    def sum_at(self, start: int, like: Array) -> Array:
        """The fp32 memory at an address, in the shape and axis order of a non-empty array."""

    def scatter_rows(
        self, table: Array, indexes: Array, rows: Array, overwrite: bool, skip: int = -1
    ) -> None:
        """`table[indexes[i]] += rows[i]` in order of i, except where the index is `skip`.

        `table` is dense fp32. `indexes` (int64) and `rows` (fp16, bf16 or fp32) are C-contiguous.
        """

    def accumulate(self, spans: Table, scale: Scalar = 1.0) -> None:
        """`target += scale * source`, or `=` where the span overwrites. Scale 1 copies exactly."""

    def copy_unless(self, spans: Table, veto: Array) -> None:
        """`target = source`, unless the one fp64 in `veto` is other than 0."""

    def fingerprint(self, spans: Table, stride: int, turn: Array, total: Array) -> None:
        """Set the uint32 `total` to a hash of some of the targets' elements, and their places.

        Those are the ones whose index is `turn[0]`, an int64, modulo `stride`, and all of each
        target that is one chunk.
        """

    def norm(self, spans: Table) -> Array:
        """The L2 norm of all the sources, as a 0-d fp32 array."""

    def unscale(self, spans: Table, loss_scale: Scalar) -> Array:
        """Divide the targets; a 0-d bool array says whether any result is not finite."""

    def cast(self, array: Array, dtype: Dtype) -> Array:
        """The array itself if it has that dtype, else a copy, rounded to nearest even."""

    def add(self, a: Array, b: Array, dtype: Dtype) -> Array:
        """The sum in fp32, with broadcasting, rounded to `dtype`."""

    def gelu(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The result, in fp32 or rounded as `x` is, and what gives x's fp32 gradient from its."""

    def layer_norm(
        self, x: Array, gain: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, Callable[[Array], tuple[Array, Array, Array]]]:
        """Of the rows of a matrix, as `gelu`, but with the gradients of the gain and bias too."""

    def step_kernels(self, rule: Rule, arrays: StepArrays) -> StepKernels: ...


def backend_for(device: int, torch: bool = False) -> Backend:
    """Back ends are imported on first use, as each takes a while to load."""
    if device != CPU:
        import_cupy()
    name = "cuaccum.cpu" if device == CPU else "cuaccum.cuda"
    package = sys.modules.get(name)
    if package is None or not hasattr(package, "backend"):  # or another thread is importing it
        package = importlib.import_module(name)
    backend: Backend = package.backend(device, torch)
    return backend


def to_device(backend: Backend, host: Array) -> Array:
    array = backend.empty(host.shape, host.dtype)
    backend.upload(array, host)
    return array
