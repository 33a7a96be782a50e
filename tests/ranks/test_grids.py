"""Four ranks: as two copies of the state, and as stages of a model."""

import numpy as np
import pytest

import cuaccum as ca
from tests.ranks.test_agreement import build, refused
from tests.ranks.test_calls import Run, fail_once_at
from tests.ranks.test_costs import assert_traffic
from tests.ranks.test_step import expect
from tests.ranks.training import (
    STEPS,
    TENSORS,
    Model,
    alike,
    all_gradients,
    assert_matches,
    clipped,
    gradients,
    reference,
    summed,
)
from tests.support import Prescaled, default_bucket

pytestmark = pytest.mark.usefixtures("small_buckets")


def grid(world, first_stage=2):
    """(stage, comm, model_comm). Stages of unequal size are joined by all their ranks."""
    stage = int(world.rank >= first_stage)
    comm = world.split(stage, -1)
    return stage, comm, world.split(comm.rank, -1) if first_stage == 2 else world


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize(("rule", "reduce_dtype"), [("lamb", "float32"), ("lars", "bfloat16")])
def test_two_copies_of_the_state(four, hierarchical, rule, reduce_dtype):
    options = {"shard_ranks": 2, "hierarchical": hierarchical, "reduce_dtype": reduce_dtype}
    reports = four.run(
        lambda c: Model(four.device, c, rule, max_grad_norm=10, **options).train().report()
    )
    assert_matches(alike(reports), *expect(4, rule, 10))


@pytest.mark.parametrize("first_stage", [2, 1, 3])
def test_stages_clip_as_one_model(four, first_stage):
    sizes = first_stage, 4 - first_stage

    def rank(world):
        stage, comm, model_comm = grid(world, first_stage)
        options = {"model_comm": model_comm, "max_grad_norm": 10, "average": False}
        return Model(four.device, comm, seed=stage, **options).train(seed=stage).report()

    expected = reference(limit=10, seeds=(0, 1))
    norms = [
        expected.step(
            [g for seed in (0, 1) for g in summed(all_gradients(step, sizes[seed], seed))]
        )
        for step in range(STEPS)
    ]
    reports = four.run(rank)
    assert_matches(alike(reports[:first_stage]), expected, norms)
    assert_matches(alike(reports[first_stage:]), expected, norms, first=len(TENSORS))


def test_each_replica_clips_over_its_own_stages(four):
    def rank(world):
        stage, comm, model_comm = grid(world)
        options = {"model_comm": model_comm, "max_grad_norm": 10, "clip_after_reduce": False}
        return Model(four.device, comm, seed=stage, **options).train(seed=stage).report()

    expected, norms = reference(seeds=(0, 1)), []
    for step in range(STEPS):
        own = [gradients(step, r, 2, seed=0) + gradients(step, r, 2, seed=1) for r in (0, 1)]
        norms.append(expected.step(summed([clipped(grads, 10) for grads in own]), 0.5))
    reports = four.run(rank)
    assert_matches(alike(reports[:2]), expected, norms)
    assert_matches(alike(reports[2:]), expected, norms, first=len(TENSORS))


def test_an_overflow_crosses_the_grid(four):
    def rank(world):
        _, comm, model_comm = grid(world)
        model = Model(four.device, comm, model_comm=model_comm, scaler=Prescaled(8))
        before, grads = model.snapshot(), gradients(0, comm.rank, 2)
        grads[0] = np.inf if world.rank == 3 else 1.0
        result = model.step(grads)
        alike([before["weights"], model.snapshot()["weights"]])
        return result.found_inf, model.opt.step_count, float(model.opt.scaler.scale)

    assert four.run(rank) == [(True, 0, 4.0)] * 4


@pytest.mark.parametrize(
    "multipliers", [(1, 1, 1, 0.5), (1, 0.5, 1, 0.5), (1, 0.5, 0.5, 1)], ids=str
)
def test_a_disagreement_in_a_step_crosses_the_grid(four, multipliers):
    def rank(world):
        _, comm, model_comm = grid(world)
        opt = build(four.device, comm, model_comm=model_comm, average=False)
        refused(lambda: opt.step(multipliers[world.rank]))

    four.run(rank)


@pytest.mark.parametrize(
    ("odd_ranks", "odd", "message"),
    [
        ([3], {"lr": -1.0}, "lr must be"),
        ([3], {"shape": (5,)}, "disagree on parameter 0"),
        ([3], {"max_grad_norm": 1.0}, "disagree on max_grad_norm"),
        ([2, 3], {"max_grad_norm": 1.0}, "disagree on max_grad_norm"),
        ([2, 3], {"accumulation_steps": 2}, "disagree on accumulation_steps"),
    ],
)
def test_an_error_at_construction_crosses_the_grid(four, odd_ranks, odd, message):
    def rank(world):
        _, comm, model_comm = grid(world)
        with pytest.raises(ValueError, match=message):
            build(
                four.device, comm, model_comm=model_comm, **odd if world.rank in odd_ranks else {}
            )

    four.run(rank)


def test_a_model_comm_that_cannot_give_one_norm_is_refused(four):
    def rank(world):
        _, comm, _ = grid(world, first_stage=1)
        with pytest.raises(ValueError, match="must have a rank of every stage"):
            build(four.device, comm, model_comm=world.split(comm.rank, -1))
        with pytest.raises(ValueError, match="clip_after_reduce must be True"):
            build(four.device, comm, model_comm=world, clip_after_reduce=False)

    four.run(rank)


@pytest.mark.parametrize("hierarchical", [False, True])
def test_traffic_of_two_copies_is_as_the_formula_says(world, monkeypatch, hierarchical):
    default_bucket(monkeypatch, 1 << 18)
    assert_traffic(world(4, nccl=False), shard_ranks=2, hierarchical=hierarchical)


@pytest.mark.parametrize("first_stage", [2, 1])
def test_different_calls_cross_the_grid(world, tmp_path, first_stage):
    four = world(4, nccl=False)

    def rank(everyone):
        stage, comm, model_comm = grid(everyone, first_stage)
        run, odd = Run(four.device, comm, model_comm=model_comm).give(), everyone.rank == 3
        with pytest.raises(RuntimeError, match=r"is in step, but rank \d is in state_dict"):
            run.opt.state_dict() if odd else run.opt.step()
        with pytest.raises(RuntimeError, match=r"is in step, but rank \d is in save"):
            ca.save(tmp_path, run.opt) if stage else run.opt.step()
        with pytest.raises(ValueError, match="grad_multiplier"):
            run.opt.step(np.nan if odd else 1.0)
        if stage:  # its parameters are its own
            run.opt.master(run.params[0])
        run.opt.step()
        run.expect(0)

    four.run(rank)


@pytest.mark.parametrize("stages", [False, True], ids=["two copies", "two stages"])
def test_a_failure_inside_a_step_crosses_the_grid(world, stages):
    four = world(4, nccl=False)

    def rank(everyone):
        _, comm, model_comm = grid(everyone) if stages else (0, everyone, None)
        run = Run(four.device, comm, model_comm=model_comm, shard_ranks=2, hierarchical=True)
        shards = run.opt.shard.topology.shards
        failing = fail_once_at(0 if everyone.rank == 3 else -1)
        shards.reduce_scatter = failing(shards.reduce_scatter)
        with pytest.raises((MemoryError, RuntimeError), match="no room"):
            run.step()

    four.run(rank)
