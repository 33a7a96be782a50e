"""ldmatrix, mma.sync and wgmma, for 16-bit inputs and float32 sums."""

from . import op, problems
from .addresses import OFFSET, compute_addresses, in_block, require_alignment, shared_host
from .lanes import ballot, load_eight, store_eight
from .native import (
    address_of,
    compiled,
    inlined,
    longs,
    shorts,
    single_bits,
    single_from,
    singles,
    spliced,
)
from .rounding import widen_half
from .shared_races import WHOLE, read_shared
from .state import ROW_BYTES, WGMMAS, WHOLE_WARP, fail, get, listed, row
from .tma import swizzled
from .traffic import count_conflicts

# Float32 matrices in Machine.scratch: A is 16 x 16, B and D are 16 x n.
A_AT, B_AT, D_AT, SCRATCH_BYTES = 0, 1024, 1024 + 16384, 1024 + 2 * 16384


@compiled
def _load_matrices(m, w, ins):
    compute_addresses(w, ins, m.addresses)
    for lane in range(32):
        address = m.addresses[lane] & OFFSET
        require_alignment(m, lane, address, 16)
        m.sources[lane] = shared_host(m, lane, address, 16)
        read_shared(m, w, WHOLE, address, 16, w.index, w.now, op.READ)
    count_conflicts(m, address_of(m.addresses), WHOLE_WARP, 16)
    for i in range(4):
        register = listed(m, w, ins, i)
        for lane in range(32):
            g, t = lane >> 2, 2 * (lane & 3)
            if ins.flags & op.TRANSPOSE_A:
                low, high = m.sources[8 * i + t] + 2 * g, m.sources[8 * i + t + 1] + 2 * g
            else:
                low = m.sources[8 * i + g] + 2 * t
                high = low + 2
            register[lane] = shorts(low)[0] | shorts(high)[0] << 16


@compiled
def _multiply_accumulate(m, w, ins, n, addends, keeps_addends):
    """Listed registers 0.. get A B plus those from `addends`, in the accumulator layout."""
    a, b, d = singles(m.scratch + A_AT), m.scratch + B_AT, m.scratch + D_AT
    for column in range(0, n, 8):
        for y in range(16):
            total = a[16 * y] * load_eight(b + 4 * column)
            for k in range(1, 16):
                total = total + a[16 * y + k] * load_eight(b + 4 * (k * n + column))
            store_eight(d + 4 * (y * n + column), total)
    for j in range(n // 2):
        corner = d + 4 * (8 * (j >> 1 & 1) * n + 8 * (j >> 2) + (j & 1))
        source, target = listed(m, w, ins, addends + j), listed(m, w, ins, j)
        for lane in range(32):
            value = singles(corner)[(lane >> 2) * n + 2 * (lane & 3)]
            target[lane] = single_bits(
                value + single_from(source[lane]) if keeps_addends else value
            )


@compiled
def _mma(m, w, ins):
    """The list holds the registers of D, A, B and C."""
    a, b = singles(m.scratch + A_AT), singles(m.scratch + B_AT)
    for i in range(6):
        register = listed(m, w, ins, 4 + i)
        for lane in range(32):
            g, t = lane >> 2, 2 * (lane & 3)
            low = widen_half(m, register[lane], ins.format)
            high = widen_half(m, register[lane] >> 16, ins.format)
            if i < 4:
                place = 16 * (g + 8 * (i & 1)) + t + 8 * (i >> 1)
                a[place], a[place + 1] = low, high
            else:
                place = 8 * (t + 8 * (i & 1)) + g
                b[place], b[place + 8] = low, high
    _multiply_accumulate(m, w, ins, 8, 10, 1)


@compiled
def _fetch_operand(m, w, ins, descriptor, first, extent, mn_major, target, mn_step, k_step):
    """Widens elements [first + mn, k] of a shared operand into `target`, 16 bytes at a time."""
    start, leading = (descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4
    stride, mode = (descriptor >> 32 & 0x3FFF) << 4, descriptor >> 62 & 3
    if mode == 0 or descriptor >> 49 & 7:
        fail(m, 0, problems.UNCALIBRATED_DESCRIPTOR, descriptor, 0)
    span = 256 >> mode
    if start & 8 * span - 1 > (0 if mn_major else span - 32):
        fail(m, 0, problems.OFF_PERIOD, start, 8 * span)
    for chunk in range(2 * extent):
        if mn_major:
            mn, k, step = 8 * (chunk >> 4), chunk & 15, mn_step
            across = 2 * (first + mn)
            offset = (across & span - 1) + (across >> 8 - mode) * leading
            offset += (k & 7) * span + (k >> 3) * stride
        else:
            mn, k, step = chunk >> 1, 8 * (chunk & 1), k_step
            offset = 2 * k + (mn & 7) * span + (first + mn >> 3) * stride
        address = in_block(swizzled(start + offset, span), w.rank)
        values = shorts(shared_host(m, 0, address, 16))
        read_shared(m, w, WHOLE, address, 16, WGMMAS + w.index, w.wgmma_groups + 1, op.ASYNC_PROXY)
        for i in range(8):
            singles(target)[mn * mn_step + k * k_step + i * step] = widen_half(
                m, values[i], ins.format
            )


@inlined
def _accumulator(w, operand):
    """The group that last wrote a register, and the fences executed before its last other use."""
    return longs(w.accumulators + operand // (ROW_BYTES // 16))


@compiled
def watch_accumulators(m, w, ins):
    if ins.op == op.MOVE and ins.a >= 0:
        # ptxas gives both ends of such a move one register, so it only renames.
        source, target = _accumulator(w, ins.a), _accumulator(w, ins.d)
        target[0], target[1] = source[0], source[1]
        return
    for i in range(ins.watch_count):
        state = _accumulator(w, longs(m.lists)[ins.watch + i])
        if state[0] > w.clock[WGMMAS + w.index]:
            fail(m, 0, problems.ACCUMULATOR_IN_FLIGHT, 0, 0)
        state[1] = w.wgmma_fences


@inlined
def _uniform(m, w, operand):
    value = row(w, operand)[0]
    if ballot(get(w, operand) == value) != WHOLE_WARP:
        fail(m, 0, problems.NOT_UNIFORM, 0, 0)
    return value


@compiled
def _wgmma(m, w, ins):
    """Each warp computes its 16 rows at once; the race detectors guard them until the wait."""
    for j in range(ins.count):
        state = _accumulator(w, longs(m.lists)[ins.list + j])
        if state[1] == w.wgmma_fences:
            fail(m, 0, problems.NO_WGMMA_FENCE, 0, 0)
        state[0] = w.wgmma_groups + 1
    a, b, n, top = _uniform(m, w, ins.a), _uniform(m, w, ins.b), 2 * ins.count, 16 * (w.index & 3)
    _fetch_operand(m, w, ins, a, top, 16, ins.flags & op.TRANSPOSE_A, m.scratch + A_AT, 16, 1)
    _fetch_operand(m, w, ins, b, 0, n, ins.flags & op.TRANSPOSE_B, m.scratch + B_AT, 1, n)
    _multiply_accumulate(m, w, ins, n, 0, _uniform(m, w, ins.c))


@spliced
def run_matrix(m, w, ins, mask):
    code = ins.op
    if mask != WHOLE_WARP:
        fail(m, 0, problems.PARTIAL_WARP, mask, 0)
    if code >= op.WGMMA and 32 * ((w.place | 3) + 1) > m.block_x * m.block_y * m.block_z:
        fail(m, 0, problems.PARTIAL_WARPGROUP, 0, 0)
    if code == op.MMA:
        _mma(m, w, ins)
    elif code == op.WGMMA:
        _wgmma(m, w, ins)
    elif code == op.WGMMA_FENCE:
        w.wgmma_fences += 1
    elif code == op.WGMMA_COMMIT:
        w.wgmma_groups += 1
    elif code == op.WGMMA_WAIT:
        w.clock[WGMMAS + w.index] = max(w.clock[WGMMAS + w.index], w.wgmma_groups - ins.count)
    else:
        _load_matrices(m, w, ins)
