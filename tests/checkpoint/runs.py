"""A small training run whose gradients depend only on the step, and bitwise comparison of runs."""

import numpy as np
from ml_dtypes import bfloat16

import cuaccum as ca
from tests.devices import Cpu
from tests.support import Prescaled

RULES = {
    "Lamb": {},
    "AdamW": {},
    "Adam": {"weight_decay": 0.1},
    "Adamax": {},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Lars": {},
    "DecayedAdagrad": {},
}
TENSORS = {
    "conv": ((4, 5, 3, 3), bfloat16),
    "head:0": ((7, 19), np.float16),
    "bias": ((70,), np.float32),
    "scalar": ((), bfloat16),
    "empty": ((0, 3), np.float16),
    "frozen": ((3, 4), bfloat16),
}
OVERFLOW_STEP = 1


def draw(shape, dtype, *seed):
    return np.asarray(np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def in_order(array, order):
    """The same values, with `order` as the axes from slowest to fastest in memory."""
    return array.transpose(order).copy().transpose(np.argsort(order))


class Run:
    def __init__(
        self,
        device=None,
        rule="AdamW",
        seed=0,
        *,
        tensors=TENSORS,
        named=True,
        frozen=("frozen",),
        channels_last=False,
        scaler=True,
        **options,
    ):
        self.device, self.params = device or Cpu(), {}
        for i, (name, (shape, dtype)) in enumerate(tensors.items()):
            weight = draw(shape, dtype, seed, i)
            if channels_last and weight.ndim > 1:
                weight = in_order(weight, (0, 2, 3, 1) if weight.ndim == 4 else (1, 0))
            self.params[name] = ca.Parameter(
                self.device.array(weight), name if named else None, name not in frozen
            )
        groups = [
            {"params": [p for name, p in self.params.items() if name != "bias"]},
            {"params": [p for name, p in self.params.items() if name == "bias"], "lr": 0.02},
        ]
        scaler = Prescaled(8.0, growth_interval=3) if scaler else None
        self.opt = getattr(ca, rule)(groups, 0.01, scaler=scaler, **RULES[rule], **options)

    def backward(self, step):
        for name, p in self.params.items():
            grad = draw(p.data.shape, np.float32, step, *name.encode())
            if step == OVERFLOW_STEP and name == "conv":
                grad[...] = np.inf
            if name != "bias" or step % 2 == 0:  # so that the counts differ
                p.accumulate(self.device.array(grad))

    def train(self, start, stop):
        for step in range(start, stop):
            self.backward(step)
            self.opt.step()
            self.opt.lr *= 0.9
        return self

    def weights(self):
        return {name: self.device.host(p.data) for name, p in self.params.items()}

    def set_weights(self, weights):
        for name, p in self.params.items():
            p.data[...] = self.device.array(weights[name])

    def snapshot(self):
        return bits({"weights": self.weights(), "state": self.opt.state_dict()})


def bits(tree):
    """A tree that `==` compares bit for bit."""
    if isinstance(tree, dict):
        return {key: bits(value) for key, value in tree.items()}
    if isinstance(tree, np.ndarray):
        return tree.dtype.name, tree.shape, tree.tobytes()
    return tree
