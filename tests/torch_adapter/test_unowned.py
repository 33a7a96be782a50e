"""Threads and Ctrl-C, where `.grad` is torch's own and no optimizer's lock guards it."""

import itertools
import signal
import sys
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

from cuaccum.grads.products import Plan
from tests.sweeps import on_ctrl_c
from tests.test_plans import PACKAGE

from .support import DB, DY, G, X, fused


@pytest.mark.parametrize("warm", [False, True])
def test_a_second_thread_waits_for_the_first_gradient(monkeypatch, warm, products):
    layer, add = fused(nn.Linear(2, 2)), Plan.add
    if warm:
        layer(X).backward(DY)
        layer.zero_grad()
    second = threading.Thread(target=lambda: layer(X).backward(2 * DY))

    def add_and_let_the_second_in(*args):
        add(*args)
        if second.ident is None:
            second.start()
            second.join(0.2)

    monkeypatch.setattr(Plan, "add", add_and_let_the_second_in)
    layer(X).backward(DY)
    second.join()
    assert torch.equal(layer.weight.grad, 3 * G)
    assert torch.equal(layer.bias.grad, 3 * DB)


def interrupted(work, moment):
    """Whether `work` made so many calls of ours that Ctrl-C came."""
    moments = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Python handles a signal at a call, and never between a `with` block and its exit.
        if event in ("call", "return") and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)
        return trace

    with suppress(KeyboardInterrupt), on_ctrl_c(signal.default_int_handler):
        sys.settrace(trace)
        try:
            work()
        finally:
            sys.settrace(None)
        return False
    return True


@pytest.mark.parametrize("before", [(), ("weight",), ("bias",), ("weight", "bias")], ids=str)
def test_ctrl_c_leaves_both_gradients_or_neither(before):
    layer, outcomes = fused(nn.Linear(2, 2)), set()
    layer(X).backward(DY)
    for moment in itertools.count():
        for name, parameter in layer.named_parameters():
            parameter.grad = torch.zeros_like(parameter) if name in before else None
        loss = (layer(X) * DY).sum()
        if not interrupted(loss.backward, moment):
            break
        added = layer.weight.grad is not None and bool(layer.weight.grad.any())
        outcomes.add(added)
        for parameter, whole in (layer.weight, G), (layer.bias, DB):
            found = 0 * whole if parameter.grad is None else parameter.grad
            assert torch.equal(found, added * whole)
    assert outcomes == {False, True}
