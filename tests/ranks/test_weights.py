"""Weights that were loaded or edited on one rank alone."""

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.backend import backend_for
from cuaccum.grads.exchange import SAMPLE_STRIDE
from cuaccum.tables import CHUNK, Span, span_table
from tests.ranks.test_agreement import refused
from tests.support import BF16, FP32, assert_equal, give, on, parameter

LARGE = CHUNK + 600  # so that a steady step samples it
DIFFER = "the ranks disagree on .*the weights"


def start(device, comm, steps, **options):
    params = [parameter(device, np.ones(size), BF16) for size in (LARGE, 100)]
    params.append(parameter(device, np.ones(100), requires_grad=False))
    opt = ca.SGD(params, 1.0, comm=comm, **options)

    def step(gradient=0.0):
        give(device, params[:2], [np.full(p.data.size, gradient) for p in params[:2]])
        return opt.step()

    for _ in range(steps):
        step()
    return params, opt, step


@pytest.mark.parametrize("shard_ranks", [None, 1])
@pytest.mark.parametrize(
    ("steps", "tensor", "run"),
    [
        (0, 0, slice(LARGE - 2, LARGE - 1)),
        (1, 0, slice(None)),
        (1, 0, slice(CHUNK - 100, CHUNK - 100 + SAMPLE_STRIDE)),
        (1, 1, slice(99, None)),
        (1, 2, slice(7, 8)),
    ],
    ids=["an element at first", "a tensor", "a row", "an element of a small one", "a frozen one"],
)
def test_steps_are_refused_until_all_ranks_have_the_edit(ranks, shard_ranks, steps, tensor, run):
    def rank(comm):
        device = ranks.device
        params, _, step = start(device, comm, steps, shard_ranks=shard_ranks)
        edited, expected = params[tensor].data, np.ones(params[tensor].data.size)
        if comm.rank == 0:
            edited[run] = expected[run] = 5
        for _ in range(2):
            with pytest.raises(RuntimeError, match=DIFFER):
                _ = step(1.0).updated
            assert_equal(device, edited, expected)
        edited[run] = expected[run] = 5
        assert step(1.0).updated
        assert_equal(device, edited, expected - (tensor < 2))

    ranks.run(rank)


def test_the_sample_moves_on_to_any_lasting_difference(ranks):
    def rank(comm):
        params, _, step = start(ranks.device, comm, 1, shard_ranks=1)
        params[0].data[CHUNK // SAMPLE_STRIDE * SAMPLE_STRIDE + 3] = comm.rank
        assert step().updated
        assert step().updated
        refused(step)

    ranks.run(rank)


def test_a_save_compares_every_weight(ranks, folder):
    def rank(comm):
        params, opt, _ = start(ranks.device, comm, 1)
        params[0].data[-2] = comm.rank
        with pytest.raises(RuntimeError, match=DIFFER):
            ca.save(folder, opt)
        assert not list(folder.iterdir())

    ranks.run(rank)


def fingerprint(device, values, stride, turn):
    arrays = [on(device, value, value.dtype) for value in values]
    backend = backend_for(getattr(arrays[0].device, "id", -1))
    total = on(device, [1], np.uint32)
    with backend.activated():
        spans = span_table(Span(array, None) for array in arrays)
        backend.fingerprint(spans, stride, on(device, [turn], np.int64), total)
    return int(device.host(total)[0])


@pytest.mark.parametrize(("stride", "turn"), [(1, 0), (SAMPLE_STRIDE, 2**33 + 5)])
def test_every_device_has_one_hash(ranks, stride, turn):
    """Ranks with different GPUs must agree, so it is checked against plain integers."""
    rng, sizes = np.random.default_rng(0), [3] * 125 + [CHUNK, 9 * CHUNK + 1]
    values = [rng.normal(size=n).astype((FP32, BF16)[i % 2]) for i, n in enumerate(sizes)]
    expected = first_chunk = 0
    for value in values:
        gap = stride if value.size > CHUNK else 1
        at = np.arange(turn % gap, value.size, gap)
        bits = value.view(f"u{value.itemsize}")[at].astype(np.uint32)
        x = (bits ^ (at + first_chunk * CHUNK).astype(np.uint32) * 0x9E3779B1) * 0x85EBCA6B
        x = (x ^ x >> 15) * 0xC2B2AE35
        expected += int((x ^ x >> 16).sum())
        first_chunk += -(-value.size // CHUNK)
    assert fingerprint(ranks.device, values, stride, turn) == expected % 2**32
