"""Checkpoints through real transports. tests/checkpoint has the format and its faults."""

import errno

import numpy as np
import pytest

import cuaccum as ca
from cuaccum.checkpoint import writing
from tests.ranks.training import Model, alike
from tests.support import assert_close, give, parameter

pytestmark = pytest.mark.usefixtures("small_buckets")


def fewer(comm):
    """All but the last rank, and the last by itself."""
    return comm.split(int(comm.rank == comm.size - 1), -1)


def test_other_numbers_of_ranks_load_the_same_bits(ranks, folder):
    def rank(comm):
        saver = Model(ranks.device, comm).train([0, 1])
        ca.save(folder, saver.opt)
        part, whole = (Model(ranks.device, c, seed=1) for c in (fewer(comm), comm))
        ca.load(folder, part.opt)
        alike([saver.snapshot(), part.snapshot()])
        whole.opt.load_state_dict(part.opt.state_dict())
        for p, loaded in zip(whole.params, part.params, strict=True):
            p.data[...] = loaded.data
        return alike([saver.train([2]).snapshot(), whole.train([2]).snapshot()])

    alike(ranks.run(rank))


def test_a_run_goes_on_with_fewer_ranks(ranks, folder):
    def rank(world):
        for comm, steps in (world, 2), (fewer(world), 1):
            params = [parameter(ranks.device, np.ones(size)) for size in (5, 1, 7)]
            opt = ca.AdamW(params, 0.1, weight_decay=0, comm=comm)
            if comm is not world:
                ca.load(folder, opt)
            for _ in range(steps):
                give(ranks.device, params, [np.ones(p.data.size) for p in params])
                opt.step()
            if comm is world:
                ca.save(folder, opt)
        assert opt.step_count == 3
        for p in params:
            assert_close(ranks.device, p.data, np.full(p.data.size, 0.7))

    ranks.run(rank)


def test_a_rank_that_fails_while_saving(ranks, folder, monkeypatch):
    write_share = writing.write_share

    def full_on_rank_1(state, *args):
        files = write_share(state, *args)
        if state.topology.comm.rank == 1 and int(state.counts[0]) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return files

    def rank(comm):
        model = Model(ranks.device, comm).train([0])
        ca.save(folder, model.opt)
        old, files = model.snapshot(), sorted(folder.iterdir())
        with pytest.raises(OSError, match="No space left"):
            ca.save(folder, model.train([1]).opt)
        ca.load(folder, model.opt)
        assert sorted(folder.iterdir()) == files
        alike([old, model.snapshot()])

    monkeypatch.setattr(writing, "write_share", full_on_rank_1)
    ranks.run(rank)
