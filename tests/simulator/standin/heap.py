"""Device memory: poisoned host buffers that remember which streams have used them."""

from bisect import bisect_right, insort
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .errors import Hazard, Race

ALIGNMENT = 256
GUARD_BYTES = 256
POISON = 0xFF  # NaN in every floating-point type
# Freed buffers are held back for a while, so that a stale pointer does not land in a new one.
QUARANTINE_BYTES = 64 << 20

WIDEST_ACCESS = 16
MOST_CUTS = 1024

_start = attrgetter("start")


def address_of(view):
    return view.__array_interface__["data"][0]


class Use(NamedTuple):
    """Bytes of one allocation, as a NumPy view, that a piece of work read or wrote."""

    allocation: "Allocation"
    view: np.ndarray
    writes: bool
    traffic: int


class Allocation:
    def __init__(self, size, device, pool):
        padded = np.full(size + ALIGNMENT + 2 * GUARD_BYTES, POISON, np.uint8)
        offset = GUARD_BYTES + -(address_of(padded) + GUARD_BYTES) % ALIGNMENT
        self.bytes = padded[offset : offset + size]
        self.start = address_of(padded) + offset
        self.size = size
        self.device = device
        self.freed = False
        # Timeline -> (tick, name) of the last use of any memory freed to the pool. A pool hands
        # its memory out again in the order of one stream, so these may have been our bytes.
        self.pool = pool
        self.inherited = dict(pool)
        # Timeline -> footprint -> (tick, name, view, writes)
        self.history = {}
        self.cuts = (0, size)

    def cut_around(self, view):
        """Notes where a view begins and ends.

        The interpreter says which address ranges a kernel touched, not which bytes. So each piece
        between two cuts is a range of its own, and slices of one buffer do not seem to race.
        """
        if view.flags.forc and len(self.cuts) < MOST_CUTS:
            start = address_of(view) - self.start
            # Only where no aligned access can straddle the cut.
            cuts = {
                min(rounded, self.size)
                for end in (start, start + view.nbytes)
                for rounded in (end - end % WIDEST_ACCESS, end + -end % WIDEST_ACCESS)
            }
            if not cuts.issubset(self.cuts):
                self.cuts = tuple(sorted(cuts.union(self.cuts)))

    def __str__(self):
        return f"the {self.size} bytes at {self.start:#x}"

    def use(self, view, writes, name, timeline, clock):
        if self.freed:
            raise Hazard(f"{name} uses {self}, which have been freed")
        for other, (tick, earlier) in self.inherited.items():
            if tick > clock.get(other, 0):
                raise Race(
                    f"{name} on {timeline} uses new memory that the pool may have taken back from "
                    f"{earlier} on {other}, which is not known to have finished"
                )
        for other, uses in self.history.items():
            if other is timeline:
                continue
            for tick, earlier, touched, wrote in uses.values():
                unordered = tick > clock.get(other, 0)
                if unordered and (writes or wrote) and np.shares_memory(view, touched):
                    raise Race(
                        f"{name} on {timeline} {'writes' if writes else 'reads'} part of {self} "
                        f"that {earlier} on {other} {'writes' if wrote else 'reads'}, "
                        "and does not wait for it"
                    )
        footprint = (address_of(view), view.shape, view.strides, view.itemsize, writes)
        self.history.setdefault(timeline, {})[footprint] = (clock[timeline], name, view, writes)

    def free(self):
        self.freed = True
        for timeline, uses in self.history.items():
            last = max(use[:2] for use in uses.values())
            self.pool[timeline] = max(last, self.pool.get(timeline, last))
        self.history = {}


class Heap:
    """The allocations of all devices. Callers hold the machine's lock, except for `release`."""

    def __init__(self):
        self._live = []
        self._pools = {}
        self._released = deque()
        self._quarantine = deque()
        self._quarantined_bytes = 0

    def allocate(self, size, device, stream):
        self.collect()
        pool = self._pools.setdefault(stream, {})
        allocation = Allocation(size, device, pool)
        insort(self._live, allocation, key=_start)
        return allocation

    def adopt(self, host):
        """Makes bytes that are already there an allocation of the first device."""
        allocation = Allocation(0, 0, {})
        allocation.bytes, allocation.start = host[:], address_of(host)
        allocation.size, allocation.cuts = host.size, (0, host.size)
        insort(self._live, allocation, key=_start)
        return allocation

    def release(self, allocation):
        """Only takes a note, because the garbage collector calls it at any moment."""
        self._released.append(allocation)

    def collect(self):
        while self._released:
            allocation = self._released.popleft()
            del self._live[bisect_right(self._live, allocation.start, key=_start) - 1]
            allocation.free()
            self._quarantine.append(allocation)
            self._quarantined_bytes += allocation.bytes.base.size
        while self._quarantined_bytes > QUARANTINE_BYTES:
            self._quarantined_bytes -= self._quarantine.popleft().bytes.base.size

    def live(self, device):
        self.collect()
        return [allocation for allocation in self._live if allocation.device == device]

    def find(self, address, size):
        """The allocation that holds all of these bytes, and a view of them."""
        self.collect()
        index = bisect_right(self._live, address, key=_start) - 1
        if index >= 0:
            allocation = self._live[index]
            offset = address - allocation.start
            if offset + size <= allocation.size:
                return allocation, allocation.bytes[offset : offset + size]
        raise Hazard(f"the {size} bytes at {address:#x} are not inside live device memory")
