"""cupy.cuda.nccl, with ranks as threads that each have a simulated device."""

import os
import threading
import weakref
from functools import partial, reduce
from operator import index

import ml_dtypes
import numpy as np

from . import runtime
from .errors import Hazard
from .heap import Use
from .machine import Done, Work, current

available = True

NCCL_SUM = 0
NCCL_PROD = 1
NCCL_MAX = 2
NCCL_MIN = 3
NCCL_AVG = 4
NCCL_INT8 = 0
NCCL_UINT8 = 1
NCCL_INT32 = 2
NCCL_UINT32 = 3
NCCL_INT64 = 4
NCCL_UINT64 = 5
NCCL_FLOAT16 = 6
NCCL_FLOAT32 = 7
NCCL_FLOAT64 = 8
NCCL_BFLOAT16 = 9

_DTYPES = dict(enumerate(map(np.dtype, [*"bBiIqQefd", ml_dtypes.bfloat16])))
_OPERATIONS = dict(enumerate([np.add, np.multiply, np.fmax, np.fmin, np.add]))
_UNIQUE_ID_BYTES = 128
_NO_COLOR = -1
_INVALID_ARGUMENT, _INVALID_USAGE = 4, 5


class NcclError(RuntimeError):
    def __init__(self, status, reason=""):
        self.status = status
        kind = "ARGUMENT" if status == _INVALID_ARGUMENT else "USAGE"
        super().__init__(f"NCCL_ERROR_INVALID_{kind}: {reason}")


def get_unique_id():
    return os.urandom(_UNIQUE_ID_BYTES)


class _Meeting:
    """Where the ranks of one communicator hand each other a value."""

    def __init__(self, size):
        self.size, self.left, self.hangs = size, set(), []
        self._offers = [None] * size
        self._barrier = threading.Barrier(size, self._publish, current().nccl_timeout)

    def _publish(self):
        self._published = list(self._offers)

    def exchange(self, rank, call, value):
        self._offers[rank] = call, value
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise Hazard(f"rank {rank} would hang in {call}: another rank never came") from None
        calls, values = zip(*self._published, strict=True)
        if len(set(calls)) > 1:
            raise Hazard(f"the ranks make different calls: {calls}")
        return values


def hangs():
    """Why ranks would now be stuck in ncclCommDestroy, which a destructor cannot raise."""
    found = []
    for meeting in current().nccl_groups.values():
        found += meeting.hangs
        if 0 < len(meeting.left) < meeting.size:
            found.append(f"ranks {sorted(meeting.left)} wait for the others to destroy theirs")
    return found


class NcclCommunicator:
    _meeting = None

    def __init__(self, ndev, commId, rank):
        if not isinstance(commId, bytes):
            raise TypeError(f"commId must be bytes, not {type(commId).__name__}")
        if len(commId) != _UNIQUE_ID_BYTES:
            raise ValueError(f"commId has {len(commId)} bytes, not {_UNIQUE_ID_BYTES}")
        if not 0 <= rank < ndev:
            raise NcclError(_INVALID_ARGUMENT, f"rank {rank} of {ndev}")
        self._size, self._rank, self._device = ndev, rank, runtime.getDevice()
        self._works = weakref.WeakSet()  # only a graph keeps one
        machine = current()
        with machine.lock:
            self._meeting = machine.nccl_groups.setdefault((commId, ndev), _Meeting(ndev))
        if len(set(self._exchange("init", self._device))) < ndev:
            raise NcclError(_INVALID_USAGE, "two ranks are on one GPU")

    @property
    def _exchange(self):
        """It does not hold this object, as a graph does not."""
        if self._meeting is None:
            raise NcclError(_INVALID_ARGUMENT, "the communicator has been destroyed")
        return partial(self._meeting.exchange, self._rank)

    def destroy(self):
        if self._meeting:
            self._meeting.left.add(self._rank)
            if self._works:
                self._meeting.hangs.append(f"rank {self._rank} waits for a graph to be destroyed")
        self._meeting = None

    __del__ = destroy

    def device_id(self):
        return self._device

    def rank_id(self):
        return self._rank

    def size(self):
        return self._size

    def commSplit(self, color, key):
        offers = self._exchange("commSplit", (index(color), index(key), get_unique_id()))
        if color == _NO_COLOR:
            return None
        members = sorted(
            (its_key, rank, its_id)
            for rank, (its_color, its_key, its_id) in enumerate(offers)
            if its_color == color
        )
        rank = [member[1] for member in members].index(self._rank)
        with runtime.Device(self._device):
            return NcclCommunicator(len(members), members[0][2], rank)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        combine = _reducer(op)
        call = f"allReduce(count={count}, datatype={datatype}, op={op})"
        self._enqueue(call, sendbuf, count, recvbuf, count, datatype, combine, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        combine, start = _reducer(op), self._rank * recvcount

        def own_part(parts):
            return combine([part[start : start + recvcount] for part in parts])

        call = f"reduceScatter(recvcount={recvcount}, datatype={datatype}, op={op})"
        total = recvcount * self._size
        self._enqueue(call, sendbuf, total, recvbuf, recvcount, datatype, own_part, stream, start)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        call = f"allGather(count={count}, datatype={datatype})"
        total, shift = count * self._size, -self._rank * count
        self._enqueue(call, sendbuf, count, recvbuf, total, datatype, np.concatenate, stream, shift)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        if not 0 <= root < self._size:
            raise NcclError(_INVALID_ARGUMENT, f"root {root} of {self._size}")
        call = f"broadcast(count={count}, datatype={datatype}, root={root})"
        sent = count if root == self._rank else 0
        self._enqueue(call, sendbuff, sent, recvbuff, count, datatype, lambda p: p[root], stream)

    def _enqueue(self, call, send, sent, receive, received, datatype, combine, stream, shift=0):
        """In place, `receive` must be `shift` elements past `send`: no other overlap is defined."""
        send, receive, stream = index(send), index(receive), index(stream)
        if datatype not in _DTYPES:
            raise NcclError(_INVALID_ARGUMENT, f"datatype {datatype}")
        dtype, device, exchange = _DTYPES[datatype], self._device, self._exchange
        distance = (receive - send) / dtype.itemsize
        if sent and -received < distance < sent and distance != shift:
            raise Hazard(f"the buffers of {call} overlap, but not in NCCL's in-place layout")

        def buffer(ptr, count, writes, uses):
            if count == 0:
                return np.empty(0, dtype)
            allocation, memory = current().find(ptr, count * dtype.itemsize)
            if allocation.device != device or ptr % dtype.itemsize:
                raise Hazard(f"{call} is given memory that is misaligned or of another device")
            uses.append(Use(allocation, memory, writes, memory.size))
            return memory.view(dtype)

        def run(timeline):
            uses = []
            source, target = buffer(send, sent, False, uses), buffer(receive, received, True, uses)
            target[...] = combine(exchange(call, source.copy()))
            return Done(uses, "collectives", call)

        self._works.add(run)
        with runtime.Device(device):
            current().submit(Work(call, run), stream)


def _reducer(op):
    if op not in _OPERATIONS:
        raise NcclError(_INVALID_ARGUMENT, f"operation {op}")

    def combine(parts):
        # As on a ring, each partial result is rounded to the buffers' type.
        total = reduce(_OPERATIONS[op], parts)
        return total / total.dtype.type(len(parts)) if op == NCCL_AVG else total

    return combine
