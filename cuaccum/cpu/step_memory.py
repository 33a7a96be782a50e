"""A step's loads and stores, in whatever formats its rule has."""

from typing import Any, NamedTuple

import numpy as np

from cuaccum.cpu import compact, memory
from cuaccum.cpu.jit import inlined
from cuaccum.cpu.lanes import Lanes, any_bit_differs, maximum, repeat, where_same
from cuaccum.cpu.memory import BFLOAT16, FLOAT32, load, load_fp32, rounded, store, store_fp32
from cuaccum.cpu.rules import Equations, has_remainders, squares, state_bytes, state_count


class Addresses(NamedTuple):
    """A segment's fields as values, which the compiler can keep in registers."""

    grad: Any
    master: Any
    weight: Any
    state1: Any
    state2: Any
    state3: Any
    scales: Any
    seed: Any  # of its first element
    grad_dtype: Any
    weight_dtype: Any


@inlined
def addresses(s: Any, h: Any) -> Addresses:
    grad, master, weight = np.int64(s.grad), np.int64(s.master), np.int64(s.weight)
    state1, state2, state3 = np.int64(s.state1), np.int64(s.state2), np.int64(s.state3)
    rest = np.int64(s.scales), s.start + h.seed, s.grad_dtype, s.weight_dtype
    return Addresses(grad, master, weight, state1, state2, state3, *rest)


@inlined
def with_usual_dtypes(at: Any) -> Addresses:
    """As constants."""
    rest = at.state2, at.state3, at.scales, at.seed, np.int32(FLOAT32), np.int32(BFLOAT16)
    return Addresses(at.grad, at.master, at.weight, at.state1, *rest)


@inlined
def on_the_stack(at: Any, first: int) -> Addresses:
    """With fp32 room in place of the 8-bit states, for the strip that starts at `first`."""
    m, v = compact.strip_on_the_stack() - 4 * first, compact.strip_on_the_stack() - 4 * first
    rest = at.state3, at.scales, at.seed, at.grad_dtype, at.weight_dtype
    return Addresses(at.grad, at.master, at.weight, m, v, *rest)


@inlined
def _blocks(rule: Equations, stored: Addresses, at: Addresses) -> Any:
    if state_count(rule) > 1:
        return (stored.state1, stored.state2, stored.scales), at.state1, at.state2, squares(rule)
    return (np.int64(0), stored.state1, stored.scales), at.state2, at.state1, squares(rule)


@inlined
def decode(rule: Equations, stored: Addresses, at: Addresses, first: int, last: int) -> None:
    codes, m, v, squared = _blocks(rule, stored, at)
    compact.decode(codes, m, v, squared, first, last)


@inlined
def encode(rule: Equations, stored: Addresses, at: Addresses, first: int, last: int) -> None:
    codes, m, v, squared = _blocks(rule, stored, at)
    compact.encode(codes, m, v, squared, at.seed, first, last)


@inlined
def load_grad(h: Any, at: Addresses, i: int, n: int) -> Lanes:
    memory.look_ahead(at.grad, at.grad_dtype, i, True)
    return load(at.grad, at.grad_dtype, i, n) * h.grad_factor1 * h.grad_factor2


@inlined
def _load_state(rule: Equations, base: int, i: int, n: int) -> Lanes:
    return load(base, BFLOAT16 if state_bytes(rule) == 2 else FLOAT32, i, n)


@inlined
def _store_state(rule: Equations, base: int, i: int, n: int, values: Lanes, noise: Lanes) -> Lanes:
    if state_bytes(rule) == 2:
        values = compact.randomly_bf16(values, noise)
        compact.store_upper_halves(base + 2 * i, n, values)
    else:
        store_fp32(base + 4 * i, n, values)
    return values


@inlined
def load_states(rule: Equations, at: Addresses, i: int, n: int) -> tuple[Lanes, Lanes]:
    m = _load_state(rule, at.state1, i, n) if state_count(rule) > 0 else repeat(0)
    v = _load_state(rule, at.state2, i, n) if state_count(rule) > 1 else repeat(0)
    return m, v


@inlined
def store_states(rule: Equations, at: Addresses, i: int, n: int, m: Lanes, v: Lanes) -> Any:
    """Returns them as a load would find them."""
    noise = compact.noise(at.seed + i)
    if state_count(rule) > 0:
        m = _store_state(rule, at.state1, i, n, m, compact.high_half(noise))
    if state_count(rule) > 1:
        v = _store_state(rule, at.state2, i, n, v, noise)
    return m, v


@inlined
def raise_peak(rule: Equations, at: Addresses, i: int, n: int, v: Lanes) -> Lanes:
    memory.look_ahead(at.state3, BFLOAT16 if state_bytes(rule) == 2 else FLOAT32, i, True)
    peak = maximum(_load_state(rule, at.state3, i, n), v)
    _store_state(rule, at.state3, i, n, peak, compact.noise(at.seed + i))
    return peak


@inlined
def _has_remainder(rule: Equations, at: Addresses) -> bool:
    return has_remainders(rule) and at.weight_dtype == BFLOAT16


@inlined
def load_masters(rule: Equations, at: Addresses, i: int, n: int) -> Lanes:
    if _has_remainder(rule, at):
        remainders = compact.load_remainders(at.master + 2 * i, n)
        return compact.joined(load(at.weight, BFLOAT16, i, n), remainders)
    return load_fp32(at.master + 4 * i, n)


@inlined
def follow_weights(rule: Equations, at: Addresses, i: int, n: int) -> tuple[Lanes, Lanes]:
    """The masters and the weights. A master that no longer rounds to its weight is set to it."""
    p = load_masters(rule, at, i, n)
    if at.weight_dtype == FLOAT32:
        return p, p
    if _has_remainder(rule, at):
        return p, load(at.weight, BFLOAT16, i, n)
    weights, expected = load(at.weight, at.weight_dtype, i, n), rounded(p, at.weight_dtype)
    if any_bit_differs(expected, weights):
        p = where_same(expected, weights, p)
        store_fp32(at.master + 4 * i, n, p)
    return p, weights


@inlined
def store_masters(rule: Equations, at: Addresses, i: int, n: int, p: Lanes) -> None:
    """And the weights."""
    if _has_remainder(rule, at):
        weights = rounded(p, BFLOAT16)
        compact.store_upper_halves(at.weight + 2 * i, n, weights)
        compact.store_remainders(at.master + 2 * i, n, compact.remainder(p, weights))
        return
    store_fp32(at.master + 4 * i, n, p)
    if at.weight_dtype != FLOAT32:
        store(at.weight, at.weight_dtype, i, n, p)


@inlined
def look_ahead(rule: Equations, at: Addresses, i: int, last_use: bool) -> None:
    memory.look_ahead(at.master, BFLOAT16 if _has_remainder(rule, at) else FLOAT32, i, last_use)
    if at.weight_dtype != FLOAT32:
        memory.look_ahead(at.weight, at.weight_dtype, i, False)  # the next forward pass reads them
    dtype = BFLOAT16 if state_bytes(rule) == 2 else FLOAT32
    if state_count(rule) > 0 and state_bytes(rule) > 1:
        memory.look_ahead(at.state1, dtype, i, last_use)
    if state_count(rule) > 1 and state_bytes(rule) > 1:
        memory.look_ahead(at.state2, dtype, i, last_use)
