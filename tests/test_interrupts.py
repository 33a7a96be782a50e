"""Each call that changes state takes effect whole or not at all, whatever comes between."""

import numpy as np
import pytest

import cuaccum as ca
from tests import sweeps
from tests.support import BF16, DY, FP32, Prescaled, X

X16, DY16 = X.astype(BF16), DY.astype(BF16)


class Run:
    """One step into training, with a gradient, and a parameter that has just been unfrozen."""

    def __init__(self, waiting=0, **options):
        self.w, self.b = ca.Parameter(X16.copy()), ca.Parameter(np.ones(2, FP32))
        self.late = ca.Parameter(X16.copy(), requires_grad=False)
        self.extra = ca.Parameter(np.ones(3, BF16))
        self.params, self.store = [self.w, self.b, self.late, self.extra], ca.WeightGradStore()
        scaler = Prescaled(4.0, growth_interval=1)
        self.opt = ca.Lamb(self.params[:3], 0.1, scaler=scaler, **options)
        product(self)
        self.opt.step(last=True)
        self.saved = self.opt.state_dict()
        product(self)
        self.opt.step(last=True)
        self.late.requires_grad = True
        self.late.accumulate(DY16)
        product(self)
        for _ in range(waiting):
            put(self)
            self.store.put(DY16, X16, self.late)
            self.store.flush()

    def __del__(self):
        self.store.clear()

    def moment(self):
        shard = self.opt.shard
        fields = [field for piece in shard.pieces.values() for field in piece.fields.values()]
        held = [p.data for p in self.params] + [p.main_grad for p in self.params]
        arrays = [*held, *fields, shard.counts, self.opt.scaler.scale]
        waiting = len(self.store), len(list(self.store.waiting()))
        bits = [None if array is None else array.tobytes() for array in arrays]
        return bits, waiting, shard.sums.calls, self.opt.lr, bool(shard.sums.torn)

    def finish(self):
        self.store.drain()
        self.extra.accumulate(np.ones(3, BF16))
        for _ in range(3):
            self.opt.step()
            product(self)
        return self.moment()


def product(run):
    ca.linear_grad_add(X16, DY16, run.w, run.b)


def put(run):
    run.store.put(X16, DY16, run.w, run.b)


def grouped(run):
    ca.linear_grad_add_grouped([X16, DY16], [DY16, X16], [run.w, run.late], [run.b, None])


# Each with the options of its run.
CALLS = {
    "linear_grad_add": (product, {}),
    "linear_grad_add_grouped": (grouped, {}),
    "accumulate": (lambda run: ca.accumulate([run.w, run.extra], [X16, np.ones(3, BF16)]), {}),
    "unscale": (lambda run: ca.unscale(run.params, 2.0), {}),
    "put": (put, {}),
    "flush": (lambda run: run.store.flush(), {"waiting": 1}),
    "pop": (lambda run: run.store.pop(), {"waiting": 2}),
    "drain": (lambda run: run.store.drain(), {"waiting": 2}),
    "clear": (lambda run: run.store.clear(), {"waiting": 2}),
    "step": (lambda run: run.opt.step(), {}),
    "step in a window": (lambda run: run.opt.step(), {"accumulation_steps": 2}),
    "zero_grad": (lambda run: run.opt.zero_grad(), {}),
    "add_param_group": (lambda run: run.opt.add_param_group({"params": [run.extra]}), {}),
    "set_master": (lambda run: run.opt.set_master(run.late, DY + 2**-12), {}),
    "lr": (lambda run: setattr(run.opt, "lr", 0.5), {}),
    "load_state_dict": (lambda run: run.opt.load_state_dict(run.saved), {}),
}


def case(name):
    call, options = CALLS[name]
    return lambda: Run(**options), call


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c(name, times):
    seen = sweeps.sweep_ctrl_c(*case(name), 3, times)
    assert seen["retried"]
    # A single product is too quick to hold signals back for, and a second Ctrl-C is never held.
    assert not seen["refused"] or times == 2 or name == "linear_grad_add"


@pytest.mark.parametrize("name", ["accumulate", "step", "add_param_group", "set_master", "put"])
def test_no_memory(name):
    assert sweeps.sweep_no_memory(*case(name))["retried"]


@pytest.mark.parametrize("other", ["linear_grad_add", "step", "drain"])
@pytest.mark.parametrize("name", CALLS)
def test_a_second_thread(name, other):
    make, call = case(name)
    if other == "step" and (name == "put" or "waiting" in CALLS[name][1]):
        other = "put"  # a step is refused while products wait
    if (name, other) == ("pop", "drain"):
        other = "pop"
    assert sweeps.sweep_threads(make, call, CALLS[other][0], 7)
