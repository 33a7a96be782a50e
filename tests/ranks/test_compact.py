"""Compact state, cut into shards."""

import numpy as np
import pytest

import cuaccum as ca
from tests.test_compact import FULL, SMALL, SMALLEST, Run


@pytest.mark.parametrize("formats", [SMALL, SMALLEST])
def test_shards_have_one_ranks_bits_and_load_on_one(ranks, folder, formats):
    def rank(comm):
        run = Run(ranks.device, formats, comm=comm, average=False).train(0, 1)
        ca.save(folder, run.opt)
        alone, loaded = Run(ranks.device, formats), Run(ranks.device, formats)
        for step in 0, 1:
            alone.train(step, times=comm.size)
        ca.load(folder, loaded.opt)
        assert loaded.bits() == alone.bits()
        for saved in alone, Run(ranks.device, FULL).train(0):
            ca.save(own := folder / str(comm.rank), saved.opt)
            comm.gather_objects(None)
            ca.load(folder / "0", run.opt)
            ca.load(own, loaded.opt)
            np.testing.assert_array_equal(run.field("moment1"), loaded.field("moment1"))

    ranks.run(rank)


def test_ranks_must_have_one_format(ranks):
    def rank(comm):
        with pytest.raises(ValueError, match="disagree on state_dtype"):
            Run(ranks.device, SMALL if comm.rank else SMALLEST, comm=comm)

    ranks.run(rank)
