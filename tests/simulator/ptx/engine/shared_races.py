"""Finds races in shared memory from shadow state, so the schedule does not matter.

A cell shadows one granule, which is as wide as the kernel's narrowest write. It holds the last
write and says who has read or atomically updated it since; `shared_reads` says when they did.
Times only grow, so what earlier blocks left behind never conflicts and needs no clearing.
"""

from . import op, problems
from .native import compiled, inlined, longs, lowest_bit
from .state import PHASES, PROXY_FENCED, WGMMAS, fail, shared_cell_at

PC_BITS = 20
UPDATERS = 64  # the first 64 readers are the warps and their wgmma groups, as in a clock
WHOLE = -2  # in place of a lane: the warp reads as one, so no lane's own write is exempt


@inlined
def _granules(m, offset, size):
    return range(offset >> m.granule_shift, (offset + size - 1 >> m.granule_shift) + 1)


@inlined
def _last_read(m, reader, granule):
    granules = (m.cluster * m.block_bytes >> m.granule_shift) + 1
    return longs(m.shared_reads + 8 * (reader * granules + granule))


@inlined
def _check_write(m, w, lane, cell, offset):
    if cell.copying:
        fail(m, lane, problems.DURING_COPY, offset, cell.pc + 0)
    if cell.written_at > w.clock[cell.agent] and (lane < 0 or cell.thread != 32 * w.index + lane):
        problem = problems.DURING_COPY if cell.agent >= PHASES else problems.AFTER_WRITE
        fail(m, lane, problem, offset, cell.pc + 0)


@compiled
def _check_others(m, w, lane, granule, agents, first):
    agents &= ~(1 << w.index)
    while agents:
        agent = lowest_bit(agents)
        agents &= agents - 1
        stamp = _last_read(m, first + agent, granule)[0]
        if stamp >> PC_BITS > w.clock[agent]:
            problem = problems.DURING_READ if agent >= WGMMAS else problems.AFTER_READ
            problem = problems.AFTER_WRITE if first else problem
            fail(m, lane, problem, granule << m.granule_shift, stamp & (1 << PC_BITS) - 1)


@compiled
def read_shared(m, w, lane, address, size, reader, time, flags):
    offset = address - m.window
    for granule in _granules(m, offset, size):
        cell = shared_cell_at(m.shared_cells, granule)
        _check_write(m, w, lane, cell, offset)
        if cell.updaters:
            _check_others(m, w, lane, granule, cell.updaters, UPDATERS)
        by_thread = flags & op.ASYNC_PROXY and cell.agent < PHASES
        if by_thread and cell.written_at > w.clock[PROXY_FENCED + cell.agent]:
            fail(m, lane, problems.NO_PROXY_FENCE, offset, cell.pc + 0)
        cell.readers |= 1 << reader
        _last_read(m, reader, granule)[0] = time << PC_BITS | m.pc


@compiled
def write_shared(m, w, lane, address, size, agent, time, flags):
    offset = address - m.window
    for granule in _granules(m, offset, size):
        cell = shared_cell_at(m.shared_cells, granule)
        # Threads may store the same value together.
        if not flags & op.UNCHANGED or cell.copying or cell.agent >= PHASES:
            _check_write(m, w, lane, cell, offset)
        if cell.lent:
            fail(m, lane, problems.DURING_READ, offset, cell.lent_to + 0)
        if cell.readers:
            _check_others(m, w, lane, granule, cell.readers, 0)
        if flags & op.READ:
            cell.updaters |= 1 << w.index
            _last_read(m, UPDATERS + w.index, granule)[0] = time << PC_BITS | m.pc
            continue
        if cell.updaters:
            _check_others(m, w, lane, granule, cell.updaters, UPDATERS)
        cell.readers = cell.updaters = 0
        cell.written_at, cell.agent, cell.pc = time, agent, m.pc
        cell.thread = 32 * w.index + lane if agent < PHASES else -1


@compiled
def begin_copy(m, copy):
    """Until its wait, a cp.async owns its target and a bulk store borrows its source."""
    for granule in _granules(m, copy.address - m.window, copy.size):
        cell = shared_cell_at(m.shared_cells, granule)
        if copy.kind == op.PLAIN_COPIES:
            cell.copying = 1
        else:
            cell.lent += 1
            cell.lent_to = copy.pc


@compiled
def end_copy(m, w, copy):
    for granule in _granules(m, copy.address - m.window, copy.size):
        cell = shared_cell_at(m.shared_cells, granule)
        if copy.kind == op.PLAIN_COPIES:
            cell.copying, cell.written_at = 0, w.now
        else:
            cell.lent -= 1
            cell.readers |= 1 << w.index
            _last_read(m, w.index, granule)[0] = w.now << PC_BITS | copy.pc
