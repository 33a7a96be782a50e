"""Collectives, traffic and memory, counted."""

import tracemalloc

import numpy as np
import pytest

import cuaccum as ca
from tests.ranks.costs import Counted, Metered, sent_bytes, state_bytes
from tests.support import BF16, FP32, Prescaled, default_bucket, give, parameter

PARAMETERS = 64 * 12 * 1000  # no padding on 2, 3 or 4 ranks
SMALL_MESSAGES = 2 * 8400  # the norms and flags, which a rank sends to two others at most
MEETINGS = 7 * 2 * 400  # at the start, the end and five collectives, a few words from each rank


def without_meetings(comm):
    """A steady step's calls, less what keeps the ranks in one call, which is checked here."""
    calls = comm.calls.copy()
    if calls and comm.through_host:
        meetings = calls.pop("gather_objects")
        assert meetings == calls.total() + 2
    elif calls:
        calls["all_reduce"] -= 1
    return dict(calls)


def collectives(ranks, sizes, dtypes=(BF16,), rule=ca.Lamb, **options):
    def rank(world):
        comm, device = Counted(world), ranks.device
        params = [parameter(device, np.ones(size), dtype) for size in sizes for dtype in dtypes]
        opt = rule(params, max_grad_norm=1, scaler=Prescaled(), comm=comm, **options)
        built, calls = comm.calls.total(), []
        window = options.get("accumulation_steps", 1)
        for _ in range(2 * window):
            comm.calls.clear()
            give(device, params, [np.ones(p.data.size) for p in params])
            opt.step()
            calls.append(without_meetings(comm))
        return built, *calls[window:]

    return ranks.run(rank)[0]


def test_collectives_do_not_grow_with_the_number_of_tensors(ranks):
    few, many = collectives(ranks, [6400]), collectives(ranks, [64] * 100)
    assert few == many
    assert few[1] == {"reduce_scatter": 1, "all_reduce": 2, "all_gather": 1}


def test_each_bucket_of_each_dtype_adds_two(ranks, small_buckets):
    _, calls = collectives(
        ranks, [small_buckets + 1, small_buckets, 64, 64], (BF16, FP32), ca.AdamW
    )
    assert calls == {"reduce_scatter": 6, "all_reduce": 1, "all_gather": 6}


def test_nothing_travels_inside_a_window(ranks):
    _, inside, last = collectives(ranks, [100], accumulation_steps=2)
    assert not inside
    assert last == collectives(ranks, [100])[1]


def assert_traffic(world, dtype=BF16, reduce_dtype="float32", shard_ranks=None, hierarchical=False):
    """On host arrays, through a channel that sees every byte."""

    def rank(comm):
        meter, p = Metered(comm), ca.Parameter(np.ones(PARAMETERS, dtype))
        options = {"shard_ranks": shard_ranks, "hierarchical": hierarchical}
        opt = ca.Lamb([p], comm=meter.comm, reduce_dtype=reduce_dtype, **options)
        p.accumulate(p.data)
        meter.sent = 0
        assert opt.step().updated
        return meter.sent

    sizes = np.dtype(reduce_dtype).itemsize, dtype.itemsize
    formula = sent_bytes(PARAMETERS, world.size, shard_ranks or world.size, hierarchical, *sizes)
    assert all(0 < sent - formula < SMALL_MESSAGES + MEETINGS for sent in world.run(rank))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": FP32},
        {"reduce_dtype": "float16"},
        {"reduce_dtype": "bfloat16"},
        {"shard_ranks": 1},
    ],
    ids=str,
)
def test_traffic_is_as_the_formula_says(world, options):
    assert_traffic(world(3, nccl=False), **options)


def test_memory_is_as_the_formula_says(world, monkeypatch):
    ranks = world(3, nccl=False)
    default_bucket(monkeypatch, PARAMETERS // 10)

    def rank(comm):
        p = ca.Parameter(weights[comm.rank])
        opt = ca.Lamb([p], comm=comm)
        p.accumulate(p.data)
        opt.step()
        return kept.append(opt)

    weights, kept = np.ones((ranks.size, PARAMETERS), BF16), []
    ranks.run(rank)  # loads the kernels
    kept.clear()
    tracemalloc.start()
    try:
        ranks.run(rank)
        peak = tracemalloc.get_traced_memory()[1] / len(kept)  # threads share one count
    finally:
        tracemalloc.stop()
    formula = 4 * PARAMETERS + state_bytes(PARAMETERS, ranks.size)
    assert formula < peak < 1.04 * formula
