"""Ranks started by `mpiexec`."""

import sys
import weakref
from copy import copy
from functools import cache
from typing import Any

from cuaccum.dist.host import HostCommunicator, Message


class MpiCommunicator(HostCommunicator):
    """The ranks of an mpi4py intracommunicator, by default COMM_WORLD. Making one is collective.

    It sums fp32, fp16 and bf16. GPU buffers pass through the host, which then waits for the device,
    so the MPI library need not know of CUDA. From here on, an uncaught exception on one rank ends
    them all.
    """

    def __init__(self, mpi_comm: Any = None) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
            raise RuntimeError(
                f"MpiCommunicator needs mpi4py and MPI: install cuaccum's mpi extra ({error})"
            ) from error
        mpi_comm = MPI.COMM_WORLD if mpi_comm is None else mpi_comm
        if not isinstance(mpi_comm, MPI.Comm) or isinstance(mpi_comm, MPI.Intercomm):
            raise TypeError(
                f"mpi_comm must be an mpi4py intracommunicator, not {type(mpi_comm).__name__}"
            )
        if mpi_comm == MPI.COMM_NULL:
            raise ValueError("mpi_comm must be a communicator that has this rank, not COMM_NULL")
        super().__init__(_MpiChannel(mpi_comm), range(mpi_comm.size), mpi_comm.rank)
        if self.size > 1:
            _abort_on_uncaught_errors()


@cache
def _abort_on_uncaught_errors() -> None:
    """Else the failed rank waits in MPI_Finalize for the others, which wait for it in a step."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def report_and_abort_at_exit(kind: Any, error: Any, traceback: Any) -> None:
        set_abort_status(error)
        report(kind, error, traceback)

    sys.excepthook = report_and_abort_at_exit


class _MpiChannel:
    piece_bytes = 1 << 20  # still in the cache when it is added

    def __init__(self, mpi_comm: Any) -> None:
        self._comm = mpi_comm.Dup()  # so that the caller's own messages never meet these
        weakref.finalize(self, self._comm.free)  # MPI has only so many
        self._tag, self._owner = 0, None

    def aside(self) -> "_MpiChannel":
        from mpi4py import MPI

        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise ValueError("overlap=True sends from a thread: start MPI with THREAD_MULTIPLE")
        other: Any = copy(self)
        vars(other).update(_tag=1, _owner=self)  # which keeps the communicator from being freed
        return other

    def exchange(self, send: Message | None, receive: Message | None) -> None:
        if send and receive:
            self._comm.Sendrecv(send[1], send[0], self._tag, receive[1], receive[0], self._tag)
        elif send:
            self._comm.Send(send[1], send[0], self._tag)
        elif receive:
            self._comm.Recv(receive[1], receive[0], self._tag)
