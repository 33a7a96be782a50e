"""The records that hold a launch, and access to registers."""

import numpy as np

from .lanes import load_lanes, store_lanes, store_masked
from .native import compiled, inlined, longs, table_of

WHOLE_WARP = 0xFFFFFFFF
ROW_BYTES = 32 * 8  # a register: one zero-extended int64 for each lane
ABSENT = 1  # an operand that is not there; real ones are multiples of ROW_BYTES
POISON = 0x7FF77FF77FF77FF7  # NaN in every float format, and far out of range as an index
SHARED_START = 1024  # as on the hardware, which keeps the first kilobyte for itself
RANK_SHIFT = 24  # where a shared address holds its block's rank in the cluster
MAX_CLUSTER = 2
CLUSTER_BARRIER = 16 * MAX_CLUSTER  # it follows each block's sixteen
MAX_MBARRIERS = 64
MAX_ACCESSES = 1 << 22  # in a trace
MAX_COPIES = 1 << 14  # in flight for one warp
SCHEDULES = ("lockstep", "forward", "reverse", "random")
LOCKSTEP, FORWARD, REVERSE, RANDOM = range(4)

# The first registers of every warp.
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%dynamic_smem_size", "%cluster_ctarank"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
)

# A vector clock says how far each agent is known to have got. These are its sections: the warps;
# their wgmma groups; their writes that a proxy fence, or a device fence, covers; mbarrier phases.
WARPS, WGMMAS, PROXY_FENCED, DEVICE_FENCED, PHASES = range(0, 160, 32)
CLOCK_LENGTH = PHASES + MAX_MBARRIERS


def _record(names, **arrays):
    scalars = [(name, np.int64) for name in names.split()]
    return np.dtype(scalars + [(name, np.int64, (n,)) for name, n in arrays.items()], align=True)


# Operands are byte offsets into the warp's registers or, if negative, into the constants.
INSTRUCTION = _record(
    "op rank guard guard_flip "
    "counted "  # 0 for the further steps of a PTX instruction that is lowered to several
    "d keep a b c e "  # the destination, the mask of its bits, and the sources
    "bits sign "  # the type's width, and its sign bit if it is signed
    "mode flags format source_format space offset "
    "list count "  # further operands, in Machine.lists
    "watch watch_count"  # the wgmma accumulators among the operands, likewise
)
WARP = _record(
    "index rank place "  # in the cluster, of its block, and in its block
    "registers constants local "
    "inits_fenced reached_at reached_by "  # its last fence.mbarrier_init, and remote arrival
    "alive ready gathering polling at_barrier "  # lane masks; the last three are ways to wait
    "now "  # the time of its accesses; clock[index] is what all of its lanes know of that
    "copies copy_count wgmma_groups wgmma_fences accumulators register_budget",
    pc=32,
    groups=64,  # copy groups committed, by kind and lane
    clock=CLOCK_LENGTH,
)
BARRIER = _record("arrived waiting expected votes voters", clock=CLOCK_LENGTH)
MBARRIER = _record(
    "address count pending bytes phase now copied_at copied_by",
    gathered=CLOCK_LENGTH,
    released=CLOCK_LENGTH,
)
COPY = _record("kind lane group address size pc")
TRAFFIC = _record("global_requests sectors ideal_sectors shared_requests bank_conflicts")
ALLOCATION = _record("start end read written")
ACCESS = _record("address size flags")
PAGE = _record("number generation shift cells")
GLOBAL_CELL = _record("writer reader earlier_reader")
SHARED_CELL = np.dtype(
    [(name, np.int64) for name in ("written_at", "readers", "updaters")]
    + [(name, np.int16) for name in ("agent", "thread", "copying", "lent")]
    + [(name, np.int32) for name in ("pc", "lent_to")],
    align=True,
)
TENSOR_MAP = _record(
    "magic rank address dtype element columns rows pitch width height swizzle plain"
)
TENSOR_MAP_MAGIC = int.from_bytes(b"TensorMp", "little")

# Fields that the caller sets come first, in this order. Most of them are addresses.
KERNEL_FIELDS = (
    "code lists constants poisoned poisoned_count register_count local_bytes granule_shift "
    "variables variable_bytes parameter_bytes uses_wgmma cluster constant_bytes "
)
WORKSPACE_FIELDS = (
    "warps barriers mbarriers copies shared shared_cells shared_reads pages page_cells scratch "
    "widened "
)
LAUNCH_FIELDS = (
    "grid_x grid_y grid_z block_x block_y block_z parameters shared_bytes dynamic_bytes "
    "allocations allocation_count traffic thread_memory order published schedule random limit "
    "register_budget trace "
)
MACHINE = _record(
    KERNEL_FIELDS + WORKSPACE_FIELDS + LAUNCH_FIELDS + "instructions block block_started "
    "warp_count warp pc lane problem first second trace_length "
    "live "  # a mask of warps
    "block_warps block_bytes "  # a block's share of the cluster's warps and shared memory
    "rank window "  # the block whose memory is addressed, and the address of the cluster's byte 0
    "epoch "  # every time before this belongs to a finished block
    "mbarrier_count spare_registers allocation acquired generation page_count cells_used",
    bytes_by_width=17,
    addresses=32,
    sources=32,
    values=32,
    sorted=32,
)

machine_at = table_of(MACHINE)
instruction_at = table_of(INSTRUCTION)
warp_at = table_of(WARP)
barrier_at = table_of(BARRIER)
mbarrier_at = table_of(MBARRIER)
copy_at = table_of(COPY)
traffic_at = table_of(TRAFFIC)
allocation_at = table_of(ALLOCATION)
access_at = table_of(ACCESS)
page_at = table_of(PAGE)
global_cell_at = table_of(GLOBAL_CELL)
shared_cell_at = table_of(SHARED_CELL)
tensor_map_at = table_of(TENSOR_MAP)


class Stopped(Exception):
    """Leaves compiled code; the machine's record says why."""


@inlined
def fail(m, lane, problem, first, second):
    m.lane, m.problem, m.first, m.second = lane, problem, first, second
    raise Stopped


@inlined
def row_address(w, operand):
    return (w.registers if operand >= 0 else w.constants) + operand


@inlined
def row(w, operand):
    return longs(row_address(w, operand))


@inlined
def listed(m, w, ins, index):
    return row(w, longs(m.lists)[ins.list + index])


@inlined
def get(w, operand):
    return load_lanes(row_address(w, operand))


@inlined
def put(w, ins, mask, value):
    if mask == WHOLE_WARP:
        store_lanes(w.registers + ins.d, value & ins.keep)
    else:
        store_masked(w.registers + ins.d, mask, value & ins.keep)


@compiled
def put_all(w, ins, mask, value):
    for lane in range(32):
        if mask >> lane & 1:
            row(w, ins.d)[lane] = value & ins.keep
