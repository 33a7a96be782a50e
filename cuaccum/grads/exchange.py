"""How each rank's whole gradients become its shard's sums, and its new weights everybody's."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cuaccum.arrays import Array, address
from cuaccum.backend import Backend
from cuaccum.dist.agreement import disagreement
from cuaccum.dist.topology import Topology
from cuaccum.grads.buckets import Member, arrange
from cuaccum.grads.rounds import Rounds, Writer
from cuaccum.grads.sums import Sums
from cuaccum.tables import CHECKSUM, Span, Table, span_table

_BYTES = np.dtype(np.uint8)
_HASH = np.dtype(np.uint32)

# A steady step compares one weight in so many between the ranks, and other ones each time. It is a
# prime, lest it fall in step with a matrix's rows.
SAMPLE_STRIDE = 251


class Local:
    """One rank, whose gradients are the sums already."""

    checksum = 0  # of which tensors have buckets

    def broadcast(self, weights: Mapping[int, Array]) -> None:
        """Set these weights to rank 0's."""

    def prepare(self, weights: Sequence[Array]) -> None:
        """Work out all that a step needs, so that it allocates nothing."""

    def fingerprint(self, counts: Array, whole: bool) -> int:
        """Hash all the weights, or this step's sample. Returns the hash's address, or 0."""
        return 0

    def begin_round(self, writers: Sequence[Writer]) -> None:
        """From now on, send each bucket once none of these can add to it."""

    def end_round(self) -> None:
        """Send the rest, and wait."""

    def reduce(self, totals: Array, stays: Callable[[int], bool]) -> Iterator[None]:
        """Finish the reduction, but for tensors whose size `stays`. At each yield, the caller sums
        `totals` over the ranks.
        """
        yield

    def is_agreed(self, tensor: int) -> bool:
        """Whether all ranks are known to have placed it."""
        return True

    def gather(self, totals: Array) -> None:
        """Give every rank the weights that each has updated, unless the ranks have disagreed."""


def require_same_weights(backend: Backend, topology: Topology, weights: Sequence[Array]) -> None:
    """Collective. It reads every weight, and the host waits."""
    if topology.comm.size > 1:
        total, turn = backend.empty(1, _HASH), backend.zeros(1, np.dtype(np.int64))
        backend.fingerprint(span_table(Span(weight, None) for weight in weights), 1, turn, total)
        if problem := disagreement(
            topology.comm, {"the weights' hash": backend.download(total)[0]}
        ):
            raise RuntimeError(f"{problem}: load or edit weights on every rank alike")


def _copies(staging: Array, runs: Iterable[tuple[Member, slice]], outward: bool) -> Table:
    """Spans from runs of weights to their places in `staging`, or back if not `outward`."""
    pairs = ((staging[m.offset :][: m.weights.size][run], m.weights[run]) for m, run in runs)
    return span_table(Span(a, b) if outward else Span(b, a) for a, b in pairs)


class Dense(Local):
    """A reduce-scatter and an all-gather for each bucket."""

    def __init__(self, backend: Backend, topology: Topology, sums: Sums) -> None:
        self._backend, self._topology, self._sums = backend, topology, sums
        self._rounds = sums.traffic = Rounds(backend, topology, sums)
        self._is_new = True
        self._staging: Array | None = None  # for weights, where the buckets have no memory
        self._gathers: list[tuple[Table, Array, Table]] = []
        self._weights, self._hash = span_table([]), backend.empty(1, _HASH)

    def broadcast(self, weights: Mapping[int, Array]) -> None:
        backend, comm = self._backend, self._topology.comm
        for dtype, members, length in arrange(weights, self._topology.options.bucket_elements):
            staging, runs = backend.zeros(length, dtype), [(m, slice(None)) for m in members]
            if comm.rank == 0:
                backend.accumulate(_copies(staging, runs, True))
            comm.broadcast(staging.view(_BYTES))
            if comm.rank != 0:
                backend.accumulate(_copies(staging, runs, False))

    def prepare(self, weights: Sequence[Array]) -> None:
        buckets = self._sums.buckets
        self._weights = span_table(Span(weight, None) for weight in weights)
        self._rounds.prepare()
        room = max((b.length * b.dtype.itemsize for b in buckets if b.whole is None), default=0)
        if room > (0 if self._staging is None else self._staging.size):
            self._backend.keep_until_done(self._staging)
            self._staging, self._gathers = self._backend.zeros(room, _BYTES), []
        for bucket in buckets[len(self._gathers) :]:
            # By then the gradients are used up.
            memory: Any = self._staging if bucket.whole is None else bucket.whole.view(_BYTES)
            staging = memory[: bucket.length * bucket.dtype.itemsize].view(bucket.dtype)
            own = [(member, bucket.own_part(member)) for member in bucket.members]
            others = [(m, r) for m, run in own for r in (slice(run.start), slice(run.stop, None))]
            pack, unpack = _copies(staging, own, True), _copies(staging, others, False)
            self._gathers.append((pack, staging.view(_BYTES), unpack))
        self.checksum = zlib.crc32(repr([[m.tensor for m in b.members] for b in buckets]).encode())
        if self._is_new:  # construction has compared the parameters
            self._is_new, self._rounds.agreed = False, len(buckets)

    def fingerprint(self, counts: Array, whole: bool) -> int:
        # The sample moves on with the count of updates, so a difference stays in it until mended.
        self._backend.fingerprint(self._weights, 1 if whole else SAMPLE_STRIDE, counts, self._hash)
        if self._backend.capturing():
            self._backend.keep_until_done(self._hash)
        return address(self._hash)

    def begin_round(self, writers: Sequence[Writer]) -> None:
        self._rounds.begin(writers)

    def end_round(self) -> None:
        self._rounds.end()

    def reduce(self, totals: Array, stays: Callable[[int], bool]) -> Iterator[None]:
        """A parameter may have been unfrozen on this rank alone. So new buckets travel only once
        the checksum has shown that all ranks have them, for which the host waits in that one step.
        """
        rounds = self._rounds
        self._finish(range(rounds.agreed), stays, sends=not self._sums.rounds)
        yield
        new = range(rounds.agreed, len(self._sums.buckets))
        if new and not self._backend.download(totals[CHECKSUM : CHECKSUM + 1])[0]:
            rounds.agreed = new.stop
            self._finish(new, stays, sends=True)
            yield

    def _finish(self, numbers: range, stays: Callable[[int], bool], sends: bool) -> None:
        for number in self._rounds.in_order(numbers):
            if sends:
                local = stays(self._sums.buckets[number].members[0].weights.size)
                self._rounds.send(number, None if local else self._topology.links)
            self._rounds.sum_copies(number)

    def is_agreed(self, tensor: int) -> bool:
        return self._rounds.is_agreed(tensor)

    def gather(self, totals: Array) -> None:
        # Weights that differ must stay as they are: mixed, they would pass the next comparison.
        shards, veto = self._topology.shards, totals[CHECKSUM : CHECKSUM + 1]
        for pack, staging, unpack in (
            self._gathers[: self._rounds.agreed] if shards.size > 1 else ()
        ):
            self._backend.accumulate(pack)
            shards.all_gather(staging)
            self._backend.copy_unless(unpack, veto)
        if self._backend.capturing():
            self._backend.keep_until_done((self._staging, self._rounds.narrow))
