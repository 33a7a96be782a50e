"""Weight gradients that wait, so that input gradients can go first."""

import warnings
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from cuaccum import arrays
from cuaccum.arguments import copied
from cuaccum.backend import Backend, Event, Stream
from cuaccum.grads.grouped import add_all
from cuaccum.grads.parameter import Parameter
from cuaccum.grads.products import Product


class _Entry(NamedTuple):
    x: Any
    dy: Any
    weight: Parameter | None
    bias: Parameter | None
    layout: str
    backend: Backend
    stream: Stream  # the one that made x and dy
    versions: tuple[int | None, int | None]  # theirs, as they were
    borrowed: object  # memory that is neither CuPy's nor torch's, so no stream orders its reuse

    def parameters(self) -> list[Parameter]:
        return [p for p in (self.weight, self.bias) if p is not None]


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
        self._open = _Batch()
        self._closed: deque[_Batch] = deque()

    def __len__(self) -> int:
        return len(self._closed)

    def put(
        self,
        x: Any,
        dy: Any,
        weight: Parameter,
        bias: Parameter | None = None,
        *,
        layout: str = "in_out",
        copy: bool = False,
    ) -> None:
        """Add `linear_grad_add(x, dy, weight, bias, layout=layout)` to the open batch.

        `x` [..., in] and `dy` [..., out] are held until it runs, and must not change before then;
        with `copy=True` they may. A change to a torch tensor is noticed, and is an error.
        """
        if not isinstance(weight, Parameter):
            raise TypeError(f"weight must be a Parameter, not {type(weight).__name__}")
        if not isinstance(bias, Parameter | None):
            raise TypeError(f"bias must be a Parameter or None, not {type(bias).__name__}")
        product = Product(x, dy, weight, bias, layout)
        backend = product.plan.backend
        # A parameter frozen now gets nothing, even if it thaws.
        targets = [p if p and p.requires_grad else None for p in (weight, bias)]
        if not any(targets):
            return
        x, dy = _held(backend, x, copy), _held(backend, dy, copy)
        versions = arrays.torch_version(x), arrays.torch_version(dy)
        place = backend, backend.stream(), versions, product.borrowed
        entry = _Entry(x, dy, targets[0], targets[1], layout, *place)
        self._open.entries.append(entry)
        for parameter in entry.parameters():
            sums, index = parameter.sums, parameter.index
            if (observer := sums.observers[index]) and index not in sums.waiting:
                observer.starts_waiting()
            sums.count_waiting(index, 1)

    def flush(self) -> None:
        """Close the open batch, even if it is empty."""
        batch, self._open = self._open, _Batch()
        _mark_ready(batch)
        self._closed.append(batch)

    def pop(self) -> None:
        """Add the oldest closed batch to its `main_grad`s, with the bits of immediate calls."""
        if not self._closed:
            hint = ": call flush() to close the open one" if self._open.entries else ""
            raise RuntimeError(f"there is no closed batch to pop{hint}")
        batch = self._closed[0]
        _refuse_changed([batch])
        while batch.entries:
            _run(batch.entries[:1], batch.events)
            _release([batch.entries.pop(0)])
        self._closed.popleft()

    def drain(self) -> None:
        """Add all that waits, the open batch too, in one pass over each `main_grad`.

        The sums may round differently from those of `pop`.
        """
        batches = [*self._closed, self._open]
        _refuse_changed(batches)
        _mark_ready(self._open)
        # A stream's later event covers its earlier ones.
        events = {key: event for batch in batches for key, event in batch.events.items()}
        for device in {entry.backend.index for batch in batches for entry in batch.entries}:
            entries = [e for batch in batches for e in batch.entries if e.backend.index == device]
            _run(entries, events)
            _release(entries)
            for batch in batches:
                batch.entries = [entry for entry in batch.entries if entry.backend.index != device]
        self.clear()

    def clear(self) -> None:
        """Drop all that waits."""
        for batch in (*self._closed, self._open):
            _release(batch.entries)
        self._open, self._closed = _Batch(), deque()

    def __del__(self) -> None:
        # Nothing could run or clear these later, and the optimizer would refuse every step.
        lost = sum(len(batch.entries) for batch in (*self._closed, self._open))
        self.clear()
        if lost:
            message = f"a WeightGradStore was discarded with {lost} weight gradients not computed"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _held(backend: Backend, value: Any, copy: bool) -> Any:
    """The value in a form that its owner cannot point at other memory."""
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


def _refuse_changed(batches: list[_Batch]) -> None:
    for entry in (entry for batch in batches for entry in batch.entries):
        for name, value, version in zip(("x", "dy"), entry[:2], entry.versions, strict=True):
            if arrays.torch_version(value) != version:
                raise RuntimeError(
                    f"the {name} saved for {entry.parameters()[0]} was changed in place "
                    "while its product waited: put it with copy=True, and clear() this store"
                )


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


def _release(entries: list[_Entry]) -> None:
    for entry in entries:
        for parameter in entry.parameters():
            parameter.sums.count_waiting(parameter.index, -1)
