"""Pairs of blocks that run together: their barrier, and their reach into each other's memory.

A cluster runs as one large block, with each block's warps and shared memory after the other's. As
on the hardware, a shared address holds its block's rank.
"""

from . import op, problems
from .addresses import enter_block
from .clocks import join, release
from .lanes import each, store_masked
from .mbarriers import wake_pollers
from .native import address_of, compiled, fill, inlined
from .state import CLOCK_LENGTH, CLUSTER_BARRIER, WARPS, barrier_at, fail, warp_at


@compiled
def complete_cluster_barrier(m):
    """The record after the barrier's own holds what its last phase released."""
    barrier = barrier_at(m.barriers, CLUSTER_BARRIER)
    if barrier.arrived and not m.live & ~barrier.arrived:
        join(barrier_at(m.barriers, CLUSTER_BARRIER + 1).clock, barrier.clock)
        barrier.arrived = 0
        wake_pollers(m)


@inlined
def reset_cluster_barrier(m):
    for index in range(CLUSTER_BARRIER, CLUSTER_BARRIER + 2):
        fill(address_of(barrier_at(m.barriers, index).clock), CLOCK_LENGTH, 0)
    barrier_at(m.barriers, CLUSTER_BARRIER).arrived = 0


@compiled
def run_cluster_barrier(m, w, ins, mask):
    barrier = barrier_at(m.barriers, CLUSTER_BARRIER)
    has_arrived = barrier.arrived >> w.index & 1
    if ins.op == op.CLUSTER_ARRIVE:
        if has_arrived:
            fail(m, 0, problems.ARRIVED_TWICE, CLUSTER_BARRIER, 0)
        if ins.flags & op.RELAXED:
            barrier.clock[WARPS + w.index] = max(barrier.clock[WARPS + w.index], w.inits_fenced)
        else:
            release(w, barrier.clock)
        barrier.arrived |= 1 << w.index
        complete_cluster_barrier(m)
    elif has_arrived:
        store_masked(address_of(w.pc), mask, each(m.pc))
        w.ready &= ~mask
        w.polling |= mask
    else:
        join(w.clock, barrier_at(m.barriers, CLUSTER_BARRIER + 1).clock)


@compiled
def require_arrivals_awaited(m):
    """A block's memory goes with it, so it must know of the other's last arrival before it ends."""
    for index in range(m.warp_count):
        w, seen = warp_at(m.warps, index), 0
        for other in range(m.warp_count):
            if warp_at(m.warps, other).rank != w.rank:
                seen = max(seen, warp_at(m.warps, other).clock[WARPS + index])
        if w.reached_at > seen:
            enter_block(m, w.rank)
            m.warp, m.pc = index, w.reached_by
            fail(m, 0, problems.BLOCK_GONE, 0, 0)
