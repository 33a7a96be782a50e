"""Real processes on loopback. Starting them is the cost, so each launch runs many tests."""

import sys
import textwrap
from pathlib import Path

import pytest

from tests.ranks.worlds import launch, mpiexec, pass_on_every_rank, torchrun

HERE = Path(__file__).parent
ANY_SIZE = ["collectives", "step", "agreement", "calls", "weights", "checkpoints", "costs"]
ANY_SIZE += ["compact", "rounds", "dgc"]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_under_mpi(size, tmp_path):
    files = [
        HERE / f"test_{name}.py" for name in ANY_SIZE + ["grids", "dgc_examples"] * (size == 4)
    ]
    pass_on_every_rank([*mpiexec(size), "-m", "mpi4py"], size, "mpi", files, tmp_path)


def test_under_torchrun_with_gloo(tmp_path):
    files = [*(HERE / f"test_{name}.py" for name in ANY_SIZE), HERE / "under_torchrun.py"]
    pass_on_every_rank(torchrun(2), 2, "gloo", files, tmp_path)


def test_an_uncaught_error_on_one_rank_ends_the_others():
    script = """
        import cuaccum as ca

        comm = ca.dist.MpiCommunicator()
        if comm.rank == 1:
            raise LookupError("no such batch")
        comm.gather_objects(None)
    """
    status, output = launch(*mpiexec(2), "-c", textwrap.dedent(script))
    assert status != 0
    assert "LookupError: no such batch" in output


def test_bad_arguments_to_mpi():
    script = """
        import pytest
        from mpi4py import MPI

        import cuaccum as ca

        with pytest.raises(TypeError, match="must be an mpi4py intracommunicator, not int"):
            ca.dist.MpiCommunicator(0)
        with pytest.raises(ValueError, match="not COMM_NULL"):
            ca.dist.MpiCommunicator(MPI.COMM_WORLD.Split(MPI.UNDEFINED))
        for _ in range(5000):  # more than MPICH has at one time
            assert ca.dist.MpiCommunicator(MPI.COMM_SELF).size == 1
    """
    status, output = launch(sys.executable, "-c", textwrap.dedent(script))
    assert status == 0, output
