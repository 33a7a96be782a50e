"""GPUs joined by CuPy's binding of NCCL."""

import ctypes
import importlib
from typing import Any

from cuaccum.arrays import CPU, Array, Dtype, address, device_name, import_cupy
from cuaccum.dist.agreement import together
from cuaccum.dist.communicator import Communicator


class NcclCommunicator:
    """The ranks of `bootstrap`, each on its current CuPy device. Making one is collective.

    `bootstrap` is any other communicator: it carries NCCL's id, and later the Python values of
    construction and checkpoints. Each rank needs a GPU of its own. Buffers travel on the current
    stream, the host never waits, and a CUDA graph can capture them. NCCL's own communicator lasts
    until the process ends.
    """

    def __init__(self, bootstrap: Communicator) -> None:
        if not isinstance(bootstrap, Communicator):
            raise TypeError(
                "bootstrap must be a communicator from cuaccum.dist, such as MpiCommunicator(), "
                f"not {type(bootstrap).__name__}"
            )
        self._bootstrap = bootstrap
        self.rank, self.size = bootstrap.rank, bootstrap.size
        with together(bootstrap):
            self._cuda = import_cupy().cuda
            self._nccl = _import_nccl()
            self._device: int = self._cuda.runtime.getDevice()
            unique_id = self._nccl.get_unique_id() if self.rank == 0 else None
        unique_id = bootstrap.gather_objects(unique_id)[0]
        self._comm = self._nccl.NcclCommunicator(self.size, unique_id, self.rank)
        # Its destructor waits for every graph that used it and for the other ranks, so a job would
        # never exit. A module's list would not do, as that is cleared at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))
        self._splits: dict[tuple[int, ...], Communicator] = {}

    def __repr__(self) -> str:
        return f"NcclCommunicator(rank={self.rank}, size={self.size}, cuda:{self._device})"

    def check(self, device: int, reduce_dtype: Dtype) -> None:
        if device != self._device:
            raise ValueError(
                f"the parameters are on {device_name(device)}, but this NcclCommunicator reaches "
                f"only cuda:{self._device}, which was the current device when it was made"
            )

    def all_reduce(self, buffer: Array) -> None:
        whole = address(buffer)
        self._enqueue(self._comm.allReduce, buffer, whole, whole, buffer.size, self._nccl.NCCL_SUM)

    def reduce_scatter(self, buffer: Array) -> None:
        whole, own, share = self._slice(buffer)
        self._enqueue(self._comm.reduceScatter, buffer, whole, own, share, self._nccl.NCCL_SUM)

    def all_gather(self, buffer: Array) -> None:
        whole, own, share = self._slice(buffer)
        self._enqueue(self._comm.allGather, buffer, own, whole, share)

    def broadcast(self, buffer: Array) -> None:
        whole = address(buffer)
        self._enqueue(self._comm.broadcast, buffer, whole, whole, buffer.size, 0)

    def gather_objects(self, value: Any) -> list[Any]:
        return self._bootstrap.gather_objects(value)

    def split(self, color: int, device: int) -> Communicator:
        # Kept: each holds device memory for good.
        colors = tuple(self.gather_objects(color))
        if colors not in self._splits:
            with self._cuda.Device(self._device):
                self._splits[colors] = NcclCommunicator(self._bootstrap.split(color, CPU))
        return self._splits[colors]

    def aside(self, device: int) -> Communicator:
        if () not in self._splits:
            with self._cuda.Device(self._device):
                self._splits[()] = NcclCommunicator(self._bootstrap)
        return self._splits[()]

    def _slice(self, buffer: Array) -> tuple[int, int, int]:
        """The addresses of the buffer and of this rank's slice, and the slice's length."""
        whole, share = address(buffer), buffer.size // self.size
        return whole, whole + self.rank * share * buffer.itemsize, share

    def _enqueue(
        self, call: Any, buffer: Array, source: int, target: int, count: int, *op_or_root: int
    ) -> None:
        datatype = getattr(self._nccl, f"NCCL_{buffer.dtype.name.upper()}")
        stream = self._cuda.get_current_stream(self._device)
        if count:
            call(source, target, count, datatype, *op_or_root, stream.ptr)


def _import_nccl() -> Any:
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise RuntimeError(
            "NcclCommunicator needs the NCCL library: beside cuaccum's cuda12 or cuda13 extra, "
            "install nvidia-nccl-cu12 or nvidia-nccl-cu13"
        )
    return nccl
