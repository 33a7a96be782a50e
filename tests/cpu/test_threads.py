"""The CPU back end among other threads and processes."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch

from cuaccum.arrays import CPU
from cuaccum.backend import backend_for
from cuaccum.cpu import sharing, threads
from cuaccum.cpu.atomics import fetch_add, peek
from tests.cpu.workload import python, train

TENSORS_AND_A_FORK = """
import os, signal, numpy as np, torch, cuaccum as ca
x = np.random.default_rng(0).standard_normal((300, 700), np.float32)
def same():
    return (ca.linear_grad_add(*[torch.from_numpy(x)] * 2)[0] == ca.linear_grad_add(x, x)[0]).all()
in_parent = same()
if not os.fork():
    signal.alarm(120)
    os._exit(not same())
print(in_parent, os.wait()[1])
"""


@numba.njit(nogil=True)
def meet(team, arrivals, count):
    """Each thread stays until all have come, or for many seconds."""
    if team:
        sharing.share(team, sharing.this_call())
        return
    fetch_add(arrivals, 0, 1)
    for _ in range(10**11):
        if peek(arrivals, 0) >= count:
            return


@pytest.fixture(scope="module")
def expected():
    return [train(seed) for seed in range(2)]


@pytest.mark.parametrize("count", [1, 3, 8])
def test_bits_do_not_depend_on_the_number_of_threads(expected, count):
    env = os.environ | {"NUMBA_NUM_THREADS": str(count)}
    assert python("-m", "tests.cpu.workload", env=env) == expected[0]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"OMP_NUM_THREADS": "5"}, 5),
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "5", "NUMBA_NUM_THREADS": "7"}, 7),
    ],
)
def test_the_usual_settings_are_respected(settings, count):
    env = {key: value for key, value in os.environ.items() if key != "NUMBA_NUM_THREADS"}
    code = "from cuaccum.cpu import threads; print(threads.thread_count())"
    assert python("-c", code, env=env | settings) == str(count)


def test_two_optimizers_in_two_threads(expected):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [0, 1] * 3)) == expected * 3


class Steps(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        return train(seed)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_worker_after_a_step(expected):
    loader = torch.utils.data.DataLoader(
        Steps(), batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    assert list(loader) == expected
    assert train() == expected[0]


def test_a_step_inside_a_backward_pass_on_another_thread(expected):
    """For CPU tensors, torch's engine runs on the thread that called `backward`."""
    x, seen = torch.ones(3, requires_grad=True), []
    x.register_hook(lambda _: seen.append((threading.current_thread(), train())))
    thread = threading.Thread(target=(x * x).sum().backward)
    thread.start()
    thread.join(120)
    assert seen == [(thread, expected[0])]


def test_helpers_take_part_and_then_go_to_sleep(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    pool, arrivals = threads._Pool(), np.zeros(1, np.int64)
    meet(0, arrivals, 1)  # compiles it
    for _ in range(2):
        arrivals[0] = 0
        meet(pool.gather(2), arrivals, 3)
        assert arrivals[0] == 3
        deadline = time.monotonic() + 120
        while pool.board[sharing._AWAKE]:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU OpenMP on Linux")
def test_calls_on_tensors_run_on_torchs_threads(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: torch.get_num_threads() + 1)
    monkeypatch.setattr(threads, "_pool", None)
    arrivals = np.zeros(1, np.int64)
    with backend_for(CPU, torch=True).activated():
        threads.run(1 << 30, meet, arrivals, torch.get_num_threads())
    assert arrivals[0] == torch.get_num_threads()


def test_torchs_threads_give_the_same_bits_and_a_forked_child_does_without_them():
    assert python("-c", TENSORS_AND_A_FORK) == "True 0"
