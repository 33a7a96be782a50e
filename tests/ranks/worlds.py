"""Where a test's ranks run.

A world has a `size` and a `device`, and `run(function)` gives `function(comm)` of every rank.
"""

import os
import queue
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import cuaccum as ca
from cuaccum.dist.host import HostCommunicator
from tests.devices import Cpu

ROOT = Path(__file__).parents[2]
TRANSPORT = "CUACCUM_TEST_TRANSPORT"  # set where pytest itself is one of the ranks
TIME_LIMIT = 400  # seconds: enough for every rank to compile its kernels on a busy machine


class Processes:
    """This process is one rank, and the others are running the same tests."""

    device = Cpu()

    def __init__(self, transport):
        if transport == "gloo":
            import torch.distributed

            torch.distributed.init_process_group("gloo")
        self._comm = (
            ca.dist.TorchCommunicator if transport == "gloo" else ca.dist.MpiCommunicator
        )()
        self.size = self._comm.size

    def run(self, function):
        return self._comm.gather_objects(function(self._comm))


class _QueueChannel:
    piece_bytes = 1 << 14

    def __init__(self, lanes, rank):
        (self._queues, *self._other_lanes), self._rank = lanes, rank

    def aside(self):
        return _QueueChannel(self._other_lanes, self._rank)

    def exchange(self, send, receive):
        if send:
            self._queues[self._rank, send[0]].put(send[1].copy())
        if receive:
            data = self._queues[receive[0], self._rank].get(timeout=60)
            assert data.size == receive[1].size <= self.piece_bytes
            receive[1][...] = data


class Simulated:
    """Threads with a simulated GPU each, joined by NCCL or else through the host, as by MPI."""

    def __init__(self, sim, size, nccl=True):
        self.device, self.size = sim, size
        queues = [{pair: queue.SimpleQueue() for pair in np.ndindex(size, size)} for _ in range(2)]

        def connect(rank):
            comm = HostCommunicator(_QueueChannel(queues, rank), range(size), rank)
            return ca.dist.NcclCommunicator(comm) if nccl else comm

        self._comms = sim.run_ranks(size, connect)

    def run(self, function):
        return self.device.run_ranks(self.size, lambda rank: function(self._comms[rank]))


def mpiexec(size):
    """The start of a command, to which Python's arguments are added."""
    return [Path(sys.executable).with_name("mpiexec"), "-n", str(size), sys.executable]


def torchrun(size):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def launch(*command, cwd=ROOT, **variables):
    """(exit status, output) of a launcher, which takes its ranks with it if time runs out."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",  # there may be more ranks than cores
        **variables,
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=TIME_LIMIT)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)
            raise AssertionError(f"the ranks hang:\n{process.communicate()[0]}") from None
    return process.returncode, output


def pass_on_every_rank(command, size, transport, files, tmp_path, chosen="not staged"):
    # Without -x and an abort, a rank that fails would go on to the next test, out of step.
    options = ["-x", "-q", "-p", "no:cacheprovider", "-k", chosen, "-m", "not cuda"]
    status, output = launch(
        *command,
        "-m",
        "pytest",
        *options,
        *files,
        **{TRANSPORT: transport, "PYTEST_DEBUG_TEMPROOT": str(tmp_path)},
    )
    assert status == 0, output
    assert len(re.findall(r"\d+ passed", output)) == size, output
    assert "skipped" not in output
