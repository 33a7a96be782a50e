"""Launches an optimizer step: measure, decide, and then one to three passes of the rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuaccum.arrays import Array, address
from cuaccum.backend import Measure
from cuaccum.cuda import lamb_order
from cuaccum.cuda.compiler import kernel
from cuaccum.cuda.device import Gpu
from cuaccum.cuda.multi_tensor import THREADS
from cuaccum.rules import Rule
from cuaccum.tables import PARTIAL_SUMS, Selection, StepArrays, Table

_MEASURE_BLOCKS_PER_SM = 4  # its launch bounds, so that all blocks run at once


def used_words(tensors: int) -> int:
    """The size of the by-value flags: a power of two, so that few variants are compiled."""
    return max(64, 1 << ((tensors - 1) // 32).bit_length())


def rule_macros(rule: Rule) -> dict[str, object]:
    macros = {"RULE": rule.name, "STATES": len(rule.states), "PROBE": int(rule.probe)}
    return macros | {
        "SQUARES": int(rule.squares),
        "REMAINDER": int(rule.master_dtype == "int16"),
        "STATE_BYTES": np.dtype(rule.state_dtype).itemsize,
    }


class CudaStep:
    def __init__(self, gpu: Gpu, rule: Rule, arrays: StepArrays) -> None:
        self._rule, self._arrays = rule, arrays
        self._chunks, self._tensors = len(arrays.chunk_segments), len(arrays.tensor_groups)
        self._step = np.void(
            np.array([*map(address, arrays[:-1]), self._chunks, self._tensors], np.uint64).tobytes()
        )
        self._words = used_words(self._tensors)
        resident = _MEASURE_BLOCKS_PER_SM * gpu.multiprocessors
        self._measure_blocks = max(1, min(self._chunks, resident, PARTIAL_SUMS))
        self._order = lamb_order.chosen(gpu, rule, arrays.host_tensor_chunks)

    def _launch(self, function: Any, blocks: int, *args: object) -> None:
        if blocks:  # CuPy would turn an empty grid into one block
            function((blocks,), (THREADS,), (self._step, *args))

    def _pass(self, name: str, blocks: int) -> None:
        self._launch(kernel("step_update.cu", name, **rule_macros(self._rule)), blocks)

    def measure(self, used: Array, which: Measure, decision: Table) -> None:
        bits = np.packbits(used, bitorder="little").tobytes().ljust(4 * self._words, b"\0")
        self._launch(
            kernel("step_measure.cu", "measure", USED_WORDS=self._words),
            self._measure_blocks,
            np.void(bits),
            np.int32(np.count_nonzero(used)),
            np.int32(which),
            decision,
        )

    def decide(self, decision: Table) -> None:
        self._launch(kernel("step_decide.cu", "decide"), 1, decision)

    def update(self, reduce_norms: Callable[[Array], None] | None) -> None:
        if self._order and not reduce_norms:
            function = kernel("step_cached.cu", "probe_and_update", **rule_macros(self._rule))
            return self._launch(function, self._order.blocks, self._order.restarted())
        if self._rule.probe:
            self._pass("probe", self._chunks)
            self._pass("sum_norms", self._tensors)
            if reduce_norms:
                reduce_norms(self._arrays.tensor_norms)
        self._pass("update", self._chunks)

    def _sparse(self, selection: Selection, name: str, blocks: int, *digit: int) -> None:
        fields = np.array([*map(address, selection), *selection.pairs.shape[:2]], np.uint64)
        args = np.void(fields.tobytes()), *map(np.int32, digit)
        self._launch(kernel("step_sparse.cu", name), blocks, *args)

    def take_largest(self, selection: Selection) -> None:
        warp_each = -(-self._tensors // (THREADS // 32))
        for digit in (20, 31), (10, 20), (0, 10):
            self._sparse(selection, "count_digits", self._chunks, *digit)
            self._sparse(selection, "choose_digit", warp_each, *digit)
        self._sparse(selection, "count_chosen", self._chunks)
        self._sparse(selection, "scan_counts", warp_each)
        self._sparse(selection, "take_chosen", self._chunks)

    def apply_pairs(self, selection: Selection) -> None:
        self._sparse(selection, "apply_pairs", self._tensors)
