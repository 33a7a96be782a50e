"""Keeps an optimizer's ranks in one call, and makes one rank's error in it every rank's.

Each collective follows a *meeting*, at which the hosts say which call they are in and what comes
next. A call ends with a meeting too, however it ends. So whatever a rank does, the others get a
message of the kind that they wait for, and no buffer meets another call's.

Hosts that meet wait for each other, which a steady step over NCCL must not. There a call opens with
a sum on the GPUs, of 0 from a rank that goes ahead and 1 from a rank that waits to read it.
"""

import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cuaccum.arrays import CPU, Array, Dtype
from cuaccum.backend import Backend, to_device
from cuaccum.dist.agreement import Report, error_of, passed_on, report_of
from cuaccum.dist.communicator import Communicator, communicator
from cuaccum.dist.host import before_first_message

_CONSTRUCTOR = "the constructor"
_OF_ONE_STAGE = ("add_param_group", "master", "reducing", "state_dict")  # other stages need not
_ADVICE = "every rank must make the same collective calls, in the same order"


class _Word(NamedTuple):
    """What a rank says at a meeting."""

    call: str
    optimizer: int
    about: str
    failure: Report | None
    value: Any


class _History:
    """What all the optimizers on one communicator share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.gpu: Backend | None = None  # if steps may go ahead, on this device
        self.stepped = 0  # the optimizer that did so last
        self.orders: set[tuple[int, int]] = set()  # optimizers that all ranks have stepped in turn
        self.lost: str | None = None  # why messages can no longer be paired
        self.in_round = False


_histories: dict[int, _History] = {}


def _history(comm: Communicator) -> _History:
    if id(comm) not in _histories:
        weakref.finalize(comm, _histories.pop, id(comm), None)
    return _histories.setdefault(id(comm), _History())


class _Party:
    """One optimizer's place among the ranks of one communicator."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self.history = comm, _history(comm)
        self.through_host: bool = getattr(comm, "through_host", False)
        self.optimizer = 0  # a number that these ranks have agreed on
        self.zero: Array | None = None  # on the GPU, if this optimizer's steps may go ahead
        self.opened = self.ahead = False  # in the current call

    @contextmanager
    def sending(self, call: str) -> Iterator[None]:
        """Around messages that the other ranks will wait for, whatever happens here."""
        try:
            yield
        except BaseException as error:
            self.history.lost = self.history.lost or f"{call} was cut short by {error!r}"
            raise

    def say(self, call: str, about: str, failure: Report | None, value: Any) -> list[_Word]:
        gpu, size = self.history.gpu, self.comm.size
        if gpu and not self.opened and not gpu.capturing():
            with self.sending(call), gpu.activated():
                self.comm.all_reduce(waiting := to_device(gpu, np.ones(1, np.int32)))
                others = size - int(gpu.download(waiting)[0])
            if others:
                own = "step of another optimizer" if call == "step" else call
                self.history.lost = (
                    f"{others} of the {size} ranks went ahead with a step, but rank "
                    f"{self.comm.rank} " + (f"failed in {call}" if failure else f"is in {own}")
                )
                raise RuntimeError(f"{self.history.lost}: {_ADVICE}")
        self.opened = True
        with self.sending(call):
            words = self.comm.gather_objects((call, self.optimizer, about, failure, value))
        return [_Word(*word) for word in words]

    def is_steady(self, backend: Backend) -> bool:
        order = self.history.stepped or self.optimizer, self.optimizer
        return self.zero is not None and (order in self.history.orders or backend.capturing())

    def open_step(self, backend: Backend) -> None:
        """Go ahead, unless this optimizer has never followed the one that stepped last."""
        if self.zero is not None and self.is_steady(backend):
            self.opened = self.ahead = True
            self.comm.all_reduce(self.zero)
            if backend.capturing():
                backend.keep_until_done(self.zero)

    def note_step(self) -> None:
        self.history.orders.add((self.history.stepped or self.optimizer, self.optimizer))
        self.history.stepped = self.optimizer


def _trouble(words: Sequence[_Word], prefix: str) -> Report | None:
    first = words[0]
    for rank, word in enumerate(words):
        if (word.call, word.optimizer) != (first.call, first.optimizer):
            same = word.optimizer == first.optimizer or _CONSTRUCTOR in (word.call, first.call)
            call = word.call if same else f"{word.call} of another optimizer"
            message = f"{prefix}rank 0 is in {first.call}, but rank {rank} is in {call}: {_ADVICE}"
            return report_of(RuntimeError(message))
    if failure := passed_on([word.failure for word in words], f" in {first.call}"):
        return failure
    for rank, word in enumerate(words):
        if word.about != first.about:
            message = f"{prefix}rank 0 is at {first.about}, but rank {rank} at {word.about}"
            return report_of(RuntimeError(f"in {first.call}, {message}: {_ADVICE}"))
    return None


class Calls:
    """The collective calls of one optimizer. Inside them, use its `comm` and `model_comm`."""

    def __init__(self, comm: Any = None, model_comm: Any = None) -> None:
        comm, model_comm = communicator("comm", comm), communicator("model_comm", model_comm)
        self._stage, self._model = (_Party(c) if c.size > 1 else None for c in (comm, model_comm))
        self._parties = [party for party in (self._stage, self._model) if party]
        self._given = comm, model_comm
        self._call = _CONSTRUCTOR
        self._told = False  # whether all ranks know that the call has failed
        self._backend: Backend | None = None

    def communicators(self) -> tuple[Communicator, Communicator]:
        """`comm` and `model_comm`, with a meeting before each collective."""
        comm, model_comm = self._given
        return (
            _Attended(comm, self, self._stage, False) if self._stage else comm,
            _Attended(model_comm, self, self._model, True) if self._parties else model_comm,
        )

    @property
    def checksum(self) -> int:
        """32 bits of the optimizer's number, for steps that go ahead without a meeting."""
        return self._stage.optimizer % 2**32 if self._stage else 0

    def constructing(self) -> AbstractContextManager[None]:
        return self.calling(_CONSTRUCTOR)

    def enrol(self, backend: Backend) -> None:
        """Collective, in the constructor. From its end on, the optimizer has a number."""
        self._backend = backend
        for party in self._parties:
            offers = self.meet("a number", party is self._model, (secrets.randbits(62), backend.index))
            party.optimizer = 1 + offers[0][0]
            if not party.through_host and all(device != CPU for _, device in offers):
                party.zero = backend.zeros(1, np.dtype(np.int32))

    def calling(self, call: str) -> AbstractContextManager[None]:
        """Around a collective call, such as "step", and all its checks."""
        return self._calling(call) if self._parties else nullcontext()

    @contextmanager
    def _calling(self, call: str) -> Iterator[None]:
        with self._parties[0].history.lock, self._parties[-1].history.lock:
            for party in self._parties:
                if party.history.in_round:
                    raise RuntimeError(f"{call} cannot be called inside any optimizer's reducing")
                if party.history.lost:
                    raise RuntimeError(
                        f"{call} cannot reach the other ranks any more, since "
                        f"{party.history.lost}: end the job, and resume from a checkpoint"
                    )
                party.opened = party.ahead = False
                if call == "add_param_group":  # if one rank fails in it, their buffers differ
                    party.history.orders.clear()
            self._call, self._told = call, False
            try:
                yield
            except BaseException as error:
                self._close(error)
                raise
            self._close(None)
            for party in self._parties:
                if call == _CONSTRUCTOR and party.zero is not None:
                    party.history.gpu = self._backend

    def _close(self, error: BaseException | None) -> None:
        if self._told or any(party.history.lost for party in self._parties):
            return
        if any(party.history.gpu and party.history.gpu.capturing() for party in self._parties):
            return  # nothing has run, and the host cannot look
        whole_model = self._call not in _OF_ONE_STAGE
        if error is None:
            self.meet("the end", whole_model)
            return
        try:
            self.meet("the end", whole_model, failure=report_of(error))
        except Exception as heard:
            if str(error) not in str(heard):
                error.add_note(str(heard))

    def meet(
        self, about: str, whole_model: bool, value: Any = None, failure: Report | None = None
    ) -> list[Any]:
        """Raise unless the ranks of this stage, or of all, are `about` the same thing.

        Returns the `value` of each rank of `comm`, or for the whole model of `model_comm`.
        """
        words, trouble = [], None
        if self._stage and not self._stage.ahead:
            own = None if whole_model else value
            words = self._stage.say(self._call, about, failure, own)
            trouble = _trouble(words, "")
            # The other stages may be waiting for any of these ranks.
            whole_model |= bool(trouble) and any(w.call not in _OF_ONE_STAGE for w in words)
        if self._model and not self._model.ahead and whole_model:
            words = self._model.say(self._call, about, failure or trouble, value)
            trouble = trouble or _trouble(words, "of model_comm, ")
        if trouble:
            self._told = True
            raise error_of(trouble)
        return [word.value for word in words]

    def is_steady(self, backend: Backend) -> bool:
        """Whether the next step will go ahead without a meeting."""
        return bool(self._stage and self._stage.is_steady(backend))

    @contextmanager
    def round(self, backend: Backend) -> Iterator[None]:
        """Inside "reducing". A round that begins is finished, so its sends need no meetings."""
        if not (party := self._stage):
            yield
            return
        party.open_step(backend)
        self.meet("the start", False)
        try:
            party.history.in_round = True
            yield
        finally:
            party.history.in_round = False

    def sending(self) -> AbstractContextManager[None]:
        """Around a round's messages."""
        return self._stage.sending(self._call) if self._stage else nullcontext()

    def stepping(self, backend: Backend) -> AbstractContextManager[None]:
        """Around a step's collectives. If another rank has refused, the block does not begin."""
        return self._stepping(backend) if self._parties else nullcontext()

    @contextmanager
    def _stepping(self, backend: Backend) -> Iterator[None]:
        for party in self._parties:
            party.open_step(backend)
        self.meet("the start", True)
        for party in self._parties:
            party.note_step()
        ahead = next((party for party in self._parties if party.ahead), None)
        with ahead.sending("step") if ahead and not backend.capturing() else nullcontext():
            yield

    def transfer(self, party: _Party | None, send: Callable[[], Any], about: str) -> Any:
        """Make a collective of `party` or of a part of it, after a meeting."""
        if not party or party.ahead:
            return send()
        begun = False

        def begin() -> None:
            nonlocal begun
            self.meet(about, party is self._model)
            begun = True

        try:
            # Until its first message, a transport may still fail with the others told.
            with before_first_message(begin, party.through_host):
                return send()
        except BaseException:
            with party.sending(self._call) if begun else nullcontext():
                raise


class _Attended:
    """A communicator of an optimizer's party, or of a part of it, inside the optimizer's calls."""

    def __init__(
        self, comm: Communicator, calls: Calls, party: _Party | None, whole_model: bool
    ) -> None:
        self.unattended = comm
        self._comm, self._calls, self._party, self._whole_model = comm, calls, party, whole_model
        self.rank, self.size = comm.rank, comm.size

    def check(self, device: int, reduce_dtype: Dtype) -> None:
        self._comm.check(device, reduce_dtype)

    def _send(self, collective: Callable[[Array], None], name: str, buffer: Array) -> None:
        self._calls.transfer(self._party, lambda: collective(buffer), f"{name} of {buffer.nbytes} B")

    def all_reduce(self, buffer: Array) -> None:
        self._send(self._comm.all_reduce, "all_reduce", buffer)

    def reduce_scatter(self, buffer: Array) -> None:
        self._send(self._comm.reduce_scatter, "reduce_scatter", buffer)

    def all_gather(self, buffer: Array) -> None:
        self._send(self._comm.all_gather, "all_gather", buffer)

    def broadcast(self, buffer: Array) -> None:
        self._send(self._comm.broadcast, "broadcast", buffer)

    def gather_objects(self, value: Any) -> list[Any]:
        if not self._party:  # `model_comm` may have more ranks elsewhere in the stage
            self._calls.meet("values", self._whole_model)
            return [value]
        if self._comm is self._party.comm:
            return self._calls.meet("values", self._whole_model, value)
        return list(self._calls.transfer(self._party, lambda: self._comm.gather_objects(value), ""))

    def split(self, color: int, device: int) -> Communicator:
        part = self._calls.transfer(self._party, lambda: self._comm.split(color, device), "split")
        return _Attended(part, self._calls, self._party, self._whole_model)
