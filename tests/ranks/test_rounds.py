"""Stage 2, and buckets that leave during the backward pass."""

import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.grads import rounds
from tests.checkpoint.runs import bits
from tests.ranks.costs import Metered
from tests.ranks.training import alike
from tests.support import BF16, FP32, on, parameter

WIDTH, LAYERS = 16, 6
EITHER = pytest.mark.parametrize("overlap", [False, True])


class Net:
    """Branches that are summed, so that ranks can run them in any order. Each has a bucket.

    Weight 0 is tied, weight 4 is used on rank 0 alone, `unused` nowhere, and `frozen` is.
    """

    def __init__(self, device, comm, rule=ca.Lamb, **options):
        rng, self.device = np.random.default_rng(0), device
        matrices = [rng.normal(size=(WIDTH, WIDTH)) / 4 for _ in range(LAYERS + 2)]
        *self.weights, self.unused, self.frozen = (parameter(device, m, BF16) for m in matrices)
        self.frozen.requires_grad = False
        self.bias = parameter(device, np.zeros(WIDTH))
        self.params = [self.unused, self.bias, *self.weights, self.frozen]
        self.opt = rule(self.params, 0.05, comm=comm, bucket_elements=WIDTH**2, **options)
        self.rank, self.size = (comm.rank, comm.size) if comm else (0, 1)
        self.stage = options.get("stage", 1)

    def forward(self, seed, rank, backwards=False):
        tape, outputs = ca.Tape(), {}
        x = on(self.device, np.random.default_rng([seed, rank]).normal(size=(4, WIDTH)), BF16)
        h = tape.linear(tape.linear(x, self.weights[0], self.bias), self.frozen)
        for i in sorted(set(range(1, LAYERS)) - ({4} if rank else set()), reverse=backwards):
            outputs[i] = tape.linear(h.data, self.weights[i])  # so that no sum depends on the order
        for i in sorted(outputs):
            h = tape.add(h, outputs[i])
        return tape, tape.mse(tape.linear(h, self.weights[0]), x)

    def train(self, steps=2, ranks=None, deferred=None, disorder=False, reduces=True):
        for step in range(steps):
            for micro in range(2):
                for rank in range(ranks) if ranks else [self.rank]:
                    tape, loss = self.forward(2 * step + micro, rank, disorder and rank % 2 == 1)
                    store = ca.WeightGradStore() if deferred else None
                    is_round = reduces and not ranks and (self.stage == 2 or micro == 1)
                    with self.opt.reducing(tape, store) if is_round else nullcontext():
                        tape.backward(loss, store=store)
                        if deferred:
                            store.flush()
                            getattr(store, deferred)()
            assert self.opt.step(1 / (ranks or 1)).updated
        return self

    def state(self):
        return self.opt.state_dict()["parameters"]


def assert_as_one_process(ranks, found, steps=1, **options):
    expected = ranks.run(
        lambda _: Net(ranks.device, None, **options).train(steps, ranks.size).state()
    )
    for i, entry in expected[0].items():
        assert found[i]["step_count"] == entry["step_count"]
        for name in {"moment1", "velocity"} & entry.keys():
            np.testing.assert_allclose(found[i][name], entry[name], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    "how", [{}, {"deferred": "pop"}, {"deferred": "drain"}, {"disorder": True}]
)
def test_rounds_give_one_processs_sums_and_overlap_changes_no_bit(ranks, stage, how):
    def rank(comm):
        nets = (Net(ranks.device, comm, stage=stage, overlap=overlap) for overlap in (False, True))
        first, second = (net.train(1, **how) for net in nets)
        state = first.state()
        assert bits(first.train(1, **how).state()) == bits(second.train(1, **how).state())
        return state

    assert_as_one_process(ranks, alike(ranks.run(rank)))


def test_a_round_at_stage_1_has_the_bits_of_none(ranks):
    def rank(comm):
        states = [
            Net(ranks.device, comm).train(reduces=reduces).state() for reduces in (True, False)
        ]
        assert bits(states[0]) == bits(states[1])

    ranks.run(rank)


@pytest.mark.parametrize("how", ["no rounds", "copies", "bfloat16", "through the host"])
def test_stage_2_with(world, how):
    ranks = world(2, nccl=how != "through the host")
    options = {"copies": {"shard_ranks": 2 if ranks.size == 4 else 1}}.get(how, {})

    def rank(comm):
        net = Net(ranks.device, comm, stage=2, overlap=True, **options)
        if how == "bfloat16":
            narrow = Net(ranks.device, comm, stage=2, overlap=True, reduce_dtype=how)
            ours, exact = (n.train(1).state()[2]["moment1"] for n in (narrow, net))
            assert 0 < np.linalg.norm(ours - exact) < 0.01 * np.linalg.norm(exact)
            return net.state()
        return net.train(1, reduces=how != "no rounds").state()

    assert_as_one_process(ranks, alike(ranks.run(rank)))


@pytest.mark.parametrize("deferred", [None, "drain"])
def test_buckets_leave_during_backward_and_few_are_open(ranks, deferred):
    def rank(comm):
        net, seen = Net(ranks.device, comm, stage=2), []
        traffic, store = net.opt.shard.sums.traffic, deferred and ca.WeightGradStore()
        send = traffic.send
        traffic.send = lambda *args: (seen.append(len(traffic._open)), send(*args))
        tape, loss = net.forward(0, comm.rank)
        with net.opt.reducing(tape, store):
            tape.backward(loss, store=store)
            early = len(seen)
            if deferred:
                store.drain()
            assert len(seen) == LAYERS + 2
        assert early <= 1 if deferred else early == len(seen)
        assert max(seen) <= 2  # one is the tied weight's

    ranks.run(rank)


@EITHER
@pytest.mark.parametrize("stage", [1, 2])
def test_a_late_gradient_stops_every_ranks_step(ranks, stage, overlap):
    def rank(comm):
        net = Net(ranks.device, comm, ca.SGD, stage=stage, overlap=overlap)
        for steady in False, True:
            before = bits(net.state())
            with net.opt.reducing():
                net.bias.accumulate(on(ranks.device, np.ones(WIDTH)))
            if comm.rank == 1:
                net.bias.accumulate(on(ranks.device, np.full(WIDTH, 2 * comm.size)))
            with pytest.raises(RuntimeError, match=r"after its bucket had left|one of its gradi"):
                _ = net.opt.step().updated
            assert bits(net.state()) == before
            if stage == 2 and not steady:  # then it was kept, and the next round takes it
                with net.opt.reducing():
                    pass
                net.opt.step()
                assert (net.state()[1]["velocity"] == 3).all()
            net.opt.zero_grad()
            net.train(1)

    ranks.run(rank)


@EITHER
def test_an_error_in_one_ranks_block_hangs_none_and_leaves_no_half_gradient(ranks, overlap):
    def rank(comm):
        net = Net(ranks.device, comm, stage=2, overlap=overlap)
        tape, loss = net.forward(0, comm.rank)
        with pytest.raises(Exception, match="no such batch"), net.opt.reducing(tape):  # noqa: PT012
            if comm.rank == 1:
                raise LookupError("no such batch")
            tape.backward(loss)
        with pytest.raises(RuntimeError, match="an error ended reducing"):
            net.opt.step()
        net.opt.zero_grad()
        return net.train(1).state()

    assert_as_one_process(ranks, alike(ranks.run(rank)))


def test_parameters_that_join_late(ranks):
    def rank(comm):
        found = []
        for options in {}, {"stage": 2, "overlap": True}:
            net = Net(ranks.device, comm, ca.SGD, **options)
            extra = parameter(ranks.device, np.ones(3 * WIDTH**2))
            extra.accumulate(on(ranks.device, np.full(3 * WIDTH**2, comm.rank)))
            net.opt.add_param_group({"params": [extra]})
            net.frozen.requires_grad = True
            found.append(net.train(1).state())
            assert net.train(1).state()[8]["step_count"] == 2
        for i in 8, 9:
            np.testing.assert_allclose(found[1][i]["velocity"], found[0][i]["velocity"], atol=1e-6)
            assert found[1][i]["velocity"].any()

    ranks.run(rank)


def test_what_is_refused(ranks):
    def rank(comm):
        net, other = Net(ranks.device, comm), Net(ranks.device, comm, stage=2)
        with pytest.raises(RuntimeError, match="no main_grad at stage 2"):
            _ = other.bias.main_grad
        with pytest.raises(TypeError, match="tape must be a Tape"), other.opt.reducing(3):
            pass
        with net.opt.reducing():
            for call in net.opt.step, net.opt.zero_grad, other.opt.state_dict:
                with pytest.raises(RuntimeError, match="cannot be called inside"):
                    call()
        with pytest.raises(RuntimeError, match="stage 1 takes one round"), net.opt.reducing():
            pass
        with (
            pytest.raises(
                RuntimeError, match=r"rank 0 is in state_dict, but rank 1 is in reducing"
            ),
            other.opt.reducing() if comm.rank else nullcontext(other.opt.state_dict()),
        ):
            pass
        for bad in {"stage": 3}, {"stage": 2, "clip_after_reduce": False}, {"bucket_elements": 0}:
            with pytest.raises(ValueError, match=list(bad)[-1]):
                ca.SGD([parameter(ranks.device, [1])], comm=comm, **bad)

    ranks.run(rank)


@EITHER
def test_memory_and_traffic_at_stage_2(ranks, overlap):
    """Less the weights, a rank has (4 + 12)·N/D, the pool, and room for one bucket's weights."""
    bucket, count, on_cpu = 64 * 12 * 20, 16, ranks.device.xp is np
    size = bucket * count

    def rank(world):
        device, metered = ranks.device, on_cpu and not overlap and Metered(world)
        params = [parameter(device, np.ones(bucket), BF16) for _ in range(count)]
        grad, store = on(device, np.ones(bucket), FP32), Finishing(params)

        def train():
            comm = metered.comm if metered else world
            opt = ca.AdamW(params, comm=comm, stage=2, overlap=overlap, bucket_elements=bucket)
            sent = metered and metered.sent
            for _ in range(3):
                with opt.reducing(store):
                    store.backward(grad)
            opt.step()
            return opt, metered and metered.sent - sent

        opt, sent = train()
        traffic = opt.shard.sums.traffic
        pieces = [a for p in opt.shard.pieces.values() for a in (p.grad, *p.fields.values())]
        assert sum(a.nbytes for a in pieces) == (2 + 16) * size / world.size
        assert 1 <= len(traffic._free) <= rounds.POOL
        if metered:
            assert sent == pytest.approx((3 * 4 + 2) * size * (1 - 1 / world.size), rel=0.02)
            tracemalloc.start()
            train()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 16 * size / world.size + (4 * rounds.POOL + 2) * bucket + 200_000

    ranks.run(rank)


class Finishing:
    """A writer that finishes the parameters last first, as a tape would."""

    def __init__(self, params):
        self.params, self.left = params, len(params)

    def may_write(self, sums, indexes):
        return min(indexes) < self.left

    def backward(self, grad):
        for self.left in reversed(range(len(self.params))):  # noqa: B020
            self.params[self.left].accumulate(grad)
            self.params[self.left].sums.traffic.progress()
        self.left = len(self.params)
