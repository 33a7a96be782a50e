"""Seeded random sequences of what a training script may do, beside plain torch."""

import random
from copy import deepcopy

import pytest
import torch
from torch import nn

import cuaccum as ca
import cuaccum.torch as cat

from .support import assert_close, fused

RULES = {"SGD": {"momentum": 0.9}, "AdamW": {"eps": 1e-2}, "Adamax": {"eps": 1e-2}}


class Script:
    """Each public method is an operation. `i` picks a parameter, or a batch."""

    def __init__(self, rule, ours):
        torch.manual_seed(0)
        layers = nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 5)
        self.model, self.ours, self.kept = nn.Sequential(*layers), ours, []
        self.model[3].weight = self.model[0].weight
        self.saved, self.spent = None, False
        home = cat if ours else torch.optim
        self.opt = getattr(home, rule)(self._params()[:-1], lr=0.05, **RULES[rule])
        if ours:
            fused(self.model)

    def _params(self):
        return list(self.model.parameters())

    def _members(self):
        return [p for group in self.opt.param_groups for p in group["params"]]

    def _pick(self, i):
        return self._members()[i % len(self._members())]

    def _loss(self, i):
        tokens = torch.randint(5, (1 + i % 4,), generator=torch.Generator().manual_seed(i))
        return nn.functional.cross_entropy(self.model(tokens), tokens.roll(1))

    def _drop_spent(self):
        """The one stated difference, which torch's script makes up for."""
        if self.spent and not self.ours:
            self.opt.zero_grad()
        self.spent = False

    def backward(self, i):
        self._drop_spent()
        self._loss(i).backward()

    def deferred_backward(self, i):
        self._drop_spent()
        with cat.deferred(store := ca.WeightGradStore()):
            self._loss(i).backward()
        store.drain()

    def autograd_grad(self, i):
        if not self.spent:
            self.kept += torch.autograd.grad(self._loss(i), [self.model[0].weight])

    def step(self, _):
        if self.ours or not self.spent:
            self.opt.step()
        self.spent = True

    def zero_grad(self, i):
        (self.opt if i % 3 else self.model).zero_grad(set_to_none=bool(i % 2))
        self.spent = False

    def clip(self, _):
        if not self.spent:
            nn.utils.clip_grad_norm_(self._params(), 0.5)

    def assign_grad(self, i):
        if not self.spent:
            self._pick(i).grad = torch.full_like(self._pick(i), 0.1) if i % 3 else None

    def keep_grad(self, i):
        if (grad := self._pick(i).grad) is not None:
            self.kept.append(grad)
            self._pick(i).grad = None

    def freeze_or_thaw(self, i):
        if (p := self._pick(i)) is not self.model[0].weight:
            p.requires_grad_(not p.requires_grad)

    def add_group(self, _):
        if len(self.opt.param_groups) == 1 and not self.spent:
            self.opt.add_param_group({"params": self._params()[-1:], "lr": 0.02})
            self.saved = None

    def set_rate(self, i):
        self.opt.param_groups[0]["lr"] = 0.01 * (i % 5)

    def edit_weight(self, i):
        self._pick(i).detach().mul_(0.9)

    def move_weight(self, i):
        self._pick(i).data = self._pick(i).data.clone()
        if self.spent:  # which would go with the old memory
            self.opt.zero_grad()

    def forget_state(self, i):
        self.opt.state.pop(self._pick(i), None)

    def save(self, _):
        self.saved = deepcopy((self.model.state_dict(), self.opt.state_dict()))

    def load(self, _):
        if self.saved:
            self.zero_grad(3)
            self.model.load_state_dict(self.saved[0])
            self.opt.load_state_dict(deepcopy(self.saved[1]))

    def copy(self, _):
        self.zero_grad(3)
        self.model, self.opt = deepcopy((self.model, self.opt))

    def _seen(self):
        return [*self._params(), *(p.grad for p in self._params()), *self.kept]


OPERATIONS = [name for name in vars(Script) if name[0] != "_"] + ["backward", "step"] * 4


def follow(seed, length):
    draw = random.Random(seed)
    rule, history = draw.choice(list(RULES)), []
    scripts = Script(rule, True), Script(rule, False)
    for _ in range(length):
        history.append((draw.choice(OPERATIONS), draw.randrange(1000)))
        try:
            for script in scripts:
                getattr(script, history[-1][0])(history[-1][1])
            for ours, theirs in zip(*(script._seen() for script in scripts), strict=True):
                assert_close(ours, theirs, 1e-3)
        except Exception as error:
            error.add_note(
                f"{rule} after {len(history)} operations, which end with {history[-12:]}"
            )
            raise


@pytest.mark.parametrize("seed", range(40))
def test_on_the_cpu(seed):
    follow(seed, 60)


def test_on_each_back_end(back_end):
    follow(40, 100)
