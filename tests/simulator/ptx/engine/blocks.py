"""Runs a grid: a block or cluster at a time in a shuffled order, its warps as the schedule says."""

from . import problems
from .addresses import enter_block
from .clusters import require_arrivals_awaited, reset_cluster_barrier
from .copies import abandon_copies
from .global_races import forget_accesses, published_by
from .lanes import each, store_lanes
from .mbarriers import require_loads_awaited
from .native import address_of, compiled, fill, inlined, longs, lowest_bit, spliced
from .state import (
    CLOCK_LENGTH,
    COPY,
    LOCKSTEP,
    MAX_COPIES,
    POISON,
    RANDOM,
    REVERSE,
    ROW_BYTES,
    barrier_at,
    fail,
    row,
    warp_at,
)
from .warps import run_warp

COPY_QUEUE_BYTES = MAX_COPIES * COPY.itemsize
LONG_TURN = 1 << 16  # ends only so that a warp that spins lets the others run


@inlined
def warp_bytes(register_count, local_bytes):
    """A warp's registers, the state of each as an accumulator, and its lanes' local memory."""
    return (register_count * (ROW_BYTES + 16) + 32 * local_bytes + 63) // 64 * 64


@inlined
def block_warps(threads, cluster):
    """In a cluster, whole warpgroups, so that the second block's start on one."""
    return (threads + 31) // 32 if cluster == 1 else (threads + 127) // 128 * 4


@inlined
def _random_below(m, bound):
    m.random = m.random * 6364136223846793005 + 1442695040888963407
    mixed = (m.random ^ m.random >> 29) * 0x2545F4914F6CDD1D
    return (mixed >> 32 & 0x7FFFFFFF) % bound


@compiled
def _set_special(w, index, value):
    store_lanes(w.registers + index * ROW_BYTES, each(value))


@compiled
def _place_warp(m, w, index):
    """Sets what stays the same from block to block. Registers follow SPECIAL_REGISTERS."""
    w.index, w.rank, w.place = index, index // m.block_warps, index % m.block_warps
    w.constants = m.constants + w.rank * m.constant_bytes
    w.copies = m.copies + index * COPY_QUEUE_BYTES
    w.registers = m.thread_memory + index * warp_bytes(m.register_count, m.local_bytes)
    w.accumulators = w.registers + m.register_count * ROW_BYTES
    w.local = w.accumulators + 16 * m.register_count
    for lane in range(32):
        thread, bit = 32 * w.place + lane, 1 << lane
        values = (
            thread % m.block_x, thread // m.block_x % m.block_y, thread // (m.block_x * m.block_y),
            m.block_x, m.block_y, m.block_z, 0, 0, 0, m.grid_x, m.grid_y, m.grid_z,
            lane, w.place, m.dynamic_bytes, w.rank, bit, bit - 1, 2 * bit - 1, -2 * bit, -bit,
        )  # fmt: skip
        for i in range(len(values)):
            row(w, i * ROW_BYTES)[lane] = values[i] & 0xFFFFFFFF


@compiled
def _start_warp(m, w):
    block = m.block * m.cluster + w.rank
    _set_special(w, 6, block % m.grid_x)
    _set_special(w, 7, block // m.grid_x % m.grid_y)
    _set_special(w, 8, block // (m.grid_x * m.grid_y))
    for i in range(m.poisoned_count):
        store_lanes(w.registers + longs(m.poisoned)[2 * i], each(longs(m.poisoned)[2 * i + 1]))
    fill(w.local, 4 * m.local_bytes, POISON)
    fill(w.accumulators, 2 * m.register_count * m.uses_wgmma, 0)
    fill(address_of(w.pc), 32, 0)
    fill(address_of(w.clock), CLOCK_LENGTH, m.epoch)
    threads = max(min(m.block_x * m.block_y * m.block_z - 32 * w.place, 32), 0)
    w.alive = w.ready = (1 << threads) - 1
    m.live |= int(threads > 0) << w.index
    w.inits_fenced = w.reached_at = 0
    w.gathering = w.polling = w.at_barrier = w.copy_count = w.wgmma_fences = 0
    w.now, w.wgmma_groups, w.register_budget = m.epoch + 1, m.epoch, m.register_budget


@compiled
def _report_deadlock(m):
    """Names the likeliest cause: an mbarrier wait, else a split warp, else a barrier."""
    for cause in range(3):
        for index in range(m.warp_count):
            w = warp_at(m.warps, index)
            lanes = w.polling if cause == 0 else w.gathering if cause == 1 else w.at_barrier
            if lanes:
                m.warp, m.pc = index, w.pc[lowest_bit(lanes)] - (cause == 2)
                problem = problems.DIVERGENT if cause == 1 else problems.STUCK
                fail(m, lowest_bit(lanes), problem, lanes, 0)


@spliced
def _run_block(m):
    fill(m.shared, m.cluster * m.block_bytes // 8, POISON)
    fill(published_by(m, m.block), 2 * m.warp_count, 0)
    for name in range(16 * m.cluster):
        barrier_at(m.barriers, name).arrived = barrier_at(m.barriers, name).waiting = 0
    reset_cluster_barrier(m)
    m.live = 0
    for index in range(m.warp_count):
        _start_warp(m, warp_at(m.warps, index))
    m.block_started = m.instructions
    m.mbarrier_count = m.spare_registers = m.acquired = 0

    place = 0
    while m.live:
        turns = 1 if m.schedule == LOCKSTEP else LONG_TURN
        if m.schedule == RANDOM:
            place, turns = _random_below(m, m.warp_count), 1 << _random_below(m, 7)
        for _ in range(m.warp_count):
            place %= m.warp_count
            w = warp_at(m.warps, m.warp_count - 1 - place if m.schedule == REVERSE else place)
            place += 1
            if w.ready:
                run_warp(m, w, turns)
                if not w.ready and m.schedule != LOCKSTEP:
                    place = 0
                break
        else:
            _report_deadlock(m)
        if m.instructions - m.block_started > m.limit:
            fail(m, 0, problems.ENDLESS, m.instructions - m.block_started, 0)

    require_loads_awaited(m)
    if m.cluster > 1:
        require_arrivals_awaited(m)
    for index in range(m.warp_count):
        enter_block(m, warp_at(m.warps, index).rank)
        abandon_copies(m, warp_at(m.warps, index))
    m.epoch += 64 * (m.instructions - m.block_started + 1)  # more than any clock can have ticked


@spliced
def run_grid(m):
    m.block_warps = block_warps(m.block_x * m.block_y * m.block_z, m.cluster)
    m.warp_count, m.block_bytes = m.cluster * m.block_warps, (m.shared_bytes + 15) // 16 * 16
    m.instructions = m.allocation = m.trace_length = 0
    fill(address_of(m.bytes_by_width), len(m.bytes_by_width), 0)
    forget_accesses(m)
    for index in range(m.warp_count):
        _place_warp(m, warp_at(m.warps, index), index)
    order, count = longs(m.order), m.grid_x * m.grid_y * m.grid_z // m.cluster
    for i in range(count):
        j = _random_below(m, i + 1)
        order[i] = order[j]
        order[j] = i
    for i in range(count):
        m.block = order[i]
        _run_block(m)
