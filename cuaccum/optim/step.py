"""The step, written once: one rank is the sharded step with a communicator of size 1."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cuaccum.arguments import number
from cuaccum.arrays import FLOAT32, FLOAT64, Array, address
from cuaccum.backend import Backend, Measure, Scalar, to_device
from cuaccum.dist.topology import Topology
from cuaccum.grads.exchange import Local
from cuaccum.optim.result import DISAGREEMENT, OutcomeSlots, StepResult
from cuaccum.optim.scaler import LossScaler
from cuaccum.optim.sparse import Compressor
from cuaccum.rules import Rule
from cuaccum.tables import (
    CHECKSUM,
    COEFFICIENTS,
    DECISION,
    DISAGREEMENTS,
    MAX_TENSORS,
    USED_FLAGS,
    Segment,
    Span,
    StepArrays,
    Table,
    chunk_rows,
    segment_table,
    span_table,
)

_BYTES = np.dtype(np.uint8)
_LARGEST_SQUARABLE = 2.0**63  # so that no second moment leaves fp32's range


def check_tensor_count(tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ValueError(f"params has {tensors} tensors, but one step takes at most {MAX_TENSORS}")


def check_max_grad_norm(value: Any) -> float | None:
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    return number("max_grad_norm", value, "(0, inf)")


def step_arrays(
    backend: Backend,
    segments: Sequence[Segment],
    tensor_groups: Sequence[int],
    hyperparameters: Array,
    counts: Array,
) -> StepArrays:
    """`hyperparameters` and `counts` are on the device already."""
    table, tensors = segment_table(segments), len(tensor_groups)
    rows = chunk_rows(table)
    tensor_chunks = np.searchsorted(table["tensor"][rows], np.arange(tensors + 1))
    return StepArrays(
        segments=to_device(backend, table.view(_BYTES)),
        chunk_segments=to_device(backend, rows),
        tensor_chunks=to_device(backend, tensor_chunks.astype(np.int32)),
        tensor_groups=to_device(backend, np.array(tensor_groups, np.int32)),
        hyperparameters=hyperparameters,
        counts=counts,
        totals=backend.empty(USED_FLAGS + tensors, FLOAT64),
        coefficients=backend.empty(tensors * COEFFICIENTS.itemsize, _BYTES),
        chunk_norms=backend.empty((len(rows), 2), FLOAT64),
        tensor_norms=backend.empty((tensors, 2), FLOAT64),
        host_tensor_chunks=tensor_chunks,
    )


class Policy(NamedTuple):
    """When a step clips and when it skips."""

    max_grad_norm: float | None
    skip_nonfinite: bool = True
    scaler: LossScaler | None = None
    mailbox: Array | None = None

    @property
    def has_norm(self) -> bool:
        return self.skip_nonfinite or self.max_grad_norm is not None


class Step:
    """Updates a fixed set of segments. `gradients` has this rank's whole gradient for each."""

    def __init__(
        self,
        backend: Backend,
        rule: Rule,
        arrays: StepArrays,
        topology: Topology,
        exchange: Local,
        slots: OutcomeSlots,
        gradients: Mapping[int, Any],
        compressor: Compressor | None = None,
    ) -> None:
        self.compressor = compressor
        self._backend, self._topology, self._exchange = backend, topology, exchange
        self._arrays, self._slots = arrays, slots
        self._largest_norm = _LARGEST_SQUARABLE if rule.squares else math.inf
        self._kernels = backend.step_kernels(rule, arrays)
        self._unconfirmed = topology.comm.size > 1 or topology.stages > 1
        self._own_clip = None
        if topology.comm.size > 1 and not topology.options.clip_after_reduce:
            self._own_clip = _OwnClip(backend, rule, arrays, gradients)

    def run(
        self,
        used: Array,
        multiplier: Scalar,
        policy: Policy,
        checksum: int = 0,
        changing: Callable[[], AbstractContextManager[None]] = nullcontext,
        reduced: bool = False,
    ) -> StepResult:
        """`used` says which tensors have a gradient on this rank. `checksum` is of the options.

        All that cannot be done again happens inside `changing`. If `reduced`, a framework has
        already given every rank the gradient of them all.
        """
        slot, result = self._slots.take(policy.has_norm and not self.compressor)
        decision = _decision(multiplier, policy, slot)
        decision["largest_norm"] = self._largest_norm
        with self._topology.stepping(self._backend), changing():
            self._run(used, decision, policy, checksum, reduced)
        return result

    def _run(
        self, used: Array, decision: Table, policy: Policy, checksum: int, reduced: bool
    ) -> None:
        topology, totals = self._topology, self._arrays.totals
        which = Measure.USED
        if topology.comm.size > 1:
            which = Measure.ALL
            if self._own_clip and policy.max_grad_norm and not reduced:
                self._own_clip.run(used, decision, topology)
                decision["max_grad_norm"] = math.inf
            if topology.options.average and not reduced:
                decision["multiplier"] /= topology.comm.size
            decision["checksum"] = checksum ^ self._exchange.checksum ^ topology.checksum
            whole = self._unconfirmed and not self._backend.capturing()
            decision["fingerprint"] = self._exchange.fingerprint(self._arrays.counts, whole)
            decision["checksum_weight"] = topology.checksum_weight
        stays = self.compressor.skips_reduction if self.compressor else lambda _: reduced
        for _ in self._exchange.reduce(totals, stays):
            self._kernels.measure(used, which if policy.has_norm else Measure.NONE, decision)
            topology.sum_totals(totals)
        topology.sum_over_model(totals)
        self._kernels.decide(decision)
        if self.compressor:
            self.compressor.update(self._kernels, self._exchange.is_agreed)
        else:
            self._kernels.update(topology.sum_norms if topology.splits_tensors else None)
        self._exchange.gather(totals)
        if self._backend.capturing():
            self._backend.keep_until_done((self._kernels, self._own_clip))

    def report_disagreement(self, mailbox: Array) -> None:
        """Raise for this step or, where the host must not wait to look, for an earlier one.

        On GPUs it waits for the first step alone, which is the likeliest to fail.
        """
        if self._unconfirmed and not self._backend.capturing():
            # Not from the mailbox, in which ranks find an earlier step's news at different times.
            checksum = self._arrays.totals[CHECKSUM : CHECKSUM + 1]
            self._unconfirmed = bool(self._backend.download(checksum)[0])
        if mailbox[DISAGREEMENTS]:
            mailbox[DISAGREEMENTS] = 0
            raise RuntimeError(DISAGREEMENT)


def _decision(multiplier: Scalar, policy: Policy, outcome: Array) -> Table:
    decision = Table(np.zeros(1, DECISION))
    factors = (multiplier, 0) if isinstance(multiplier, float) else (1.0, address(multiplier))
    decision["multiplier"], decision["device_multiplier"] = factors
    decision["max_grad_norm"] = policy.max_grad_norm or math.inf
    decision["skip_nonfinite"], decision["outcome"] = policy.skip_nonfinite, address(outcome)
    decision["mailbox"] = 0 if policy.mailbox is None else address(policy.mailbox)
    if policy.scaler:
        policy.scaler.describe(decision)
    return decision


class _OwnClip:
    """Clips this rank's gradients by their own norm, before they are summed with the others'."""

    def __init__(
        self, backend: Backend, rule: Rule, shard: StepArrays, gradients: Mapping[int, Any]
    ) -> None:
        whole = [Segment(i, grad, grad, grad, ()) for i, grad in sorted(gradients.items())]
        groups = [0] * len(shard.tensor_groups)
        self._arrays = step_arrays(backend, whole, groups, shard.hyperparameters, shard.counts)
        self._backend, self._kernels = backend, backend.step_kernels(rule, self._arrays)
        self._in_place = span_table(Span(grad, grad) for grad in gradients.values())
        self._factor = backend.empty((), FLOAT32)

    def run(self, used: Array, decision: Table, topology: Topology) -> None:
        question = decision.copy()
        question["clip_factor"] = address(self._factor)
        if not topology.options.average:  # the caller has divided by the number of ranks
            question["multiplier"] *= topology.comm.size
        self._kernels.measure(used, Measure.USED, question)
        topology.sum_over_model(self._arrays.totals)
        self._kernels.decide(question)
        self._backend.accumulate(self._in_place, self._factor)
