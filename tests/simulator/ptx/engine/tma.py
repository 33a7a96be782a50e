"""Two-dimensional tensor copies between global and shared memory."""

from . import op, problems
from .addresses import (
    allocation_of,
    count_global,
    enter_block,
    in_block,
    private_host,
    require_alignment,
    shared_host,
)
from .copies import enqueue
from .global_races import touch_global
from .integer import extend
from .mbarriers import account, find_mbarrier
from .native import compiled, inlined, octets, peek, poke
from .rounding import narrow, sum_error, widen
from .shared_races import read_shared, write_shared
from .state import PHASES, TENSOR_MAP_MAGIC, fail, listed, mbarrier_at, row, tensor_map_at
from .traffic import trace

FLOAT32_CODE = 7


@inlined
def swizzled(address, span):
    return address ^ (address >> 3 & span - 16) if span else address


@compiled
def find_tensor_map(m, w, lane, address):
    require_alignment(m, lane, address, 64)
    host, space = address, address >> op.SPACE_SHIFT
    if space == op.GLOBAL:
        allocation_of(m, lane, address, 128)
    elif space == op.LOCAL:  # where a map passed by value without __grid_constant__ ends up
        fail(m, lane, problems.WRONG_SPACE, address, 0)
    else:
        host = private_host(m, w, lane, address, 128, op.READ)
    if tensor_map_at(host, 0).magic != TENSOR_MAP_MAGIC or tensor_map_at(host, 0).rank != 2:
        fail(m, lane, problems.NO_TENSOR_MAP, address, 0)
    return host


@inlined
def _move_chunk(m, w, lane, code, host, address, size):
    """16 bytes of shared memory, of which the first `size` are inside the tensor."""
    if size:
        flags = op.READ if code == op.TENSOR_LOAD else op.WRITE
        if code == op.TENSOR_ADD:
            flags = op.READ | op.WRITE | op.STRONG
        count_global(m, lane, address, size, 16, flags)
        touch_global(m, w, lane, address, size, flags)
        trace(m, address, size, flags)
    if code == op.TENSOR_LOAD:
        for i in range(16):
            octets(host)[i] = octets(address)[i] if i < size else 0
    elif code == op.TENSOR_STORE:
        for i in range(size):
            octets(address)[i] = octets(host)[i]
    else:
        for i in range(0, size, 4):
            x = widen(m, peek(address + i, 4), op.F32, op.FLUSH)
            y = widen(m, peek(host + i, 4), op.F32, op.FLUSH)
            poke(address + i, 4, narrow(x + y, sum_error(x, y), op.F32, op.NEAREST, op.FLUSH))


@compiled
def _land(m, w, lane, start, size, barrier_address):
    index = find_mbarrier(m, w, lane, barrier_address)
    barrier = mbarrier_at(m.mbarriers, index)
    write_shared(m, w, lane, start, size, PHASES + index, barrier.now, op.WRITE)
    barrier.copied_at, barrier.copied_by = barrier.now, m.pc
    account(m, lane, index, 0, -size)


@inlined
def _multicast(m, w, lane, start, size, barrier_address, ranks):
    """Passes a box that has landed here on to the same place in the other blocks."""
    if ranks >> m.cluster or not ranks >> w.rank & 1:
        fail(m, lane, problems.BAD_RANK, ranks, m.cluster)
    source = shared_host(m, lane, start, size)
    for rank in range(m.cluster):
        if rank != w.rank and ranks >> rank & 1:
            enter_block(m, rank)
            _land(m, w, lane, in_block(start, rank), size, in_block(barrier_address, rank))
            target = shared_host(m, lane, in_block(start, rank), size)
            for i in range(size):
                octets(target)[i] = octets(source)[i]
    enter_block(m, w.rank)


@compiled
def run_tensor_copy(m, w, ins, lane):
    tensor = tensor_map_at(find_tensor_map(m, w, lane, row(w, ins.b)[lane]), 0)
    start = row(w, ins.a)[lane] + ins.offset & 0xFFFFFFFF
    column = extend(listed(m, w, ins, 0)[lane], 1 << 31)
    top = extend(listed(m, w, ins, 1)[lane], 1 << 31)
    row_bytes, span = tensor.width * tensor.element, tensor.swizzle
    size = row_bytes * tensor.height
    adds_other_type = ins.op == op.TENSOR_ADD and tensor.dtype != FLOAT32_CODE
    if not tensor.plain or (span and span != row_bytes) or adds_other_type:
        fail(m, lane, problems.UNCALIBRATED_BOX, 0, 0)
    if ins.op == op.TENSOR_PREFETCH:
        inside = min(tensor.columns - column, tensor.width) * tensor.element
        if min(column, top) < 0 or column * tensor.element % 16:
            fail(m, lane, problems.BAD_COORDINATES, column, top)
        for y in range(top, min(top + tensor.height, tensor.rows) if inside > 0 else 0):
            address = tensor.address + y * tensor.pitch + column * tensor.element
            allocation_of(m, lane, address, inside)
            trace(m, address, inside, op.PREFETCH)
        return
    require_alignment(m, lane, start, 128)
    if span and start % (8 * span):
        fail(m, lane, problems.OFF_PERIOD, start, 8 * span)
    if column * tensor.element % 16 or (ins.op != op.TENSOR_LOAD and min(column, top) < 0):
        fail(m, lane, problems.BAD_COORDINATES, column, top)
    host = shared_host(m, lane, start, size) - start

    if ins.op == op.TENSOR_LOAD:
        _land(m, w, lane, start, size, row(w, ins.c)[lane] & 0xFFFFFFFF)
    else:
        read_shared(m, w, lane, start, size, w.index, w.now, op.READ | op.ASYNC_PROXY)
        enqueue(m, w, lane, op.BULK_COPIES, start, size)

    for y in range(tensor.height):
        for x in range(0, row_bytes, 16):
            offset, inside = column * tensor.element + x, 0
            if 0 <= top + y < tensor.rows and offset >= 0:
                inside = max(min(tensor.columns * tensor.element - offset, 16), 0)
            chunk = host + swizzled(start + y * row_bytes + x, span)
            address = tensor.address + (top + y) * tensor.pitch + offset
            _move_chunk(m, w, lane, ins.op, chunk, address, inside)
    if ins.flags & op.IN_CLUSTER:
        _multicast(m, w, lane, start, size, row(w, ins.c)[lane] & 0xFFFFFFFF, row(w, ins.e)[lane])
