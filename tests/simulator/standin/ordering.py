"""Which work is known to come before which: streams as vector clocks.

Work runs at once, in the order that the host issues it. A clock maps each timeline to the last of
its ticks that is certain to be over on a real GPU too, so a missing wait shows on every run.
"""

import threading
from dataclasses import dataclass, field
from itertools import count


class Clock(dict):
    """Timeline -> tick, with a made-up time in nanoseconds for events to measure."""

    time = 0

    def join(self, other):
        for timeline, tick in other.items():
            if self.get(timeline, 0) < tick:
                self[timeline] = tick
        self.time = max(self.time, other.time)

    def covers(self, other):
        return all(self.get(timeline, 0) >= tick for timeline, tick in other.items())

    def copy(self):
        twin = Clock(self)
        twin.time = self.time
        return twin


@dataclass(eq=False)
class Timeline:
    """A stream of one device. A blocking one is implicitly ordered with the default stream."""

    ptr: int
    device: int
    blocking: bool
    clock: Clock = field(default_factory=Clock)
    capture: "Capture | None" = None

    def __str__(self):
        return f"stream {self.ptr:#x}" if self.ptr else "the default stream"


class Capture:
    """A graph being recorded. Each stream that joins it becomes a branch with its own clock."""

    _numbers = count(1)

    def __init__(self, origin, mode):
        self.origin, self.number = origin, next(self._numbers)
        self.mode, self.thread = mode, threading.get_ident()
        self.nodes = []
        self.branches = {}
        self.invalid = False
        self.open = True
        self.include(origin)

    def include(self, stream):
        if stream not in self.branches:
            self.branches[stream] = Timeline(stream.ptr, stream.device, blocking=False)
            stream.capture = self
        return self.branches[stream]

    def add(self, stream, work):
        branch = self.branches[stream]
        branch.clock[branch] = len(self.nodes) + 1
        self.nodes.append((branch, branch.clock.copy(), work))

    def close(self):
        """Releases the streams, and says whether every branch was joined to the first."""
        self.open = False
        for stream in self.branches:
            stream.capture = None
        end = self.branches[self.origin].clock
        return all(end.covers(branch.clock) for branch in self.branches.values())
