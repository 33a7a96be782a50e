"""The sixteen barriers of a block, and setmaxnreg, which also makes warps wait for each other."""

from . import op, problems
from .clocks import join, release
from .lanes import ballot, each, store_masked
from .mbarriers import wake_pollers
from .native import address_of, compiled, count_ones, fill, lowest_bit
from .state import CLOCK_LENGTH, barrier_at, fail, get, instruction_at, put_all, row, warp_at


@compiled
def complete_if_full(m, barrier):
    """A barrier with no thread count waits for the warps that have not exited."""
    if not barrier.arrived:
        return
    first = lowest_bit(barrier.arrived) // m.block_warps * m.block_warps
    live = count_ones(m.live >> first & (1 << m.block_warps) - 1)
    if 32 * count_ones(barrier.arrived) < (barrier.expected or 32 * live):
        return
    for index in range(m.warp_count):
        if not barrier.waiting >> index & 1:
            continue
        w = warp_at(m.warps, index)
        join(w.clock, barrier.clock)
        ins = instruction_at(m.code, w.pc[lowest_bit(w.at_barrier)] - 1)
        if ins.op == op.BARRIER_REDUCE:
            result = barrier.votes
            if ins.mode != op.POPULATION:
                result = int(result == barrier.voters if ins.mode == op.ALL else result > 0)
            put_all(w, ins, w.at_barrier, result)
        w.ready |= w.at_barrier
        w.at_barrier = 0
    barrier.arrived = barrier.waiting = 0


@compiled
def run_barrier(m, w, ins, mask):
    lane = lowest_bit(mask)
    name, expected = row(w, ins.a)[lane], row(w, ins.b)[lane]
    if ballot((get(w, ins.a) == name) & (get(w, ins.b) == expected)) & mask != mask:
        fail(m, lane, problems.NOT_UNIFORM, 0, 0)
    if name > 15 or expected % 32:
        fail(m, lane, problems.BAD_BARRIER, name, expected)
    barrier = barrier_at(m.barriers, 16 * w.rank + name)
    everyone = (m.block_x * m.block_y * m.block_z + 31) // 32 * 32
    if not barrier.arrived:
        barrier.expected, barrier.votes, barrier.voters = expected, 0, 0
        fill(address_of(barrier.clock), CLOCK_LENGTH, 0)
    elif (expected or everyone) != (barrier.expected or everyone):
        fail(m, lane, problems.BARRIER_MISMATCH, expected or everyone, barrier.expected or everyone)
    elif barrier.arrived >> w.index & 1:
        fail(m, lane, problems.ARRIVED_TWICE, name, 0)
    release(w, barrier.clock)
    barrier.arrived |= 1 << w.index
    barrier.votes += count_ones(ballot(get(w, ins.c)) & mask)
    barrier.voters += count_ones(mask)
    if ins.op != op.BARRIER_ARRIVE:
        barrier.waiting |= 1 << w.index
        w.ready &= ~mask
        w.at_barrier = mask
    complete_if_full(m, barrier)


@compiled
def set_registers(m, w, ins, mask):
    """A warp that wants more registers waits until others have given them up."""
    wanted = ins.count - w.register_budget
    if wanted > m.spare_registers:
        store_masked(address_of(w.pc), mask, each(m.pc))
        w.ready &= ~mask
        w.polling |= mask
        return
    m.spare_registers -= wanted
    w.register_budget = ins.count
    wake_pollers(m)
