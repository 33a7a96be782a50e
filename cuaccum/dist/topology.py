"""Which ranks share what, and the small sums and checks that keep them in step."""

import secrets
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cuaccum.arguments import count, flag
from cuaccum.arrays import CPU, FLOAT32, FLOATS, Array
from cuaccum.backend import Backend
from cuaccum.dist.agreement import disagreement, together
from cuaccum.dist.calls import Calls
from cuaccum.dist.communicator import Communicator, SingleRank
from cuaccum.tables import USED_FLAGS

Facts = Mapping[str, object]

BUCKET_ELEMENTS = 1 << 24  # a larger tensor has a bucket of its own


@dataclass(frozen=True)
class RankOptions:
    shard_ranks: int = 1
    average: bool = True
    reduce_dtype: str = "float32"
    clip_after_reduce: bool = True
    hierarchical: bool = False
    stage: int = 1
    overlap: bool = False
    bucket_elements: int = BUCKET_ELEMENTS

    def check(self, comm: Communicator, model_comm: Communicator, device: int) -> None:
        if comm.size % count("shard_ranks", self.shard_ranks):
            raise ValueError(
                f"shard_ranks must divide the number of ranks, {comm.size}, "
                f"not be {self.shard_ranks}"
            )
        for name in "average", "clip_after_reduce", "hierarchical", "overlap":
            flag(name, getattr(self, name))
        count("bucket_elements", self.bucket_elements)
        if count("stage", self.stage) > 2:
            raise ValueError(f"stage must be 1 or 2, not {self.stage}: FSDP2 shards weights too")
        if (self.stage == 2 or self.overlap) and not self.clip_after_reduce:
            raise ValueError(
                "clip_after_reduce must be True at stage 2 or with overlap, where a rank's own "
                "gradient leaves before it is whole"
            )
        if self.overlap and comm.size > 1 and not hasattr(_unattended(comm), "aside"):
            raise ValueError("overlap=True needs a communicator that has the method aside")
        names = [dtype.name for dtype in FLOATS]
        if not isinstance(self.reduce_dtype, str) or self.reduce_dtype not in names:
            raise ValueError(f"reduce_dtype must be one of {names}, not {self.reduce_dtype!r}")
        comm.check(device, np.dtype(self.reduce_dtype))
        model_comm.check(device, FLOAT32)


def require_agreement(
    comm: Communicator, alike: Facts, model_comm: Communicator, common: Facts
) -> None:
    """Collective. The ranks of a stage must have the facts `alike`, and all ranks `common`."""
    problems = disagreement(comm, {**common, **alike}), disagreement(model_comm, common)
    with together(comm, model_comm):
        if any(problems):
            raise ValueError(problems[0] or problems[1])


def _stages(comm: Communicator, model_comm: Communicator, own_clip: bool) -> list[str]:
    """Collective. For each rank of `model_comm`, a name of its stage: that is, of its `comm`."""
    names = model_comm.gather_objects(comm.gather_objects(secrets.token_hex(8))[0])
    stages = list(dict.fromkeys(names))
    uneven = disagreement(comm, {"stages": stages})
    with together(comm, model_comm):
        if uneven:
            raise ValueError(
                "model_comm must have a rank of every stage, in one order, on every rank; for "
                "stages with different numbers of ranks, pass a communicator of them all"
            )
        if own_clip and len(stages) < len(names):
            raise ValueError(
                "clip_after_reduce must be True if model_comm has several ranks of one stage, "
                "as a rank's own gradient is then no part of one whole model's"
            )
    return names


def _checksum_weight(comm: Communicator, stage: int) -> int:
    """The ranks' weights sum to 0, and so do their weighted checksums if those are equal.

    They are scattered, as equal weights would let one rank's or stage's difference cancel
    another's, and small enough that every sum of 32-bit checksums is exact in fp64.
    """
    limit = max(1, (1 << 20) // comm.size)
    others = [comm.rank] if comm.rank else range(1, comm.size)
    weight = sum(1 + zlib.crc32(f"{stage} {rank}".encode()) % limit for rank in others)
    return weight if comm.rank else -weight


class Links(NamedTuple):
    """The communicators of a reduction, as `Topology` names them."""

    comm: Communicator
    shards: Communicator
    across: Communicator | None


def _unattended(comm: Any) -> Any:
    return getattr(comm, "unattended", comm)


class Mesh(NamedTuple):
    """Ranks over which a framework has spread the tensors, and reduces their gradients itself."""

    axes: Sequence[Communicator]  # a sum over each in turn reaches all the ranks
    shares: Sequence[float]  # for each tensor: 1 / how often that sum meets each of its elements
    column: Array  # the same as fp64 [tensors, 1], on the device


class Topology:
    """Consecutive ranks form groups of `shard_ranks`, each of which holds one copy of the state.

    The ranks of `comm` are one stage of a model, and `model_comm` has some of each stage.
    """

    def __init__(self, backend: Backend, calls: Calls, options: RankOptions) -> None:
        (comm, model_comm), device = calls.communicators(), backend.index
        self.comm, self.model_comm, self.options = comm, model_comm, options
        self.calling, self.stepping = calls.calling, calls.stepping
        self.round, self.sending, self.is_steady = calls.round, calls.sending, calls.is_steady
        self.has_ranks = comm.size > 1 or model_comm.size > 1
        self.mesh: Mesh | None = None  # in place of both communicators
        self.stage, self.stages, self._speaks_for_stage = 0, 1, True
        if self.has_ranks:
            names = _stages(comm, model_comm, not options.clip_after_reduce)
            first = names.index(names[model_comm.rank])
            self.stage, self.stages = len(set(names[:first])), len(set(names))
            self._speaks_for_stage = first == model_comm.rank

        self.replicas = comm.size // options.shard_ranks
        self.shards: Communicator = comm
        self.across: Communicator | None = None  # this shard's owners in the other groups
        if self.replicas > 1:
            replica, shard = divmod(comm.rank, options.shard_ranks)
            sharded = options.shard_ranks > 1
            self.shards = comm.split(replica, device) if sharded else SingleRank()
            if options.hierarchical and sharded:
                self.across = comm.split(shard, device)
            elif options.stage == 2:
                self.across = comm.split(shard, device) if sharded else comm
        self.pools = options.stage == 2 and comm.size > 1
        self.links = Links(comm, self.shards, self.across)
        self.round_links = Links(*map(_unattended, self.links))
        self.waits_on_the_host = device == CPU or getattr(_unattended(comm), "through_host", False)
        if options.overlap and comm.size > 1:
            with together(comm):
                parts = {id(c): c for c in self.round_links if c and c.size > 1}
                aside = {key: part.aside(device) for key, part in parts.items()}  # type: ignore[attr-defined]
            self.round_links = Links(*(aside.get(id(c), c) for c in self.round_links))  # type: ignore[arg-type]
        self.checksum_weight = _checksum_weight(comm, self.stage)
        self._calls = calls
        calls.enrol(backend)
        self.checksum = calls.checksum

    def together(self) -> AbstractContextManager[None]:
        return together(self.comm, self.model_comm)

    def require_same(self, subject: str) -> None:
        """Collective. Raise unless this stage's ranks all name this as the subject of their call."""
        self._calls.meet(subject, False)

    def from_leaders(self, value: Any) -> list[Any]:
        """Collective. For each stage, the value on its rank 0."""
        own = self.stage, self.comm.gather_objects(value)[0]
        return list(dict(self.model_comm.gather_objects(own)).values())

    @property
    def splits_tensors(self) -> bool:
        return self.shards.size > 1 or self.mesh is not None

    def share(self, tensor: int) -> float:
        """Of the squares in this rank's piece that count towards the global norm."""
        return self.mesh.shares[tensor] if self.mesh else 1 / self.replicas

    def sum_totals(self, totals: Array) -> None:
        for axis in self.mesh.axes if self.mesh else ():
            axis.all_reduce(totals[:USED_FLAGS])  # a rank without a gradient has nothing to apply
        if self.comm.size > 1:
            self.comm.all_reduce(totals)

    def sum_over_model(self, totals: Array) -> None:
        if self.stages > 1:
            shared = totals[:USED_FLAGS]  # the flags are for other tensors there
            if not self._speaks_for_stage:
                shared.fill(0)
            self.model_comm.all_reduce(shared)

    def sum_norms(self, norms: Array) -> None:
        if self.mesh:
            norms *= self.mesh.column
            for axis in self.mesh.axes:
                axis.all_reduce(norms.reshape(-1))
            return
        # One sum for all groups: each group's own could round differently, and the copies drift.
        if self.comm.rank >= self.shards.size:
            norms.fill(0)
        self.comm.all_reduce(norms.reshape(-1))
