"""What a step did, left on the device until somebody asks."""

import weakref
from collections.abc import Callable

from cuaccum.arrays import FLOAT64, Array
from cuaccum.backend import Backend
from cuaccum.tables import DISAGREED

Outcome = tuple[bool, bool, float | None]

DISAGREEMENT = (
    "a step changed nothing and dropped its gradients, because the ranks disagree on "
    "grad_multiplier, the loss scale, max_grad_norm, a group's options such as lr, which "
    "optimizer is stepping, which parameters have been unfrozen, or the weights: load or edit "
    "those on every rank alike. Or a rank has raised an error about one of its gradients"
)


class StepResult:
    """What a step did. On a GPU, the first read of a value waits for the device.

    It stays readable after later steps. The result of a step captured in a CUDA graph shows the
    graph's latest replay.
    """

    def __init__(self, fetch: Callable[[], Outcome] = lambda: (False, False, None)) -> None:
        self._fetch = fetch

    @property
    def updated(self) -> bool:
        """Whether the weights were updated."""
        return self._fetch()[0]

    @property
    def found_inf(self) -> bool:
        """Whether a gradient, or the unscaled norm, was not finite."""
        return self._fetch()[1]

    @property
    def grad_norm(self) -> float | None:
        """The global norm after unscaling and before clipping, or None if none was taken."""
        return self._fetch()[2]

    def __repr__(self) -> str:
        return "StepResult(updated={}, found_inf={}, grad_norm={})".format(*self._fetch())


class OutcomeSlots:
    """Device memory for outcomes. A slot is used again once its result is read or dropped."""

    def __init__(self, backend: Backend, batch: int) -> None:
        self._backend, self._batch = backend, batch
        self._free: list[Array] = []
        self._grow()

    def _grow(self) -> None:
        slots = self._backend.empty((self._batch, 3), FLOAT64)
        self._free += [slots[i] for i in range(self._batch)]

    def take(self, has_norm: bool) -> tuple[Array, StepResult]:
        if not self._free:
            self._grow()
        backend, slot = self._backend, self._free.pop()

        def read() -> Outcome:
            updated, found_inf, norm = backend.download(slot).tolist()
            if updated == DISAGREED:
                raise RuntimeError(DISAGREEMENT)
            return bool(updated), bool(found_inf), norm if has_norm else None

        if backend.capturing():
            backend.keep_until_done(slot)
            return slot, StepResult(read)

        def read_once() -> Outcome:
            if not known:
                known.append(read())
                release()
            return known[0]

        known: list[Outcome] = []
        result = StepResult(read_once)
        release = weakref.finalize(result, self._free.append, slot)
        return slot, result
