"""The clipped optimizer step that every contestant takes, and its check against float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuaccum.arrays import BFLOAT16, FLOAT32, FLOAT64
from cuaccum.testing.check_tensors import RULES
from cuaccum.testing.compare import expect
from cuaccum.testing.equations import Reference

OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
MAX_NORM = 1.0
_SAMPLES = 12


class Stepper(NamedTuple):
    step: Callable  # queues one step, from gradients that are in place
    read: Callable  # tensor's index -> its master and its weight, on the host
    wait: Callable | None = None  # for work on another stream


class Problem:
    """Host weights and gradients. They are windows on two arrays, which saves seconds."""

    def __init__(self, shapes):
        rng, size = np.random.default_rng(0), max(map(math.prod, shapes)) + len(shapes)
        weights = (0.02 * rng.standard_normal(size, FLOAT32)).astype(BFLOAT16)
        grads = 0.01 * rng.standard_normal(size, FLOAT32)
        self.weights, self.grads = (
            [values[i : i + math.prod(shape)].reshape(shape) for i, shape in enumerate(shapes)]
            for values in (weights, grads)
        )

    def verify(self, rule, stepper):
        """Take the first step, and compare a sample of the tensors with float64."""
        stepper.step()
        norm = math.sqrt(sum(np.square(grad).sum(dtype=FLOAT64) for grad in self.grads))
        last = len(self.weights) - 1
        for i in sorted({round(place) for place in np.linspace(1, last, _SAMPLES)}):
            start = self.weights[i].astype(FLOAT64)
            grad = min(1, MAX_NORM / norm) * self.grads[i].astype(FLOAT64)
            reference = Reference(RULES[rule][0], [start], **OPTIONS)
            reference.step([grad])
            (want,) = reference.weights
            master, weight = stepper.read(i)
            expect(f"master {i}", master, want, 2e-3 * abs(want - start) + 3e-8)
            expect(f"weight {i}", weight, master.astype(BFLOAT16))
