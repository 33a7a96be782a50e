"""The descriptions of work that the back ends receive.

Each record dtype here has a twin struct in raw_kernels/, field for field.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NewType

import numpy as np

from cuaccum.arrays import DTYPE_CODES, Array, Dtype, address

Table = NewType("Table", np.ndarray[Any, Any])  # records on the host, which no other array is

CHUNK = 8192  # elements: the unit of work, and of every partial sum, so sums have a fixed order


class GradAdd(NamedTuple):
    """`matrix += Σ leftᵀ·right` over `terms`, and `bias +=` the column sums of one side.

    A term is left [rows, p] and right [rows, q], given here by their row and column strides in
    bytes. `matrix` [p, q] and `bias` ([p] if `bias_of_left`, else [q]) are C-contiguous and not
    empty. Each is given by its dtype, to which it is rounded once, or is None. A bias with no
    matrix is of the right.

    The rest comes with each launch, as *numbers*: the matrix's address and whether to set it
    without reading it, the same for the bias, and then each term's rows and two addresses.
    """

    p: int
    q: int
    terms: tuple[tuple[int, ...], ...]
    matrix: Dtype | None
    bias: Dtype | None = None
    bias_of_left: bool = False


OUTPUT_NUMBERS, TERM_NUMBERS = 4, 3

SPAN = np.dtype(
    [
        ("target", "u8"),
        ("source", "u8"),
        ("size", "i8"),
        ("first_chunk", "i4"),
        ("target_dtype", "u1"),
        ("source_dtype", "u1"),
        ("overwrite", "u1"),
    ],
    align=True,
)


class Span(NamedTuple):
    """Two dense arrays with their elements in one order. A source of None is all zeros."""

    target: Array
    source: Array | None
    overwrite: bool = True


def span_table(spans: Iterable[Span]) -> Table:
    """The table holds addresses only: the caller keeps the arrays alive."""
    rows = [
        (
            address(target),
            0 if source is None else address(source),
            target.size,
            0,
            DTYPE_CODES[target.dtype],
            0 if source is None else DTYPE_CODES[source.dtype],
            overwrite,
        )
        for target, source, overwrite in spans
        if target.size
    ]
    return _number_chunks(np.array(rows, SPAN))


# 8-bit states. The limits keep whatever is decoded a normal fp32. Up to MOST_SPIKES roots in a
# block are clipped to SPIKE times the largest of the others, and of those in the step before.
BLOCK = 64
LEAST_ROOT, LARGEST_ROOT = 255 * 2.0**-31, 2.0**31
LEAST_RATIO, LARGEST_RATIO = 127 * 2.0**-60, 2.0**30
SPIKE, MOST_SPIKES = 16, 4

SEGMENT = np.dtype(
    [
        ("grad", "u8"),
        ("master", "u8"),
        ("weight", "u8"),
        ("state1", "u8"),
        ("state2", "u8"),
        ("size", "i8"),
        ("first_chunk", "i4"),
        ("tensor", "i4"),
        ("grad_dtype", "i4"),
        ("weight_dtype", "i4"),
        ("state3", "u8"),  # last, as few rules read it
        ("share", "f8"),
        ("scales", "u8"),
        ("start", "i8"),
    ],
    align=True,
)


class Segment(NamedTuple):
    """A run of one tensor's elements for a step to update: dense arrays in one order."""

    tensor: int
    grad: Array
    weight: Array
    master: Array  # or its remainder; `weight` itself where that is fp32
    states: Sequence[Array]  # up to three, as stored
    share: float = 1.0  # of its squared gradient that counts, where other ranks count it too
    scales: Array | None = None  # of 8-bit states
    start: int = 0  # in the tensor


def segment_table(segments: Iterable[Segment]) -> Table:
    """As `span_table`. The segments must come in the order of their tensors."""
    rows = [
        (
            address(segment.grad),
            address(segment.master),
            address(segment.weight),
            *[*map(address, segment.states), 0, 0][:2],
            segment.weight.size,
            0,
            segment.tensor,
            DTYPE_CODES[segment.grad.dtype],
            DTYPE_CODES[segment.weight.dtype],
            address(segment.states[2]) if len(segment.states) > 2 else 0,
            segment.share,
            0 if segment.scales is None else address(segment.scales),
            segment.start,
        )
        for segment in segments
        if segment.weight.size
    ]
    return _number_chunks(np.array(rows, SEGMENT))


def chunk_counts(table: Table) -> Array:
    return -(-table["size"] // CHUNK)


def chunk_rows(table: Table) -> Array:
    """For each chunk, its row of the table."""
    return np.repeat(np.arange(len(table), dtype=np.int32), chunk_counts(table))


def _number_chunks(rows: Array) -> Table:
    table = Table(rows)
    if len(table) > 1:
        table["first_chunk"][1:] = np.cumsum(chunk_counts(table))[:-1]
    return table


# A parameter group's row on the device, in fp64. A rule reads the ones that it needs.
HYPERPARAMETERS = (
    "lr",
    "beta1",
    "beta2",
    "eps",
    "weight_decay",
    "lars_coeff",
    "nesterov",
    "always_adapt",
    "trust_clip",
    "use_master_param_norm",
    "decoupled_decay",
    "dampening",
    "maximize",
    "amsgrad",
)

# What `decide` works out for each tensor, and the rules see as `h`.
COEFFICIENTS = np.dtype(
    [
        (name, "f4")
        for name in (
            *HYPERPARAMETERS,
            "one_minus_beta1",
            "one_minus_beta2",
            "correction1",  # 1 / (1 - beta1^t)
            "correction2",
            "inflow",  # the share of a gradient that a velocity takes in
            "grad_factor1",  # two factors, since their product may be too small for fp32
            "grad_factor2",
            "active",
            "compressed",  # DGC's own, which `decide` leaves alone
        )
    ]
    + [("seed", "u4")]  # for stochastic rounding
)

# A step's totals, all summed over ranks in one message: partial sums of the squared gradients,
# multiplied and unscaled; a checksum, whose sum is 0 if the ranks agree; the number of tensors that
# have a gradient; and then each tensor's own flag.
PARTIAL_SUMS = 1024
CHECKSUM = PARTIAL_SUMS
USED_COUNT = CHECKSUM + 1
USED_FLAGS = USED_COUNT + 1
MAX_TENSORS = 1 << 17  # a CUDA launch takes the flags by value, one bit each

DISAGREED = -1  # in an outcome, in place of `updated`

# The int64 cells of a mailbox: steps in a row that were skipped though no loss scale could fall,
# and steps in which the ranks disagreed.
SKIPS, DISAGREEMENTS = range(2)

DECISION = np.dtype(
    [
        ("multiplier", "f8"),
        ("device_multiplier", "u8"),  # the address of a further fp32 factor, or 0
        ("max_grad_norm", "f8"),  # inf for no clipping
        ("skip_nonfinite", "i8"),
        ("outcome", "u8"),  # the address of three fp64 to set: updated, found_inf, grad_norm
        ("clip_factor", "u8"),  # 0, or the address of an fp32 to set to it, changing nothing else
        ("scale", "u8"),  # the address of the fp32 loss scale, or 0 for no scaler
        ("streaks", "u8"),  # the address of two int64: clean and overflowed steps in a row
        ("growth_factor", "f8"),
        ("growth_interval", "i8"),
        ("backoff_factor", "f8"),
        ("backoff_interval", "i8"),
        ("min_scale", "f8"),
        ("checksum", "i8"),  # 32 bits of what ranks must have alike; the factor's are mixed in
        ("fingerprint", "u8"),  # 0, or the address of a uint32 to mix in too
        ("checksum_weight", "f8"),  # the weights of all ranks sum to 0
        ("largest_norm", "f8"),  # after clipping; above it the gradients count as not finite
        ("mailbox", "u8"),  # 0, or the address of SKIPS and DISAGREEMENTS
    ],
    align=True,
)


class StepArrays(NamedTuple):
    """What a step's kernels share, in device memory."""

    segments: Array  # SEGMENT rows, as bytes
    chunk_segments: Array  # int32 [chunks]
    tensor_chunks: Array  # int32 [tensors + 1]: each tensor's first chunk
    tensor_groups: Array  # int32 [tensors]
    hyperparameters: Array  # fp64 [groups, HYPERPARAMETERS]
    counts: Array  # int64 [1 + tensors]: applied updates, in all and then per tensor
    totals: Array  # fp64 [USED_FLAGS + tensors]
    coefficients: Array  # COEFFICIENTS rows, as bytes
    chunk_norms: Array  # fp64 [chunks, 2]: squared norms of the weight and of what the rule probes
    tensor_norms: Array  # fp64 [tensors, 2]
    host_tensor_chunks: Array  # the one that no kernel sees


DIGITS, RUNS_IN_A_CHUNK = 2048, 8


class Selection(NamedTuple):
    """What the kernels of a sparse step share, in device memory."""

    slots: Array  # int64 [tensors + 1]: each tensor's first pair. A dense one has none
    pairs: Array  # int32 [ranks, pairs, 2]: an index in its tensor, and the bits of an fp32
    own_pairs: Array  # this rank's row
    histograms: Array  # int32 [tensors, DIGITS], at zero
    thresholds: Array  # int32 [tensors, 2]
    run_counts: Array  # int32 [chunks, RUNS_IN_A_CHUNK, 2]
