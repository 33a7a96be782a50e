"""mbarrier objects. Their eight bytes of shared memory hold a tag and the index of a record."""

from . import op, problems
from .addresses import OFFSET, compute_addresses, enter_block, require_alignment, shared_host
from .clocks import join, release
from .native import address_of, compiled, fill, inlined, longs
from .shared_races import read_shared, write_shared
from .state import (
    CLOCK_LENGTH,
    MAX_MBARRIERS,
    PHASES,
    POISON,
    RANK_SHIFT,
    fail,
    mbarrier_at,
    row,
    warp_at,
)

TAG = 0x7FF16D6261720000
LIMIT = (1 << 20) - 1


@compiled
def find_mbarrier(m, w, lane, address):
    require_alignment(m, lane, address, 8)
    index = longs(shared_host(m, lane, address, 8))[0] - TAG
    if not 0 <= index < m.mbarrier_count or mbarrier_at(m.mbarriers, index).address != address:
        fail(m, lane, problems.NO_MBARRIER, address - m.window, 0)
    read_shared(m, w, lane, address, 8, w.index, w.now, op.READ)
    return index


@compiled
def wake_pollers(m):
    for index in range(m.warp_count):
        w = warp_at(m.warps, index)
        w.ready |= w.polling
        w.polling = 0


@compiled
def account(m, lane, index, arrivals, expected_bytes):
    """Ends the phase if that leaves neither arrivals nor bytes outstanding."""
    barrier = mbarrier_at(m.mbarriers, index)
    barrier.pending -= arrivals
    barrier.bytes += expected_bytes
    if abs(barrier.bytes) > LIMIT:
        fail(m, lane, problems.BAD_BYTES, barrier.bytes, 0)
    if barrier.pending == 0 and barrier.bytes == 0:
        barrier.gathered[PHASES + index] = barrier.now
        join(barrier.released, barrier.gathered)
        barrier.now += 1
        barrier.phase += 1
        barrier.pending = barrier.count
        wake_pollers(m)


@inlined
def _initialise(m, w, lane, address, count):
    if not 1 <= count <= LIMIT:
        fail(m, lane, problems.BAD_COUNT, count, LIMIT)
    require_alignment(m, lane, address, 8)
    host, index = shared_host(m, lane, address, 8), 0
    while index < m.mbarrier_count and mbarrier_at(m.mbarriers, index).address != address:
        index += 1
    if index == MAX_MBARRIERS:
        fail(m, lane, problems.TOO_MANY, MAX_MBARRIERS, 0)
    barrier = mbarrier_at(m.mbarriers, index)
    if index == m.mbarrier_count:
        m.mbarrier_count += 1
        barrier.address, barrier.now, barrier.copied_at = address, m.epoch + 1, 0
    write_shared(m, w, lane, address, 8, w.index, w.now, op.WRITE)
    longs(host)[0] = TAG + index
    barrier.count = barrier.pending = count
    barrier.bytes = barrier.phase = 0
    fill(address_of(barrier.gathered), CLOCK_LENGTH, 0)
    fill(address_of(barrier.released), CLOCK_LENGTH, 0)


@compiled
def run_mbarrier(m, w, ins, mask):
    compute_addresses(w, ins, m.addresses)
    joined = -1
    for lane in range(32):
        if not mask >> lane & 1:
            continue
        address, b = m.addresses[lane], row(w, ins.b)[lane]
        if address >> op.SPACE_SHIFT != op.SHARED:
            fail(m, lane, problems.WRONG_SPACE, address, 0)
        address &= OFFSET
        if ins.op == op.MBARRIER_INIT:
            _initialise(m, w, lane, address, b)
            continue
        if ins.flags & op.IN_CLUSTER and address >> RANK_SHIFT != w.rank:
            if address >> RANK_SHIFT >= m.cluster:
                fail(m, lane, problems.BAD_RANK, address >> RANK_SHIFT, m.cluster)
            enter_block(m, address >> RANK_SHIFT)
            w.reached_at, w.reached_by = w.now, m.pc
        index = find_mbarrier(m, w, lane, address)
        enter_block(m, w.rank)
        barrier = mbarrier_at(m.mbarriers, index)
        if ins.op == op.MBARRIER_INVALIDATE:
            write_shared(m, w, lane, address, 8, w.index, w.now, op.WRITE)
            longs(shared_host(m, lane, address, 8))[0] = POISON
        elif ins.op == op.MBARRIER_ARRIVE:
            if not 1 <= b <= barrier.pending:
                fail(m, lane, problems.BAD_COUNT, b, barrier.pending)
            release(w, barrier.gathered)
            account(m, lane, index, b, row(w, ins.c)[lane])
        elif b > 1:
            fail(m, lane, problems.BAD_PARITY, b, 0)
        elif barrier.phase & 1 == b:
            # Blocking, where the hardware would time out, turns a wrong count into a deadlock.
            w.pc[lane] = m.pc
            w.ready &= ~(1 << lane)
            w.polling |= 1 << lane
        else:
            row(w, ins.d)[lane] = 1
            if index != joined:
                join(w.clock, barrier.released)
                joined = index


@compiled
def require_loads_awaited(m):
    for index in range(m.mbarrier_count):
        barrier, seen = mbarrier_at(m.mbarriers, index), 0
        for warp in range(m.warp_count):
            if warp_at(m.warps, warp).rank == barrier.address >> RANK_SHIFT:
                seen = max(seen, warp_at(m.warps, warp).clock[PHASES + index])
        if barrier.copied_at > seen:
            m.pc = barrier.copied_by
            fail(m, 0, problems.COPY_OUTLIVES_BLOCK, 0, barrier.copied_by)
