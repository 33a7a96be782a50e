"""Runs an optimizer step's kernels on the CPU's threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuaccum.arrays import Array
from cuaccum.backend import Measure
from cuaccum.cpu import rules, sparse, step_update, threads
from cuaccum.cpu.jit import Jitted, inlined
from cuaccum.cpu.lanes import no_sums, total
from cuaccum.cpu.multi_tensor import chunk_range, over_chunks, sum_squares
from cuaccum.cpu.step_decide import decide, weigh
from cuaccum.rules import Rule
from cuaccum.tables import (
    COEFFICIENTS,
    SEGMENT,
    USED_COUNT,
    USED_FLAGS,
    Selection,
    StepArrays,
    Table,
)


@inlined
def _measure(segment: Any, chunk: int, args: Any) -> None:
    (start, stop), (counted, sums) = chunk_range(segment, chunk), args
    sums[chunk] = 0.0
    if counted[segment.tensor]:
        grad = np.int64(segment.grad), segment.grad_dtype
        sums[chunk] = segment.share * total(sum_squares(no_sums(), start, stop, grad))


_measure_chunks = over_chunks(_measure)


class CpuStep:
    def __init__(self, rule: Rule, arrays: StepArrays) -> None:
        self._layerwise = bool(rule.probe)
        self._rule = rules.equations_of(rule)
        self._arrays = arrays
        self._segments = arrays.segments.view(SEGMENT)
        self._coefficients = arrays.coefficients.view(COEFFICIENTS)
        self._elements = int(self._segments["size"].sum())
        self._chunk_counts = np.diff(arrays.tensor_chunks).astype(np.int64)
        self._chunk_sums = np.empty(len(arrays.chunk_segments))
        self._everything = np.ones(len(arrays.tensor_groups), bool)

    def _run(self, function: Jitted, *args: object) -> None:
        table = self._segments, self._arrays.chunk_segments
        threads.run(self._elements, function, *table, args, np.zeros(1, np.int64))

    def measure(self, used: Array, which: Measure, decision: Table) -> None:
        totals = self._arrays.totals
        totals[0] = 0.0  # the only partial sum that the CPU uses
        if which != Measure.NONE:
            counted = used if which == Measure.USED else self._everything
            self._run(_measure_chunks, counted, self._chunk_sums)
            totals[0] = self._chunk_sums.sum()
        totals[1:USED_COUNT] = 0.0
        totals[USED_COUNT] = np.count_nonzero(used)
        totals[USED_FLAGS:] = used
        weigh(decision, totals)

    def decide(self, decision: Table) -> None:
        a = self._arrays
        decide(decision, a.totals, a.tensor_groups, a.hyperparameters, a.counts, self._coefficients)

    def update(self, reduce_norms: Callable[[Array], None] | None) -> None:
        a = self._arrays
        if not self._layerwise:
            self._run(step_update.update_chunks, self._rule, self._coefficients)
            return
        tables = self._rule, self._segments, a.chunk_segments, self._coefficients
        a.tensor_norms.fill(0)  # for the tensors of which this rank has no part
        cursors = np.zeros(step_update.UPDATE_CURSOR + 1, np.int64)
        progress = (
            a.tensor_chunks,
            a.chunk_norms,
            a.tensor_norms,
            cursors,
            self._chunk_counts.copy(),
        )
        both_passes = step_update.probe_and_update_chunks
        threads.run(self._elements, both_passes, *tables, *progress, reduce_norms is None)
        if reduce_norms:
            reduce_norms(a.tensor_norms)
        if cursors[step_update.UPDATE_CURSOR] < len(a.chunk_segments):
            threads.run(self._elements, both_passes, *tables, *progress, True)

    def take_largest(self, selection: Selection) -> None:
        tables = self._segments, self._coefficients, selection.slots
        work = selection.own_pairs, selection.histograms, np.zeros(1, np.int64)
        threads.run(self._elements, sparse.take_largest, *tables, *work)

    def apply_pairs(self, selection: Selection) -> None:
        pairs = selection.pairs, selection.pairs.view(np.float32)
        sparse.apply_pairs(self._segments, self._coefficients, selection.slots, *pairs)
