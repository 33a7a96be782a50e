"""A sharded step gives what one rank would, with the same bits on every rank."""

import os

import numpy as np
import pytest

import cuaccum as ca
from tests.checkpoint.runs import bits
from tests.ranks.training import (
    STEPS,
    Model,
    alike,
    all_gradients,
    assert_matches,
    clipped,
    gradients,
    reference,
    scaled,
    summed,
)
from tests.support import (
    BF16,
    DY,
    FP32,
    G,
    Prescaled,
    X,
    assert_close,
    assert_equal,
    give,
    golden,
    on,
    parameter,
    wide,
)
from tests.test_rules import FILES, GOLDEN_RULES, RULES


def expect(size, rule="lamb", limit=None, multiplier=None):
    expected, multiplier = reference(rule, limit), multiplier or 1 / size
    return expected, [
        expected.step(summed(all_gradients(s, size)), multiplier) for s in range(STEPS)
    ]


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_matches_float64(ranks, rule):
    def rank(comm):
        options = {"max_grad_norm": 10.0, "scaler": Prescaled(64)}
        return Model(ranks.device, comm, rule, **options).train(factor=64).report()

    assert_matches(alike(ranks.run(rank)), *expect(ranks.size, rule, 10.0))


@pytest.mark.parametrize("rule", ["adamw", "nesterov"])
def test_an_elementwise_rule_has_the_bits_of_one_rank(ranks, rule):
    single = Model(ranks.device, None, rule)
    for step in range(STEPS):
        single.step(summed(all_gradients(step, ranks.size)), 1 / ranks.size)
    alike(
        [single.snapshot(), *ranks.run(lambda c: Model(ranks.device, c, rule).train().snapshot())]
    )


# Two processes take them all. Simulated ranks, and more ranks than cores, take much longer.
SOME_FILES = ["paddle_lamb_clip_always_adapt", "paddle_lars_momentum_exclude", "torch_adamw"]
TWO_PROCESSES = "2" in (os.environ.get("PMI_SIZE"), os.environ.get("WORLD_SIZE"))


@pytest.mark.parametrize("name", FILES if TWO_PROCESSES else SOME_FILES)
def test_matches_other_libraries(ranks, name):
    data, about = golden(name)
    options = about["hyper"] | {"average": False}
    multiplier = options.pop("rescale_grad", 1.0)
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    own_options = [{"weight_decay": 0.0} if i in about["no_decay"] else {} for i in range(5)]

    def rank(comm):
        params = [parameter(ranks.device, data[f"param.{i}"]) for i in range(5)]
        groups = [{"params": [p], **own} for p, own in zip(params, own_options, strict=True)]
        opt = GOLDEN_RULES[about["optimizer"]](groups, **options, comm=comm)
        for step in range(8):
            grads = [data[f"grad.{step}.{i}"] for i in range(5)]
            # Each element's gradient comes from one rank, and seldom from its owner.
            mine = [np.arange(g.size).reshape(g.shape) % comm.size == comm.rank for g in grads]
            give(ranks.device, params, [g * mask for g, mask in zip(grads, mine, strict=True)])
            opt.step(multiplier)
        for i, p in enumerate(params):
            assert_close(ranks.device, p.data, data[f"expect.7.{i}"])

    ranks.run(rank)


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize(
    "options",
    [
        {"average": False},
        {"shard_ranks": 1},
        {"shard_ranks": 1, "hierarchical": True, "reduce_dtype": "bfloat16"},
        {"hierarchical": True},
        {"reduce_dtype": "float16"},
        {"reduce_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_options(ranks, options):
    reports = ranks.run(
        lambda c: Model(ranks.device, c, max_grad_norm=10, **options).train().report()
    )
    multiplier = None if options.get("average", True) else 1
    assert_matches(alike(reports), *expect(ranks.size, limit=10, multiplier=multiplier))


def test_unchecked_steps_take_no_norm(ranks):
    report = alike(
        ranks.run(lambda c: Model(ranks.device, c, skip_nonfinite=False).train().report())
    )
    assert report["norms"] == [None] * STEPS
    assert_matches(report, expect(ranks.size)[0])


@pytest.mark.parametrize("average", [True, False])
def test_clipping_before_the_reduction(ranks, average):
    size, limit = ranks.size, 100.0  # above rank 0's norm, and below the others'

    def own(step, rank):
        return scaled(gradients(step, rank, size), 1 + 2 * rank)

    def rank(comm):
        options = {"clip_after_reduce": False, "average": average, "scaler": Prescaled(8)}
        model = Model(ranks.device, comm, max_grad_norm=limit, **options)
        for step in range(STEPS):
            result = model.step(scaled(own(step, comm.rank), 8), 1.0 if average else 1 / size)
            model.norms.append(result.grad_norm)
        return model.report()

    expected = reference()
    sums = [summed([clipped(own(s, r), limit) for r in range(size)]) for s in range(STEPS)]
    assert_matches(alike(ranks.run(rank)), expected, [expected.step(g, 1 / size) for g in sums])


def test_the_weight_norm_may_come_from_the_16_bit_weights(ranks):
    master = 1 + 2**-8 - 2**-12  # its weight is 1

    def moved(comm, from_masters):
        p = parameter(ranks.device, np.ones(500), BF16)
        opt = ca.Lamb([p], 0.5, weight_decay=0, use_master_param_norm=from_masters, comm=comm)
        opt.set_master(p, on(ranks.device, np.full(500, master)))
        give(ranks.device, [p], [np.ones(500)])
        opt.step()
        return master - wide(ranks.device, opt.master(p))

    np.testing.assert_allclose(ranks.run(lambda comm: moved(comm, True)), 0.5 * master, rtol=1e-6)
    np.testing.assert_allclose(ranks.run(lambda comm: moved(comm, False)), 0.5, rtol=1e-6)


def test_accumulation_steps(ranks):
    def rank(comm):
        model = Model(ranks.device, comm, accumulation_steps=2)
        for step in range(STEPS):
            grads = gradients(step, comm.rank, comm.size)
            assert not model.step(scaled(grads, 3)).updated
            model.opt.zero_grad()
            model.norms.append(model.step(grads, 0.25).grad_norm)
        return model.report()

    assert_matches(alike(ranks.run(rank)), *expect(ranks.size))


@pytest.mark.parametrize(
    ("bad", "options"),
    [
        (np.inf, {}),
        (np.nan, {"shard_ranks": 1}),
        (np.inf, {"clip_after_reduce": False, "max_grad_norm": 1e6}),
        (1e5, {"reduce_dtype": "float16"}),
    ],
    ids=str,
)
def test_one_ranks_overflow_skips_the_step_on_all(ranks, bad, options):
    def rank(comm):
        model = Model(ranks.device, comm, scaler=Prescaled(2), **options).train([0], factor=2)
        grads = gradients(1, comm.rank, comm.size)
        if comm.rank == comm.size - 1:
            grads[3][0, 0] = bad  # in rank 0's shard
        result = model.step(grads)
        assert (result.updated, result.found_inf, float(model.opt.scaler.scale)) == (False, True, 1)
        return model.train(range(1, STEPS)).report()

    assert_matches(alike(ranks.run(rank)), *expect(ranks.size))


def test_a_rank_with_no_gradients_and_a_step_with_none(ranks):
    def rank(comm):
        model = Model(ranks.device, comm).train([0])
        assert not model.opt.step().updated
        assert (model.step(gradients(2, 0, 1)) if comm.rank == 1 else model.opt.step()).updated
        return model.snapshot()

    expected = reference()
    for grads in summed(all_gradients(0, ranks.size)), gradients(2, 0, 1):
        expected.step(grads, 1 / ranks.size)
    assert_matches(alike(ranks.run(rank)), expected)


@pytest.mark.parametrize("gap", [0, 700], ids=["more ranks than elements", "cut between shards"])
def test_norms_are_of_tensors_and_not_of_shards(ranks, gap):
    def rank(comm):
        ends = np.r_[1, np.zeros(gap), 1]
        params = [parameter(ranks.device, w) for w in (np.r_[3, np.zeros(gap), 4], [1])]
        opt = ca.Lamb(params, 0.1, weight_decay=0, comm=comm)
        give(ranks.device, params, [ends, [1]])
        opt.step()
        assert_close(ranks.device, params[0].data, np.r_[2.646447, np.zeros(gap), 3.646447])
        assert_close(ranks.device, params[1].data, [0.9])

    ranks.run(rank)


def test_the_reduction_waits_for_deferred_work(ranks):
    def rank(comm):
        device, store = ranks.device, ca.WeightGradStore()
        weight = parameter(device, np.zeros((2, 2)))
        opt = ca.SGD([weight], 1.0, comm=comm)
        store.put(on(device, X), on(device, DY * (1 + 2 * comm.rank)), weight)
        if comm.rank != 1:
            store.drain()
        with pytest.raises(RuntimeError, match="waits in a WeightGradStore"):
            opt.step()
        store.drain()
        opt.step()
        assert_close(device, weight.data, -comm.size * G)

    ranks.run(rank)


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("reduce_dtype", ["float32", "bfloat16"])
def test_parameters_that_join_later(ranks, reduce_dtype):
    def rank(comm):
        device, own = ranks.device, 1 + 8 * comm.rank
        first, added = parameter(device, [own] * 5), parameter(device, [own] * 900, FP32)
        thawed = parameter(device, [own] * 2000, BF16, requires_grad=False)
        opt = ca.SGD([first, thawed], 1.0, comm=comm, average=False, reduce_dtype=reduce_dtype)
        for step in range(4):
            thawed.requires_grad = step > 0
            if step == 2:
                opt.add_param_group({"params": [added], "lr": 2.0})
            params = [first, thawed, added][: step + 1]
            give(device, params, [np.full(p.data.shape, comm.rank + 1) for p in params])
            assert opt.step().updated
        total = sum(range(comm.size + 1))
        for p, moves in (first, 4), (thawed, 3), (added, 4):
            assert_equal(device, p.data, np.full(p.data.shape, 1 - moves * total))

    ranks.run(rank)


def test_edited_and_transposed_weights(ranks):
    start, grad = np.random.default_rng(0).normal(size=(2, 30, 31))

    def train(comm):
        p = ca.Parameter(on(ranks.device, start, BF16).T)
        opt = ca.AdamW([p], 0.1, comm=comm, average=False)
        for step in range(2):
            give(ranks.device, [p], [grad.T * (not comm or comm.rank == step)])
            opt.step()
            p.data[::3] = 5
        return bits(
            {"weight": ranks.device.host(p.data), "master": ranks.device.host(opt.master(p))}
        )

    assert ranks.run(train) == [train(None)] * ranks.size
