"""The update rules, 16 elements at a time. raw_kernels/rules.cuh has their twins.

`h` is a row of COEFFICIENTS, g the unscaled and clipped gradient, p the fp32 weight, and m and v
the states. `advance` returns the new states, and `descent` is then subtracted from p. `rate` is lr
times the trust ratio.
"""

from collections import namedtuple
from collections.abc import Callable
from itertools import product
from operator import attrgetter
from typing import Any

import numpy as np

from cuaccum.cpu.jit import Jitted, by_class
from cuaccum.cpu.lanes import Lanes, absolute, maximum, repeat, sqrt
from cuaccum.rules import MASTER_DTYPES, RULES, STATE_DTYPES, Rule


class Equations(namedtuple("Equations", "unused", defaults=[0])):
    """A named tuple, because Numba compiles a kernel afresh for each such class passed to it."""

    def trust_ratio(self, h: Any, weight_norm: float, probe_norm: float) -> Any:
        return 1.0


class AdamW(Equations):
    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        return h.beta1 * m + h.one_minus_beta1 * g, h.beta2 * v + h.one_minus_beta2 * g * g

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        return rate * (m * h.correction1 / (sqrt(v * h.correction2) + h.eps) + h.weight_decay * p)


class Lamb(AdamW):
    def trust_ratio(self, h: Any, weight_norm: float, probe_norm: float) -> Any:
        if weight_norm == 0 or probe_norm == 0 or not (h.always_adapt or h.weight_decay):
            return 1.0
        return min(weight_norm / probe_norm, 1.0) if h.trust_clip else weight_norm / probe_norm


class Adam(Equations):
    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        g = g + h.weight_decay * p
        return h.beta1 * m + h.one_minus_beta1 * g, h.beta2 * v + h.one_minus_beta2 * g * g

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        direction = m * h.correction1 / (sqrt(v * h.correction2) + h.eps)
        return rate * (direction + h.decoupled_decay * p)


class Amsgrad(Adam):
    """With a third state, `descent` is given the largest v so far."""


class AmsgradW(AdamW):
    """Likewise."""


class Adamax(Equations):
    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        g = g + h.weight_decay * p
        return h.beta1 * m + h.one_minus_beta1 * g, maximum(absolute(g) + h.eps, h.beta2 * v)

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        return rate * (m * h.correction1 / v)


class SGD(Equations):  # beta1 is the momentum
    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        return h.beta1 * m + h.inflow * (g + h.weight_decay * p), v

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        return rate * (g + h.weight_decay * p + h.beta1 * m if h.nesterov else m)


class Lars(Equations):  # beta1 is the momentum
    def trust_ratio(self, h: Any, weight_norm: float, probe_norm: float) -> Any:
        if weight_norm == 0 or probe_norm == 0 or not h.weight_decay:
            return 1.0
        return h.lars_coeff * weight_norm / (probe_norm + h.weight_decay * weight_norm + h.eps)

    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        return h.beta1 * m + rate * (g + h.weight_decay * p), v

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        return m


class DecayedAdagrad(Equations):  # beta2 is the decay
    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        return h.beta2 * m + h.one_minus_beta2 * g * g, v

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        return rate * (g / (sqrt(m) + h.eps))


class DgcMomentum(Equations):
    """m is the velocity. Where a tensor is compressed, v collects the updates not yet sent."""

    def advance(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Any:
        g = g + h.weight_decay * p
        m = h.beta1 * (m + g) if h.compressed and h.nesterov else h.beta1 * m + g
        return m, v + (m + g if h.nesterov else m) if h.compressed else v

    def descent(self, h: Any, rate: float, g: Lanes, p: Lanes, m: Lanes, v: Lanes) -> Lanes:
        dense = rate * (g + h.weight_decay * p + h.beta1 * m if h.nesterov else m)
        return repeat(0) if h.compressed else dense


def _name(rule: Rule) -> str:
    return f"{rule.name}_{rule.master_dtype}_{rule.state_dtype}"


def equations_of(rule: Rule) -> Equations:
    return globals()[_name(rule)]()


# A class for each rule in each format. Numba's cache finds them by their names in this module.
for _rule, _master, _state in product(RULES.values(), MASTER_DTYPES, STATE_DTYPES):
    _rule = _rule._replace(master_dtype=_master, state_dtype=_state)
    globals()[_name(_rule)] = type(_name(_rule), (globals()[_rule.name],), {"record": _rule})


def _constant(name: str, of_record: Callable[[Rule], object]) -> Jitted:
    def choose(equations: Any) -> Jitted:
        value = of_record(equations.record)
        return lambda rule: value

    return by_class(name, choose)


advance, descent, trust_ratio = (
    by_class(name, attrgetter(name)) for name in ("advance", "descent", "trust_ratio")
)
state_count = _constant("state_count", lambda rule: len(rule.states))
probe_kind = _constant("probe_kind", attrgetter("probe"))
squares = _constant("squares", attrgetter("squares"))
has_remainders = _constant("has_remainders", lambda rule: rule.master_dtype == "int16")
state_bytes = _constant("state_bytes", lambda rule: np.dtype(rule.state_dtype).itemsize)
