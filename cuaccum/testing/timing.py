"""Times GPU work with events, on CuPy's current stream."""

import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from cuaccum.cuda.device import Gpu

Calls: TypeAlias = Sequence[Callable[[], object]]

_ENOUGH_SECONDS = 0.25  # slow work gets fewer rounds
_BALLAST_IN_L2S = 16
_MOST_FILLS = 256


class Times(NamedTuple):
    """Median seconds for one call."""

    eager: float  # called back to back: the slower of the host and the GPU
    device: float | None = None  # queued in advance: the GPU alone
    graph: float | None = None  # replayed from a CUDA graph


class Timer:
    """A round makes each of the `calls` once. They should differ only in their memory."""

    def __init__(self, gpu: "Gpu", rounds: int) -> None:
        self._cuda, self._rounds = gpu.xp.cuda, rounds
        self._ballast: Any = gpu.empty(_BALLAST_IN_L2S * gpu.l2_bytes, np.dtype(np.uint8))

    def times(self, calls: Calls, capturable: bool) -> Times:
        eager, device = self.eager(calls), self.queued(calls)
        return Times(eager, device, self.replayed(calls) if capturable else None)

    def eager(self, calls: Calls, wait: Callable[[], object] | None = None) -> float:
        """`wait` must block until work that the calls put on other streams is done."""
        work = [*calls, wait] if wait else calls
        self._round(work)  # compiles, and fills the pools
        return self._median(lambda: self._round(work)[0]) / len(calls)

    def queued(self, calls: Calls) -> float | None:
        """Hide the host's time, by keeping the GPU busy until the whole round is in its queue.

        Unlike a graph this works for any peer. It gives None for calls that wait for the GPU.
        """
        fills = 1

        def sample() -> float:
            nonlocal fills
            while fills <= _MOST_FILLS:
                seconds, host_was_ahead = self._round(calls, fills)
                if host_was_ahead:
                    return seconds
                fills *= 2
            raise _HostBehind

        try:
            return self._median(sample) / len(calls)
        except _HostBehind:
            return None

    def replayed(self, calls: Calls) -> float:
        """The calls must have run before, so that they compile and upload nothing."""
        self._cuda.Device().synchronize()
        with self._cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for call in calls:
                    call()
            finally:
                graph = stream.end_capture()
            return self.eager([graph.launch]) / len(calls)

    def _round(self, calls: Calls, fills: int = 0) -> tuple[float, bool]:
        """Its seconds, and whether all was queued before any began."""
        start: Any = self._cuda.Event()
        end: Any = self._cuda.Event()
        self._cuda.Device().synchronize()
        for _ in range(fills):
            self._ballast.data.memset_async(0, self._ballast.nbytes)
        start.record()
        for call in calls:
            call()
        end.record()
        host_was_ahead = not start.done
        end.synchronize()
        return self._cuda.get_elapsed_time(start, end) / 1e3, host_was_ahead

    def _median(self, sample: Callable[[], float]) -> float:
        seconds: list[float] = []
        while len(seconds) < self._rounds and (len(seconds) < 3 or sum(seconds) < _ENOUGH_SECONDS):
            seconds.append(sample())
        return statistics.median(seconds)


class _HostBehind(Exception):
    pass
