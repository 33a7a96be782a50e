"""The passes of an update rule over its chunks: the twin of raw_kernels/step_passes.cuh."""

import math
from typing import Any

import numpy as np

from cuaccum.arrays import Array
from cuaccum.cpu import rules, step_memory
from cuaccum.cpu.atomics import fetch_add, peek, replace
from cuaccum.cpu.compact import STRIP
from cuaccum.cpu.jit import Jitted, by_class, inlined, kernel
from cuaccum.cpu.lanes import add_squares, no_sums, repeat, total
from cuaccum.cpu.memory import BFLOAT16, FLOAT32, swept
from cuaccum.cpu.multi_tensor import CLAIM, chunk_range, claim, over_chunks
from cuaccum.cpu.rules import Equations, probe_kind, state_bytes, state_count
from cuaccum.cpu.sharing import share, this_call
from cuaccum.rules import Probe
from cuaccum.tables import Table

UPDATE_CURSOR = 16  # its place among the cursors, a cache line or two away from the probe's


@inlined
def _advanced(rule: Equations, h: Any, at: Any, i: int, n: int, g: Any, p: Any) -> Any:
    m, v = step_memory.load_states(rule, at, i, n)
    m, v = rules.advance(rule, h, np.float32(1), g, p, m, v)
    return step_memory.store_states(rule, at, i, n, m, v)


@swept
def _advance(carry: int, i: int, n: int, args: Any) -> int:
    """For 8-bit states, which can be rounded only once their whole block has advanced."""
    rule, h, at = args
    step_memory.look_ahead(rule, at, i, False)
    p = step_memory.follow_weights(rule, at, i, n)[0]
    _advanced(rule, h, at, i, n, step_memory.load_grad(h, at, i, n), p)
    return carry


@swept
def _probe(sums: Any, i: int, n: int, args: Any) -> Any:
    rule, h, at = args
    if state_bytes(rule) > 1:
        step_memory.look_ahead(rule, at, i, False)
    p, weights = step_memory.follow_weights(rule, at, i, n)
    probed = g = step_memory.load_grad(h, at, i, n)
    if probe_kind(rule) == Probe.DESCENT:  # of the rounded states, which the update will see
        if state_bytes(rule) > 1:
            m, v = _advanced(rule, h, at, i, n, g, p)
        else:
            m, v = step_memory.load_states(rule, at, i, n)
        probed = rules.descent(rule, h, np.float32(1), g, p, m, v)
    normed = p if h.use_master_param_norm else weights
    return add_squares(sums[0], normed), add_squares(sums[1], probed)


@swept
def _update(carry: int, i: int, n: int, args: Any) -> int:
    rule, h, at, rate = args
    step_memory.look_ahead(rule, at, i, True)
    if probe_kind(rule) == Probe.NOTHING:
        p = step_memory.follow_weights(rule, at, i, n)[0]
    else:
        p = step_memory.load_masters(rule, at, i, n)
    m, v = step_memory.load_states(rule, at, i, n)
    g = repeat(0)
    if probe_kind(rule) != Probe.DESCENT:  # else the probe has advanced the states
        g = step_memory.load_grad(h, at, i, n)
        m, v = rules.advance(rule, h, rate, g, p, m, v)
        step_memory.store_states(rule, at, i, n, m, v)
    if state_count(rule) > 2 and h.amsgrad:
        v = step_memory.raise_peak(rule, at, i, n, v)
    step_memory.store_masters(rule, at, i, n, p - rules.descent(rule, h, rate, g, p, m, v))
    return carry


def _update_run(rule: Equations, h: Any, at: Any, start: int, stop: int, rate: float) -> Any:
    return _update(0, start, stop, (rule, h, at, rate))


def _update_strips(rule: Equations, h: Any, at: Any, start: int, stop: int, rate: float) -> Any:
    for first in range(start, stop, STRIP):
        last, strip = min(first + STRIP, stop), step_memory.on_the_stack(at, first)
        step_memory.decode(rule, at, strip, first, last)
        _update(0, first, last, (rule, h, strip, rate))
        if probe_kind(rule) != Probe.DESCENT:
            step_memory.encode(rule, at, strip, first, last)
    return 0


def _probe_run(rule: Equations, h: Any, at: Any, start: int, stop: int, sums: Any) -> Any:
    return _probe(sums, start, stop, (rule, h, at))


def _probe_strips(rule: Equations, h: Any, at: Any, start: int, stop: int, sums: Any) -> Any:
    for first in range(start, stop, STRIP):
        last, strip = min(first + STRIP, stop), step_memory.on_the_stack(at, first)
        step_memory.decode(rule, at, strip, first, last)
        _advance(0, first, last, (rule, h, strip))
        step_memory.encode(rule, at, strip, first, last)
        step_memory.decode(rule, at, strip, first, last)
        sums = _probe(sums, first, last, (rule, h, strip))
    return sums


def _in_any_format(run: Jitted, strips: Jitted) -> Jitted:
    """One pass. With remainders it is bound by arithmetic, so bf16 gets a loop of its own."""
    name = run.__qualname__
    each = by_class(name, lambda kind: strips if kind.record.state_dtype == "int8" else run)

    def apart(rule: Equations, h: Any, at: Any, start: int, stop: int, extra: Any) -> Any:
        if at.weight_dtype == BFLOAT16 and at.grad_dtype == FLOAT32:
            return each(rule, h, step_memory.with_usual_dtypes(at), start, stop, extra)
        return each(rule, h, at, start, stop, extra)

    def together(rule: Equations, h: Any, at: Any, start: int, stop: int, extra: Any) -> Any:
        return each(rule, h, at, start, stop, extra)

    apart.__qualname__, together.__qualname__ = f"{name}_apart", f"{name}_together"
    return by_class(name, lambda kind: apart if kind.record.master_dtype == "int16" else together)


_update_pass = _in_any_format(_update_run, _update_strips)
_probe_pass = _in_any_format(_probe_run, _probe_strips)


@inlined
def _update_chunk(rule: Equations, segment: Any, h: Any, chunk: int, ratio: float) -> None:
    if h.active:
        (start, stop), at = chunk_range(segment, chunk), step_memory.addresses(segment, h)
        _update_pass(rule, h, at, start, stop, np.float32(h.lr * ratio))


@inlined
def _update_alone(segment: Any, chunk: int, args: Any) -> None:
    rule, coefficients = args
    _update_chunk(rule, segment, coefficients[segment.tensor], chunk, 1.0)


update_chunks = over_chunks(_update_alone)  # the single pass of a rule that needs no norms


@inlined
def _probe_chunk(rule: Equations, segment: Any, h: Any, chunk: int, chunk_norms: Array) -> None:
    sums = no_sums(), no_sums()
    if h.active:
        (start, stop), at = chunk_range(segment, chunk), step_memory.addresses(segment, h)
        sums = _probe_pass(rule, h, at, start, stop, sums)
    chunk_norms[chunk, 0], chunk_norms[chunk, 1] = total(sums[0]), total(sums[1])


@inlined
def _sum_norms(chunk_norms: Array, first: int, last: int) -> tuple[float, float]:
    weight_squares = probe_squares = 0.0
    for chunk in range(first, last):
        weight_squares += chunk_norms[chunk, 0]
        probe_squares += chunk_norms[chunk, 1]
    return weight_squares, probe_squares


@kernel
def probe_and_update_chunks(
    team: int,
    rule: Equations,
    segments: Table,
    rows: Array,
    coefficients: Table,
    tensor_chunks: Array,
    chunk_norms: Array,
    tensor_norms: Array,
    cursors: Array,
    unprobed: Array,
    may_update: bool,
) -> None:
    """Both passes of a layerwise rule. A thread updates what is ready, while it is still in cache,
    and otherwise probes on; with neither to do it returns, so a second call may find updates left.

    `unprobed` counts each tensor's chunks down, and goes to -1 once its norms are set.
    """
    if team:
        share(team, this_call())
        return
    while True:
        first = peek(cursors, UPDATE_CURSOR)
        last = min(first + CLAIM, len(rows))
        ready = may_update and first < last
        for chunk in range(first, last):
            ready = ready and peek(unprobed, segments[rows[chunk]].tensor) < 0
        if ready:
            if not replace(cursors, UPDATE_CURSOR, first, last):
                continue
            for place in range(last - 1, first - 1, -1):
                tensor = segments[rows[place]].tensor
                # Backwards through the tensor, since its end was probed last.
                chunk = tensor_chunks[tensor] + tensor_chunks[tensor + 1] - 1 - place
                h, squares = coefficients[tensor], tensor_norms[tensor]
                ratio = rules.trust_ratio(rule, h, math.sqrt(squares[0]), math.sqrt(squares[1]))
                _update_chunk(rule, segments[rows[chunk]], h, chunk, ratio)
            continue

        first, last = claim(cursors, len(rows))
        if first == last:
            return
        for chunk in range(first, last):
            segment = segments[rows[chunk]]
            tensor = segment.tensor
            _probe_chunk(rule, segment, coefficients[tensor], chunk, chunk_norms)
            if fetch_add(unprobed, tensor, -1) == 1:
                norms = _sum_norms(chunk_norms, tensor_chunks[tensor], tensor_chunks[tensor + 1])
                tensor_norms[tensor, 0], tensor_norms[tensor, 1] = norms
                fetch_add(unprobed, tensor, -1)
