"""Instructions that the lanes of a warp execute together."""

from . import op, problems
from .barriers import run_barrier, set_registers
from .clocks import synchronise_lanes
from .clusters import run_cluster_barrier
from .lanes import ballot, each, load_lanes, store_masked
from .memory import combine
from .native import address_of, compiled, inlined, lowest_bit
from .state import POISON, WHOLE_WARP, fail, get, instruction_at, listed, put, put_all, row


@compiled
def gather(m, w, ins, mask):
    """The lanes that execute this now: all its live members, or none while some are on their way.

    Operand `e` is the member mask. `mask` has already been moved on to the next instruction.
    """
    if mask == WHOLE_WARP and ballot(get(w, ins.e) == WHOLE_WARP) == WHOLE_WARP:
        return mask
    needed = 0
    for lane in range(32):
        if mask >> lane & 1:
            members = row(w, ins.e)[lane]
            if not members >> lane & 1:
                fail(m, lane, problems.NOT_A_MEMBER, members, 0)
            needed |= members & w.alive
    present = mask
    for lane in range(32):
        if (w.gathering & needed) >> lane & 1:
            other = instruction_at(m.code, w.pc[lane])
            elsewhere = ins.flags & other.flags & op.ANY_PLACE and other.op == ins.op
            if w.pc[lane] == m.pc or elsewhere:
                present |= 1 << lane
    if needed != present:
        store_masked(address_of(w.pc), mask, each(m.pc))
        w.ready &= ~mask
        w.gathering |= mask
        return 0
    store_masked(address_of(w.pc), present & ~mask, load_lanes(address_of(w.pc)) + 1)
    w.ready |= present
    w.gathering &= ~present
    return present


@inlined
def _shuffle(m, w, ins, mask):
    for lane in range(32):
        if not mask >> lane & 1:
            continue
        b, c = row(w, ins.b)[lane] & 31, row(w, ins.c)[lane]
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if ins.mode == op.SHUFFLE_UP:
            source = lane - b
        elif ins.mode == op.SHUFFLE_DOWN:
            source = lane + b
        elif ins.mode == op.SHUFFLE_XOR:
            source = lane ^ b
        else:
            source = lane & segment | b & ~segment
        in_range = source >= bound if ins.mode == op.SHUFFLE_UP else source <= bound
        source = source if in_range else lane
        is_member = (mask & row(w, ins.e)[lane]) >> source & 1
        m.values[lane] = row(w, ins.a)[source] if is_member else POISON
        listed(m, w, ins, 0)[lane] = int(in_range)


@inlined
def _poll(m, w, ins, mask):
    """vote, match and redux: each lane gets a summary of its own members."""
    votes = ballot(get(w, ins.a))
    for lane in range(32):
        if not mask >> lane & 1:
            continue
        members = row(w, ins.e)[lane] & mask
        result = votes & members
        if ins.op == op.MATCH:
            result = ballot(get(w, ins.a) == row(w, ins.a)[lane]) & members
        elif ins.op == op.REDUCE:
            result = row(w, ins.a)[lane]
            for other in range(32):
                if members >> other & 1 and other != lane:
                    result = combine(m, ins, result, row(w, ins.a)[other], 0, 0)
        elif ins.mode == op.ALL:
            result = int(result == members)
        elif ins.mode == op.ANY:
            result = int(result != 0)
        elif ins.mode == op.UNIFORM:
            result = int(result == 0 or result == members)
        m.values[lane] = result


@compiled
def run_collective(m, w, ins, mask):
    code = ins.op
    if code == op.WARP_SYNC:
        synchronise_lanes(w)
    elif code == op.SET_REGISTERS:
        set_registers(m, w, ins, mask)
    elif code >= op.CLUSTER_ARRIVE:
        run_cluster_barrier(m, w, ins, mask)
    elif code >= op.BARRIER_SYNC:
        run_barrier(m, w, ins, mask)
    elif code == op.ELECT:
        for lane in range(32):
            if mask >> lane & 1:
                listed(m, w, ins, 0)[lane] = int(lane == lowest_bit(mask))
        put_all(w, ins, mask, lowest_bit(mask))
    else:
        if code == op.SHUFFLE:
            _shuffle(m, w, ins, mask)
        else:
            _poll(m, w, ins, mask)
        put(w, ins, mask, load_lanes(address_of(m.values)))
