"""Deep Gradient Compression's part of a step: each rank sends only its largest pending updates."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from cuaccum.arguments import count, number
from cuaccum.arrays import FLOAT32, FLOAT64, Array
from cuaccum.backend import Backend, StepKernels, to_device
from cuaccum.dist.communicator import Communicator
from cuaccum.tables import COEFFICIENTS, DIGITS, RUNS_IN_A_CHUNK, Selection, StepArrays

TRIED = "tried_steps"  # the first group keeps the ramp's count, and so checkpoints do

_NAMES = COEFFICIENTS.names or ()
_FACTOR, _COMPRESSED = _NAMES.index("grad_factor2"), _NAMES.index("compressed")
_INT32 = np.dtype(np.int32)


class Ramp:
    """Which tensors are compressed, and how far in each step."""

    OPTIONS = "rampup_begin_step", "rampup_step", "sparsity", "clip_norm", "min_elements"

    def __init__(self, begin: Any, steps: Any, sparsity: Any, clip_norm: Any, least: Any) -> None:
        if isinstance(begin, bool) or not isinstance(begin, int | np.integer) or begin < 0:
            raise ValueError(f"rampup_begin_step must be an integer from 0, not {begin!r:.80}")
        if isinstance(sparsity, str) or not isinstance(sparsity, Sequence) or not sparsity:
            raise ValueError(f"sparsity must be a list of numbers in (0, 1], not {sparsity!r:.80}")
        self.rampup_begin_step, self.rampup_step = int(begin), count("rampup_step", steps)
        self.sparsity = [number(f"sparsity[{i}]", s, "(0, 1]") for i, s in enumerate(sparsity)]
        self.clip_norm = None if clip_norm is None else number("clip_norm", clip_norm, "(0, inf)")
        self.min_elements = count("min_elements", least)

    def stage(self, tried: int) -> int:
        """An index into `sparsity`, or -1 before the ramp."""
        past, stages = tried - self.rampup_begin_step, len(self.sparsity)
        return -1 if past < 0 else min(past * stages // self.rampup_step, stages - 1)

    def kept(self, size: int, stage: int) -> int:
        """Of a tensor's elements. 0 stands for all, with no compression. In fp32, as in Paddle."""
        if stage < 0 or size < self.min_elements:
            return 0
        kept = int(np.float32(size) * (np.float32(1) - np.float32(self.sparsity[stage])))
        return min(max(kept, 1), size)


class Compressor:
    """For one set of `StepArrays`. `sizes` are those of its placed tensors."""

    _selection: Selection
    _rows: Array

    def __init__(
        self,
        backend: Backend,
        ramp: Ramp,
        arrays: StepArrays,
        sizes: Mapping[int, int],
        comm: Communicator,
    ) -> None:
        self._backend, self._ramp, self._arrays = backend, ramp, arrays
        self._sizes, self._comm = sizes, comm
        self._large = [i for i, size in sizes.items() if size >= ramp.min_elements]
        if any(size >= 2**31 for size in sizes.values()):
            raise ValueError("a compressed tensor's indexes are int32: split any with 2³¹ elements")
        self._built_for: tuple[int, int] | None = None
        self.stage = -1
        arrays.coefficients.fill(0)  # rows that `decide` passes over are scaled too

    def begin(self, tried: Any) -> None:
        if type(tried) is not int or tried < 0:
            raise ValueError(f"{TRIED} of the first group must be an integer from 0, not {tried!r}")
        self.stage = self._ramp.stage(tried)
        if self._backend.capturing() and self.stage < len(self._ramp.sparsity) - 1:
            raise RuntimeError("a CUDA graph cannot follow the ramp: capture the step after it")

    def skips_reduction(self, size: int) -> bool:
        return bool(self._ramp.kept(size, self.stage))

    def _build(self, agreed: Collection[int]) -> None:
        backend, ranks, tensors = self._backend, self._comm.size, len(self._arrays.tensor_groups)
        clip = self._ramp.clip_norm or math.inf
        # For each tensor: what undoes the division by `ranks`, its norm's limit, and a flag.
        kept, rows = np.zeros(tensors, _INT32), np.tile([1.0, clip, 0.0], (tensors, 1))
        for tensor, size in self._sizes.items():
            if tensor in agreed and self.skips_reduction(size):
                kept[tensor] = self._ramp.kept(size, self.stage)
                rows[tensor] = ranks, clip / math.sqrt(ranks), 1
            elif size >= self._ramp.min_elements:
                rows[tensor, 1] = math.inf
        slots = np.concatenate([[0], np.cumsum(kept, dtype=np.int64)])
        pairs = backend.zeros((ranks, int(slots[-1]), 2), _INT32)
        if self._built_for:
            backend.keep_until_done((self._selection, self._rows))
        self._rows = to_device(backend, rows.T.astype(FLOAT64, order="C"))
        self._selection = Selection(
            slots=to_device(backend, slots),
            pairs=pairs,
            own_pairs=pairs[self._comm.rank],
            histograms=backend.zeros((tensors, DIGITS), _INT32),
            thresholds=backend.zeros((tensors, 2), _INT32),
            run_counts=backend.zeros(
                (len(self._arrays.chunk_segments), RUNS_IN_A_CHUNK, 2), _INT32
            ),
        )
        self._built_for = self.stage, len(agreed)

    def update(self, kernels: StepKernels, is_agreed: Callable[[int], bool]) -> None:
        """After `decide`. Tensors that not all ranks are known to have take no part."""
        agreed = set(filter(is_agreed, self._large))
        if self._built_for != (self.stage, len(agreed)):
            self._build(agreed)
        kernels.update(self._clip)
        if self._selection.pairs.size:
            kernels.take_largest(self._selection)
            self._comm.all_gather(self._selection.pairs.reshape(-1).view(np.uint8))
            kernels.apply_pairs(self._selection)
        if self._backend.capturing():
            self._backend.keep_until_done((self._selection, self._rows))

    def _clip(self, squared_norms: Array) -> None:
        xp, (gain, limit, compressed) = self._backend.xp, self._rows
        table = self._arrays.coefficients.view(FLOAT32).reshape(len(gain), -1)
        with np.errstate(all="ignore"):
            factor = gain * xp.minimum(limit / xp.sqrt(squared_norms[:, 1]), 1)
            table[:, _FACTOR] *= factor.astype(FLOAT32)
        table[:, _COMPRESSED] = compressed
