"""The passes of an update rule over its chunks: the twin of raw_kernels/step_update.cu."""

import math
from typing import Any, NamedTuple

import numpy as np

from cuaccum.arrays import Array
from cuaccum.cpu import rules
from cuaccum.cpu.atomics import fetch_add, peek, replace
from cuaccum.cpu.jit import inlined, kernel
from cuaccum.cpu.lanes import (
    Lanes,
    add_squares,
    any_bit_differs,
    maximum,
    no_sums,
    repeat,
    total,
    where_same,
)
from cuaccum.cpu.memory import (
    FLOAT32,
    load,
    load_fp32,
    look_ahead,
    rounded,
    store,
    store_fp32,
    swept,
)
from cuaccum.cpu.multi_tensor import CLAIM, chunk_range, claim, over_chunks
from cuaccum.cpu.rules import Equations, probe_kind, state_count
from cuaccum.cpu.sharing import share, this_call
from cuaccum.rules import Probe
from cuaccum.tables import Table

UPDATE_CURSOR = 16  # its place among the cursors, a cache line or two away from the probe's


class _Addresses(NamedTuple):
    """A segment's fields as values, which the compiler can keep in registers."""

    grad: Any
    master: Any
    weight: Any
    state1: Any
    state2: Any
    state3: Any
    grad_dtype: int
    weight_dtype: int


@inlined
def _addresses(s: Any) -> _Addresses:
    grad, master, weight = np.int64(s.grad), np.int64(s.master), np.int64(s.weight)
    state1, state2, state3 = np.int64(s.state1), np.int64(s.state2), np.int64(s.state3)
    return _Addresses(grad, master, weight, state1, state2, state3, s.grad_dtype, s.weight_dtype)


@inlined
def _load_grad(h: Any, at: _Addresses, i: int, n: int) -> Lanes:
    return load(at.grad, at.grad_dtype, i, n) * h.grad_factor1 * h.grad_factor2


@inlined
def _load_states(rule: Equations, at: _Addresses, i: int, n: int) -> tuple[Lanes, Lanes]:
    m = load_fp32(at.state1 + 4 * i, n) if state_count(rule) > 0 else repeat(0)
    v = load_fp32(at.state2 + 4 * i, n) if state_count(rule) > 1 else repeat(0)
    return m, v


@inlined
def _store_states(rule: Equations, at: _Addresses, i: int, n: int, m: Lanes, v: Lanes) -> None:
    if state_count(rule) > 0:
        store_fp32(at.state1 + 4 * i, n, m)
    if state_count(rule) > 1:
        store_fp32(at.state2 + 4 * i, n, v)


@inlined
def _follow_weights(at: _Addresses, i: int, n: int) -> tuple[Lanes, Lanes]:
    """The masters and the weights. A master that no longer rounds to its weight is set to it."""
    p = load_fp32(at.master + 4 * i, n)
    if at.weight_dtype == FLOAT32:
        return p, p
    weights, expected = load(at.weight, at.weight_dtype, i, n), rounded(p, at.weight_dtype)
    if any_bit_differs(expected, weights):
        p = where_same(expected, weights, p)
        store_fp32(at.master + 4 * i, n, p)
    return p, weights


@inlined
def _look_ahead(rule: Equations, at: _Addresses, i: int, last_use: bool) -> None:
    look_ahead(at.master, FLOAT32, i, last_use)
    if at.weight_dtype != FLOAT32:
        look_ahead(at.weight, at.weight_dtype, i, False)  # the next forward pass reads them
    if state_count(rule) > 0:
        look_ahead(at.state1, FLOAT32, i, last_use)
    if state_count(rule) > 1:
        look_ahead(at.state2, FLOAT32, i, last_use)


@swept
def _probe(sums: Any, i: int, n: int, args: Any) -> Any:
    rule, h, at = args
    _look_ahead(rule, at, i, False)
    look_ahead(at.grad, at.grad_dtype, i, True)
    p, weights = _follow_weights(at, i, n)
    probed = g = _load_grad(h, at, i, n)
    if probe_kind(rule) == Probe.DESCENT:
        m, v = _load_states(rule, at, i, n)
        m, v = rules.advance(rule, h, np.float32(1), g, p, m, v)
        _store_states(rule, at, i, n, m, v)
        probed = rules.descent(rule, h, np.float32(1), g, p, m, v)
    normed = p if h.use_master_param_norm else weights
    return add_squares(sums[0], normed), add_squares(sums[1], probed)


@swept
def _update(carry: int, i: int, n: int, args: Any) -> int:
    rule, h, at, rate = args
    _look_ahead(rule, at, i, True)
    if probe_kind(rule) == Probe.NOTHING:
        p = _follow_weights(at, i, n)[0]
    else:
        p = load_fp32(at.master + 4 * i, n)
    m, v = _load_states(rule, at, i, n)
    g = repeat(0)
    if probe_kind(rule) != Probe.DESCENT:  # else the probe has advanced the states
        look_ahead(at.grad, at.grad_dtype, i, True)
        g = _load_grad(h, at, i, n)
        m, v = rules.advance(rule, h, rate, g, p, m, v)
        _store_states(rule, at, i, n, m, v)
    if state_count(rule) > 2 and h.amsgrad:
        look_ahead(at.state3, FLOAT32, i, True)
        v = maximum(load_fp32(at.state3 + 4 * i, n), v)
        store_fp32(at.state3 + 4 * i, n, v)
    p = p - rules.descent(rule, h, rate, g, p, m, v)
    store_fp32(at.master + 4 * i, n, p)
    if at.weight_dtype != FLOAT32:
        store(at.weight, at.weight_dtype, i, n, p)
    return carry


@inlined
def _update_chunk(rule: Equations, segment: Any, h: Any, chunk: int, ratio: float) -> None:
    if h.active:
        start, stop = chunk_range(segment, chunk)
        _update(0, start, stop, (rule, h, _addresses(segment), np.float32(h.lr * ratio)))


@inlined
def _update_alone(segment: Any, chunk: int, args: Any) -> None:
    rule, coefficients = args
    _update_chunk(rule, segment, coefficients[segment.tensor], chunk, 1.0)


update_chunks = over_chunks(_update_alone)  # the single pass of a rule that needs no norms


@inlined
def _probe_chunk(rule: Equations, segment: Any, h: Any, chunk: int, chunk_norms: Array) -> None:
    sums = no_sums(), no_sums()
    if h.active:
        start, stop = chunk_range(segment, chunk)
        sums = _probe(sums, start, stop, (rule, h, _addresses(segment)))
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
