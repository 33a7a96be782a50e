"""The update rules in float64, written as their equations: what `check` and the tests expect.

Each takes a weight p, its gradient g, its state s and the options o, and returns the new weight.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.linalg import norm

from cuaccum.arrays import Array

Equations = Callable[[Array, Array, Any, Any], Array]


def _adam_direction(g: Array, s: Any, o: Any) -> Array:
    b1, b2 = o.betas
    s.m = b1 * s.m + (1 - b1) * g
    s.v = b2 * s.v + (1 - b2) * g**2
    return s.m / (1 - b1**s.t) / (np.sqrt(s.v / (1 - b2**s.t)) + o.eps)


def lamb(p: Array, g: Array, s: Any, o: Any) -> Array:
    u = _adam_direction(g, s, o) + o.weight_decay * p
    adapts = (o.always_adapt or o.weight_decay) and norm(p) and norm(u)
    ratio = float(norm(p) / norm(u)) if adapts else 1
    return p - o.lr * (min(ratio, 1) if o.trust_clip else ratio) * u


def adamw(p: Array, g: Array, s: Any, o: Any) -> Array:
    return p * (1 - o.lr * o.weight_decay) - o.lr * _adam_direction(g, s, o)


def adam(p: Array, g: Array, s: Any, o: Any) -> Array:
    return p - o.lr * _adam_direction(g + o.weight_decay * p, s, o)


def adamax(p: Array, g: Array, s: Any, o: Any) -> Array:
    (b1, b2), g = o.betas, g + o.weight_decay * p
    s.m = b1 * s.m + (1 - b1) * g
    s.v = np.maximum(abs(g) + o.eps, b2 * s.v)
    return p - o.lr * s.m / (1 - b1**s.t) / s.v


def sgd(p: Array, g: Array, s: Any, o: Any) -> Array:
    g = g + o.weight_decay * p
    s.m = o.momentum * s.m + g
    return p - o.lr * (g + o.momentum * s.m if o.nesterov else s.m)


def lars(p: Array, g: Array, s: Any, o: Any) -> Array:
    rate = o.lr
    if norm(p) and norm(g) and o.weight_decay:
        rate *= o.lars_coeff * norm(p) / (norm(g) + o.weight_decay * norm(p) + o.eps)
    s.m = o.momentum * s.m + rate * (g + o.weight_decay * p)
    return p - s.m


def decayed_adagrad(p: Array, g: Array, s: Any, o: Any) -> Array:
    s.v = o.decay * s.v + (1 - o.decay) * g**2
    return p - o.lr * g / (np.sqrt(s.v) + o.eps)


class Reference:
    """A whole step: multiply, clip, and apply `equations` to each weight that has a gradient."""

    def __init__(
        self,
        equations: Equations,
        weights: Sequence[Array],
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        self.equations, self.max_grad_norm = equations, max_grad_norm
        self.options = {"always_adapt": True, "trust_clip": False, "nesterov": False} | options
        self.weights = [np.asarray(w, np.float64) for w in weights]
        self.states = [SimpleNamespace(m=0.0, v=0.0, t=0) for _ in weights]

    def step(self, grads: Sequence[Array | None], multiplier: float = 1.0) -> float:
        """Returns the norm before clipping."""
        given = {
            i: multiplier * np.asarray(g, np.float64) for i, g in enumerate(grads) if g is not None
        }
        total = float(np.sqrt(sum(np.sum(g**2) for g in given.values())))
        clip = self.max_grad_norm / max(total, self.max_grad_norm) if self.max_grad_norm else 1
        options = SimpleNamespace(**self.options)
        for i, g in given.items():
            self.states[i].t += 1
            self.weights[i] = self.equations(self.weights[i], clip * g, self.states[i], options)
        return total
