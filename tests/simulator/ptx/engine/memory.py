"""Loads, stores and atomics."""

from . import op, problems
from .addresses import (
    OFFSET,
    compute_addresses,
    count_global,
    private_host,
    require_alignment,
    shared_host,
)
from .clocks import fence
from .global_races import publish, touch_global
from .integer import extend, low_bits, ordered
from .native import address_of, compiled, inlined, peek, poke
from .rounding import narrow, sum_error, widen
from .shared_races import read_shared, write_shared
from .state import DEVICE_FENCED, fail, listed, row
from .traffic import count_conflicts, count_sectors


@compiled
def combine(m, ins, old, b, c, flags):
    how = ins.mode
    if how == op.BY_ADD:
        return old + b
    if how == op.BY_FLOAT_ADD:
        x, y = widen(m, old, ins.format, flags), widen(m, b, ins.format, flags)
        return narrow(x + y, sum_error(x, y), ins.format, op.NEAREST, flags)
    if how == op.BY_MIN or how == op.BY_MAX:
        return old if (ordered(old, ins.sign) < ordered(b, ins.sign)) == (how == op.BY_MIN) else b
    if how == op.BY_AND:
        return old & b
    if how == op.BY_OR:
        return old | b
    if how == op.BY_XOR:
        return old ^ b
    if how == op.BY_INCREMENT:
        return 0 if old >= b else old + 1
    if how == op.BY_DECREMENT:
        return b if old == 0 or old > b else old - 1
    if how == op.BY_EXCHANGE:
        return b
    return c if old == b else old


@inlined
def _transfer(m, w, ins, lane, host, space):
    """Moves one lane's data, and returns UNCHANGED for a store of what was there."""
    size = ins.bits >> 3
    if ins.op == op.LOAD:
        for i in range(ins.count):
            listed(m, w, ins, i)[lane] = extend(peek(host + i * size, size), ins.sign) & ins.keep
        return 0
    if ins.op == op.STORE:
        changes = 0
        for i in range(ins.count):
            value = listed(m, w, ins, i)[lane]
            changes |= value ^ peek(host + i * size, size)
            poke(host + i * size, size, value)
        return 0 if changes & low_bits(ins.bits) else op.UNCHANGED
    old = peek(host, size)
    flush = op.FLUSH if ins.format == op.F32 and space == op.GLOBAL else 0
    poke(host, size, combine(m, ins, old, row(w, ins.b)[lane], row(w, ins.c)[lane], flush))
    row(w, ins.d)[lane] = old
    return 0


@compiled
def run_access(m, w, ins, mask):
    width = ins.count * ins.bits >> 3
    compute_addresses(w, ins, m.addresses)
    if ins.flags & op.RELEASE:
        fence(w, DEVICE_FENCED)
    in_global = in_shared = 0
    for lane in range(32):
        if not mask >> lane & 1:
            continue
        address = m.addresses[lane]
        space = address >> op.SPACE_SHIFT
        if ins.space == op.GLOBAL and space != op.GLOBAL and space != op.VARIABLES:
            fail(m, lane, problems.WRONG_SPACE, address, 0)
        require_alignment(m, lane, address, width)
        if space == op.GLOBAL:
            count_global(m, lane, address, width, width, ins.flags)
            host = address
        elif space == op.SHARED:
            host = shared_host(m, lane, address & OFFSET, width)
        else:
            host = private_host(m, w, lane, address, width, ins.flags)
        flags = ins.flags | _transfer(m, w, ins, lane, host, space)
        if space == op.GLOBAL:
            in_global |= 1 << lane
            touch_global(m, w, lane, address, width, flags)
        elif space == op.SHARED:
            in_shared |= 1 << lane
            if flags & op.WRITE:
                write_shared(m, w, lane, address & OFFSET, width, w.index, w.now, flags)
            else:
                read_shared(m, w, lane, address & OFFSET, width, w.index, w.now, flags)
    if in_global:
        count_sectors(m, address_of(m.addresses), in_global, width, ins.flags)
    if in_shared:
        count_conflicts(m, address_of(m.addresses), in_shared, width)
    elif ins.op == op.ATOMIC and ins.mode != op.BY_FLOAT_ADD:
        publish(m, w)
        m.acquired = 1
    elif ins.flags & op.RELEASE:
        publish(m, w)
