"""How each rank's whole gradients become its shard's sums, and its new weights everybody's."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from cuaccum.arrays import Array, address
from cuaccum.backend import Backend
from cuaccum.dist.agreement import disagreement
from cuaccum.dist.topology import Topology
from cuaccum.grads.buckets import Bucket, Member, arrange
from cuaccum.tables import CHECKSUM, Span, Table, span_table

_BYTES = np.dtype(np.uint8)
_HASH = np.dtype(np.uint32)

# A steady step compares one weight in so many between the ranks, and other ones each time. It is a
# prime, lest it fall in step with a matrix's rows.
SAMPLE_STRIDE = 251


class Local:
    """One rank, whose gradients are the sums already."""

    checksum = 0  # of which tensors have buckets
    narrow: Array | None = None  # room for a bucket in `reduce_dtype`

    def broadcast(self, weights: Mapping[int, Array]) -> None:
        """Set these weights to rank 0's."""

    def prepare(self, buckets: Sequence[Bucket], weights: Sequence[Array]) -> None:
        """Work out all that a step needs, so that it allocates nothing."""

    def fingerprint(self, counts: Array, whole: bool) -> int:
        """Hash all the weights, or this step's sample. Returns the hash's address, or 0."""
        return 0

    def rounds(self, used: Array, totals: Array, reduced: bool) -> Iterator[None]:
        """Reduce the gradients, unless `reduced`. At each yield, the caller sums `totals`."""
        yield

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

    def __init__(self, backend: Backend, topology: Topology) -> None:
        self._backend, self._topology = backend, topology
        self._buckets: list[Bucket] = []
        self._agreed: int | None = None  # how many of them every rank is known to have
        self._gathers: list[tuple[Table, Array, Table]] = []
        self._weights, self._hash = span_table([]), backend.empty(1, _HASH)

    def broadcast(self, weights: Mapping[int, Array]) -> None:
        backend, comm = self._backend, self._topology.comm
        for dtype, members, length in arrange(weights):
            staging, runs = backend.zeros(length, dtype), [(m, slice(None)) for m in members]
            if comm.rank == 0:
                backend.accumulate(_copies(staging, runs, True))
            comm.broadcast(staging.view(_BYTES))
            if comm.rank != 0:
                backend.accumulate(_copies(staging, runs, False))

    def prepare(self, buckets: Sequence[Bucket], weights: Sequence[Array]) -> None:
        self._weights = span_table(Span(weight, None) for weight in weights)
        new, reduce_dtype = buckets[len(self._buckets) :], self._topology.options.reduce_dtype
        if new and reduce_dtype != "float32":
            largest = max(bucket.whole.size for bucket in buckets)
            self.narrow = self._backend.empty(largest, np.dtype(reduce_dtype))
        for bucket in new:
            # By then the gradients are used up.
            staging = bucket.whole.view(bucket.dtype)[: bucket.whole.size]
            own = [(member, bucket.own_part(member)) for member in bucket.members]
            others = [(m, r) for m, run in own for r in (slice(run.start), slice(run.stop, None))]
            pack, unpack = _copies(staging, own, True), _copies(staging, others, False)
            self._gathers.append((pack, staging.view(_BYTES), unpack))
            self._buckets.append(bucket)
            tensors = repr([member.tensor for member in bucket.members])
            self.checksum = zlib.crc32(tensors.encode(), self.checksum)
        if self._agreed is None:  # construction has compared the parameters
            self._agreed = len(buckets)

    def fingerprint(self, counts: Array, whole: bool) -> int:
        # The sample moves on with the count of updates, so a difference stays in it until mended.
        self._backend.fingerprint(self._weights, 1 if whole else SAMPLE_STRIDE, counts, self._hash)
        if self._backend.capturing():
            self._backend.keep_until_done(self._hash)
        return address(self._hash)

    def rounds(self, used: Array, totals: Array, reduced: bool) -> Iterator[None]:
        """A parameter may have been unfrozen on this rank alone. So new buckets travel only once
        the checksum has shown that all ranks have them, for which the host waits in that one step.
        """
        if not used.all():
            unused = ((b, m) for b in self._buckets for m in b.members if not used[m.tensor])
            spans = [Span(b.whole[m.offset :][: m.weights.size], None) for b, m in unused]
            self._backend.accumulate(span_table(spans))
        for bucket in () if reduced else self._buckets[: self._agreed]:
            self._reduce(bucket)
        yield
        new = self._buckets[self._agreed :]
        if new and not self._backend.download(totals[CHECKSUM : CHECKSUM + 1])[0]:
            self._agreed = len(self._buckets)
            for bucket in () if reduced else new:
                self._reduce(bucket)
            yield

    def _reduce(self, bucket: Bucket) -> None:
        """Leave the sum over all ranks in this rank's slice."""
        topology, own = self._topology, slice(bucket.own.start, bucket.own.stop)
        sent = bucket.whole
        if self.narrow is not None:
            sent = self.narrow[: sent.size]
            self._backend.accumulate(span_table([Span(sent, bucket.whole)]))
        if topology.replicas == 1 or topology.across:
            topology.shards.reduce_scatter(sent)
            if topology.across:
                topology.across.all_reduce(sent[own])
        else:
            topology.comm.all_reduce(sent)
        if sent is not bucket.whole:
            self._backend.accumulate(span_table([Span(bucket.whole[own], sent[own])]))

    def gather(self, totals: Array) -> None:
        # Weights that differ must stay as they are: mixed, they would pass the next comparison.
        shards, veto = self._topology.shards, totals[CHECKSUM : CHECKSUM + 1]
        for pack, staging, unpack in self._gathers[: self._agreed] if shards.size > 1 else ():
            self._backend.accumulate(pack)
            shards.all_gather(staging)
            self._backend.copy_unless(unpack, veto)
