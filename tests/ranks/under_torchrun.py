"""cuaccum.torch with `comm=`. test_launches.py runs this file on each rank."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cuaccum as ca
import cuaccum.torch as cat
from cuaccum.dist.host import HostCommunicator
from cuaccum.dist.torch import _StoreChannel
from tests.ranks.test_calls import CALLS, Run, assert_every_pair_is_refused
from tests.ranks.test_step import expect
from tests.ranks.training import Model, alike, assert_matches


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(12, 40), torch.nn.Tanh(), torch.nn.Linear(40, 3)
    return torch.nn.Sequential(*layers).to(dtype)


def backward(model, step, ranks):
    """The mean loss over these ranks' batches."""
    rows = [np.random.default_rng([step, rank]).normal(size=(8, 12)) for rank in ranks]
    x = torch.from_numpy(np.concatenate(rows)).to(model[0].weight.dtype)
    (model(x).float() - 1).square().mean().backward()


def values(tensors):
    return {i: tensor.detach().float().numpy() for i, tensor in enumerate(tensors)}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("rule", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adamax", {})]
)
def test_ranks_train_as_torch_does_on_the_whole_batch(ranks, rule, options, fused):
    def rank(comm):
        model = network(seed=comm.rank)
        if fused:
            cat.fuse_linears(model)
        opt = getattr(cat, rule)(model.parameters(), 0.01, **options, max_grad_norm=0.5, comm=comm)
        whole = network(seed=0)
        plain = getattr(torch.optim, rule)(whole.parameters(), 0.01, **options)
        schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in (opt, plain)]
        for step in range(4):
            backward(model, step, [comm.rank])
            backward(whole, step, range(comm.size))
            norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
            for stepper in opt, plain, *schedules:
                stepper.step()
            plain.zero_grad()
            assert opt.last_result.grad_norm == pytest.approx(float(norm), rel=1e-5)
        torch.testing.assert_close(model.state_dict(), whole.state_dict())
        return values(model.parameters())

    alike(ranks.run(rank))


def test_bf16_lamb_resumes_on_two_ranks_and_on_one(ranks, folder):
    def start(seed, **options):
        model = network(seed, torch.bfloat16)
        cat.fuse_linears(model)
        return model, cat.Lamb(model.parameters(), 0.01, **options)

    def train(model, opt, steps, batches):
        for step in steps:
            for batch in batches:
                backward(model, step, [batch])
            opt.step(grad_multiplier=1 / len(batches))
        return values(map(opt.master, model.parameters()))

    def rank(comm):
        first, second, single = start(0, comm=comm), start(1, comm=comm), start(2)
        train(*first, [0, 1], [comm.rank])
        ca.save(folder, first[1])
        ca.load(folder, single[1])
        second[0].load_state_dict(first[0].state_dict())
        second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
        masters = alike([train(*run, [2], [comm.rank]) for run in (first, second)])
        torch.testing.assert_close(train(*single, [2], range(comm.size)), masters)
        return masters

    alike(ranks.run(rank))


def test_a_layer_that_one_rank_uses(ranks):
    def rank(comm):
        used, unused = (torch.nn.Parameter(torch.ones(200)) for _ in range(2))
        opt = cat.SGD([used, unused], 1.0, weight_decay=0.25, comm=comm)
        if comm.rank == 1:
            used.sum().backward()
        opt.step()
        return set(used.tolist()), set(unused.tolist())

    assert ranks.run(rank) == [({0.25}, {1.0})] * 2


def test_one_ranks_bad_parameters_are_an_error_on_both(ranks):
    def rank(comm):
        dtype = torch.float64 if comm.rank else torch.float32
        with pytest.raises(TypeError, match="cannot be optimized"):
            cat.AdamW(network(0, dtype).parameters(), comm=comm)

    ranks.run(rank)


def test_a_group_of_some_ranks(ranks):
    groups = [dist.new_group([rank]) for rank in range(2)]
    comm = ca.dist.TorchCommunicator(groups[dist.get_rank()])
    assert (comm.rank, comm.gather_objects("own")) == (0, ["own"])
    with pytest.raises(TypeError, match="ProcessGroup that has this rank"):
        ca.dist.TorchCommunicator(groups[1 - dist.get_rank()])


def test_python_values_can_travel_by_the_store_as_they_do_beside_nccl(ranks):
    expected = ["", "x" * 3_000_000]
    for _ in range(2):
        comm = HostCommunicator(_StoreChannel(dist.group.WORLD), range(2), dist.get_rank())
        assert comm.gather_objects(expected[comm.rank]) == expected


def test_the_calls_meant_for_nccl_are_right_on_gloo(ranks, monkeypatch):
    @contextmanager
    def as_tensor(buffer):
        yield torch.from_numpy(buffer.view(np.uint8)).view(getattr(torch, buffer.dtype.name))

    def rank(comm):
        monkeypatch.setattr(comm, "_by_nccl", lambda buffer: True)
        monkeypatch.setattr(comm, "_as_tensor", as_tensor)
        return Model(ranks.device, comm, reduce_dtype="bfloat16").train().report()

    assert_matches(alike(ranks.run(rank)), *expect(2))


def test_every_pair_of_different_calls(ranks, folder):
    def rank(comm):
        model, extra = network(0), torch.nn.Parameter(torch.ones(3))
        opt = cat.AdamW(model.parameters(), comm=comm)
        state = opt.state_dict()
        ca.save(folder, opt)
        actions = (
            lambda: cat.AdamW([extra], comm=comm),
            opt.step,
            lambda: opt.add_param_group({"params": [extra]}),
            lambda: opt.master(model[0].weight),
            opt.state_dict,
            lambda: opt.load_state_dict(state),
            lambda: ca.save(folder, opt),
            lambda: ca.load(folder, opt),
        )
        backward(model, 0, [comm.rank])
        assert_every_pair_is_refused(comm, dict(zip(CALLS, actions, strict=True)))
        opt.step()
        assert (opt.step_count, len(opt.param_groups)) == (1, 1)
        return values(model.parameters())

    alike(ranks.run(rank))


def test_the_adapters_own_refusals_reach_every_rank(ranks):
    def rank(comm):
        model = network(0)
        opt = cat.AdamW(model.parameters(), comm=comm)
        with pytest.raises(ValueError, match="is not in this optimizer"):
            opt.master(torch.ones(1) if comm.rank else model[0].weight)
        if comm.rank:
            opt.param_groups[0]["params"].pop()
        with pytest.raises(RuntimeError, match="or regrouped"):
            opt.step()

    ranks.run(rank)


def test_a_model_loaded_on_one_rank(ranks):
    def rank(comm):
        model = network(0)
        opt = cat.AdamW(model.parameters(), comm=comm)
        if comm.rank == 0:
            model.load_state_dict(network(1).state_dict())
        with pytest.raises(RuntimeError, match="or the weights"):
            opt.step()

    ranks.run(rank)


def test_two_communicators_of_one_group_are_not_confused(ranks):
    runs = [Run(ranks.device, ca.dist.TorchCommunicator()) for _ in range(2)]
    with pytest.raises(RuntimeError, match="step of another optimizer"):
        runs[dist.get_rank()].step()
