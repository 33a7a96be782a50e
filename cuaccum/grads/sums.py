"""The one record of a set of gradient sums."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from cuaccum import arrays
from cuaccum.arrays import FLOAT32, Array
from cuaccum.backend import Backend, Stream
from cuaccum.grads.buckets import Bucket
from cuaccum.tables import Span, span_table


class Observer(Protocol):
    """A framework that shows a sum as its own gradient, which its users may clear or replace."""

    def before_write(self, sums: "Sums", index: int) -> tuple[int, bool]:
        """The address at which the framework wants the sum, and whether that is empty."""

    def after_write(self) -> None: ...

    def stamp(self) -> object:
        """What `refuse_if_too_late` is to be given for a product that starts to wait now."""

    def refuse_if_too_late(self, stamp: object) -> None: ...

    def moved(self, array: Array | None) -> None:
        """The sum has new memory, to which the observer is to bring it."""


class Traffic(Protocol):
    """What the sums and their writers see of `Rounds`."""

    def take_on(self, backend: Backend) -> None: ...

    def before_write(self, index: int) -> None: ...

    def progress(self) -> None: ...

    def turn(self, index: int) -> int: ...

    def hides(self, index: int) -> bool: ...

    def late(self) -> int | None: ...

    def reset(self) -> None: ...


class Sums:
    """Where each sum is, whether it is empty, and what is still to be added to it.

    Sums go by index, so that a step reads arrays and visits no Parameter.
    """

    def __init__(self, window: int = 1) -> None:
        self.arrays: list[Array | None] = []  # fp32, in the weights' shapes and axis orders
        self.observers: list[Observer | None] = []
        self.buckets: list[Bucket] = []
        self.stores: WeakSet[Any] = WeakSet()  # those that have held a product for these sums
        self.torn: dict[int, str] = {}  # sums that may lack part of a gradient, and why
        self.lock = threading.RLock()  # held by whoever changes the sums or their optimizer
        self.writing = False  # a product is under way, so a signal handler must keep out
        self.window, self.calls = window, 0  # calls of `step` in a window, and so far
        self.steps = 0  # tried, whether applied or not
        self.traffic: Traffic | None = None  # with several ranks
        self.rounds, self.in_round = 0, False  # of `reducing`, since the last step
        self.reduced = False  # a framework has averaged them over the ranks
        self.thawed = False  # a parameter was unfrozen, and may have no optimizer state yet
        self.superseded = False  # a newer optimizer has taken a parameter
        self.weights: list[Array] = []
        self.addresses: list[int] = []
        self._filled = bytearray()
        self._sent: set[int] = set()  # those of which a part has left for other ranks
        self._last_streams: list[Stream] = []
        self._streams: dict[int, Stream] = {}  # all that have been used since the last step

    def append(self, weight: Array, observer: Observer | None = None) -> int:
        self.arrays.append(None)
        self.observers.append(observer)
        self.weights.append(weight)
        self.addresses.append(0)
        self._filled.append(False)
        self._last_streams.append(None)
        return len(self.arrays) - 1

    def take(self, backend: Backend, old: "Sums", at: int) -> int:
        """Append a sum of an older record, with what it holds and what waits for it."""
        old.join(backend)
        old.superseded = True
        index = self.append(old.weights[at], old.observers[at])
        self.arrays[index], self.addresses[index] = old.arrays[at], old.addresses[at]
        self._filled[index] = old.is_filled(at)
        self.stores |= old.stores
        if at in old.torn:
            self.torn[index] = old.torn[at]
        elif old.was_sent(at):
            self.torn[index] = "had left with an older optimizer's round"
        self.claim(index, backend, backend.stream())
        return index

    def move(self, index: int, backend: Backend, array: Array | None) -> None:
        """Change a sum's memory, keeping its value. With None, the next write allocates."""
        self.claim(index, backend, backend.stream())
        if observer := self.observers[index]:
            observer.moved(array)
        elif self._filled[index] and array is not None:
            backend.accumulate(span_table([Span(array, self.arrays[index])]))
            backend.keep_until_done(old := self.arrays[index])
            if isinstance(old, np.ndarray):  # an edit through an earlier `main_grad` would be lost
                old.flags.writeable = False
        self.arrays[index] = array
        self.addresses[index] = 0 if array is None else arrays.address(array)

    def vacate(self, indexes: Iterable[int]) -> None:
        """Empty these, and forget their memory."""
        for index in indexes:
            self.arrays[index], self.addresses[index], self._filled[index] = None, 0, False

    def note_sent(self, indexes: Iterable[int]) -> None:
        self._sent.update(filter(self._filled.__getitem__, indexes))

    def was_sent(self, index: int) -> bool:
        return index in self._sent

    def claim(self, index: int, backend: Backend, stream: Stream) -> None:
        """Order the current stream after the last that used this sum, and before the step."""
        if stream is not None:
            backend.follow(self._last_streams[index])
            self._last_streams[index] = self._streams[stream.ptr] = stream

    def join(self, backend: Backend) -> None:
        """As `claim`, for all the sums."""
        if (stream := backend.stream()) is not None:
            for other in list(self._streams.values()):
                backend.follow(other)
            self._streams[stream.ptr] = stream

    def begin(self, index: int, backend: Backend, stream: Stream) -> tuple[int, bool]:
        """A sum's address, and whether to set it instead of adding. Write, and then `commit`."""
        if self._last_streams[index] is not stream:
            self.claim(index, backend, stream)
        if (observer := self.observers[index]) is not None:
            return observer.before_write(self, index)
        if self.traffic is not None:
            self.traffic.before_write(index)
        if self.arrays[index] is None:
            with backend.activated():
                memory = backend.empty(self.weights[index].size, FLOAT32)
                backend.guard(self)
                self._filled[index] = False
                self.move(index, backend, arrays.shaped_like(memory, self.weights[index]))
        return self.addresses[index], not self._filled[index]

    def open(self, index: int, backend: Backend) -> tuple[Array, bool]:
        """As `begin`, with the array of a sum that has no observer."""
        empty, array = self.begin(index, backend, backend.stream())[1], self.arrays[index]
        assert array is not None
        return array, empty

    def commit(self, index: int) -> None:
        self._filled[index] = True
        if (observer := self.observers[index]) is not None:
            observer.after_write()

    def is_filled(self, index: int) -> bool:
        return bool(self._filled[index])

    def drop(self, index: int) -> None:
        with self.lock:
            self._filled[index] = False
            self.torn.pop(index, None)
            if index in self._sent:
                self.tear(index, "was dropped after it had left for the other ranks")

    def tear(self, index: int, cause: str = "was interrupted while it was written") -> None:
        self.torn[index] = cause

    def refuse_reentry(self) -> None:
        if self.writing:
            raise RuntimeError(
                "a signal handler has interrupted a gradient's write, so it can save, but must "
                "not add gradients, step or load"
            )

    def adopt(self, filled: Sequence[bool]) -> None:
        """Take an observer's word for which of the arrays hold a sum."""
        self._filled[:] = bytes(filled)

    def used(self) -> Array:
        used = np.frombuffer(bytearray(self._filled), bool)
        used[list(self._sent)] = True
        return used

    def expect(self, index: int, store: Any) -> object:
        """Note that `store` is about to hold a product for this sum. Returns a stamp for it."""
        if store not in self.stores:
            with self.lock:
                self.stores.add(store)
        observer = self.observers[index]
        return observer and observer.stamp()

    def waiting(self) -> Iterator[int]:
        """The sums for which a product waits, once for each."""
        return (p.index for store in list(self.stores) for p in store.waiting() if p.sums is self)

    def consume(self, backend: Backend) -> None:
        """Empty all the sums and end the window. The current stream must have joined."""
        count, stream = len(self._filled), backend.stream()
        self._filled[:], self.calls, self.torn = bytes(count), 0, {}
        self._sent, self.rounds = set(), 0
        if self.traffic:
            self.traffic.reset()
        if stream is not None:
            self._last_streams, self._streams = [stream] * count, {stream.ptr: stream}
