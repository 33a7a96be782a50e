"""Turns device addresses into host addresses, and refuses those that a kernel may not touch."""

from . import op, problems
from .lanes import store_lanes
from .native import address_of, compiled, inlined
from .state import RANK_SHIFT, SHARED_START, allocation_at, fail, get

OFFSET = (1 << op.SPACE_SHIFT) - 1


@inlined
def compute_addresses(w, ins, target):
    """Generic addresses of `[a + offset]` for all lanes."""
    addresses = get(w, ins.a) + ins.offset
    if ins.space != op.GLOBAL and ins.space != op.GENERIC:
        addresses = addresses & 0xFFFFFFFF | ins.space << op.SPACE_SHIFT
    store_lanes(address_of(target), addresses)


@inlined
def require_alignment(m, lane, address, alignment):
    if address & alignment - 1:
        fail(m, lane, problems.MISALIGNED, address & OFFSET, alignment)


@compiled
def _find_allocation(m, lane, address, size):
    low, high = 0, m.allocation_count
    while low < high:
        middle = (low + high) // 2
        if allocation_at(m.allocations, middle).end <= address:
            low = middle + 1
        else:
            high = middle
    found = allocation_at(m.allocations, low)  # the table ends with an empty range
    if not found.start <= address <= found.end - size:
        fail(m, lane, problems.OUTSIDE_GLOBAL, address, size)
    m.allocation = low


@inlined
def allocation_of(m, lane, address, size):
    recent = allocation_at(m.allocations, m.allocation)
    if not recent.start <= address <= recent.end - size:
        _find_allocation(m, lane, address, size)
    return allocation_at(m.allocations, m.allocation)


@inlined
def count_global(m, lane, address, size, width, flags):
    allocation = allocation_of(m, lane, address, size)
    if flags & op.READ:
        allocation.read += size
        m.bytes_by_width[width] += size
    if flags & op.WRITE:
        allocation.written += size
        m.bytes_by_width[width] += size


@inlined
def enter_block(m, rank):
    """From now on, only this block's shared addresses are valid."""
    m.rank, m.window = rank, SHARED_START + (rank << RANK_SHIFT) - rank * m.block_bytes


@inlined
def in_block(address, rank):
    return address & (1 << RANK_SHIFT) - 1 | rank << RANK_SHIFT


@inlined
def shared_host(m, lane, address, size):
    offset = address - SHARED_START - (m.rank << RANK_SHIFT)
    if not 0 <= offset <= m.shared_bytes - size:
        fail(m, lane, problems.OUTSIDE_SHARED, offset, m.shared_bytes)
    return m.shared + address - m.window


@compiled
def private_host(m, w, lane, address, size, flags):
    """For the spaces that need no race detection."""
    space, offset = address >> op.SPACE_SHIFT, address & OFFSET
    if space == op.LOCAL:
        start, length, problem = (
            w.local + lane * m.local_bytes,
            m.local_bytes,
            problems.OUTSIDE_LOCAL,
        )
    elif space == op.PARAMETERS and not flags & op.WRITE:
        start, length, problem = m.parameters, m.parameter_bytes, problems.OUTSIDE_PARAMETERS
    elif space == op.VARIABLES or (space == op.CONSTANTS and not flags & op.WRITE):
        start, length, problem = m.variables, m.variable_bytes, problems.OUTSIDE_VARIABLES
    else:
        start = length = problem = 0
        fail(m, lane, problems.WRONG_SPACE, address, 0)
    if offset > length - size:
        fail(m, lane, problem, offset, length)
    return start + offset
