"""cp.async, and the groups in which it and bulk stores are waited for.

The data moves at once. The race detector keeps everyone off it until the wait.
"""

from . import op, problems
from .addresses import OFFSET, compute_addresses, count_global, require_alignment, shared_host
from .global_races import touch_global
from .lanes import store_lanes
from .native import address_of, compiled, octets, words
from .shared_races import begin_copy, end_copy, write_shared
from .state import MAX_COPIES, copy_at, fail, get, row
from .traffic import count_conflicts, count_sectors


@compiled
def enqueue(m, w, lane, kind, address, size):
    if w.copy_count == MAX_COPIES:
        fail(m, lane, problems.TOO_MANY, MAX_COPIES, 0)
    copy = copy_at(w.copies, w.copy_count)
    w.copy_count += 1
    copy.kind, copy.lane, copy.group = kind, lane, w.groups[32 * kind + lane]
    copy.address, copy.size, copy.pc = address, size, m.pc
    begin_copy(m, copy)


@compiled
def run_copy(m, w, ins, mask):
    width, reading = ins.count, 0
    compute_addresses(w, ins, m.addresses)
    store_lanes(address_of(m.sources), get(w, ins.b) + get(w, ins.e))
    for lane in range(32):
        if not mask >> lane & 1:
            continue
        target, source, size = m.addresses[lane] & OFFSET, m.sources[lane], row(w, ins.c)[lane]
        if size > width:
            fail(m, lane, problems.COPY_TOO_LONG, size, width)
        require_alignment(m, lane, target, width)
        host = shared_host(m, lane, target, width)
        write_shared(m, w, lane, target, width, w.index, w.now, op.WRITE)
        enqueue(m, w, lane, op.PLAIN_COPIES, target, width)
        if size:
            require_alignment(m, lane, source, width)
            count_global(m, lane, source, size, width, op.READ)
            touch_global(m, w, lane, source, size, op.READ)
            reading |= 1 << lane
        if size == width:
            for i in range(width >> 2):
                words(host)[i] = words(source)[i]
        else:
            for i in range(width):
                octets(host)[i] = octets(source)[i] if i < size else 0
    count_conflicts(m, address_of(m.addresses), mask, width)
    if reading:
        count_sectors(m, address_of(m.sources), reading, width, op.READ)


@compiled
def commit_copies(w, kind, mask):
    for lane in range(32):
        w.groups[32 * kind + lane] += mask >> lane & 1


@compiled
def wait_for_copies(m, w, kind, mask, newest_left):
    kept = 0
    for i in range(w.copy_count):
        copy = copy_at(w.copies, i)
        is_due = copy.group < w.groups[32 * kind + copy.lane] - newest_left
        if is_due and copy.kind == kind and mask >> copy.lane & 1:
            end_copy(m, w, copy)
        else:
            slot = copy_at(w.copies, kept)
            slot.kind, slot.lane, slot.group = copy.kind, copy.lane, copy.group
            slot.address, slot.size, slot.pc = copy.address, copy.size, copy.pc
            kept += 1
    w.copy_count = kept


@compiled
def abandon_copies(m, w):
    """A block may end with cp.async in flight, but not while a bulk store reads its memory."""
    for i in range(w.copy_count):
        copy = copy_at(w.copies, i)
        if copy.kind == op.BULK_COPIES:
            m.warp, m.pc = w.index, copy.pc
            fail(m, copy.lane, problems.COPY_OUTLIVES_BLOCK, 0, copy.pc)
        end_copy(m, w, copy)
