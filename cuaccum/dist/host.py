"""Collectives made of messages between pairs of hosts: what MPI and gloo have in common.

Those libraries' own reductions go through temporaries as large as the buffer, at several times the
cost, and MPI's has no bf16. These work in place, a bounded piece at a time, and each element is
summed by one rank in a fixed order, so that all ranks get the same bits.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

import numpy as np

from cuaccum.arrays import CPU, Array, Dtype
from cuaccum.backend import backend_for
from cuaccum.dist.communicator import Communicator
from cuaccum.tables import Span, span_table

Message: TypeAlias = tuple[int, Array]  # the other rank, and a non-empty NumPy array of bytes

SMALL_BYTES = 1 << 16  # up to here, the number of hops costs more than the bytes do
_HEAD_BYTES = 160  # a Python value's first message: its size, and enough for most of them

_prelude: ContextVar[Callable[[], None] | None] = ContextVar("prelude", default=None)


@contextmanager
def before_first_message(prelude: Callable[[], None], through_host: bool) -> Iterator[None]:
    """Run `prelude` once: if the block's collective is one of these, as late as can be."""
    _prelude.set(prelude)
    try:
        if not through_host:
            _run_prelude()
        yield
        _run_prelude()
    finally:
        _prelude.set(None)


def _run_prelude() -> None:
    if prelude := _prelude.get():
        _prelude.set(None)
        prelude()


class Channel(Protocol):
    """Carries bytes from rank to rank. Those between one pair arrive in order."""

    piece_bytes: int  # the most in one message

    def exchange(self, send: Message | None, receive: Message | None) -> None:
        """Do both at once, and return when the arrays may be used again."""

    def aside(self) -> "Channel":
        """Between the same ranks, for another thread. Its messages never meet these."""


class HostCommunicator:
    """The ranks `members` of a channel, among which this process is number `rank`.

    A GPU buffer passes through host memory, three pieces at most at a time, and the host waits.
    """

    through_host = True

    def __init__(self, channel: Channel, members: Sequence[int], rank: int) -> None:
        self._channel, self._members = channel, members
        self.rank, self.size = rank, len(members)
        self._inbox = np.empty(channel.piece_bytes, np.uint8)
        # In a binomial tree, a rank's parent is its number without the lowest set bit.
        self._parent = rank & (rank - 1)
        above = (rank + (1 << bit) for bit in range(self.size.bit_length()))
        self._children = [c for c in above if c < self.size and c & (c - 1) == rank]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank={self.rank}, size={self.size})"

    def check(self, device: int, reduce_dtype: Dtype) -> None:
        """Every dtype can be summed, from any device."""

    def all_reduce(self, buffer: Array) -> None:
        if self.size == 1 or not buffer.size:
            return
        if buffer.nbytes > min(SMALL_BYTES, self._channel.piece_bytes):
            self.reduce_scatter(buffer)
            self.all_gather(buffer)
            return
        total = _read(buffer)
        part = self._inbox_like(total)
        for child in self._children:
            self._exchange(None, (child, part))
            _add(total, part)
        if self.rank:
            self._exchange((self._parent, total), None)
        self.broadcast(total)
        _write(buffer, total)

    def reduce_scatter(self, buffer: Array) -> None:
        for pieces in self._rounds(buffer):
            total = _read(pieces[self.rank])
            part = self._inbox_like(total)
            for after, before in self._partners():
                self._exchange((after, _read(pieces[after])), (before, part))
                _add(total, part)
            _write(pieces[self.rank], total)

    def all_gather(self, buffer: Array) -> None:
        for pieces in self._rounds(buffer):
            own = _read(pieces[self.rank])
            for after, before in self._partners():
                part = self._landing(pieces[before])
                self._exchange((after, own), (before, part))
                _write(pieces[before], part)

    def broadcast(self, buffer: Array) -> None:
        for piece in self._pieces(buffer):
            if self.rank:
                part = self._landing(piece)
                self._exchange(None, (self._parent, part))
                _write(piece, part)
            else:
                part = _read(piece)
            for child in reversed(self._children):
                self._exchange((child, part), None)

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value]
        for child in self._children:
            values += self._receive_object(child)
        if self.rank:
            self._send_object(self._parent, values)
            values = self._receive_object(self._parent)
        for child in reversed(self._children):
            self._send_object(child, values)
        return values

    def split(self, color: int, device: int) -> Communicator:
        colors = self.gather_objects(color)
        alike = [rank for rank in range(self.size) if colors[rank] == color]
        members = [self._members[rank] for rank in alike]
        return HostCommunicator(self._channel, members, alike.index(self.rank))

    def aside(self, device: int) -> Communicator:
        return HostCommunicator(self._channel.aside(), self._members, self.rank)

    def _partners(self) -> Iterator[tuple[int, int]]:
        """Whom to send to and to receive from, so that in each turn every rank does one of each."""
        for turn in range(1, self.size):
            yield (self.rank + turn) % self.size, (self.rank - turn) % self.size

    def _pieces(self, buffer: Array) -> Iterator[Array]:
        length = self._channel.piece_bytes // buffer.itemsize
        return (buffer[start : start + length] for start in range(0, buffer.size, length))

    def _rounds(self, buffer: Array) -> Iterator[list[Array]]:
        """A piece of each rank's slice at a time. The last slices may be short, or empty."""
        share, length = -(-buffer.size // self.size), self._channel.piece_bytes // buffer.itemsize
        slices = [buffer[rank * share : (rank + 1) * share] for rank in range(self.size)]
        for start in range(0, share if self.size > 1 else 0, length):
            yield [part[start : start + length] for part in slices]

    def _inbox_like(self, piece: Array) -> Array:
        return self._inbox[: piece.nbytes].view(piece.dtype)

    def _landing(self, piece: Array) -> Array:
        """Host memory in which to receive a piece's new value."""
        return piece if isinstance(piece, np.ndarray) else self._inbox_like(piece)

    def _exchange(self, send: tuple[int, Array] | None, receive: tuple[int, Array] | None) -> None:
        _run_prelude()
        messages = [
            (self._members[side[0]], side[1].view(np.uint8)) if side and side[1].size else None
            for side in (send, receive)
        ]
        self._channel.exchange(*messages)

    def _send_object(self, rank: int, value: Any) -> None:
        body = pickle.dumps(value)
        sized = bytearray(len(body).to_bytes(8, "little") + body).ljust(_HEAD_BYTES, b"\0")
        data = np.frombuffer(sized, np.uint8)
        for piece in data[:_HEAD_BYTES], *self._pieces(data[_HEAD_BYTES:]):
            self._exchange((rank, piece), None)

    def _receive_object(self, rank: int) -> Any:
        head = np.empty(_HEAD_BYTES, np.uint8)
        self._exchange(None, (rank, head))
        rest = np.empty(max(0, 8 + int.from_bytes(head[:8], "little") - _HEAD_BYTES), np.uint8)
        for piece in self._pieces(rest):
            self._exchange(None, (rank, piece))
        return pickle.loads(head[8:].tobytes() + rest.tobytes())


def _read(piece: Any) -> Array:
    """The piece itself if it is on the host, and otherwise a copy there."""
    return piece if isinstance(piece, np.ndarray) else backend_for(piece.device.id).download(piece)


def _write(piece: Any, host: Array) -> None:
    if host is not piece:
        backend_for(piece.device.id).upload(piece, host)


def _add(total: Array, part: Array) -> None:
    if total.itemsize == 2:  # NumPy adds these one element at a time
        backend_for(CPU).accumulate(span_table([Span(total, part, overwrite=False)]))
    else:
        with np.errstate(all="ignore"):  # an overflow is the step's to report
            total += part
