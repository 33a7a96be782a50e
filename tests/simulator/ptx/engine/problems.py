"""Everything that can stop a launch. Compiled code reports an index into `PROBLEMS`."""

from ..errors import BadAccess, Deadlock, Fault, Race, Trap, Unsupported

PROBLEMS = []


def _problem(error, message):
    """The message may use the two numbers reported; `{other}` is the instruction at the second."""
    PROBLEMS.append((error, message))
    return len(PROBLEMS) - 1


MISALIGNED = _problem(BadAccess, "misaligned: address {0:#x} is not a multiple of {1}")
OUTSIDE_GLOBAL = _problem(BadAccess, "out of bounds: {1} bytes at {0:#x} are in no allocation")
OUTSIDE_SHARED = _problem(BadAccess, "out of bounds: byte {0} of {1} bytes of shared memory")
OUTSIDE_LOCAL = _problem(BadAccess, "out of bounds: byte {0} of {1} bytes of local memory")
OUTSIDE_PARAMETERS = _problem(BadAccess, "out of bounds: byte {0} of {1} bytes of parameters")
OUTSIDE_VARIABLES = _problem(BadAccess, "out of bounds: byte {0} of {1} bytes of module variables")
WRONG_SPACE = _problem(BadAccess, "address {0:#x} is in a state space that this cannot access")
COPY_TOO_LONG = _problem(BadAccess, "a source size of {0} bytes in a copy of {1}")

AFTER_WRITE = _problem(Race, "shared byte {0} was written by {other}, with no barrier since")
AFTER_READ = _problem(Race, "shared byte {0} was read by {other}, with no barrier since")
DURING_COPY = _problem(Race, "shared byte {0} is the target of {other}, not yet waited for")
DURING_READ = _problem(Race, "shared byte {0} may still be being read by {other}")
NO_PROXY_FENCE = _problem(
    Race, "shared byte {0} was written by {other}; no fence.proxy.async since"
)
COPY_OUTLIVES_BLOCK = _problem(Race, "the block ends with no wait for {other}")
BLOCK_GONE = _problem(Race, "the other block may have ended before this arrival")
GLOBAL_BLOCKS = _problem(Race, "global address {0:#x} is also used by block number {1}, unordered")
GLOBAL_WARPS = _problem(Race, "global address {0:#x} is also used by warp {1}, with no barrier")
STALE_READ = _problem(Race, "read-only load of {0:#x}, which this launch has written")
ACCUMULATOR_IN_FLIGHT = _problem(Race, "an accumulator is used before wgmma.wait_group covers it")
NO_WGMMA_FENCE = _problem(Race, "no wgmma.fence since the accumulators were last used")

STUCK = _problem(Deadlock, "deadlock: every thread that has not exited is waiting")
DIVERGENT = _problem(Deadlock, "divergent collective: lanes {0:#010x} wait here for the others")
ENDLESS = _problem(Deadlock, "endless loop: the block has run {0} warp instructions")
TRAPPED = _problem(Trap, "trap")

NOT_A_MEMBER = _problem(Fault, "the thread is not in its member mask {0:#010x}")
PARTIAL_WARP = _problem(Fault, "divergent collective: needs a whole warp, has lanes {0:#010x}")
PARTIAL_WARPGROUP = _problem(Fault, "needs a whole warpgroup of 128 threads")
NOT_UNIFORM = _problem(Fault, "an operand differs between the lanes of a warp")
BAD_TARGET = _problem(Fault, "branch index {0} with {1} targets")
DIVISION_BY_ZERO = _problem(Fault, "integer division by zero")
BAD_BARRIER = _problem(Fault, "there is no barrier {0} for {1} threads")
BARRIER_MISMATCH = _problem(Fault, "barrier for {0} threads, which others have joined for {1}")
ARRIVED_TWICE = _problem(Fault, "the warp arrives at barrier {0} again before it has completed")
NO_MBARRIER = _problem(Fault, "shared byte {0} holds no initialised mbarrier")
BAD_COUNT = _problem(Fault, "mbarrier count {0} is not in 1..{1}")
BAD_BYTES = _problem(Fault, "mbarrier transaction count {0} is out of range")
BAD_RANK = _problem(Fault, "rank or mask {0:#x} is not of a cluster of {1}")
BAD_PARITY = _problem(Fault, "parity {0} is neither 0 nor 1")
NO_TENSOR_MAP = _problem(Fault, "address {0:#x} holds no two-dimensional tensor map")
BAD_COORDINATES = _problem(Fault, "a box cannot start at column {0}, row {1}")

TOO_MANY = _problem(Unsupported, "more than {0} mbarriers, copies in flight or traced accesses")
UNCALIBRATED_BOX = _problem(Unsupported, "no fixture covers this box, swizzle or element type")
UNCALIBRATED_DESCRIPTOR = _problem(Unsupported, "no fixture covers matrix descriptor {0:#x}")
OFF_PERIOD = _problem(Unsupported, "shared address {0:#x} is off the swizzle period of {1} bytes")
