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
_ONE = 1 << 16  # code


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


def _random_code(b: Any, x: Any, noise: Any) -> Any:
    """`x` is a code in units of 2⁻¹⁶, and `noise` less than one code. The result is an integer."""
    raised = b.add(b.fptosi(x, WORDS), b.bitcast(noise, WORDS))
    return b.bitcast(b.ashr(raised, words(16)), FLOATS)


def _scale_below(b: Any, scale: Any) -> Any:
    """Just below, so that the largest gets the last code: a round trip finds the scale by that."""
    return b.and_(b.sub(scale, words(4)), words(~15))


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
_low_half = intrinsic(lambda _, a: _on_bits(lambda b, x: b.and_(x, words(0xFFFF)))(a))
_just_below = intrinsic(lambda _, a: _on_bits(_scale_below)(a))
_code = intrinsic(lambda _, a, b: elementwise(_random_code)(a, b))
_as_float = intrinsic(
    lambda _, a: elementwise(lambda b, x: b.sitofp(b.bitcast(x, WORDS), FLOATS))(a)
)
where_above = intrinsic(lambda _, a, b, c, d: elementwise(_where_above)(a, b, c, d))  # NaN is not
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
    return b.trunc(b.bitcast(codes, WORDS), _BYTES)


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
            store_fp32(v + 4 * i, LANES, root)
            top = maximum(top, root)  # which passes over a NaN
        # A fresh block has no scale, and a loaded one of zeros the least: they must act alike.
        top, before = largest(top), max(_f32(255) * scales[2 * block], _f32(LEAST_ROOT))
        if first_lane(top) > SPIKE * before:
            top = _without_spikes(v, first, top, before)
        store_fp32(tops + first - start, LANES, minimum(maximum(top, LEAST_ROOT), LARGEST_ROOT))

    for block in blocks:
        first, top_ratio = block * BLOCK, repeat(0)
        top = load_fp32(tops + first - start, LANES)
        scale = maximum(_just_below(top * _f32(1 / 255)), LEAST_ROOT / 255)
        scales[2 * block], factor = first_lane(scale), _f32(_ONE) / first_lane(scale)
        for i in range(first, first + BLOCK, LANES):
            root, bits = load_fp32(v + 4 * i, LANES), noise(seed + i)
            x = where_above(root, 0, maximum(minimum(root * factor, 255 * _ONE), _ONE), 0)
            code = _code(x, _low_half(bits))
            _store_codes(roots + i, LANES, code)
            if ratios:
                unclipped = where_above(root, top, root, _as_float(code) * scale)
                ratio = load_fp32(m + 4 * i, LANES) / (unclipped * unclipped)
                ratio = where_above(root, 0, ratio, 0)
                store_fp32(m + 4 * i, LANES, ratio)
                store_fp32(v + 4 * i, LANES, high_half(bits))
                top_ratio = maximum(top_ratio, absolute(ratio))
        store_fp32(tops + first - start, LANES, minimum(largest(top_ratio), LARGEST_RATIO))

    for block in blocks if ratios else range(0):
        first = block * BLOCK
        top = maximum(load_fp32(tops + first - start, LANES), LEAST_RATIO)
        scale = maximum(_just_below(top * _f32(1 / 127)), LEAST_RATIO / 127)
        scales[2 * block + 1], factor = first_lane(scale), _f32(_ONE) / first_lane(scale)
        for i in range(first, first + BLOCK, LANES):
            x = minimum(maximum(-127 * _ONE, load_fp32(m + 4 * i, LANES) * factor), 127 * _ONE)
            _store_codes(ratios + i, LANES, _code(x, load_fp32(v + 4 * i, LANES)))
