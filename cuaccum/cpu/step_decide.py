"""Skip or clip, count, and move the loss scale: the twin of raw_kernels/step_decide.cu."""

import math
from typing import Any

import numpy as np

from cuaccum.arrays import Array
from cuaccum.cpu.jit import inlined, kernel
from cuaccum.cpu.memory import pointer_to
from cuaccum.tables import (
    CHECKSUM,
    COEFFICIENTS,
    DISAGREED,
    DISAGREEMENTS,
    HYPERPARAMETERS,
    PARTIAL_SUMS,
    SKIPS,
    USED_COUNT,
    USED_FLAGS,
    Table,
)

_BETA1, _BETA2 = HYPERPARAMETERS.index("beta1"), HYPERPARAMETERS.index("beta2")
_ROW_BYTES = COEFFICIENTS.itemsize


@inlined
def _update_scale(decision: Any, found_inf: bool) -> None:
    scale, streaks = pointer_to(decision.scale, np.float32), pointer_to(decision.streaks, np.int64)
    clean = 0 if found_inf else streaks[0] + 1
    overflowed = streaks[1] + 1 if found_inf else 0
    if overflowed >= decision.backoff_interval:
        scale[0] = np.float32(max(scale[0] * decision.backoff_factor, decision.min_scale))
        overflowed = 0
    if clean >= decision.growth_interval:
        grown = np.float32(scale[0] * decision.growth_factor)
        if math.isfinite(grown):
            scale[0] = grown
        clean = 0
    streaks[0], streaks[1] = clean, overflowed


@inlined
def _post(decision: Any, agreed: bool, updated: bool, any_used: bool) -> None:
    mailbox, scale = pointer_to(decision.mailbox, np.int64), pointer_to(decision.scale, np.float32)
    stuck = decision.scale == 0 or scale[0] <= np.float32(decision.min_scale)
    if not agreed:
        mailbox[DISAGREEMENTS] += 1
    elif updated:
        mailbox[SKIPS] = 0
    elif any_used and (stuck or decision.backoff_factor == 1):
        mailbox[SKIPS] += 1


@inlined
def _factor(decision: Any) -> Any:
    """What turns a gradient sum into the gradient, before any clipping."""
    factor = decision.multiplier
    if decision.device_multiplier:
        factor *= pointer_to(decision.device_multiplier, np.float32)[0]
    if decision.scale:
        factor /= pointer_to(decision.scale, np.float32)[0]
    return factor


@kernel
def weigh(decisions: Table, totals: Array) -> None:
    """Finish this rank's totals: unscale the first partial sum, and set the checksum."""
    decision = decisions[0]
    factor = _factor(decision)
    totals[0] = totals[0] * factor * factor
    bits = np.float64(factor).view(np.int64)
    alike = decision.checksum
    if decision.fingerprint:
        alike ^= pointer_to(decision.fingerprint, np.uint32)[0]
    totals[CHECKSUM] = decision.checksum_weight * np.uint32(alike ^ bits ^ bits >> 32)


@kernel
def decide(
    decisions: Table,
    totals: Array,
    tensor_groups: Array,
    hyperparameters: Array,
    counts: Array,
    coefficients: Table,
) -> None:
    decision = decisions[0]
    factor = _factor(decision)
    squares = 0.0
    for i in range(PARTIAL_SUMS):
        squares += totals[i]
    norm = math.sqrt(squares)
    clip = decision.max_grad_norm / norm if norm > decision.max_grad_norm else 1.0
    if decision.clip_factor:
        pointer_to(decision.clip_factor, np.float32)[0] = clip
        return

    agreed = totals[CHECKSUM] == 0
    any_used = agreed and totals[USED_COUNT] > 0
    found_inf = any_used and not (
        math.isfinite(np.float32(norm)) and norm * clip <= decision.largest_norm
    )
    updated = any_used and not (found_inf and decision.skip_nonfinite != 0)
    factor *= clip
    split = 2.0**-64 if abs(factor) < 2.0**-100 else 1.0

    for tensor in range(len(coefficients)):
        h = coefficients[tensor]
        h.active = 1.0 if updated and totals[USED_FLAGS + tensor] > 0 else 0.0
        if not h.active:
            continue
        counts[1 + tensor] += 1
        group = hyperparameters[tensor_groups[tensor]]
        fields = pointer_to(np.int64(coefficients.ctypes.data) + tensor * _ROW_BYTES, np.float32)
        for i in range(len(group)):
            fields[i] = group[i]
        h.one_minus_beta1 = 1.0 - group[_BETA1]
        h.one_minus_beta2 = 1.0 - group[_BETA2]
        h.correction1 = 1.0 / (1.0 - group[_BETA1] ** counts[1 + tensor])
        h.correction2 = 1.0 / (1.0 - group[_BETA2] ** counts[1 + tensor])
        h.inflow = 1.0 if counts[1 + tensor] == 1 or group[_BETA1] == 0 else 1.0 - h.dampening
        h.grad_factor1, h.grad_factor2 = -split if h.maximize else split, factor / split
        h.seed = np.uint32(counts[1 + tensor] * 0x9E3779B9)

    counts[0] += updated
    outcome = pointer_to(decision.outcome, np.float64)
    outcome[0] = updated if agreed else DISAGREED
    outcome[1], outcome[2] = found_inf, np.float32(norm)
    if decision.mailbox:
        _post(decision, agreed, updated, any_used)
    if decision.scale and any_used:
        _update_scale(decision, found_inf)
