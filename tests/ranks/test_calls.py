"""Ranks in different calls, or of which one fails: an error on every rank, and no harm done."""

from itertools import permutations
from unittest import mock

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.dist.host import HostCommunicator
from tests.support import BF16, assert_equal, give, parameter

CALLS = "the constructor", "step", "add_param_group", "master", "state_dict"
CALLS += "load_state_dict", "save", "load"


@pytest.fixture
def ranks(world):
    """Joined through the host. test_gpus.py has what NCCL does."""
    return world(2, nccl=False)


class Run:
    """Two weights of ones, which each step lowers by its gradient."""

    def __init__(self, device, comm, size=200, **options):
        self.device, self.comm = device, comm
        self.params = [parameter(device, np.ones(size), BF16) for _ in range(2)]
        self.opt = ca.SGD(self.params, 1.0, comm=comm, **options)

    def give(self, gradient=1.0):
        give(self.device, self.params, [np.full(p.data.shape, gradient) for p in self.params])
        return self

    def step(self, gradient=1.0):
        self.give(gradient).opt.step()
        return self

    def expect(self, weight):
        for p in self.params:
            assert_equal(self.device, p.data, np.full(p.data.shape, weight))

    def calls(self, folder):
        opt, state, extra = self.opt, self.opt.state_dict(), parameter(self.device, [1])
        ca.save(folder, opt)
        actions = (
            lambda: ca.SGD([extra], comm=self.comm),
            opt.step,
            lambda: opt.add_param_group({"params": [extra]}),
            lambda: opt.master(self.params[0]),
            opt.state_dict,
            lambda: opt.load_state_dict(state),
            lambda: ca.save(folder, opt),
            lambda: ca.load(folder, opt),
        )
        return dict(zip(CALLS, actions, strict=True))


def assert_every_pair_is_refused(comm, calls):
    for usual, odd in permutations(CALLS, 2):
        message = f"rank 0 is in {usual}, but rank {comm.size - 1} is in {odd}:"
        with pytest.raises(RuntimeError, match=message):
            calls[odd if comm.rank == comm.size - 1 else usual]()


def test_every_pair_of_different_calls(ranks, folder):
    def rank(comm):
        run = Run(ranks.device, comm).step()
        calls = run.calls(folder)
        run.give(2.0)
        assert_every_pair_is_refused(comm, calls)
        run.opt.step()  # the gradients were kept
        run.expect(-2)

    ranks.run(rank)


@pytest.mark.parametrize("size", [200, 1000], ids=["alike", "unlike"])
def test_two_optimizers_stepped_in_different_orders(ranks, size):
    def rank(comm):
        runs = Run(ranks.device, comm).give(1.0), Run(ranks.device, comm, size).give(3.0)
        with pytest.raises(RuntimeError, match="in step, but rank 1 is in step of another optim"):
            runs[comm.rank == 1].opt.step()
        for run, weight in zip(runs, (0, -2), strict=True):
            run.opt.step()
            run.expect(weight)

    ranks.run(rank)


def test_masters_of_different_parameters(ranks):
    def rank(comm):
        run = Run(ranks.device, comm)
        with pytest.raises(RuntimeError, match="is at parameter 0, but rank 1 at parameter 1"):
            run.opt.master(run.params[comm.rank == 1])

    ranks.run(rank)


def test_one_ranks_bad_argument_is_every_ranks_error(ranks, folder):
    def rank(comm):
        run, odd = Run(ranks.device, comm).give(), comm.rank == 1
        opt, state = run.opt, run.opt.state_dict()
        for error, message, call in (
            (ValueError, "grad_multiplier", lambda: opt.step(np.nan if odd else 1.0)),
            (TypeError, "must be a Parameter", lambda: opt.master(0 if odd else run.params[0])),
            (TypeError, "must be a dict", lambda: opt.load_state_dict(0 if odd else state)),
            (TypeError, "folder must be", lambda: ca.save(0 if odd else folder, opt)),
        ):
            with pytest.raises(error, match=message):
                call()
        opt.param_groups[0]["lr"] = -1.0 if odd else 1.0
        with pytest.raises(ValueError, match="lr must be"):
            opt.step()
        opt.lr = 1.0
        opt.step()
        run.expect(0)

    ranks.run(rank)


def fail_once_at(n):
    """A stand-in for a method, whose n-th call runs out of memory."""

    def wrap(real):
        def call(*args):
            countdown[0] -= 1
            if countdown[0] == -1:
                raise MemoryError("no room")
            return real(*args)

        return call

    countdown = [n]
    return wrap


@pytest.mark.parametrize("point", range(4), ids=["reduce_scatter", "sum", "all_gather", "after"])
def test_a_rank_that_fails_in_a_step_and_then_saves(ranks, folder, point):
    def rank(comm):
        run = Run(ranks.device, comm).step()
        ca.save(folder, run.opt)
        failing = fail_once_at(point if comm.rank == 1 else -1)
        names, sums = ("reduce_scatter", "all_reduce", "all_gather"), run.opt.shard.sums
        with (
            mock.patch.multiple(comm, **{name: failing(getattr(comm, name)) for name in names}),
            mock.patch.object(sums, "consume", failing(sums.consume)),
            pytest.raises((MemoryError, RuntimeError), match="no room"),
        ):
            run.step()
        for call in run.opt.step, lambda: ca.save(folder, run.opt):
            with pytest.raises(RuntimeError, match="an error in step left the weights"):
                call()
        ca.load(folder, run.opt)
        run.step().expect(-1)

    ranks.run(rank)


def test_a_rank_that_cannot_allocate_its_state(ranks):
    class Scaler(ca.LossScaler):
        def attach(self, backend):  # after the last collective
            raise MemoryError("no room")

    def rank(comm):
        with pytest.raises((MemoryError, RuntimeError), match="no room"):
            Run(ranks.device, comm, scaler=(Scaler if comm.rank == 1 else ca.LossScaler)())
        Run(ranks.device, comm).step().expect(0)

    ranks.run(rank)


def test_after_a_message_is_cut_short_nothing_more_is_sent(ranks):
    class Channel:
        def __init__(self, inner):
            self.piece_bytes, self._inner, self.cut = inner.piece_bytes, inner, False

        def exchange(self, send, receive):
            assert self.cut is not None
            if self.cut and send and receive:  # no meeting does both at once
                self.cut = None
                raise ConnectionError("reset by peer")
            self._inner.exchange(send, receive)

    def rank(comm):
        channel = Channel(getattr(comm, "_host", comm)._channel)
        run = Run(ranks.device, HostCommunicator(channel, range(comm.size), comm.rank))
        channel.cut = True
        with pytest.raises(ConnectionError):
            run.step()
        for call in run.opt.state_dict, lambda: Run(ranks.device, run.comm):
            with pytest.raises(RuntimeError, match=r"step was cut short by .*reset by peer"):
                call()

    ranks.run(rank)
