"""Weight gradients that wait, so that input gradients can go first."""

import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

from cuaccum import arrays
from cuaccum.arguments import copied, flag
from cuaccum.backend import Backend, Event, Stream
from cuaccum.grads.grouped import add_all
from cuaccum.grads.parameter import Parameter, locked, report_progress
from cuaccum.grads.products import Product
from cuaccum.grads.sums import Sums
from cuaccum.signals import SignalsHeld


class _Entry(NamedTuple):
    x: Any
    dy: Any
    weight: Parameter | None
    bias: Parameter | None
    layout: str
    backend: Backend
    stream: Stream  # the one that made x and dy
    versions: tuple[int | None, int | None]  # theirs, as they were
    stamps: list[object]  # what the parameters' observers noted
    borrowed: object  # memory that is neither CuPy's nor torch's, so no stream orders its reuse

    def parameters(self) -> list[Parameter]:
        return [p for p in (self.weight, self.bias) if p is not None]

    def part(self) -> tuple[int, int]:
        """Its share of a drain: by device, and in a round by bucket, so that few are open."""
        first = self.parameters()[0]
        traffic = first.sums.traffic if first.sums.in_round else None
        return traffic.turn(first.index) if traffic else 0, self.backend.index


@dataclass
class _Batch:
    entries: list[_Entry] = field(default_factory=list)
    events: dict[tuple[int, int], Event] = field(default_factory=dict)  # by device and stream


class WeightGradStore:
    """A queue of batches of linear layers' weight gradients, not yet computed.

    While one waits, its parameters' optimizer refuses to update, `zero_grad` or save. `len` counts
    the closed batches.
    """

    def __init__(self) -> None:
        self._batches = deque([_Batch()])  # the last is the open one
        self.lock = threading.RLock()  # taken before any of the sums' locks

    def __len__(self) -> int:
        return len(self._batches) - 1

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WeightGradStore cannot be copied or pickled: drain it, and make another")

    def waiting(self) -> Iterator[Parameter]:
        """The parameters of each product that waits."""
        for batch in tuple(self._batches):
            for entry in tuple(batch.entries):
                yield from entry.parameters()

    def may_write(self, sums: Sums, indexes: Collection[int]) -> bool:
        """Whether a product waits for one of these sums."""
        return any(p.sums is sums and p.index in indexes for p in self.waiting())

    def put(
        self,
        x: Any,
        dy: Any,
        weight: Parameter,
        bias: Parameter | None = None,
        *,
        layout: str = "in_out",
        copy: bool | None = None,
    ) -> None:
        """Add `linear_grad_add(x, dy, weight, bias, layout=layout)` to the open batch.

        The product uses the values that `x` [..., in] and `dy` [..., out] have now, or raises. For
        that it copies them, unless they cannot change or torch counts their changes. `copy=True`
        always copies, and `copy=False` is a promise not to change them while they wait.
        """
        if not isinstance(weight, Parameter):
            raise TypeError(f"weight must be a Parameter, not {type(weight).__name__}")
        if not isinstance(bias, Parameter | None):
            raise TypeError(f"bias must be a Parameter or None, not {type(bias).__name__}")
        copy = copy if copy is None else flag("copy", copy)
        product = Product(x, dy, weight, bias, layout)
        backend = product.plan.backend
        # A parameter frozen now gets nothing, even if it thaws.
        targets = [p if p and p.trains else None for p in (weight, bias)]
        if not any(targets):
            return
        x, dy = _held(backend, x, copy), _held(backend, dy, copy)
        versions = arrays.torch_version(x), arrays.torch_version(dy)
        stamps = [p.sums.expect(p.index, self) for p in targets if p]
        place = backend, backend.stream(), versions, stamps, product.borrowed
        entry = _Entry(x, dy, targets[0], targets[1], layout, *place)
        with self.lock:
            self._batches[-1].entries.append(entry)

    def flush(self) -> None:
        """Close the open batch, even if it is empty."""
        with self.lock:
            _mark_ready(self._batches[-1])
            self._batches.append(_Batch())

    def pop(self) -> None:
        """Add the oldest closed batch to its `main_grad`s, with the bits of immediate calls."""
        with SignalsHeld(), self.lock:
            batch = self._batches[0]
            if not len(self):
                hint = ": call flush() to close the open one" if batch.entries else ""
                raise RuntimeError(f"there is no closed batch to pop{hint}")
            _refuse_changed(batch.entries)
            while batch.entries:  # what an error leaves is still waiting
                with locked(parameters := batch.entries[0].parameters()):
                    with SignalsHeld(firm=True):
                        _run(batch.entries[:1], batch.events)
                        del batch.entries[0]
                    report_progress(parameters)
            self._batches.popleft()

    def drain(self) -> None:
        """Add all that waits, the open batch too, in one pass over each `main_grad`.

        The sums may round differently from those of `pop`.
        """
        with SignalsHeld(), self.lock:
            batches = self._batches
            _refuse_changed([entry for batch in batches for entry in batch.entries])
            _mark_ready(batches[-1])
            # A stream's later event covers its earlier ones.
            events = {key: event for batch in batches for key, event in batch.events.items()}
            parts: defaultdict[tuple[int, int], list[_Entry]] = defaultdict(list)
            for entry in (entry for batch in batches for entry in batch.entries):
                parts[entry.part()].append(entry)
            for _, entries in sorted(parts.items()):
                parameters = [parameter for entry in entries for parameter in entry.parameters()]
                with locked(parameters):
                    with SignalsHeld(firm=True):
                        _run(entries, events)
                        done = set(map(id, entries))
                        for batch in batches:
                            batch.entries = [e for e in batch.entries if id(e) not in done]
                    report_progress(parameters)
            self.clear()

    def clear(self) -> None:
        """Drop all that waits."""
        with self.lock:
            self._batches = deque([_Batch()])

    def __del__(self) -> None:
        if lost := sum(len(batch.entries) for batch in self._batches):
            for parameter in self.waiting():
                parameter.sums.tear(parameter.index, "was discarded with its WeightGradStore")
            message = f"a WeightGradStore was discarded with {lost} weight gradients not computed"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _held(backend: Backend, value: Any, copy: bool | None) -> Any:
    """The value in a form that its owner cannot point at other memory."""
    copy = arrays.may_change_unseen(value) if copy is None else copy
    if arrays.is_tensor(value):
        return value.detach().clone() if copy else value.detach()
    if not copy:
        return arrays.view("", value).array
    with backend.activated():
        return copied(backend, arrays.view("", value).array)


def _stream_key(entry: _Entry) -> tuple[int, int]:
    return entry.backend.index, entry.stream.ptr


def _mark_ready(batch: _Batch) -> None:
    on_gpus = {_stream_key(entry): entry for entry in batch.entries if entry.stream is not None}
    for key, entry in on_gpus.items():
        batch.events[key] = entry.backend.record(entry.stream)


def _refuse_changed(entries: list[_Entry]) -> None:
    for entry in entries:
        for name, value, version in zip(("x", "dy"), entry[:2], entry.versions, strict=True):
            if arrays.torch_version(value) != version:
                raise RuntimeError(
                    f"the {name} saved for {entry.parameters()[0]} was changed in place "
                    "while its product waited: put it with copy=True, and clear() this store"
                )
        for parameter, stamp in zip(entry.parameters(), entry.stamps, strict=True):
            if observer := parameter.sums.observers[parameter.index]:
                observer.refuse_if_too_late(stamp)


def _run(entries: list[_Entry], events: dict[tuple[int, int], Event]) -> None:
    backend = max((entry.backend for entry in entries), key=attrgetter("torch"))
    here = backend.stream()
    others = {_stream_key(e) for e in entries if here is not None and e.stream.ptr != here.ptr}
    for key in others:
        backend.wait(events[key])
    products = [Product(*entry[:5]) for entry in entries]
    if len(products) == 1:
        products[0].add()
    else:
        add_all(products)
    if others or (here is not None and any(entry.borrowed for entry in entries)):
        with backend.activated():
            backend.keep_until_done([(entry.x, entry.dy) for entry in entries])
