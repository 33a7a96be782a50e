"""`ranks` is a world of any size, and `four` one of four ranks.

In a plain run they are simulated GPUs. test_launches.py runs the same tests again with pytest
itself as each rank, under mpiexec and torchrun.
"""

import os

import pytest

from tests.ranks.worlds import TRANSPORT, Processes, Simulated
from tests.support import default_bucket


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items if TRANSPORT not in os.environ else ():
        if "world" in getattr(item, "fixturenames", ()):
            item.add_marker("sim")


@pytest.fixture(scope="session")
def processes():
    return Processes(os.environ[TRANSPORT])


@pytest.fixture
def world(request):
    def make(size, nccl=True):
        if TRANSPORT in os.environ:
            return request.getfixturevalue("processes")
        return Simulated(request.getfixturevalue("simulator")(devices=size), size, nccl)

    return make


@pytest.fixture
def ranks(world):
    return world(2)


@pytest.fixture
def four(world):
    return world(4)


@pytest.fixture
def small_buckets(monkeypatch):
    default_bucket(monkeypatch, 768)
    return 768


@pytest.fixture
def folder(ranks, tmp_path):
    """One that all ranks share."""
    return ranks.run(lambda comm: tmp_path)[0]
