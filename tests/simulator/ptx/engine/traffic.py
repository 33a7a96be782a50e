"""Counts sectors and bank conflicts for one request of a warp."""

from . import problems
from .native import compiled, inlined, longs
from .state import MAX_ACCESSES, access_at, fail, traffic_at


@compiled
def trace(m, address, size, flags):
    """Notes a global access, if the launch is traced. One that carries on the last extends it."""
    if not m.trace:
        return
    last = access_at(m.trace, m.trace_length - 1)
    if m.trace_length and last.flags == flags and last.address + last.size == address:
        last.size += size
        return
    if m.trace_length == MAX_ACCESSES:
        fail(m, 0, problems.TOO_MANY, MAX_ACCESSES, 0)
    access = access_at(m.trace, m.trace_length)
    access.address, access.size, access.flags = address, size, flags
    m.trace_length += 1


@compiled
def _sort_distinct(m, addresses, mask, shift):
    """Leaves the distinct values of `address >> shift` in `m.sorted`, and returns how many."""
    count = 0
    for lane in range(32):
        if mask >> lane & 1:
            value, place = longs(addresses)[lane] >> shift, count
            while place and m.sorted[place - 1] > value:
                place -= 1
            if place == 0 or m.sorted[place - 1] != value:
                for i in range(count, place, -1):
                    m.sorted[i] = m.sorted[i - 1]
                m.sorted[place] = value
                count += 1
    return count


@compiled
def count_sectors(m, addresses, mask, width, flags):
    count, sectors = _sort_distinct(m, addresses, mask, 0), 1
    for i in range(1, count):
        sectors += m.sorted[i] >> 5 != m.sorted[i - 1] >> 5
    for i in range(count if m.trace else 0):
        trace(m, m.sorted[i], width, flags)
    traffic = traffic_at(m.traffic, m.pc)
    traffic.global_requests += 1
    traffic.sectors += sectors
    traffic.ideal_sectors += (count * width + 31) // 32


@inlined
def _wavefronts(m, addresses, mask, shift):
    """The most distinct units of `1 << shift` bytes that fall on the same banks."""
    last, used, clash = (128 >> shift) - 1, 0, 0
    for lane in range(32):
        if mask >> lane & 1:
            bank = 1 << (longs(addresses)[lane] >> shift & last)
            clash |= used & bank
            used |= bank
    if not clash:
        return 1
    count, most = _sort_distinct(m, addresses, mask, shift), 1
    for i in range(count):
        same = 1
        for j in range(i):
            same += (m.sorted[i] ^ m.sorted[j]) & last == 0
        most = max(most, same)
    return most


@compiled
def count_conflicts(m, addresses, mask, width):
    """A phase serves 128 bytes: the warp, a half of it for 8-byte accesses, a quarter for 16."""
    shift = 4 if width == 16 else 3 if width == 8 else 2
    lanes = 128 >> shift
    traffic = traffic_at(m.traffic, m.pc)
    traffic.shared_requests += 1
    for first in range(0, 32, lanes):
        traffic.bank_conflicts += (
            _wavefronts(m, addresses, mask & (1 << lanes) - 1 << first, shift) - 1
        )
