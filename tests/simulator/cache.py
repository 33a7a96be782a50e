"""A model of L2, over the accesses of traced launches."""

from collections import OrderedDict

from .ptx.engine import op

LINE = 128


def dram_bytes(launches, capacity):
    """What a cache of this size would fetch and write back, from empty until all is written.

    It evicts the least recently used line, those last used with an evict-first hint before any
    other. A write fetches nothing, as the kernels write whole sectors.
    """
    plain, hinted, moved = OrderedDict(), OrderedDict(), 0  # lines, and whether each is dirty
    for launch in launches:
        for address, size, flags in launch.counts.accesses.tolist():
            kept = hinted if flags & op.EVICT_FIRST else plain
            for line in range(address // LINE, (address + size - 1) // LINE + 1):
                dirty = plain.pop(line, None) if line in plain else hinted.pop(line, None)
                if dirty is None:
                    moved += flags & (op.READ | op.PREFETCH) != 0
                    if len(plain) + len(hinted) >= capacity // LINE:
                        moved += (hinted or plain).popitem(last=False)[1]
                kept[line] = bool(dirty or flags & op.WRITE)
    return LINE * (moved + sum(plain.values()) + sum(hinted.values()))
