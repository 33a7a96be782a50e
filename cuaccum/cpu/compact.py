"""Compact masters and states, as optim/codings.py has them: the twin of raw_kernels/compact.cuh."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from cuaccum.cpu.jit import inlined, intrinsic
from cuaccum.cpu.lanes import (
    FLOATS,
    LANES,
    WORDS,
    Lanes,
    absolute,
    call,
    elementwise,
    indexes,
    lanes_type,
    maximum,
    minimum,
    multiply_add,
    repeat,
    spread,
    sqrt,
    words,
)
from cuaccum.cpu.memory import accessors, load_fp32, pointer_to, prefetch, store_fp32
from cuaccum.tables import (
    BLOCK,
    LARGEST_RATIO,
    LARGEST_ROOT,
    LEAST_RATIO,
    LEAST_ROOT,
    MOST_SPIKES,
    SPIKE,
)

STRIP = 4 * BLOCK  # elements whose 8-bit states are decoded at a time

_SHORTS, _BYTES = (ir.VectorType(ir.IntType(bits), LANES) for bits in (16, 8))
_f32 = np.float32


def _on_bits(emit: Any) -> Any:
    """From an emitter on the lanes' bits, a definition as `elementwise` makes."""
    return elementwise(
        lambda b, *xs: b.bitcast(emit(b, *(b.bitcast(x, WORDS) for x in xs)), FLOATS)
    )


def _joined(b: Any, weights: Any, remainders: Any) -> Any:
    magnitude = b.and_(weights, words(0x7FFFFFFF))
    ordinary = b.icmp_unsigned("<", b.sub(magnitude, words(1)), words(0x7F7FFFFF))
    return b.select(ordinary, b.add(weights, remainders), weights)  # not for 0, infinity or NaN


def _remainder(b: Any, masters: Any, weights: Any) -> Any:
    rest = call(b, f"llvm.smin.v{LANES}i32", WORDS, b.sub(masters, weights), words(32767))
    return call(b, f"llvm.smax.v{LANES}i32", WORDS, rest, words(-32767))


def _randomly_bf16(b: Any, values: Any, noise: Any) -> Any:
    kept = b.and_(b.add(values, b.and_(noise, words(0xFFFF))), words(0xFFFF0000))
    floats = b.bitcast(values, FLOATS)
    return b.select(b.fcmp_unordered("uno", floats, floats), words(0x7FC00000), kept)


def _uniform(b: Any, noise: Any) -> Any:
    """In [0, 1), from the low 16 bits."""
    whole = b.sitofp(b.and_(b.bitcast(noise, WORDS), words(0xFFFF)), FLOATS)
    return b.fmul(whole, FLOATS([2.0**-16] * LANES))


def _where_above(b: Any, x: Any, limit: Any, above: Any, otherwise: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, limit), above, otherwise)


def _fold(combine: Any) -> Any:
    def emit(b: Any, x: Any) -> Any:
        for distance in 8, 4, 2, 1:
            x = combine(b, x, b.shuffle_vector(x, x, indexes([i ^ distance for i in range(LANES)])))
        return x

    return intrinsic(lambda _, a: elementwise(emit)(a))


joined = intrinsic(lambda _, a, b: _on_bits(_joined)(a, b))
remainder = intrinsic(lambda _, a, b: _on_bits(_remainder)(a, b))
randomly_bf16 = intrinsic(lambda _, a, b: _on_bits(_randomly_bf16)(a, b))
high_half = intrinsic(lambda _, a: _on_bits(lambda b, x: b.lshr(x, words(16)))(a))
_fewer_bits = intrinsic(
    lambda _, a: _on_bits(lambda b, x: b.and_(b.add(x, words(8)), words(~15)))(a)
)
uniform = intrinsic(lambda _, a: elementwise(_uniform)(a))
where_above = intrinsic(lambda _, a, b, c, d: elementwise(_where_above)(a, b, c, d))  # NaN is not
# For codes, which are small. Without SSE4.1, `llvm.floor` would be a call that Numba does not link.
truncated = intrinsic(
    lambda _, a: elementwise(lambda b, x: b.sitofp(b.fptosi(x, WORDS), FLOATS))(a)
)
largest = _fold(lambda b, x, y: _where_above(b, x, y, x, y))  # in every lane
summed = _fold(lambda b, x, y: b.fadd(x, y))
first_lane = intrinsic(
    lambda _, a: elementwise(lambda b, x: b.extract_element(x, ir.IntType(32)(0)), types.float32)(a)
)

load_remainders, store_remainders, _ = accessors(
    _SHORTS,
    2,
    lambda _, b, x: b.bitcast(b.sext(x, WORDS), FLOATS),
    lambda _, b, x: b.trunc(b.bitcast(x, WORDS), _SHORTS),
)
_, store_upper_halves, _ = accessors(
    _SHORTS,
    2,
    lambda _, b, x: b.bitcast(b.shl(b.zext(x, WORDS), words(16)), FLOATS),
    lambda _, b, x: b.trunc(b.lshr(b.bitcast(x, WORDS), words(16)), _SHORTS),
)


def _to_bytes(_: Any, b: Any, codes: Any) -> Any:
    return b.trunc(b.fptosi(codes, WORDS), _BYTES)


_load_roots, _store_codes, _ = accessors(_BYTES, 1, lambda _, b, x: b.uitofp(x, FLOATS), _to_bytes)
_load_ratios = accessors(_BYTES, 1, lambda _, b, x: b.sitofp(x, FLOATS), _to_bytes)[0]


@intrinsic
def noise(_: Any, first: Any) -> Any:
    """32 random bits for each of the numbers from `first` on."""

    def codegen(context: Any, b: Any, signature: Any, args: Any) -> Any:
        start = b.bitcast(b.trunc(args[0], ir.IntType(32)), ir.FloatType())
        x = b.add(b.bitcast(spread(b, start), WORDS), indexes(range(LANES)))
        for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):
            x = b.mul(b.xor(x, b.lshr(x, words(shift))), words(factor))
        return b.bitcast(b.xor(x, b.lshr(x, words(16))), FLOATS)

    return lanes_type(types.int64), codegen


@intrinsic
def strip_on_the_stack(_: Any) -> Any:
    """The address of room for STRIP fp32, which lasts as long as the kernel."""

    def codegen(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.ptrtoint(cgutils.alloca_once(b, FLOATS, STRIP // LANES), ir.IntType(64))

    return types.int64(), codegen


# Below, `codes` has the addresses of the ratios' codes (0 if the rule has no momentum), the roots'
# and the scales, and `m` and `v` are those that fp32 states would have. Blocks are stored whole.


@inlined
def decode(codes: Any, m: int, v: int, squares: bool, start: int, stop: int) -> None:
    ratios, roots, scales = codes[0], codes[1], pointer_to(codes[2], np.float32)
    for block in range(start // BLOCK, -(-stop // BLOCK)):
        prefetch(roots + BLOCK * (block + 16))
        prefetch(ratios + BLOCK * (block + 16))
        for i in range(block * BLOCK, (block + 1) * BLOCK, LANES):
            root = _load_roots(roots + i, LANES) * scales[2 * block]
            size = root * root
            store_fp32(v + 4 * i, LANES, size * size if squares else size)
            if ratios:
                ratio = _load_ratios(ratios + i, LANES) * scales[2 * block + 1]
                store_fp32(m + 4 * i, LANES, ratio * size)


@inlined
def _without_spikes(v: int, first: int, top: Lanes, before: float) -> Lanes:
    """A few sudden spikes are clipped, lest they drown the rest. `v` holds the roots."""
    rest, spikes = repeat(0), repeat(0)
    for i in range(first, first + BLOCK, LANES):
        root = load_fp32(v + 4 * i, LANES)
        rest = maximum(rest, where_above(top, SPIKE * root, root, 0))
        spikes = spikes + where_above(top, SPIKE * root, 0, 1)
    rest = largest(rest)
    if first_lane(summed(spikes)) <= MOST_SPIKES and first_lane(rest) > 0:
        return minimum(top, SPIKE * maximum(rest, before))
    return top


@inlined
def encode(codes: Any, m: int, v: int, squares: bool, seed: int, start: int, stop: int) -> None:
    """It spoils the fp32 states. Each stage takes all the blocks, so that their waits overlap."""
    ratios, roots, scales = codes[0], codes[1], pointer_to(codes[2], np.float32)
    blocks, tops = range(start // BLOCK, -(-stop // BLOCK)), strip_on_the_stack()
    for block in blocks:
        top, first = repeat(0), block * BLOCK
        for i in range(first, first + BLOCK, LANES):
            second = load_fp32(v + 4 * i, LANES)
            root = sqrt(sqrt(second) if squares else second)
            root = where_above(root, 0, root, 0)
            store_fp32(v + 4 * i, LANES, root)
            top = maximum(top, root)
        top, before = largest(top), _f32(255) * scales[2 * block]
        if first_lane(top) > SPIKE * before:
            top = _without_spikes(v, first, top, before)
        store_fp32(tops + first - start, LANES, minimum(maximum(top, LEAST_ROOT), LARGEST_ROOT))

    for block in blocks:
        first, top_ratio = block * BLOCK, repeat(0)
        top = load_fp32(tops + first - start, LANES)
        scale = _fewer_bits(top * _f32(1 / 255))
        scales[2 * block], inverse = first_lane(scale), _f32(1) / first_lane(scale)
        for i in range(first, first + BLOCK, LANES):
            root, bits = load_fp32(v + 4 * i, LANES), noise(seed + i)
            # The largest gets the last code exactly, or a round trip could not find the scale.
            code = where_above(
                top, root, minimum(multiply_add(root, inverse, uniform(bits)), 255), 255
            )
            code = truncated(where_above(root, 0, maximum(code, 1), 0))
            _store_codes(roots + i, LANES, code)
            if ratios:
                unclipped = where_above(root, top, root, code * scale)
                ratio = load_fp32(m + 4 * i, LANES) / (unclipped * unclipped)
                ratio = where_above(code * absolute(ratio), 0, ratio, 0)  # which drops a NaN too
                store_fp32(m + 4 * i, LANES, ratio)
                store_fp32(v + 4 * i, LANES, uniform(high_half(bits)))
                top_ratio = maximum(top_ratio, absolute(ratio))
        top_ratio = minimum(maximum(largest(top_ratio), LEAST_RATIO), LARGEST_RATIO)
        store_fp32(tops + first - start, LANES, top_ratio)

    for block in blocks if ratios else range(0):
        first = block * BLOCK
        top = load_fp32(tops + first - start, LANES)
        scale = _fewer_bits(top * _f32(1 / 127))
        scales[2 * block + 1], inverse = first_lane(scale), _f32(1) / first_lane(scale)
        for i in range(first, first + BLOCK, LANES):
            ratio = load_fp32(m + 4 * i, LANES)
            raised = multiply_add(ratio, inverse, load_fp32(v + 4 * i, LANES) + 127)
            code = truncated(minimum(maximum(raised, 0), 254)) - 127
            code = where_above(top, absolute(ratio), code, where_above(ratio, 0, 127, -127))
            _store_codes(ratios + i, LANES, code)
