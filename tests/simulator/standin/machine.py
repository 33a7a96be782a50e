"""The state of one simulated computer, and the one path by which work reaches its devices."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import numpy as np

from . import errors
from .counters import Count
from .errors import CUDARuntimeError, Hazard
from .heap import Heap, Use
from .ordering import Clock, Timeline

LEGACY_STREAM = 1
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # capture modes
LAUNCH_NANOSECONDS = 1000
BYTES_PER_NANOSECOND = 8

installed = []


def current():
    if not installed:
        raise Hazard("the stand-in for CuPy is used outside its simulator")
    return installed[-1]


class Done(NamedTuple):
    """What a piece of work did. `entry` is appended to the list of Count that `tally` names."""

    uses: list[Use]
    tally: str
    entry: object
    instructions: int = 0


class Work(NamedTuple):
    """`run(timeline)` must not keep device arrays alive, because a graph does not."""

    name: str
    run: Callable[[Timeline], Done]


class _PerThread(threading.local):
    def __init__(self):
        self.device = 0
        self.outer_devices = []
        self.streams = {}
        self.entered_streams = defaultdict(list)
        self.entered_on = []
        self.has_context = False  # the runtime gives a thread one; the driver only asks for it
        self.capture_mode = GLOBAL
        self.cublas_handles = {}
        self.allocator = None


class Machine:
    def __init__(self, arch, sm_count, devices, cublas, schedule, seed, nccl_timeout):
        self.arch = arch
        self.sm_count = sm_count
        self.device_count = devices
        self.has_cublas = cublas
        self.nccl_timeout = nccl_timeout
        self.schedule = schedule
        self.traced = False  # whether launches record their global accesses
        self.seed = seed
        self.lock = threading.RLock()
        self.thread = _PerThread()
        self.heap = Heap()
        self.host_clock = Clock()
        self.launch_numbers = count()
        self.shared_memory_limits = {}
        self.cublas_handles = {}
        self.allocator = None
        self.nccl_groups = {}
        self.pinned = []
        self.pinned_reads = []  # (clock, host bytes, their copy), of uploads that may still run
        self.contexts = set()  # the devices that have been given one
        self.ticks = 0
        self._counts = []
        self._default_streams = [Timeline(0, device, blocking=True) for device in range(devices)]
        self._streams = {}

    @contextmanager
    def count(self):
        """Counts launches, array operations, host waits, allocations, uploads and bytes."""
        counted = Count()
        with self.lock:
            self._counts.append(counted)
        try:
            yield counted
        finally:
            with self.lock:
                self._counts = [other for other in self._counts if other is not counted]

    def _tally(self, name, entry):
        for counted in self._counts:
            getattr(counted, name).append(entry)

    def create_stream(self, blocking):
        with self.lock:
            ptr = 0x100 * (len(self._streams) + 1)
            self._streams[ptr] = Timeline(ptr, self.thread.device, blocking)
        return ptr

    def timeline(self, stream=None):
        """Of a stream object, of a stream's pointer, or of this thread's current stream."""
        if stream is None:
            stream = self.thread.streams.get(self.thread.device, 0)
        ptr = stream if isinstance(stream, int) else stream.ptr
        if ptr in (0, LEGACY_STREAM):
            return self._default_streams[self.thread.device]
        if ptr not in self._streams:
            raise CUDARuntimeError(errors.INVALID_HANDLE, f"there is no stream {ptr:#x}")
        return self._streams[ptr]

    def timelines(self, device):
        with self.lock:
            streams = [stream for stream in self._streams.values() if stream.device == device]
        return [self._default_streams[device], *streams]

    def allocate(self, size):
        with self.lock:
            self.refuse_in_strict_capture("an allocation")
            self._tally("allocations", size)
            return self.heap.allocate(size, self.thread.device, self.timeline())

    def find(self, address, size):
        with self.lock:
            return self.heap.find(address, size)

    def refuse(self, capture, status, reason):
        """A call that CUDA refuses during a capture also ruins the capture."""
        capture.invalid = True
        raise CUDARuntimeError(status, reason)

    def refuse_in_strict_capture(self, what):
        mode = self.thread.capture_mode
        for stream in self._streams.values():
            capture = stream.capture
            if not capture or RELAXED in (mode, capture.mode):
                continue
            if capture.thread == threading.get_ident() or mode == capture.mode == GLOBAL:
                reason = f"{what} while {stream} is captured in a strict mode"
                self.refuse(stream.capture, errors.CAPTURE_UNSUPPORTED, reason)

    def catch_up(self, stream):
        """Gives the stream's clock the waits that CUDA puts before anything enqueued on it."""
        stream.clock.join(self.host_clock)
        if stream.ptr == 0:
            for other in self.timelines(stream.device):
                if other.blocking and other.capture:
                    reason = f"the default stream is used while blocking {other} is captured"
                    self.refuse(other.capture, errors.CAPTURE_IMPLICIT, reason)
                if other.blocking:
                    stream.clock.join(other.clock)
        elif stream.blocking:
            stream.clock.join(self._default_streams[stream.device].clock)

    def submit(self, work, stream=None):
        timeline = self.timeline(stream)
        self.thread.has_context = True
        if timeline.device != self.thread.device:
            reason = f"{timeline} belongs to device {timeline.device}, which is not current"
            raise CUDARuntimeError(errors.INVALID_HANDLE, reason)
        with self.lock:
            if timeline.capture:
                if timeline.capture.invalid:
                    reason = "an earlier error ruined the capture"
                    raise CUDARuntimeError(errors.CAPTURE_INVALIDATED, reason)
                timeline.capture.add(timeline, work)
                return
            self.catch_up(timeline)
            self.ticks += 1
            timeline.clock[timeline] = self.ticks
            clock = timeline.clock.copy()
        timeline.clock.time += self._run(work, timeline, clock)

    def replay(self, nodes, stream):
        """Runs a graph. Its branches keep their own order, so they can race with each other."""
        with self.lock:
            self.catch_up(stream)
            before, offset = stream.clock.copy(), self.ticks
            self.ticks += len(nodes)
        for branch, ancestors, work in nodes:
            clock = before.copy()
            clock.update({other: offset + tick for other, tick in ancestors.items()})
            duration = self._run(work, branch, clock)
            with self.lock:
                stream.clock.join(clock)
                stream.clock.time += duration

    def _run(self, work, timeline, clock):
        # Not under the lock, because a collective waits here for the other ranks' threads.
        with np.errstate(all="ignore"):
            done = work.run(timeline)
        with self.lock:
            self.heap.collect()
            self._tally(done.tally, done.entry)
            for allocation, view, writes, traffic in done.uses:
                allocation.use(view, writes, work.name, timeline, clock)
                for counted in self._counts:
                    (counted.written if writes else counted.read)[allocation] += traffic
        traffic = sum(use.traffic for use in done.uses)
        return LAUNCH_NANOSECONDS + done.instructions + traffic // BYTES_PER_NANOSECOND

    def host_wait(self, name, clocks):
        with self.lock:
            self.refuse_in_strict_capture(name)
            self._tally("host_waits", name)
            for clock in clocks:
                self.host_clock.join(clock)
            reads = self.pinned_reads
            self.pinned_reads = [read for read in reads if not self.host_clock.covers(read[0])]
        if any(not np.array_equal(now, then) for _, now, then in reads):
            raise Hazard("pinned memory was changed before its upload was known to be done")

    def synchronize(self, name, streams):
        for stream in streams:
            if stream.capture:
                reason = f"{name} waits for {stream}, which is being captured"
                self.refuse(stream.capture, errors.CAPTURE_UNSUPPORTED, reason)
        self.host_wait(name, [stream.clock for stream in streams])
