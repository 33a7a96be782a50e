"""The engine's operations and their modifiers. The decoder lowers PTX to these."""

# An operation's family, `op // FAMILY`, picks the function that runs it.
FAMILY = 32
INTEGER, SINGLE, BITWISE, EXACT, BRANCHING, MEMORY, MATRIX, COLLECTIVE, ORDERING = range(9)


def _family(family, count):
    return range(family * FAMILY, family * FAMILY + count)


(MOVE, ADD, SUBTRACT, MULTIPLY_ADD, AND, OR, XOR, SHIFT_LEFT, SHIFT_RIGHT, COMPARE, SELECT, EXTEND,
 PACK, MINIMUM, MAXIMUM, MULTIPLY_HIGH, PARAMETER) = _family(INTEGER, 17)  # fmt: skip

# float32 rounded to nearest, and its conversions: the common cases, a warp at a time.
(F32_ADD, F32_SUBTRACT, F32_MULTIPLY, F32_FMA, F32_DIVIDE, F32_SQRT, F32_COMPARE, F32_ABS,
 F32_NEGATE, F32_TO_F16, F32_TO_BF16, F16_TO_F32) = _family(SINGLE, 12)  # fmt: skip

# The rarer integer operations, a lane at a time.
(DIVIDE, REMAINDER, MULTIPLY_HIGH_64, COUNT_ONES, LEADING_ZEROS, FIND_BIT, REVERSE, EXTRACT, INSERT,
 PERMUTE, LOOKUP, FUNNEL_LEFT, FUNNEL_RIGHT, CLOCK) = _family(BITWISE, 14)  # fmt: skip

# Any float format and rounding, a lane at a time.
(F_ADD, F_SUBTRACT, F_MULTIPLY, F_FMA, F_DIVIDE, F_QUICK_DIVIDE, F_SQRT, F_RSQRT, F_EXP2, F_LOG2,
 F_SIN, F_COS, F_TANH, F_MINIMUM, F_MAXIMUM, F_ABS, F_NEGATE, F_COMPARE, F_CONVERT, F_ROUND,
 F_TO_INTEGER, F_FROM_INTEGER) = _family(EXACT, 22)  # fmt: skip

BRANCH, BRANCH_INDEXED, EXIT, TRAP = _family(BRANCHING, 4)

(LOAD, STORE, ATOMIC, COPY, COMMIT_COPIES, WAIT_COPIES, TENSOR_LOAD, TENSOR_STORE, TENSOR_ADD,
 TENSOR_PREFETCH, CHECK_TENSOR_MAP, NOTHING) = _family(MEMORY, 12)  # fmt: skip

LOAD_MATRIX, MMA, WGMMA, WGMMA_FENCE, WGMMA_COMMIT, WGMMA_WAIT = _family(MATRIX, 6)

(SHUFFLE, VOTE, ELECT, REDUCE, MATCH, WARP_SYNC, BARRIER_SYNC, BARRIER_ARRIVE, BARRIER_REDUCE,
 SET_REGISTERS, CLUSTER_ARRIVE, CLUSTER_WAIT) = _family(COLLECTIVE, 12)  # fmt: skip

(ACTIVE_MASK, FENCE, PROXY_FENCE, INIT_FENCE, SLEEP, MBARRIER_INIT, MBARRIER_INVALIDATE,
 MBARRIER_ARRIVE, MBARRIER_WAIT) = _family(ORDERING, 9)  # fmt: skip

# Instruction.format
F16, BF16, F32, F64 = range(4)

# Instruction.mode, by operation. A comparison's mode is the set of outcomes that make it true.
NEAREST, TO_ZERO, DOWN, UP = range(4)
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, SHUFFLE_INDEX = range(4)
ALL, ANY, UNIFORM, BALLOT, POPULATION = range(5)
(BY_ADD, BY_FLOAT_ADD, BY_MIN, BY_MAX, BY_AND, BY_OR, BY_XOR, BY_INCREMENT, BY_DECREMENT,
 BY_EXCHANGE, BY_COMPARE_AND_SWAP) = range(11)  # fmt: skip
PLAIN_COPIES, BULK_COPIES = range(2)

# Instruction.flags of arithmetic
FLUSH, SATURATE, RELU, KEEP_NAN, FINITE, CLAMP = (1 << i for i in range(6))
# Instruction.flags of an access, which also describe it to the race detectors
READ, WRITE, STRONG, RELEASE, READ_ONLY, UNCHANGED, ASYNC_PROXY = (1 << i for i in range(7))
EVICT_FIRST, PREFETCH, IN_CLUSTER = (1 << i for i in range(7, 10))
# Instruction.flags of matrix operations and collectives
TRANSPOSE_A, TRANSPOSE_B, ANY_PLACE, RELAXED = 1, 2, 4, 8

# A generic address holds its state space in the top byte, so global addresses are host addresses.
SPACE_SHIFT = 56
GLOBAL, SHARED, LOCAL, PARAMETERS, CONSTANTS, VARIABLES, GENERIC = range(7)
