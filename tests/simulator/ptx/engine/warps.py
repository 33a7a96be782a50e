"""Runs one warp. Each lane has its own program counter; those that lag furthest go first."""

from . import op, problems
from .addresses import enter_block
from .barriers import complete_if_full
from .clocks import fence
from .clusters import complete_cluster_barrier
from .collectives import gather, run_collective
from .copies import commit_copies, run_copy, wait_for_copies
from .exact import run_exact
from .integer import run_bitwise, run_integer
from .lanes import ballot, each, load_lanes, store_masked
from .matrix import run_matrix, watch_accumulators
from .mbarriers import run_mbarrier
from .memory import run_access
from .native import address_of, compiled, inlined, longs, lowest_bit, spliced
from .single import run_single
from .state import (
    ABSENT,
    DEVICE_FENCED,
    PROXY_FENCED,
    barrier_at,
    fail,
    get,
    instruction_at,
    put_all,
    row,
)
from .tma import find_tensor_map, run_tensor_copy

NO_RANK = 1 << 62


@compiled
def _move_to(w, mask, pc):
    store_masked(address_of(w.pc), mask, each(pc))


@inlined
def _laggards(m, w):
    """The ready lanes at the lowest rank, and the rank at which they catch up with others."""
    left, lanes, lowest, following = w.ready, 0, NO_RANK, NO_RANK
    while left:
        pc = w.pc[lowest_bit(left)]
        group = ballot(load_lanes(address_of(w.pc)) == pc) & left
        left &= ~group
        rank = instruction_at(m.code, pc).rank
        following = min(following, max(rank, lowest))
        if rank < lowest:
            lanes, lowest = group, rank
    return lanes, following


@inlined
def _exit(m, w, mask):
    w.alive &= ~mask
    w.ready = w.ready & ~mask | w.gathering  # they may have been waiting for these lanes
    w.gathering = 0
    if not w.alive:
        m.live &= ~(1 << w.index)
        for name in range(16):
            complete_if_full(m, barrier_at(m.barriers, 16 * w.rank + name))
        complete_cluster_barrier(m)


@inlined
def _run_branch(m, w, ins, mask):
    if ins.op == op.BRANCH:
        _move_to(w, mask, ins.offset)
    elif ins.op == op.EXIT:
        _exit(m, w, mask)
    elif ins.op == op.TRAP:
        fail(m, lowest_bit(mask), problems.TRAPPED, 0, 0)
    else:
        for lane in range(32):
            if mask >> lane & 1:
                index = row(w, ins.a)[lane]
                if index >= ins.count:
                    fail(m, lane, problems.BAD_TARGET, index, ins.count)
                w.pc[lane] = longs(m.lists)[ins.list + index]


@spliced
def _run_memory(m, w, ins, mask):
    code = ins.op
    if code <= op.ATOMIC:
        run_access(m, w, ins, mask)
    elif code == op.COPY:
        run_copy(m, w, ins, mask)
    elif code == op.COMMIT_COPIES:
        commit_copies(w, ins.mode, mask)
    elif code == op.WAIT_COPIES:
        wait_for_copies(m, w, ins.mode, mask, ins.count)
    elif code != op.NOTHING:
        for lane in range(32):
            if not mask >> lane & 1:
                continue
            if code == op.CHECK_TENSOR_MAP:
                find_tensor_map(m, w, lane, row(w, ins.b)[lane])
            else:
                run_tensor_copy(m, w, ins, lane)


@spliced
def _run_control(m, w, ins, mask):
    family = ins.op // op.FAMILY
    if family == op.BRANCHING:
        _run_branch(m, w, ins, mask)
    elif family != op.ORDERING:
        mask = gather(m, w, ins, mask)
        if mask and family == op.MATRIX:
            run_matrix(m, w, ins, mask)
        elif mask:
            run_collective(m, w, ins, mask)
    elif ins.op == op.ACTIVE_MASK:
        put_all(w, ins, mask, mask)
    elif ins.op == op.FENCE:
        fence(w, DEVICE_FENCED)
    elif ins.op == op.PROXY_FENCE:
        fence(w, PROXY_FENCED)
    elif ins.op == op.INIT_FENCE:
        w.inits_fenced = w.now
        w.now += 1
    elif ins.op != op.SLEEP:
        run_mbarrier(m, w, ins, mask)


@spliced
def run_warp(m, w, turns):
    """Until no lane is ready or `turns` is spent. Arithmetic, which no one else sees, is free."""
    m.warp = w.index
    enter_block(m, w.rank)
    while w.ready and turns > 0:
        active, following = _laggards(m, w)
        pc = w.pc[lowest_bit(active)]
        while True:
            ins = instruction_at(m.code, pc)
            if ins.rank >= following or turns <= 0:
                _move_to(w, active, pc)
                break
            m.pc = pc
            m.instructions += ins.counted
            pc += 1
            mask = active
            if ins.guard != ABSENT:
                mask &= ballot(get(w, ins.guard)) ^ ins.guard_flip
                if not mask:
                    continue
            if ins.watch_count:
                watch_accumulators(m, w, ins)
            family = ins.op // op.FAMILY
            if family == op.INTEGER:
                run_integer(m, w, ins, mask)
            elif family == op.SINGLE:
                run_single(w, ins, mask)
            elif family == op.BITWISE:
                run_bitwise(m, w, ins, mask)
            elif family == op.EXACT:
                run_exact(m, w, ins, mask)
            elif family == op.MEMORY:
                _run_memory(m, w, ins, mask)
                turns -= 1
            elif ins.op == op.BRANCH and mask == active:
                turns -= ins.offset < pc
                pc = ins.offset
            else:
                _move_to(w, active, pc)
                _run_control(m, w, ins, mask)
                turns = 0 if ins.op == op.SLEEP else turns - 1
                break
