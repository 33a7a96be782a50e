"""All that an optimizer knows, as named fields of which a rank holds a piece."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cuaccum import arrays
from cuaccum.arrays import FLOAT32, Array
from cuaccum.backend import Backend, to_device
from cuaccum.dist.topology import Topology
from cuaccum.grads import buckets
from cuaccum.grads.parameter import Parameter, shape_and_dtype
from cuaccum.grads.sums import Sums
from cuaccum.optim.codings import MASTER, SCALES, WEIGHT, Values, codings, extent, stored_dtypes
from cuaccum.optim.groups import Group, Groups
from cuaccum.optim.scaler import LossScaler
from cuaccum.rules import Rule
from cuaccum.signals import SignalsHeld
from cuaccum.tables import Segment, Span, span_table


class Piece(NamedTuple):
    """This rank's run of a tensor's elements, counted in memory order. It may be empty."""

    start: int
    stop: int
    grad: Array
    fields: dict[str, Array]  # as stored


def _part(stored: Array, name: str, run: range) -> Array:
    place = extent(name, run)
    return stored[place.start : place.stop]


class State:
    """The weights, masters, states, counts, options and scaler of one optimizer.

    Every rank has all of WEIGHT. A tensor gets its other fields when it is *placed*, which a frozen
    one need not be, and they never move. Methods that take arrays are called inside `running`.
    """

    def __init__(
        self,
        backend: Backend,
        rule: Rule,
        groups: Groups,
        topology: Topology,
        scaler: LossScaler | None,
        sums: Sums,
        large: int = 0,
    ) -> None:
        """Tensors with `large` elements or more share no bucket with smaller ones."""
        self.backend, self.rule, self.topology = backend, rule, topology
        self.groups, self.scaler, self.sums = groups, scaler, sums
        self._large = large
        self.parameters: list[Parameter] = []
        self.pieces: dict[int, Piece] = {}
        self.counts = backend.zeros(1, np.dtype(np.int64))  # updates in all, then of each tensor
        self.version = 0  # grows whenever tables of addresses must be built again
        self.torch_tensors: list[Any] = []
        self._movable: list[Any] = []
        self._tensor_addresses: list[int] = []
        self._matrices: list[Any] = []
        self._matrix_strides: list[object] = []
        self._wrapped_as: list[object] = []
        self._torn: str | None = None  # the call that left the weights or the state half changed
        self._acting = False
        backend.guard(self)
        backend.guard(self.sums)  # which outlives us while a Parameter does

    @contextmanager
    def acting(self, name: str, collective: bool = True, mends: bool = False) -> Iterator[None]:
        """Around each public call: no signal handler, other thread or other call of the ranks
        comes between. Unless the call `mends` it, a state that is half changed is refused.
        """
        with SignalsHeld(), self.sums.lock:
            if collective and self.sums.in_round:
                raise RuntimeError(f"{name} cannot be called inside reducing")
            if self._acting:  # an adapter's call is making ours
                if self._torn and not mends:  # or a second Ctrl-C's handler is, inside a change
                    self._refuse_if_unsound(name, mends)
                yield
                return
            try:
                self._acting = True
                with self.topology.calling(name) if collective else nullcontext():
                    self._refuse_if_unsound(name, mends)
                    yield
            finally:
                self._acting = False

    def _refuse_if_unsound(self, name: str, mends: bool) -> None:
        if self._torn and not mends:
            raise RuntimeError(
                f"cannot {name}: an error in {self._torn} left the weights or the optimizer's "
                "state half changed. Mend that with cuaccum.load, or load the weights and then "
                "call load_state_dict"
            )
        self.refuse_if_moved()
        if name not in ("save", "state_dict", "master"):
            self.sums.refuse_reentry()

    @contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Around writes to the weights or the state that cannot be undone if the block fails."""
        before, self._torn = self._torn, self._torn or name
        yield
        self._torn = None if name == "load" else before

    def refuse_if_moved(self) -> None:
        if (
            [tensor.data_ptr() for tensor in self._movable] != self._tensor_addresses
            or [tensor.stride() for tensor in self._matrices] != self._matrix_strides
            or list(map(shape_and_dtype, self.torch_tensors)) != self._wrapped_as
        ):
            for parameter in self.parameters:
                parameter.refuse_if_moved()

    @contextmanager
    def running(self) -> Iterator[Backend]:
        """The back end, its current stream ordered after earlier work and before the next step."""
        with self.backend.activated():
            self.sums.join(self.backend)
            yield self.backend

    def weight(self, tensor: int) -> Array:
        return self.parameters[tensor].view.array

    def updated_tensors(self) -> list[Any]:
        """The torch tensors that this step may write. Graphs that hold the others stay valid."""
        if not self.torch_tensors or (used := self.sums.used()).all():
            return self.torch_tensors
        updated = self.pieces if self.topology.comm.size > 1 else np.flatnonzero(used)
        return [p.data for i in updated if (p := self.parameters[i]).view.owner == "torch"]

    def fields(self, tensor: int) -> tuple[str, ...]:
        """The fields of a placed tensor, which read as fp32. An fp32 weight is its own master."""
        return (MASTER,) * (self.weight(tensor).dtype != FLOAT32) + self.rule.states

    def extend(self, groups: Sequence[Group]) -> None:
        """Take on these groups' parameters. All is allocated before anything changes."""
        first, new = len(self.parameters), [p for group in groups for p in group["params"]]
        counts = self.backend.zeros(1 + first + len(new), self.counts.dtype)
        counts[: 1 + first] = self.counts
        trained = {i: p.view.array for i, p in enumerate(new, first) if p.requires_grad}
        memory = self._allocate(trained)
        self.groups.extend(groups)
        self.counts = counts
        for parameter in new:
            parameter.index = self.sums.take(self.backend, parameter.sums, parameter.index)
            parameter.sums = self.sums
            if not parameter.requires_grad:  # it may have an older optimizer's memory
                self.sums.move(parameter.index, self.backend, None)
        self.parameters += new
        self.torch_tensors += [p.data for p in new if p.view.owner == "torch"]
        self._movable += [p.data for p in new if p.can_move]
        self._tensor_addresses += [p.address for p in new if p.can_move]
        self._matrices += [p.data for p in new if p.strides]
        self._matrix_strides += [p.strides for p in new if p.strides]
        self._wrapped_as += [p.wrapped_as for p in new if p.wrapped_as]
        self._install(*memory)

    def place(self, tensors: Sequence[int]) -> None:
        """Give those that have none memory for their gradients, and fresh state."""
        if weights := {i: self.weight(i) for i in tensors if i not in self.pieces}:
            self._install(*self._allocate(weights))

    def place_thawed(self) -> None:
        if self.sums.thawed:
            self.place([i for i, p in enumerate(self.parameters) if p.requires_grad])
            self.sums.thawed = False

    def _allocate(self, weights: dict[int, Array]) -> tuple[list[buckets.Bucket], dict[int, Piece]]:
        new, pieces = [], {}
        for large in True, False:
            kind = {i: w for i, w in weights.items() if (w.size >= self._large) == large}
            new += buckets.allocate(self.backend, kind, self.topology) if kind else []
        for bucket in new:
            memory = {
                name: self.backend.zeros(len(extent(name, range(len(bucket.own)))), dtype)
                for name, dtype in stored_dtypes(self.rule, bucket.dtype).items()
            }
            for member in bucket.members:
                part = bucket.own_part(member)
                at, size = member.offset + part.start, part.stop - part.start
                kept = max(at - bucket.own.start, 0)
                fields = {
                    name: _part(array, name, range(kept, kept + size))
                    for name, array in memory.items()
                }
                fields[WEIGHT], grad = member.weights[part], bucket.sum[kept : kept + size]
                pieces[member.tensor] = Piece(part.start, part.stop, grad, fields)
        self._copy_masters(list(pieces.values()))
        return new, pieces

    def _install(self, new: list[buckets.Bucket], pieces: dict[int, Piece]) -> None:
        for bucket in new:
            for tensor, offset, weights in bucket.members if bucket.whole is not None else ():
                home = bucket.whole[offset : offset + weights.size]  # type: ignore[index]
                self.sums.move(tensor, self.backend, arrays.shaped_like(home, self.weight(tensor)))
        self.sums.buckets += new
        self.pieces |= pieces
        self.version += 1
        if self.sums.traffic:
            with self.changing("an allocation"):
                self.sums.traffic.take_on(self.backend)

    def _copy_masters(self, pieces: Sequence[Piece]) -> None:
        """Those that are not remainders."""
        copied = (f for *_, f in pieces if MASTER in f and f[MASTER].dtype == FLOAT32)
        if spans := [Span(f[MASTER], f[WEIGHT]) for f in copied]:
            self.backend.accumulate(span_table(spans))

    def reset(self, tensors: Sequence[int], fields: Sequence[str] | None = None) -> None:
        """Make these fields of placed tensors fresh, or all of them."""
        pieces = [self.pieces[tensor] for tensor in tensors]
        for piece in pieces:
            for name, array in piece.fields.items():
                if name != WEIGHT and (fields is None or name in fields):
                    array.view(np.uint8).fill(0)
        if fields is None or MASTER in fields:
            self._copy_masters(pieces)

    def segments(self) -> list[Segment]:
        segments = []
        for i, (start, _, grad, f) in sorted(self.pieces.items()):
            values = grad, f[WEIGHT], f.get(MASTER, f[WEIGHT]), [f[n] for n in self.rule.states]
            segments.append(Segment(i, *values, self.topology.share(i), f.get(SCALES), start))
        return segments

    def held(self, tensor: int, field: str) -> range:
        """The elements of a field that this rank has."""
        if field == WEIGHT:
            return range(self.weight(tensor).size)
        return range(*self.pieces[tensor][:2])

    def view(self, tensor: int, field: str, run: range) -> Array:
        """The memory of some held elements of a stored field."""
        if field == WEIGHT:
            return arrays.flat(self.weight(tensor))[run.start : run.stop]
        piece = self.pieces[tensor]
        return _part(
            piece.fields[field], field, range(run.start - piece.start, run.stop - piece.start)
        )

    def read(self, tensor: int, field: str, run: range) -> Array:
        """The fp32 values of some held elements, from the start of a block."""
        if self.view(tensor, field, run).dtype == FLOAT32:
            return self.stored(tensor, field, run)
        return to_device(self.backend, self.decoded(tensor, field, run)[field])

    def decoded(self, tensor: int, field: str, run: range) -> Values:
        """On the host: a field's values, and those of any that are stored with it."""
        (coding,) = (c for c in codings(self.rule, self.weight(tensor).dtype) if field in c.fields)
        return coding.decode(lambda name: self.backend.download(self.view(tensor, name, run)))

    def stored(self, tensor: int, field: str, run: range) -> Array:
        """As `view`, but fp32 masters give way to edited weights, in a copy."""
        values = self.view(tensor, field, run)
        if field != MASTER or values.dtype != FLOAT32:
            return values
        backend, weight = self.backend, self.view(tensor, WEIGHT, run)
        stale = backend.cast(values, weight.dtype).view(np.uint16) != weight.view(np.uint16)
        followed: Array = backend.xp.where(stale, backend.cast(weight, FLOAT32), values)
        return followed

    def write(self, tensor: int, start: int, hosts: Values) -> None:
        """Set what this rank holds of some fields' runs, which begin a block at `start`."""
        if WEIGHT in hosts:
            run = range(start, start + hosts[WEIGHT].size)
            self.backend.upload(self.view(tensor, WEIGHT, run), hosts[WEIGHT])
        for coding in codings(self.rule, self.weight(tensor).dtype):
            if not (given := [name for name in coding.fields if name in hosts]):
                continue
            held, size = self.held(tensor, given[0]), hosts[given[0]].size
            if run := range(max(held.start, start), min(held.stop, start + size)):
                values = {k: hosts[k][run.start - start : run.stop - start] for k in given}
                if len(given) < len(coding.fields):
                    values = {**self.decoded(tensor, given[0], run), **values}
                for name, stored in coding.encode(values).items():
                    self.backend.upload(self.view(tensor, name, run), stored)

    def whole(self, tensor: int, field: str) -> Array:
        """Collective. A copy of all of a placed tensor's fp32 field, in the tensor's shape."""
        weight, held = self.weight(tensor), self.held(tensor, field)
        whole = self.backend.zeros(weight.size, FLOAT32)
        if held:
            whole[held.start : held.stop] = self.read(tensor, field, held)
        if weight.size:
            self.topology.shards.all_reduce(whole.view(np.int32))  # as integers, to keep every bit
        return arrays.shaped_like(whole, weight)

    def of_each_rank(self, tensor: int, field: str) -> Array:
        """Collective. On the host, a private field of every rank, stacked."""
        comm, own = self.topology.comm, self.whole(tensor, field)
        stack = self.backend.zeros((comm.size, *own.shape), FLOAT32)
        stack[comm.rank] = own
        if own.size:
            comm.all_gather(stack.reshape(-1).view(np.uint8))
        return self.backend.download(stack)

    def is_private(self, field: str) -> bool:
        return self.rule.private and field in self.rule.states

    def own_copy(self, copies: int, read: Callable[[int], Array]) -> Array:
        """Of a private field that so many ranks saved. For other ranks it is their mean, which
        keeps the update that they had pending.
        """
        if copies == self.topology.comm.size:
            return read(self.topology.comm.rank)
        total: Any = sum(read(rank).astype(np.float64) for rank in range(copies))
        return np.asarray(total / copies, FLOAT32)

    def refuse_if_superseded(self) -> None:
        if self.sums.superseded:
            raise RuntimeError("a newer optimizer has taken over parameters of this one")

    def refuse_if_waiting(self, action: str) -> None:
        if (tensor := next(self.sums.waiting(), None)) is not None:
            raise RuntimeError(
                f"cannot {action} while a gradient of {self.parameters[tensor]} "
                "waits in a WeightGradStore: drain() or clear() the store first"
            )

    def unsound_sum(self) -> str | None:
        """Why the sums are not the gradients, if they are not."""
        for tensor, cause in self.sums.torn.items():
            return (
                f"cannot update, as a gradient of {self.parameters[tensor]} {cause}: call "
                "zero_grad(), and run the micro-batches again"
            )
        if self.sums.traffic and (late := self.sums.traffic.late()) is not None:
            return (
                f"cannot update, as a gradient of {self.parameters[late]} was written after its "
                "bucket had left: on every rank, follow that write with another opt.reducing()"
            )
        return None

    def refuse_inside_window(self, action: str) -> None:
        if self.sums.calls:
            raise RuntimeError(
                f"cannot {action} after {self.sums.calls} of {self.sums.window} accumulation "
                "steps, as gradients are not saved: finish the window first"
            )
