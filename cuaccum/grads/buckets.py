"""Where the gradient sums lie, and which rank owns which of their elements.

A bucket holds whole tensors of one dtype, last first as a backward pass finishes them, each on a
multiple of 128 bytes. It is cut into one equal slice per rank, so a rank's part of a tensor is one
run of elements.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cuaccum.arrays import FLOAT32, FLOATS, Array, Dtype, flat, round_up
from cuaccum.backend import Backend
from cuaccum.dist.topology import Topology

ALIGNMENT = 64  # elements: 128 bytes in 16 bits


class Member(NamedTuple):
    tensor: int
    offset: int
    weights: Array  # flat, in the caller's memory


class Bucket(NamedTuple):
    """What one collective carries."""

    dtype: Dtype  # of the weights
    members: list[Member]
    length: int
    own: range  # this rank's slice
    sum: Array  # fp32, for that slice
    whole: Array | None  # of which `sum` is a part. At stage 2 there is none

    def own_part(self, member: Member) -> slice:
        """This rank's elements of a tensor. There may be none."""
        ends = self.own.start - member.offset, self.own.stop - member.offset
        return slice(*(min(max(end, 0), member.weights.size) for end in ends))


def arrange(weights: Mapping[int, Array], most: int) -> Iterator[tuple[Dtype, list[Member], int]]:
    """Each bucket's dtype, members and least length."""
    for dtype in FLOATS:
        members: list[Member] = []
        length = 0
        for tensor in sorted((i for i in weights if weights[i].dtype == dtype), reverse=True):
            if length and length + weights[tensor].size > most:
                yield dtype, members, length
                members, length = [], 0
            members.append(Member(tensor, length, flat(weights[tensor])))
            length += round_up(weights[tensor].size, ALIGNMENT)
        if members:
            yield dtype, members, max(length, ALIGNMENT)


def allocate(backend: Backend, weights: Mapping[int, Array], topology: Topology) -> list[Bucket]:
    buckets, rank, ranks = [], topology.shards.rank, topology.shards.size
    for dtype, members, length in arrange(weights, topology.options.bucket_elements):
        share = round_up(length, ALIGNMENT * ranks) // ranks
        own = range(rank * share, (rank + 1) * share)
        whole = None if topology.pools else backend.zeros(ranks * share, FLOAT32)
        total = backend.zeros(share, FLOAT32) if whole is None else whole[own.start : own.stop]
        buckets.append(Bucket(dtype, members, ranks * share, own, total, whole))
    return buckets
