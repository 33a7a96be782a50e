"""The 16 × 16 tiles of a matrix product, in LLVM IR so that they stay in registers.

A line of an operand is one row of 16 fp32 values, or two rows of bf16 with a *pair* in each lane.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cuaccum.cpu.jit import has_feature, intrinsic, is_amd, lacks_x86_feature
from cuaccum.cpu.lanes import FLOATS, LANES, WORDS, call, indexes, lanes_type, spread

LINE = 4 * LANES  # the bytes in a row of a tile
SPAN = 4  # tiles side by side that share each load of the left operand, with AVX-512

_HALF_LINE = ir.VectorType(ir.FloatType(), LANES // 2)
_UNROLL = 2


def at(builder: Any, address: Any, offset: int, pointee: Any) -> Any:
    base = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(base, [address.type(offset)]), pointee.as_pointer())


def _span(context: Any) -> int:
    return SPAN if has_feature(context, "avx512f") else 1


@intrinsic
def tiles_at_once(_: Any) -> Any:
    return types.int64(), lambda context, *_: ir.IntType(64)(_span(context))


def _bands(context: Any, count: int) -> list[range]:
    """The groups of rows whose sums fit in the vector registers together."""
    if has_feature(context, "avx512f") and count == 1:
        return [range(LANES)]
    if lacks_x86_feature(context, "avx"):
        return [range(row, row + 2) for row in range(0, LANES, 2)]
    return [range(6), range(6, 11), range(11, LANES)]


def _prefers_pairs(context: Any) -> bool:
    """On AMD's processors the bf16 instruction has twice fp32's rate. Others are unmeasured."""
    return has_feature(context, "avx512bf16") and is_amd(context)


@intrinsic
def prefers_pairs(_: Any) -> Any:
    return types.boolean(), lambda context, *_: ir.IntType(1)(_prefers_pairs(context))


@intrinsic
def pair(_: Any, first: Any, second: Any) -> Any:
    """Two rows of widened bf16 as one line."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (builder.bitcast(arg, WORDS) for arg in args)
        return builder.bitcast(builder.or_(builder.lshr(low, WORDS([16] * LANES)), high), FLOATS)

    return lanes_type(first, second), codegen


@intrinsic
def unpair(_: Any, line: Any) -> Any:
    rows = types.UniTuple(lanes_type, 2)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], WORDS)
        first = builder.shl(words, WORDS([16] * LANES))
        second = builder.and_(words, WORDS([0xFFFF0000] * LANES))
        return context.make_tuple(
            builder, rows, [builder.bitcast(x, FLOATS) for x in (first, second)]
        )

    return rows(line), codegen


def _add_product(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, sums)


def _add_pair_products(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    a, b = builder.bitcast(a, WORDS), builder.bitcast(b, WORDS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)


def _sum_band(builder: Any, add: Any, band: range, left: Any, rights: Any, depth: Any) -> list[Any]:
    """The band's lines in each tile, row by row."""
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rights] for _ in band]
    end = builder.mul(depth, depth.type(LINE))
    whole = builder.and_(end, end.type(-_UNROLL * LINE))
    for start, stop, steps in (end.type(0), whole, _UNROLL), (whole, end, 1):
        with cgutils.for_range_slice(builder, start, stop, end.type(steps * LINE)) as (offset, _):
            a, *bs = (builder.add(operand, offset) for operand in (left, *rights))
            for step in range(0, steps * LINE, LINE):
                lines = [builder.load(at(builder, b, step, FLOATS), align=LINE) for b in bs]
                for row, cells in zip(band, sums, strict=True):
                    factor = builder.load(at(builder, a, step + 4 * row, ir.FloatType()))
                    factors = spread(builder, factor)
                    for line, cell in zip(lines, cells, strict=True):
                        builder.store(add(builder, factors, line, builder.load(cell)), cell)
    return [builder.load(cell) for cells in sums for cell in cells]


def _emit_tiles(context: Any, builder: Any, add: Any, count: int, args: Any) -> None:
    out, pitch, left, right, strip, depth, overwrite = args
    rights = [builder.add(right, builder.mul(strip, strip.type(i))) for i in range(count)]
    for band in _bands(context, count):
        sums = _sum_band(builder, add, band, left, rights, depth)
        starts = [builder.add(out, builder.mul(pitch, pitch.type(row))) for row in band]
        lines = [at(builder, start, i * LINE, FLOATS) for start in starts for i in range(count)]
        with builder.if_else(overwrite) as (setting, adding):
            with setting:
                for line, value in zip(lines, sums, strict=True):
                    builder.store(value, line, align=1)
            with adding:
                for line, value in zip(lines, sums, strict=True):
                    builder.store(builder.fadd(builder.load(line, align=1), value), line, align=1)


@intrinsic
def multiply_tiles(_: Any, operands: Any, count: Any, paired: Any) -> Any:
    """`out += leftᵀ·right`, or `=`, on `count` tiles side by side: 1 or `tiles_at_once()`.

    `operands` is (out, pitch, left, right, strip, depth, overwrite). `out` is 16 rows of fp32,
    `pitch` bytes apart. The left and each right, `strip` bytes apart, are `depth` aligned lines.
    Each sum runs in order of depth, from zero.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[0])
        adds = [_add_product, _add_pair_products] if _prefers_pairs(context) else [_add_product]
        for case in product(sorted({1, _span(context)}), range(len(adds))):
            pairs = zip(args[1:], case, strict=True)
            matches = (builder.icmp_signed("==", arg, arg.type(value)) for arg, value in pairs)
            with builder.if_then(builder.and_(*matches)):
                _emit_tiles(context, builder, adds[case[1]], case[0], values)

    return types.void(operands, types.int64, types.boolean), codegen


# An 8 × 8 transposition in three rounds, each of which mixes the rows that are a distance apart.
_ROUNDS = (
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)
_ROWS_AFTER_ROUNDS = 0, 2, 1, 3, 4, 6, 5, 7


@intrinsic
def transpose_tile(_: Any, target: Any, source: Any) -> Any:
    """Set 16 consecutive lines to the transpose of another 16."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def half_line(tile: Any, row: int, column: int) -> Any:
            return at(builder, tile, row * LINE + 4 * column, _HALF_LINE)

        for top, side in (0, 0), (0, 8), (8, 0), (8, 8):
            rows = [builder.load(half_line(args[1], top + i, side), align=4) for i in range(8)]
            for distance, *masks in _ROUNDS:
                for i in (i for i in range(8) if not i & distance):
                    pair = rows[i], rows[i + distance]
                    mixed = (builder.shuffle_vector(*pair, indexes(mask)) for mask in masks)
                    rows[i], rows[i + distance] = mixed
            for i, row in zip(_ROWS_AFTER_ROUNDS, rows, strict=True):
                builder.store(row, half_line(args[0], side + i, top), align=4)

    return types.void(types.int64, types.int64), codegen
