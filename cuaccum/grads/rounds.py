"""Rounds of reduction. A round sends every bucket once, in one order on all ranks.

What is finished decides only when a bucket leaves, so the ranks cannot fail to match. At stage 2 a
bucket's whole gradients lie in a pooled buffer from its first write until it leaves.
"""

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from cuaccum import arrays
from cuaccum.arrays import FLOAT32, Array
from cuaccum.backend import Backend
from cuaccum.dist.topology import Links, Topology
from cuaccum.grads.buckets import Bucket
from cuaccum.grads.senders import Sender, Ticket
from cuaccum.grads.sums import Sums
from cuaccum.tables import Span, span_table

POOL = 3  # buffers: one that fills, one that travels, and one for a tied weight


class Writer(Protocol):
    def may_write(self, sums: Sums, indexes: Collection[int]) -> bool: ...


class Rounds:
    """Buckets go by their number in `Sums.buckets`. Call it with the sums' lock."""

    def __init__(self, backend: Backend, topology: Topology, sums: Sums) -> None:
        self._backend, self._topology, self._sums = backend, topology, sums
        self.pooled = topology.pools
        self.agreed = 0  # how many buckets every rank is known to have; the others wait for a step
        self.narrow: Array | None = None  # room for a bucket in `reduce_dtype`
        self._tensors: list[frozenset[int]] = []
        self._numbers: dict[int, int] = {}  # each tensor's bucket
        self._largest = 0
        self._summed: set[int] = set()  # buckets whose slice has a sum over the ranks
        self._open: dict[int, Array] = {}
        self._free: deque[tuple[Array, Ticket | None]] = deque()
        self._queue: deque[int] = deque()  # what the round under way has yet to send
        self._writers: Sequence[Writer] = ()
        self._sender: Sender | None = None
        self._stream = backend.new_stream() if topology.options.overlap else None

    def take_on(self, backend: Backend) -> None:
        """The buckets that are new."""
        self._backend, sums = backend, self._sums
        for number in range(len(self._tensors), len(sums.buckets)):
            self._tensors.append(frozenset(m.tensor for m in sums.buckets[number].members))
            self._numbers |= dict.fromkeys(self._tensors[-1], number)
            self._largest = max(self._largest, sums.buckets[number].length)
            if self.pooled and any(map(sums.is_filled, self._tensors[-1])):
                self._open_bucket(number)
            elif self.pooled:
                sums.vacate(self._tensors[-1])

    def prepare(self) -> None:
        dtype = np.dtype(self._topology.options.reduce_dtype)
        if dtype != FLOAT32 and (self.narrow is None or self.narrow.size < self._largest):
            self.narrow = self._backend.empty(self._largest, dtype)

    def turn(self, index: int) -> int:
        """A sum's bucket leaves before those with a greater turn: as in backward, last first."""
        return -min(self._tensors[self._numbers[index]]) if index in self._numbers else 1

    def in_order(self, numbers: range) -> list[int]:
        return sorted(numbers, key=lambda number: -min(self._tensors[number]))

    def is_agreed(self, index: int) -> bool:
        return self._numbers[index] < self.agreed

    def hides(self, index: int) -> bool:
        """Whether this rank's whole sum may no longer exist."""
        return index in self._numbers and (self.pooled or self._numbers[index] in self._summed)

    def before_write(self, index: int) -> None:
        number = self._numbers.get(index)
        if number is not None and self.pooled and number not in self._open:
            with self._backend.activated():
                self._open_bucket(number)
        elif number in self._summed and not self.pooled:
            if self._sender:
                self._sender.wait()
            self._sums.tear(index, "was written after its bucket had left")

    def late(self) -> int | None:
        """A sum that was written after the last round, and so needs another."""
        late = (
            i for number in self._summed.intersection(self._open) for i in self._tensors[number]
        )
        return next(filter(self._sums.is_filled, late), None)

    def _open_bucket(self, number: int) -> None:
        backend, sums, bucket = self._backend, self._sums, self._sums.buckets[number]
        sums.join(backend)
        buffer = self._take(bucket.length)
        for tensor, offset, weights in bucket.members:
            home = buffer[offset : offset + weights.size]
            sums.move(tensor, backend, arrays.shaped_like(home, sums.weights[tensor]))
        self._open[number] = buffer

    def _take(self, length: int) -> Array:
        """It waits only for a send that has begun, so a rank out of order costs just memory."""
        while self._free and not (self._free[0][1] and len(self._free) + len(self._open) < POOL):
            buffer, ticket = self._free.popleft()
            if ticket and self._sender:
                self._sender.wait(ticket)
            if buffer.size >= length:
                return buffer
        spare = len(self._open) >= POOL  # it will not be kept, so it need fit no other bucket
        return self._backend.zeros(length if spare else self._largest, FLOAT32)

    def begin(self, writers: Sequence[Writer]) -> None:
        self._writers, self._queue = writers, deque(self.in_order(range(self.agreed)))
        if self._topology.options.overlap:
            self._sender = Sender(self._backend, self._stream, self._topology.waits_on_the_host)

    def progress(self) -> None:
        """A writer has finished something."""
        while self._queue and self._writers:
            tensors = self._tensors[self._queue[0]]
            if any(writer.may_write(self._sums, tensors) for writer in self._writers):
                return
            self._send_next()

    def _send_next(self) -> None:
        with self._backend.activated(), self._topology.sending():
            self.send(self._queue.popleft(), self._topology.round_links)

    def end(self) -> None:
        try:
            while self._queue:
                self._send_next()
        finally:
            sender, self._sender, self._writers, self._queue = self._sender, None, (), deque()
            if sender:
                with self._topology.sending():
                    sender.close()
        self._trim()

    def _trim(self) -> None:
        self._sums.join(self._backend)
        kept = [buffer for buffer, _ in self._free if buffer.size == self._largest][:POOL]
        if len(kept) < len(self._free):
            self._backend.keep_until_done(self._free)
        self._free = deque((buffer, None) for buffer in kept)

    def send(self, number: int, links: Links | None) -> None:
        """With no `links`, it only clears what was not written."""
        backend, sums, bucket = self._backend, self._sums, self._sums.buckets[number]
        sums.join(backend)
        whole = bucket.whole
        if whole is None:
            whole = self._open.pop(number) if number in self._open else self._take(bucket.length)
        if unwritten := [m for m in bucket.members if not sums.is_filled(m.tensor)]:
            spans = (Span(whole[m.offset :][: m.weights.size], None) for m in unwritten)
            backend.accumulate(span_table(spans))
        ticket = None
        if links:
            job = partial(
                self._reduce, bucket, whole[: bucket.length], links, number in self._summed
            )
            ticket = self._sender.submit(job) if self._sender else job(backend)
        self._summed.add(number)
        sums.note_sent(self._tensors[number])
        if self.pooled:
            sums.vacate(self._tensors[number])
            self._free.append((whole, ticket))
            if backend.capturing():
                backend.keep_until_done(whole)

    def _reduce(
        self, bucket: Bucket, whole: Array, links: Links, adds: bool, backend: Backend
    ) -> None:
        """Leave the sum in this rank's slice: over all ranks, or at stage 2 over its group."""
        sent, own = whole, slice(bucket.own.start, bucket.own.stop)
        if self.narrow is not None:
            sent = self.narrow[: whole.size]
            backend.accumulate(span_table([Span(sent, whole)]))
        if self.pooled or links.across or links.shards.size == links.comm.size:
            links.shards.reduce_scatter(sent)
            if links.across and not self.pooled:
                links.across.all_reduce(sent[own])
        else:
            links.comm.all_reduce(sent)
        if sent is not whole or self.pooled:
            backend.accumulate(span_table([Span(bucket.sum, sent[own], overwrite=not adds)]))

    def sum_copies(self, number: int) -> None:
        """At stage 2, once in a step: over the groups that each hold a copy of the state."""
        if self.pooled and (across := self._topology.across):
            across.all_reduce(self._sums.buckets[number].sum)

    def reset(self) -> None:
        """The sums have been emptied."""
        self._summed.clear()
        while self._open:
            number, buffer = self._open.popitem()
            self._sums.vacate(self._tensors[number])
            self._free.append((buffer, None))
        if len(self._free) > POOL:
            self._trim()
